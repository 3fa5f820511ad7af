"""What `enable` remembers of a program's steps: none of its arrays or objects."""

import enum
import statistics
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from jaxfuse._base import allocator
from jaxfuse._base.ledger import Ledger, Seconds
from jaxfuse._base.reports.report import Report

# The programs of a race. The bold one has every rewrite that is estimated to gain.
ESTIMATED, WRITTEN, BOLD = "estimated", "as written", "bold"


class Check(enum.Enum):
    """How a rewritten step's results compared with the plain one's. The worst is last."""

    SAME = ""
    AMPLIFIED = (
        "Its results differ from plain JAX's, but no more than those change when its inputs are"
        " moved in their last digits. It amplifies rounding, as a sampler or a chaotic system does."
    )
    UNCLEAR = (
        "Its results DIFFER from plain JAX's, so it goes on as written. A sampler, a chaotic system"
        " or a result that cancels amplifies rounding, and this may be why. If it is none of those,"
        " a rewrite is wrong. Please report that."
    )
    WRONG = (
        "Its results DIFFER from plain JAX's beyond rounding, so it goes on as written. A rewrite"
        " is WRONG. Please report that, and use --without to leave it out."
    )

    @property
    def differs(self) -> bool:
        """Whether that is by more than can be put down to rounding."""
        return self in (Check.UNCLEAR, Check.WRONG)


@dataclass(eq=False)
class Step:
    """A jitted function, for one set of shapes. Its dicts have a key for each of its programs."""

    name: str
    calls: int = 0
    # The program that runs, outside a race.
    winner: str = ESTIMATED
    reports: dict[str, Report] = field(default_factory=dict)
    # Seconds: of each program's lowering and compiling with no cache, and of the analysis in that.
    compiling: dict[str, float] = field(default_factory=dict)
    rewriting: float = 0.0
    # How often plain JAX would have compiled this loop again, for a body that is a new closure.
    shared: int = 0
    # The seconds of each program's first call, when their results were checked.
    first_call: dict[str, float] = field(default_factory=dict)
    # Seconds of every call that was timed.
    timed: list[float] = field(default_factory=list)
    # The seconds of each program's calls while they took turns, round by round.
    times: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    # The seconds of the plainest program's calls, before the allocator was set.
    unkept: list[float] = field(default_factory=list)
    # Whether its last timed call mapped much memory afresh.
    faults: bool = False
    # The shares of its time, by operation.
    profile: dict[str, float] = field(default_factory=dict)
    # How its results compared with plain JAX's, or else why they were not compared.
    check: Check | None = None
    unchecked: str = ""
    # Why a program did not race.
    remarks: list[str] = field(default_factory=list)

    @property
    def differs(self) -> bool:
        return self.check is not None and self.check.differs

    @property
    def seconds(self) -> float:
        """The time in all calls. Those that were not timed count as the winner's mean."""
        typical = statistics.fmean(self.times.get(self.winner) or self.timed or [0])
        return sum(self.timed) + max(0, self.calls - len(self.timed)) * typical


class Shelf(Protocol):
    """Where rewritten programs are kept between runs."""

    def is_open(self) -> bool: ...

    def recall(self, key: str) -> bytes | None: ...

    def keep(self, key: str, content: bytes, took: Seconds) -> None: ...


@dataclass
class CacheUse:
    """What one `enable` did with the compilation cache."""

    shelf: Shelf | None = None
    folder: Path | None = None
    # The programs that came from earlier runs, and those that were added.
    loaded: int = 0
    stored: int = 0
    # Why it is not used at all, and why nothing more is added to it.
    why_off: str = ""
    why_full: str = ""


@dataclass(eq=False)
class Watch:
    """One `enable`."""

    compares: bool
    wants_allocator: bool
    # Why the allocator is left alone although it is wanted, if it is.
    allocator_obstacle: str | None = None
    # The count that `--calls` gives, and what to do at the call after it.
    most_calls: int | None = None
    end: Callable[[], None] = lambda: None
    steps: list[Step] = field(default_factory=list)
    has_set_allocator: bool = False
    cache: CacheUse = field(default_factory=CacheUse)
    ledger: Ledger = field(default_factory=Ledger)
    # How many of JAX's own random functions were unrolled.
    samplers: int = 0
    # Under the command: a guess at how long Python will take to exit.
    exiting: float = 0.0
    began: Seconds = field(default_factory=Ledger().now)
    ended: Seconds | None = None
    usage_before: allocator.Usage = field(default_factory=allocator.usage)
    usage_after: allocator.Usage | None = None

    @property
    def seconds(self) -> Seconds:
        return (self.ended or self.ledger.now()) - self.began

    @property
    def may_set_allocator(self) -> bool:
        is_too_late = self.has_set_allocator or self.ended
        return self.wants_allocator and not (self.allocator_obstacle or is_too_late)

    def stop(self) -> None:
        if not self.ended:
            self.ended, self.usage_after = self.ledger.now(), allocator.usage()
            allocator.stop_keeping()

    def set_allocator(self) -> None:
        if self.may_set_allocator:
            self.has_set_allocator = True
            allocator.keep()
