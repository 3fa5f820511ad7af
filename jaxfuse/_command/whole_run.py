"""How long a whole run takes with and without jaxfuse, from one run under `--compare`."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxfuse._base.reports.display import duration
from jaxfuse._base.reports.tables import Table
from jaxfuse._base.steps import ESTIMATED, WRITTEN, Step, Watch
from jaxfuse._command import verdict

# Two runs of one script differ by about this share.
NOISE = 0.05
# A run whose steps take less than this share of it says little about a longer one.
LEAST_RUNNING_SHARE = 0.01


class Estimate(NamedTuple):
    """In seconds."""

    plain: float
    # What a first run saves, by cause. A cost is negative.
    faster_steps: float
    compiling: float
    allocator: float
    cache: float
    overhead: float
    # What a second run saves besides.
    later: float
    # The time in the steps through jaxfuse, and how unsure the saving in them is.
    running: float
    doubt: float

    @property
    def saved(self) -> float:
        return self.faster_steps + self.compiling + self.allocator + self.cache + self.overhead


def estimate(watch: Watch, steps: Sequence[Step]) -> Estimate:
    ledger, whole = watch.ledger, watch.seconds - watch.ledger.comparing
    faster = allocator = running = doubt = 0.0
    compiling = ledger.saved_on_samplers
    for step in steps:
        own, before = step.seconds, step.seconds
        if timed := verdict.gain(step) or verdict.rough_gain(step):
            own = step.calls * timed.seconds
            before = own * timed.speedup.middle
            doubt += own * (timed.speedup.high - timed.speedup.middle)
        if (added := verdict.added_compilation(step)) is not None:
            compiling -= added - step.rewriting
        as_written = step.compiling.get(ESTIMATED, 0) - step.rewriting
        compiling += step.shared * step.compiling.get(WRITTEN, as_written)
        faster, running = faster + before - own, running + own
        allocator += before * ((verdict.allocator_gain(step) or 1) - 1)
    # What is left without the turns that the plain programs took.
    turns = sum(step.seconds for step in steps) - running
    first = max(whole.first - turns, running) + watch.exiting
    overhead = -ledger.overhead["importing"] - ledger.overhead["rewriting"]
    saved = faster, compiling, allocator, whole.uncached - whole.first, overhead
    later = min(whole.first - whole.second, first - running)
    return Estimate(max(first + sum(saved), running), *saved, later, running, doubt)


def sentences(watch: Watch, found: Estimate) -> Iterator[str]:
    ending = _ending(found, found.saved)
    second = f"a second run {_ending(found, found.saved + found.later)}"
    if watch.cache.why_off:
        second = "a second run would take as long, since jaxfuse's cache is off"
    yield (
        f"Verdict: against about {duration(found.plain)} under plain python, a first run through"
        f" jaxfuse {ending}, {second}, and {_in_a_longer_run(found)}."
    )
    yield (
        "Those are estimates. They come from what was measured in this run, less the time that the"
        " comparison itself took. A first run starts with an empty cache."
    )


def parts(watch: Watch, found: Estimate) -> Table:
    """A table of where the difference comes from."""
    rows = {
        "rewrites, in running the steps": found.faster_steps,
        "rewrites, in compiling": found.compiling,
        "allocator": found.allocator if watch.has_set_allocator else None,
        "cache, in a first run": None if watch.cache.why_off else found.cache,
        "cache, added in a second run": None if watch.cache.why_off else found.later,
        "importing jaxfuse and analysing the steps": found.overhead,
    }
    cells = [[name, _saves(seconds)] for name, seconds in rows.items() if seconds is not None]
    return ["part", "estimated effect"], cells


def _saves(seconds: float) -> str:
    verb = "saves" if seconds > 0 else "costs"
    return f"{verb} {abs(seconds):.2f} s" if round(seconds, 2) else "none"


def _ending(found: Estimate, saved: float) -> str:
    if abs(saved) <= NOISE * found.plain + found.doubt:
        return "would show no gain or loss beyond the noise"
    ratio = found.plain / (found.plain - saved)
    when = "sooner" if saved > 0 else "later"
    return f"would end about {duration(abs(saved))} {when} ({ratio:.2f}x)"


def _in_a_longer_run(found: Estimate) -> str:
    saved = found.faster_steps + found.allocator
    if found.running + max(0, saved) <= LEAST_RUNNING_SHARE * found.plain:
        return "the steps ran too briefly to tell what a longer run would gain"
    if abs(saved) <= NOISE * found.running + found.doubt:
        return "a longer run would gain no more, since the steps have no clear gain"
    ratio = 1 + saved / found.running
    change = "gain more" if saved > 0 else "lose"
    return f"a longer run would {change}, since the steps run about {ratio:.2f}x as fast"
