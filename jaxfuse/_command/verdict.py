"""What the times of one step come to."""

import math
import statistics
from collections import Counter
from typing import NamedTuple

from jaxfuse._base import ratios
from jaxfuse._base.reports.report import Report
from jaxfuse._base.rules import WORDS
from jaxfuse._base.steps import ESTIMATED, WRITTEN, Step

# The ratio of two single calls may be off by this factor. That of shorter calls says nothing.
ONE_CALLS_NOISE, SHORTEST_SINGLE_CALL = 1.15, 0.01


class Gain(NamedTuple):
    """The speed-up of the rewritten program over the plain one."""

    speedup: ratios.Standing
    # Seconds: of a rewritten call, and added to the compilation.
    seconds: float
    added: float

    @property
    def saved(self) -> float:
        return self.seconds * (self.speedup.middle - 1)

    @property
    def is_clear(self) -> bool:
        return self.speedup.low > 1 and self.saved > 0

    @property
    def paid_back(self) -> int:
        return max(1, math.ceil(self.added / self.saved))


def rewritten(step: Step) -> str:
    """The rewritten program that won, or else the estimate's."""
    others = [name for name in step.reports if name != WRITTEN and _in_words(step.reports[name])]
    return step.winner if step.winner in others else next(iter(others), ESTIMATED)


def plain(step: Step) -> str:
    """The estimate's program stands for the written one if they are equal."""
    return WRITTEN if WRITTEN in step.times or rewritten(step) == ESTIMATED else ESTIMATED


def report_of(step: Step) -> Report | None:
    return step.reports.get(rewritten(step)) or step.reports.get(step.winner)


def rewrites(step: Step) -> Counter[str]:
    return _in_words(report_of(step))


def _in_words(report: Report | None) -> Counter[str]:
    groups = report.groups if report else ()
    return Counter(WORDS.get(group.rule, group.rule) for group in groups if group.merged)


def gain(step: Step) -> Gain | None:
    ours, theirs = rewritten(step), plain(step)
    rounds = list(zip(step.times.get(theirs, ()), step.times.get(ours, ())))
    if len(rounds) < ratios.LEAST_ROUNDS:
        return None
    before, after = zip(*rounds)
    added = added_compilation(step) or 0
    return Gain(ratios.standing(before, after), statistics.fmean(after), added)


def rough_gain(step: Step) -> Gain | None:
    """For a step with too few calls for a race, from the one call at which both programs ran."""
    ours, theirs = rewritten(step), plain(step)
    if ours == theirs or not step.first_call.keys() >= {ours, theirs}:
        return None
    before, after = step.first_call[theirs], step.first_call[ours]
    ratio = before / after if max(before, after) >= SHORTEST_SINGLE_CALL else 1
    speedup = ratios.Standing(ratio / ONE_CALLS_NOISE, ratio, ratio * ONE_CALLS_NOISE)
    # A first call is slow in either program, so later ones say more about their length.
    later = step.timed[1:] if step.winner == ours else []
    seconds = statistics.median(later or [after])
    return Gain(speedup, seconds, added_compilation(step) or 0)


def added_compilation(step: Step) -> float | None:
    """In seconds. None unless both programs were compiled."""
    ours, theirs = (step.compiling.get(name) for name in (rewritten(step), plain(step)))
    return None if ours is None or theirs is None else ours - theirs


def allocator_gain(step: Step) -> float | None:
    kept = step.times.get(plain(step)) or step.times.get(step.winner, ())
    if min(len(step.unkept), len(kept)) < ratios.LEAST_ROUNDS:
        return None
    return statistics.median(step.unkept) / statistics.median(kept)
