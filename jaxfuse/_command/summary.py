"""What the command says when its script has ended."""

from collections import Counter
from collections.abc import Iterator, Sequence

from jaxfuse._base import display, failure, report_text
from jaxfuse._command.steps import Step
from jaxfuse._engine import trial
from jaxfuse._engine.program import Program
from jaxfuse._transform.capture import Captured
from jaxfuse._transform.comparison import timed

MOST_SHOWN = 8


def paragraphs(steps: Sequence[Step], explains: bool, compares: bool) -> Iterator[str]:
    changed = sum(any(group.merged for group in step.report.groups) for step in steps)
    yield f"jaxfuse rewrote {changed} of {len(steps)} compiled steps with dots or convolutions."
    shown = sorted(steps, key=lambda step: -step.report.seconds)[:MOST_SHOWN]
    header, rows = ["step", "rewrites", "expected"], list(map(_cells, shown))
    comparisons = [_comparison(step) for step in shown if compares]
    header += ["measured"] * compares
    for row, (speedup, _) in zip(rows, comparisons):
        row.append(speedup)
    if left_out := len(steps) - len(shown):
        rows.append([f"{left_out} smaller ones", *[""] * (len(header) - 1)])
    yield display.text_table(header, rows)
    for index, step in enumerate(shown if explains or compares else ()):
        yield f"== {display.printable(step.name)} =="
        if explains:
            yield str(step.report)
        if compares:
            yield comparisons[index][1]
    if not compares:
        yield "Add --compare to time each step against plain JAX, or --explain for the reasons."


def _cells(step: Step) -> list[str]:
    made = Counter(group.rule for group in step.report.groups if group.merged)
    rewrites = ", ".join(f"{count} {rule}" for rule, count in made.most_common())
    return [step.name, rewrites or "none", report_text.expected(step.report)]


def _comparison(step: Step) -> tuple[str, str]:
    """The speed-up, and the details. The script's own arrays are gone by now, or were donated."""
    if step.program is None:
        return "", f"It cannot be timed, since {step.obstacle}."
    with failure.survivable(step.options), trial.unnoticed():
        source = trial.sure_to_end(step.program.source, has_given_inputs=False)
        inputs = trial.inputs_for(source, step.setting, {})
        result = timed(Captured(Program(source, step.program.paths), step.options, inputs, 0))
        return f"{result.speedup:.2f}x", f"Timed on made-up inputs.\n{result}"
    return "", f"It cannot be timed: {failure.note(step.options)}"
