"""The time that jaxfuse has added to a run, and the time that its cache has saved."""

import contextlib
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import astuple, dataclass, field
from typing import Literal

Overhead = Literal["importing", "rewriting", "storing", "comparing"]


@dataclass(frozen=True)
class Seconds:
    """A stretch of this run, and how long it would be with the cache in each other state."""

    measured: float = 0.0
    uncached: float = 0.0
    # In a run that starts with an empty cache, and in the run after that one.
    first: float = 0.0
    second: float = 0.0

    @staticmethod
    def of(seconds: float) -> "Seconds":
        """A stretch that the cache has no part in."""
        return Seconds(seconds, seconds, seconds, seconds)

    def __add__(self, other: "Seconds") -> "Seconds":
        return Seconds(*(a + b for a, b in zip(astuple(self), astuple(other))))

    def __sub__(self, other: "Seconds") -> "Seconds":
        return Seconds(*(a - b for a, b in zip(astuple(self), astuple(other))))


@dataclass(eq=False)
class Ledger:
    overhead: defaultdict[Overhead, float] = field(default_factory=lambda: defaultdict(float))
    # The compiling that was saved by entries of earlier runs, and by entries of this run.
    saved_by_earlier_runs: float = 0.0
    saved_by_this_run: float = 0.0
    # The compiling that this run's new entries will save the next run.
    saved_for_later: float = 0.0
    # Under `--compare`: the time that only the comparison took.
    comparing: Seconds = field(default_factory=Seconds)
    # Under `--compare`: how much longer JAX's own random functions would have taken to compile.
    saved_on_samplers: float = 0.0
    # The threads that are inside `adding`, so that a block within a block counts once.
    _adding: set[int] = field(default_factory=set)

    def now(self) -> Seconds:
        now, storing = time.perf_counter(), self.overhead["storing"]
        first = now + self.saved_by_earlier_runs
        uncached = first + self.saved_by_this_run - storing
        return Seconds(now, uncached, first, now - self.saved_for_later - storing)

    @contextlib.contextmanager
    def adding(self, kind: Overhead) -> Iterator[None]:
        thread, start = threading.get_ident(), time.perf_counter()
        is_outermost = thread not in self._adding
        self._adding.add(thread)
        try:
            yield
        finally:
            if is_outermost:
                self._adding.discard(thread)
                self.overhead[kind] += time.perf_counter() - start

    @contextlib.contextmanager
    def for_the_comparison(self) -> Iterator[None]:
        start, before = self.now(), self.comparing
        with self.adding("comparing"):
            yield
        self.comparing = before + (self.now() - start)
