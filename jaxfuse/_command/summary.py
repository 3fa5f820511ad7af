"""The summary of a whole run, in words."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from jaxfuse._base import allocator
from jaxfuse._base.reports import display
from jaxfuse._base.reports.report import FailureNote
from jaxfuse._base.reports.tables import Table
from jaxfuse._base.steps import Check, Step, Watch
from jaxfuse._command import verdict, whole_run

MOST_SHOWN, MOST_OPERATIONS, MOST_KINDS = 8, 5, 4
# Remarks are for steps that have this share of all steps' time.
LEAST_SHARE = 0.1
# The allocator is recommended once a run has mapped its peak afresh this often, and has spent this
# share of its time in the kernel.
MANY_MAPPINGS, MUCH_KERNEL_TIME = 4, 0.1
_OVERHEADS = "importing", "rewriting", "storing"


class Summary:
    """What `enable` has seen, as sentences and tables. Print it, or show it in a notebook."""

    def __init__(self, watch: Watch, sees_calls: bool) -> None:
        steps = _ranked(watch.steps)
        changed = sum(bool(verdict.rewrites(step)) for step in steps)
        self._steps = steps[:MOST_SHOWN]
        blocks: list[str | Table] = [*_verdict(watch, steps)] if watch.compares else []
        blocks.append(_opening(changed, len(steps), sees_calls) + _on_samplers(watch))
        if steps and sees_calls:
            blocks += _table(steps, has_gains=watch.compares and changed > 0), *_remarks(steps)
        elif steps:
            blocks.append(_table_of_rewrites(steps))
        blocks += *_failures(steps), *_on_the_allocator(watch, steps)
        if watch.compares:
            blocks += *_on_untimed_steps(steps), *_on_the_results(steps), *_on_the_cache(watch)
        else:
            blocks += *_on_the_cache(watch), _on_the_overhead(watch)
            blocks.append("Use --compare, or enable(compare=True), to measure the speed-up.")
        self._blocks = blocks

    def details(self) -> str:
        """The [report](reports.md) of each step in the table."""
        reports = ((step.name, verdict.report_of(step)) for step in self._steps)
        return "\n\n".join(f"== {display.printable(name)} ==\n{x}" for name, x in reports if x)

    def __repr__(self) -> str:
        return "\n\n".join(
            display.paragraph(x) if isinstance(x, str) else display.text_table(*x)
            for x in self._blocks
        )

    def _repr_html_(self) -> str:
        blocks = (
            display.html_paragraphs([x]) if isinstance(x, str) else display.html_table(*x)
            for x in self._blocks
        )
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(blocks)}</div>'


def _verdict(watch: Watch, steps: Sequence[Step]) -> Iterator[str | Table]:
    if any(step.check is Check.WRONG for step in steps):
        yield "Verdict: none, since the results differ."
        return
    found = whole_run.estimate(watch, steps)
    yield from whole_run.sentences(watch, found)
    if differing := [step.name for step in steps if step.differs]:
        yield f"Before you rely on that, see below why the results of {_listed(differing)} differ."
    yield whole_run.parts(watch, found)


def _on_samplers(watch: Watch) -> str:
    words = f" It also rewrote {watch.samplers} of JAX's random functions, called with no jit."
    return words * bool(watch.samplers)


def _ranked(noted: Sequence[Step]) -> list[Step]:
    """A step that was lowered before its first call was noted twice. Names are told apart."""
    noted, counts = list(noted), Counter[str]()
    ahead = {step.name: step for step in noted if not step.calls}
    steps = []
    for step in noted:
        if step.calls and not step.reports and step.name in ahead:
            lowered = ahead.pop(step.name)
            steps = [each for each in steps if each is not lowered]
            step = dataclasses.replace(step, reports=lowered.reports)
        if step.calls or step.reports:
            steps.append(step)
    for index, step in enumerate(steps):
        counts[step.name] += 1
        if counts[step.name] > 1:
            steps[index] = dataclasses.replace(step, name=f"{step.name} #{counts[step.name]}")
    return sorted(steps, key=lambda step: (-step.seconds, -verdict.rewrites(step).total()))


def _opening(changed: int, count: int, sees_calls: bool) -> str:
    if not count:
        which = "was called" if sees_calls else "had an operation that a rule looks at"
        return f"jaxfuse saw no step: no jitted function or loop {which}."
    return (
        f"jaxfuse rewrote {changed} of {count} steps{'' if changed else ', so no rewrite gains'}."
    )


def _table(steps: Sequence[Step], has_gains: bool) -> Table:
    header = ["step", "calls", "time in all", "what was rewritten"]
    header += ["measured speed-up", "added compilation", "paid back"] * has_gains
    rows = [[*_cells(step), *_gain_cells(step)][: len(header)] for step in steps[:MOST_SHOWN]]
    if rest := steps[MOST_SHOWN:]:
        calls, seconds = sum(step.calls for step in rest), sum(step.seconds for step in rest)
        cells = [f"{len(rest)} others", str(calls), display.duration(seconds)]
        rows.append(cells + [""] * (len(header) - len(cells)))
    return header, rows


def _table_of_rewrites(steps: Sequence[Step]) -> Table:
    rows = [[step.name, _rewrites_in_words(step)] for step in steps[:MOST_SHOWN]]
    if rest := steps[MOST_SHOWN:]:
        rows.append([f"{len(rest)} others", ""])
    return ["step", "what was rewritten"], rows


def _rewrites_in_words(step: Step) -> str:
    kinds = verdict.rewrites(step).most_common()
    lines = [f"{words} ({count})" for words, count in kinds[:MOST_KINDS]]
    return "\n".join(lines + ["and more"] * (len(kinds) > MOST_KINDS)) or "nothing"


def _cells(step: Step) -> list[str]:
    words = _rewrites_in_words(step)
    if not step.calls:
        return [step.name, "not seen", "", words]
    about = "about " * (step.calls > len(step.timed))
    return [step.name, str(step.calls), about + display.duration(step.seconds), words]


def _gain_cells(step: Step) -> list[str]:
    if step.differs:
        return ["results differ", "", ""]
    if (gain := verdict.gain(step)) is None:
        is_cut_short = step.calls and verdict.rewrites(step) and not step.remarks
        return ["too few calls" if is_cut_short else "", "", ""]
    low, middle, high = gain.speedup
    paid = f"at call {gain.paid_back}" if gain.is_clear else "never" if high < 1 else "unclear"
    added = display.duration(gain.added) if gain.added > 0 else "none"
    lines = [f"{middle:.2f}x", f"({max(low, 0):.2f} to {high:.2f})"]
    if ratio := verdict.allocator_gain(step):
        parts = f"allocator {ratio:.2f}x", f"rewrites {lines[0]}", lines[1]
        lines = [f"{ratio * middle:.2f}x in all:", *parts]
    return ["\n".join(lines), added, paid]


def _remarks(steps: Sequence[Step]) -> Iterator[str]:
    total = sum(step.seconds for step in steps)
    for step in steps[:MOST_SHOWN]:
        remarks, gain = list(step.remarks), verdict.gain(step)
        if gain and step.winner == verdict.plain(step):
            remarks.append("It went on as written, which is no slower.")
        if step.profile and not (gain and gain.is_clear) and step.seconds >= LEAST_SHARE * total:
            shares = list(step.profile.items())[:MOST_OPERATIONS]
            words = ", ".join(f"{name} {share:.0%}" for name, share in shares if share >= 0.01)
            remarks.append(f"Its time goes to {words}.")
        if remarks:
            yield f"{step.name}: {' '.join(remarks)}"
    if any(not step.calls for step in steps[:MOST_SHOWN]):
        yield "Calls are not seen after .lower(), or under a bare grad, vmap or scan."


def _failures(steps: Sequence[Step]) -> Iterator[str]:
    for step in steps:
        notes = getattr(verdict.report_of(step), "notes", ())
        yield from (f"{step.name}: {x}" for x in notes if isinstance(x, FailureNote))


def _on_the_allocator(watch: Watch, steps: Sequence[Step]) -> Iterator[str]:
    if not watch.wants_allocator:
        yield from _on_page_faults(watch)
    elif not watch.has_set_allocator:
        cause = watch.allocator_obstacle or "no step was seen to lose time to page faults"
        yield f"The allocator was left as it is, since {cause}."
    else:
        words = ["glibc's allocator was set to keep freed memory, which saves page faults."]
        for step in steps:
            if not verdict.gain(step) and (ratio := verdict.allocator_gain(step)):
                words.append(f"Apart from any rewrite, that made {step.name} {ratio:.2f}x as fast.")
        yield " ".join(words)


def _on_page_faults(watch: Watch) -> Iterator[str]:
    before, now = watch.usage_before, watch.usage_after or allocator.usage()
    mapped = now.faulted_bytes - before.faulted_bytes
    seconds = now.kernel_seconds - before.kernel_seconds
    is_much = mapped > MANY_MAPPINGS * allocator.peak_bytes()
    is_much &= seconds > MUCH_KERNEL_TIME * watch.seconds.measured
    if is_much and watch.steps and not allocator.obstacle():
        yield (
            f"This run mapped {display.size(mapped)} of memory afresh, and spent"
            f" {display.duration(seconds)} in the kernel, much of that on page faults."
            f" {allocator.OFFER}"
        )


def _on_the_results(steps: Sequence[Step]) -> Iterator[str]:
    """Whether the results agreed, in every rewritten step, with a row or without."""
    rewritten = [step for step in steps if verdict.rewrites(step)]
    if same := sum(step.check is Check.SAME for step in rewritten):
        yield (
            f"For {same} of {len(rewritten)} rewritten steps, the first call gave plain JAX's"
            " results, up to rounding."
        )
    unchecked = defaultdict[str, list[str]](list)
    for step in rewritten:
        if step.check is None:
            unchecked[step.unchecked or "its calls were not seen"].append(step.name)
    for cause, names in unchecked.items():
        yield f"{_listed(names)}: Results were not compared, since {cause}."
    differing = (step for step in rewritten if step.check not in (None, Check.SAME))
    yield from (f"{step.name}: {step.check.value}" for step in differing if step.check)


def _on_untimed_steps(steps: Sequence[Step]) -> Iterator[str]:
    untimed = [
        step.name
        for step in steps
        if verdict.rewrites(step) and not (verdict.gain(step) or verdict.rough_gain(step))
    ]
    if untimed:
        yield (
            f"The verdict counts no gain or loss in the calls of {_listed(untimed)}, which could"
            " not be timed. jaxfuse.compare(step, *args) times any step."
        )


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - MOST_SHOWN} others" * (len(names) > MOST_SHOWN)
    return ", ".join(names[:MOST_SHOWN]) + more


def _on_the_cache(watch: Watch) -> Iterator[str]:
    use, ledger = watch.cache, watch.ledger
    if use.why_off:
        yield f"jaxfuse's cache of compiled programs is off, since {use.why_off}."
    elif use.folder:
        saved = max(0, ledger.saved_by_earlier_runs + ledger.saved_by_this_run)
        words = [
            f"Compiled programs are kept in {use.folder}.",
            f"This run loaded {use.loaded} and stored {use.stored}.",
        ]
        if saved:
            words.append(f"By their recorded times, that saved {display.duration(saved)}.")
        if use.why_full:
            words.append(f"No more were stored, since {use.why_full}.")
        yield " ".join(words)


def _on_the_overhead(watch: Watch) -> str:
    importing, rewriting, storing = map(watch.ledger.overhead.__getitem__, _OVERHEADS)
    total, parts = importing + rewriting + storing, (importing, rewriting, storing)
    return (
        "jaxfuse's own work took {}: {} for its import, {} to analyse the steps, and {} for the"
        " cache. That leaves out any longer compiling of a rewritten step."
    ).format(*map(display.duration, (total, *parts)))
