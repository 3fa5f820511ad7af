"""Time programs against each other on a noisy machine."""

import random
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax

Call = Callable[[], Any]
SLICE_SECONDS = 0.005


def race(
    calls: Sequence[Call], rounds: int, agree: Callable[[Any], Any] = lambda value: value
) -> list[list[float]]:
    """Seconds per call, for each call in each round.

    A round gives each a short slice, in shuffled order, so that drift and cache state favour none.
    Processes that run a program together pass every number that steers them through `agree`.
    """
    for call in calls:
        _seconds(call, 1)
    first = agree([_seconds(call, 1) for call in calls])
    times: list[list[float]] = [[] for _ in calls]
    shuffler = random.Random(0)
    for _ in range(rounds):
        for index in shuffler.sample(range(len(calls)), len(calls)):
            if first[index] < 4 * SLICE_SECONDS:
                _seconds(calls[index], 1)
            times[index].append(_seconds(calls[index], max(1, int(SLICE_SECONDS / first[index]))))
    return agree(times)


def speedup(before: Sequence[float], after: Sequence[float]) -> tuple[float, float, float]:
    """The lower quartile, the median and the upper quartile of the ratio in each round."""
    low, middle, high = statistics.quantiles(
        [b / a for b, a in zip(before, after)], method="inclusive"
    )
    return low, middle, high


def _seconds(call: Call, repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        jax.block_until_ready(call())
    return (time.perf_counter() - start) / repeats
