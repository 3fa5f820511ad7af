"""What the command says when its script has ended."""

import sys
from collections import Counter
from collections.abc import Sequence

from jaxfuse._base import display, failure
from jaxfuse._base.report import Report
from jaxfuse._command.everywhere import Step
from jaxfuse._engine import trial
from jaxfuse._engine.optimise import optimise, report_on
from jaxfuse._engine.program import Program
from jaxfuse._transform.capture import Captured
from jaxfuse._transform.comparison import timed

MOST_SHOWN = 8


def show(steps: Sequence[Step], explains: bool, compares: bool) -> None:
    sys.stdout.flush()
    with failure.survivable(steps[0].options):
        reports = [(step, _report(step)) for step in steps]
        reports.sort(key=lambda pair: -pair[1].seconds)
        changed = sum(any(group.merged for group in report.groups) for _, report in reports)
        _say(f"jaxfuse rewrote {changed} of {len(steps)} compiled steps with dots or convolutions.")
        shown = reports[:MOST_SHOWN]
        header, rows = ["step", "rewrites", "expected"], [_cells(*pair) for pair in shown]
        comparisons = [_comparison(step) for step, _ in shown if compares]
        header += ["measured"] * compares
        for row, (speedup, _) in zip(rows, comparisons):
            row.append(speedup)
        if left_out := len(reports) - len(shown):
            rows.append([f"{left_out} smaller ones", *[""] * (len(header) - 1)])
        _say(display.text_table(header, rows))
        for index, (step, report) in enumerate(shown if explains or compares else ()):
            _say(f"== {display.printable(step.name)} ==")
            if explains:
                _say(str(report))
            if compares:
                _say(comparisons[index][1])
        if not compares:
            _say("Add --compare to time each step against plain JAX, or --explain for the reasons.")


def _say(text: str) -> None:
    print(f"\n{text}", file=sys.stderr, flush=True)


def _report(step: Step) -> Report:
    outcome = optimise(step.program, step.options, step.setting, explaining=True)
    return report_on(step.program, outcome)


def _cells(step: Step, report: Report) -> list[str]:
    made = Counter(group.rule for group in report.groups if group.merged)
    rewrites = ", ".join(f"{count} {rule}" for rule, count in made.most_common())
    return [step.name, rewrites or "none", f"{report.estimate:.1f}x"]


def _comparison(step: Step) -> tuple[str, str]:
    """The speed-up, and the details. The script's own arrays are gone by now, or were donated."""
    if obstacle := trial.obstacle(step.program, step.options, step.setting):
        return "", f"It cannot be timed, since {obstacle}."
    source = trial.sure_to_end(step.program.source, has_given_inputs=False)
    with trial.unnoticed():
        inputs = trial.inputs_for(source, step.setting, {})
        result = timed(Captured(Program(source, step.program.paths), step.options, inputs, 0))
    return f"{result.speedup:.2f}x", f"Timed on made-up inputs.\n{result}"
