"""What `enable` remembers of a program's steps: none of its arrays or objects."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from jaxfuse._base import allocator
from jaxfuse._base.report import Report

# The programs of a race. The bold one has every trade that is estimated to gain.
ESTIMATED, WRITTEN, BOLD = "estimated", "as written", "bold"


@dataclass(eq=False)
class Step:
    """A jitted function, for one set of shapes. Its dicts are by program."""

    name: str
    calls: int = 0
    # The program that runs, outside a race.
    winner: str = ESTIMATED
    reports: dict[str, Report] = field(default_factory=dict)
    # Seconds: of all tracing and compiling, and of each program's lowering and compiling.
    preparing: float = 0.0
    compiling: dict[str, float] = field(default_factory=dict)
    # Seconds of every call that was timed.
    timed: list[float] = field(default_factory=list)
    # Those that were taken in turns, round by round.
    times: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    # Those of the plainest program, before the allocator was set.
    unkept: list[float] = field(default_factory=list)
    # Whether its last timed call mapped much memory afresh.
    faults: bool = False
    # The shares of its time, by operation.
    profile: dict[str, float] = field(default_factory=dict)
    # Why a program did not race.
    remarks: list[str] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        """In all its calls. Those that were not timed count as the winner's mean."""
        typical = statistics.fmean(self.times.get(self.winner) or self.timed or [0])
        return sum(self.timed) + max(0, self.calls - len(self.timed)) * typical


@dataclass(eq=False)
class Watch:
    """One `enable`."""

    compares: bool
    # Why the allocator is left alone, if it is.
    allocator_obstacle: str | None
    # With `--calls`: how many, and what to do at the next.
    most_calls: int | None = None
    end: Callable[[], None] = lambda: None
    steps: list[Step] = field(default_factory=list)
    shares_one_arena: bool = False
    has_set_allocator: bool = False
    began: float = field(default_factory=time.perf_counter)
    ended: float | None = None

    @property
    def may_set_allocator(self) -> bool:
        return not (self.allocator_obstacle or self.has_set_allocator or self.ended)

    def runs_on(self, platform: str, is_timed: bool = False) -> None:
        """A step that `is_timed` sets the allocator itself, once it has been timed without."""
        if platform != "cpu" and self.may_set_allocator:
            self.allocator_obstacle = "the program runs on an accelerator"
        if not is_timed:
            self.set_allocator()

    def set_allocator(self) -> None:
        if self.may_set_allocator:
            self.has_set_allocator = True
            allocator.keep()
