"""The race: programs take turns, in rounds, until their speed-ups are clear.

Its inputs are made up (`made_up.py`), or are a function's own: those of its first calls, or those
that are given to `compare`.
"""

import statistics
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxfuse._base import ratios, timing
from jaxfuse._base.options import Options
from jaxfuse._engine import memory_check
from jaxfuse._engine.memory_check import Sizes

# A race has enough rounds before it counts as clear, if it has the time.
ENOUGH_ROUNDS, MOST_ROUNDS = 5, 40
# A speed-up is clear once its confidence interval reaches no further than this share of it.
CLEAR = 0.03
# To beat the favourite, a program must surely be faster, and probably by this much.
BEYOND_NOISE = 1.02
# Each program's seconds, round by round. The first program is the favourite.
Times = Mapping[str, Sequence[float]]
# For each program, its rewrites and whatever was measured.
Evidence = dict[str, dict[str, Any]]


def representatives(rewrites: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """For each program, the first that has the same rewrites, and so stands for it."""
    first: dict[tuple[str, ...], str] = {}
    return {name: first.setdefault(tuple(own), name) for name, own in rewrites.items()}


def is_over(times: Times, is_late: bool) -> bool:
    """After a whole round."""
    rounds = min(map(len, times.values()))
    if rounds >= MOST_ROUNDS or (is_late and rounds >= ratios.LEAST_ROUNDS):
        return True
    standings = _standings(times).values() if rounds >= ENOUGH_ROUNDS else None
    return standings is not None and all(x.high <= (1 + CLEAR) * x.middle for x in standings)


def leader(times: Times) -> str:
    rivals = _standings(times)
    ahead = [name for name, x in rivals.items() if x.low > 1 and x.middle > BEYOND_NOISE]
    return max(ahead, key=lambda name: rivals[name].middle, default=next(iter(times)))


def _standings(times: Times) -> dict[str, ratios.Standing]:
    favourite, *others = times
    return {name: ratios.standing(times[favourite], times[name]) for name in others}


def run(
    calls: Mapping[str, timing.Call],
    clock: timing.Clock,
    deadline: float,
    agree: Callable[[Any], Any] = lambda value: value,
) -> Times:
    """A whole race, of programs that may be called as often as it needs."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for seconds in clock.rounds(list(calls.values()), agree):
        for own, each in zip(times.values(), seconds):
            own.append(each)
        if is_over(times, agree(clock.now() > deadline)):
            break
    return times


def passes_the_bound(own: Sizes | None, plain: Sizes | None, options: Options) -> bool:
    """Whether a program has too much temporary memory to take part."""
    return bool(
        own and plain and memory_check.over_the_bound(plain.temporary, own.temporary, options)
    )


def evidence_of(rewrites: Mapping[str, Sequence[str]]) -> Evidence:
    return {name: {"rewrites": Counter(own)} for name, own in rewrites.items()}


def noted(evidence: Evidence, times: Times, original: str) -> str:
    """Add the times to the evidence, and give the speed-ups in words."""
    for name, own in times.items():
        speedup, seconds = list(ratios.standing(times[original], own)), statistics.median(own)
        evidence[name] |= {"seconds": seconds, "speedup": speedup, "rounds": len(own)}
    others = (name for name in times if name != original)
    return ", ".join(f"{name} {evidence[name]['speedup'][1]:.2f}x" for name in others)
