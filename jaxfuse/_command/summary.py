"""The verdict on a whole program, in words."""

import dataclasses
import time
from collections import Counter
from collections.abc import Iterator, Sequence

from jaxfuse._base import display
from jaxfuse._base.steps import Step, Watch
from jaxfuse._command import verdict

MOST_SHOWN, MOST_OPERATIONS, MOST_KINDS = 8, 5, 4
# Remarks are for steps that have this share of all steps' time.
LEAST_SHARE = 0.1


class Summary:
    """What `enable` has seen. It prints as a table and a verdict, and shows in a notebook."""

    def __init__(self, watch: Watch) -> None:
        steps = _ranked(watch.steps)
        changed = sum(bool(verdict.rewrites(verdict.report_of(step))) for step in steps)
        self._steps = steps[:MOST_SHOWN]
        self._opening = _opening(changed, len(steps))
        self._table = _table(steps, has_gains=watch.compares and changed > 0)
        self._closing = [*_remarks(steps), _on_the_allocator(watch, steps)] if steps else []
        self._closing += _on_the_run(watch, steps, changed)

    def details(self) -> str:
        """The [report](reports.md) of each step in the table."""
        reports = ((step.name, verdict.report_of(step)) for step in self._steps)
        return "\n\n".join(f"== {display.printable(name)} ==\n{x}" for name, x in reports if x)

    def __repr__(self) -> str:
        table = [display.text_table(*self._table)] if self._steps else []
        return "\n\n".join([self._opening, *table, *map(display.paragraph, self._closing)])

    def _repr_html_(self) -> str:
        table = display.html_table(*self._table) if self._steps else ""
        first, rest = map(display.html_paragraphs, ([self._opening], self._closing))
        return f'<div class="tex2jax_ignore mathjax_ignore">{first}{table}{rest}</div>'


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
    return sorted(steps, key=lambda step: -step.seconds)


def _opening(changed: int, count: int) -> str:
    if not count:
        return "jaxfuse saw no step: no function from jax.jit was called."
    return (
        f"jaxfuse rewrote {changed} of {count} steps{'' if changed else ', so no rewrite gains'}."
    )


def _table(steps: Sequence[Step], has_gains: bool) -> tuple[list[str], list[list[str]]]:
    header = ["step", "calls", "time in all", "what was rewritten"]
    header += ["measured speed-up", "added compilation", "paid back"] * has_gains
    rows = [[*_cells(step), *_gain_cells(step)][: len(header)] for step in steps[:MOST_SHOWN]]
    if rest := steps[MOST_SHOWN:]:
        calls, seconds = sum(step.calls for step in rest), sum(step.seconds for step in rest)
        cells = [f"{len(rest)} others", str(calls), display.duration(seconds)]
        rows.append(cells + [""] * (len(header) - len(cells)))
    return header, rows


def _cells(step: Step) -> list[str]:
    kinds = verdict.rewrites(verdict.report_of(step)).most_common()
    lines = [f"{words} ({count})" for words, count in kinds[:MOST_KINDS]]
    words = "\n".join(lines + ["and more"] * (len(kinds) > MOST_KINDS)) or "nothing"
    if not step.calls:
        return [step.name, "not seen", "", words]
    about = "about " * (step.calls > len(step.timed))
    return [step.name, str(step.calls), about + display.duration(step.seconds), words]


def _gain_cells(step: Step) -> list[str]:
    if (gain := verdict.gain(step)) is None:
        is_cut_short = step.calls and verdict.rewrites(verdict.report_of(step)) and not step.remarks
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


def _on_the_allocator(watch: Watch, steps: Sequence[Step]) -> str:
    if watch.shares_one_arena and not watch.has_set_allocator:
        return (
            "No step was seen to lose time to page faults, so the allocator keeps no memory. Its"
            " threads still share one arena, which may cost a little: --no-allocator, or"
            " enable(allocator=False), avoids that."
        )
    if not watch.has_set_allocator:
        cause = watch.allocator_obstacle or "no step was seen to lose time to page faults"
        return f"The allocator was left as it is, since {cause}."
    words = ["glibc's allocator was set to keep freed memory, which saves page faults."]
    for step in steps:
        if not verdict.gain(step) and (ratio := verdict.allocator_gain(step)):
            words.append(f"Apart from any rewrite, that made {step.name} {ratio:.2f}x as fast.")
    return " ".join(words)


def _on_the_run(watch: Watch, steps: Sequence[Step], changed: int) -> Iterator[str]:
    running, preparing = (sum(getattr(x, k) for x in steps) for k in ("seconds", "preparing"))
    if not running:
        return
    whole = max((watch.ended or time.perf_counter()) - watch.began, running + preparing)
    yield (
        f"Of {display.duration(whole)}, about {running / whole:.0%} went to running these steps,"
        f" {preparing / whole:.0%} to tracing and compiling them, and"
        f" {1 - (running + preparing) / whole:.0%} to everything else."
    )
    if not watch.compares:
        wish = "to measure the speed-up" if changed else "to see which operations take the time"
        yield f"Use --compare, or enable(compare=True), {wish}."
    elif changed:
        yield _on_the_rewrites(steps)


def _on_the_rewrites(steps: Sequence[Step]) -> str:
    gains = {step: gain for step in steps if (gain := verdict.gain(step))}
    if not gains:
        return (
            "Verdict: none, since no rewritten step could be timed. That takes about 20 calls."
            " jaxfuse.compare(step, *args) times a step that is called less often."
        )
    clear = {step: gain for step, gain in gains.items() if gain.is_clear}
    if not clear:
        return "Verdict: the rewrites give this program no clear gain."
    saved = sum(step.calls * gain.saved for step, gain in clear.items())
    added = sum(gain.added for gain in gains.values())
    after = sum(_without_its_race(step, clear.get(step)) for step in steps)
    cost = f"adds {display.duration(added)} of compilation" if added > 0 else "adds no compilation"
    ours, both = 1 + saved / after, ""
    if any(map(verdict.allocator_gain, steps)):
        before = sum(_as_under_python(step, clear.get(step)) for step in steps)
        both = f" With the allocator, they are {before / after:.2f}x as fast as under plain JAX."
    return (
        f"Verdict: the rewrites make these steps {ours:.2f}x as fast, which saves"
        f" {display.duration(saved)} in this many calls, and {cost}.{both}"
    )


def _as_under_python(step: Step, gain: verdict.Gain | None) -> float:
    plain = _without_its_race(step, gain) * (gain.speedup.middle if gain else 1)
    return plain * (verdict.allocator_gain(step) or 1)


def _without_its_race(step: Step, gain: verdict.Gain | None) -> float:
    return step.calls * gain.seconds if gain else step.seconds
