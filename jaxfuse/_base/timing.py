"""Time programs against each other on a noisy machine."""

import itertools
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

Call = Callable[[], Any]
SLICE_SECONDS = 0.005


def rounds(
    calls: Sequence[Call], agree: Callable[[Any], Any] = lambda value: value
) -> Iterator[list[float]]:
    """Round after round, the seconds that each call takes.

    A round gives each a short slice, in shuffled order, so that drift and cache state favour none.
    Processes that run a program together pass every number that steers them through `agree`.
    """
    for call in calls:
        _seconds(call, 1)
    first = agree([_seconds(call, 1) for call in calls])
    shuffler = random.Random(0)
    while True:
        times = [0.0] * len(calls)
        for index in shuffler.sample(range(len(calls)), len(calls)):
            if first[index] < 4 * SLICE_SECONDS:
                _seconds(calls[index], 1)
            times[index] = _seconds(calls[index], max(1, int(SLICE_SECONDS / first[index])))
        yield agree(times)


def race(calls: Sequence[Call], count: int) -> list[tuple[float, ...]]:
    """For each call, its seconds in each of `count` rounds."""
    return list(zip(*itertools.islice(rounds(calls), count)))


def speedup(before: Sequence[float], after: Sequence[float]) -> tuple[float, float, float]:
    """The lower quartile, the median and the upper quartile of the ratio in each round."""
    low, middle, high = statistics.quantiles(
        [b / a for b, a in zip(before, after)], method="inclusive"
    )
    return low, middle, high


class Standing(NamedTuple):
    """The median speed-up so far, within its 95% confidence interval (a box plot's notch)."""

    rounds: int
    low: float
    middle: float
    high: float
    # The median of the seconds that the rival takes less.
    saving: float

    def beats(self, least_gain: float) -> bool:
        """Whether the rival is surely faster, and probably by this much."""
        return self.low > 1 and self.middle > least_gain


def duel(
    holder: Call, rival: Call, least_rounds: int, agree: Callable[[Any], Any] = lambda value: value
) -> Iterator[Standing]:
    """How the rival stands after `least_rounds`, and after each further round."""
    stream = rounds([holder, rival], agree)
    times = list(itertools.islice(stream, least_rounds - 1))
    for seconds in stream:
        times.append(seconds)
        low, middle, high = speedup(*zip(*times))
        error = 1.57 * (high - low) / len(times) ** 0.5
        saving = statistics.median(before - after for before, after in times)
        yield Standing(len(times), middle - error, middle, middle + error, saving)


def _seconds(call: Call, repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        jax.block_until_ready(call())
    return (time.perf_counter() - start) / repeats
