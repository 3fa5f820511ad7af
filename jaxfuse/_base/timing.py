"""Time programs against each other on a noisy machine."""

import math
import random
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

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


class Clock:
    """What a race asks of the machine. A test passes in its own."""

    @property
    def platform(self) -> str:
        """Whose time it tells."""
        return jax.default_backend()

    def now(self) -> float:
        return time.monotonic()

    def rounds(self, calls: Sequence[Call], agree: Callable[[Any], Any]) -> Iterator[list[float]]:
        return rounds(calls, agree)

    def free_bytes(self) -> float:
        """On the fullest device. A CPU does not say."""
        reports = (device.memory_stats() or {} for device in jax.local_devices())
        return min(x.get("bytes_limit", math.inf) - x.get("bytes_in_use", 0) for x in reports)


def _seconds(call: Call, repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        jax.block_until_ready(call())
    return (time.perf_counter() - start) / repeats
