"""Choose the program to run: by platform, by buckets, by measurement, or by the policy alone."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jaxfuse._base import compat, display, failure
from jaxfuse._base.compat import Jaxpr
from jaxfuse._base.options import Options, disabled
from jaxfuse._base.report import Group, Report
from jaxfuse._cost.planner import Planner
from jaxfuse._engine import dispatch, memory_check, trial, tuning
from jaxfuse._engine.program import Outcome, Program
from jaxfuse._engine.rewrite import Setting, rewrite
from jaxfuse._graph.load import is_unpacking
from jaxfuse._graph.primitives import is_contraction


def obstacle(source: Jaxpr) -> str | None:
    """Why our primitive cannot stand in for a program at all."""
    if jax.config.values.get("jax_partitioning"):
        return "jax_partitioning is on, and needs a rule for every operation"
    if compat.has_high_types(source):
        return "it takes or returns a type that JAX has yet to lower"
    return None


def optimise(
    program: Program,
    options: Options,
    setting: Setting,
    explaining: bool = False,
    may_run: bool = True,
) -> Outcome:
    """While `explaining`, it records its reasons."""
    if reason := _reason_to_leave(program):
        return Outcome(program.source, notes=[f"{reason}: it runs as written."])
    with failure.survivable(options):
        if options.platform or len(setting.platforms) == 1:
            return _for_one_platform(program, options, setting, explaining, may_run)
        return _for_each_platform(program, options, setting)
    return Outcome(program.source, notes=[failure.note(options)])


def _undone(program: Program, groups: Sequence[Group], reason: str, notes: list[str]) -> Outcome:
    changes: dict[str, Any] = {"merged": False, "reason": reason, "saving": 0.0}
    kept = [dataclasses.replace(group, **changes) if group.merged else group for group in groups]
    return Outcome(program.source, kept, notes)


def report_on(program: Program, outcome: Outcome) -> Report:
    before = after = compat.count_eqns(program.source, is_contraction)
    if outcome.jaxpr is not program.source:
        after = compat.count_eqns(outcome.jaxpr, is_contraction)
    return Report(before, after, tuple(outcome.groups), tuple(outcome.notes), (), outcome.seconds)


def _reason_to_leave(program: Program) -> str | None:
    if disabled():
        return "JAXFUSE_DISABLE is set"
    for axis, size in program.bucketed:
        if not jax.export.is_symbolic_dim(size) and axis.range_of(size) is None:
            return f"Axis {axis.axis} of {axis.argument} has size {size}, outside every range"
    reason = obstacle(program.source)
    return reason and f"Nothing can be merged, since {reason}"


def _for_one_platform(
    program: Program,
    options: Options,
    setting: Setting,
    explaining: bool = False,
    may_run: bool = True,
) -> Outcome:
    answers, notes = {}, []
    if options.policy == "measure":
        answers, note = tuning.answers_for(program, options, setting, may_run)
        notes.append(note)

    def planned(assumes_the_worst: bool) -> tuple[Outcome, bool]:
        """With whether its memory is in doubt."""
        plans = []
        for sizes in dispatch.guesses(program):
            planner = Planner(options, setting.platforms[0], sizes, answers, explaining)
            planner.assumes_the_worst = assumes_the_worst
            plans.append((planner, rewrite(program.source, setting, planner)))
        groups = [group for planner, _ in plans for group in planner.groups]
        if not answers and not options.forced and _gains_little(program, setting, plans[0][0]):
            reason = "The whole call would gain too little to be sure."
            return _undone(program, groups, reason, notes), False
        seconds = sum(planner.seconds(jaxpr) for planner, jaxpr in plans if explaining)
        is_in_doubt = not options.forced and any(planner.doubts_memory for planner, _ in plans)
        jaxpr = dispatch.choose_when_run(program, plans)
        return Outcome(jaxpr, groups, notes, seconds), is_in_doubt

    # An array of a symbolic size is never known to be small.
    is_symbolic = _is_symbolic(program) and not options.forced
    outcome, is_in_doubt = planned(assumes_the_worst=is_symbolic)
    if not is_in_doubt:
        return outcome
    if cause := trial.compiling_obstacle(program, options, setting):
        notes.append(
            f"The compiler cannot be asked about its memory, since {cause}. So it has no"
            " rewrite that could pass the bound."
        )
        if not is_symbolic:
            outcome, is_in_doubt = planned(assumes_the_worst=True)
        reason = "Together with the other rewrites, it could need too much memory."
        return _undone(program, outcome.groups, reason, notes) if is_in_doubt else outcome
    if not (excess := memory_check.excess(program.source, outcome.jaxpr, options, setting)):
        return outcome
    note = (
        f"By the compiler's count, the rewrites would be {display.size(excess)} over the bound"
        " on memory: it runs as written. With `rules=`, you can leave some of them out."
    )
    reason = "Together with the other rewrites, it needs too much memory."
    return _undone(program, outcome.groups, reason, [note])


def _is_symbolic(program: Program) -> bool:
    dims = (dim for var in program.source.invars for dim in var.aval.shape)
    return any(map(jax.export.is_symbolic_dim, dims))


def _gains_little(program: Program, setting: Setting, planner: Planner) -> bool:
    """A symbolic size may be any size, and packed weights are slower if they are taken apart."""
    if not planner.gains_little or setting.devices > 1:
        return False
    return not _is_symbolic(program) and not compat.contains(program.source, is_unpacking)


def _for_each_platform(program: Program, options: Options, setting: Setting) -> Outcome:
    """An export may be for several platforms, and each runs what was decided for it."""
    jaxprs = {
        name: _for_one_platform(
            program, options, dataclasses.replace(setting, platforms=(name,))
        ).jaxpr
        for name in dict.fromkeys(setting.platforms)
    }
    if len(set(map(str, jaxprs.values()))) == 1:
        return Outcome(jaxprs[setting.platforms[0]])
    branches = {name: functools.partial(compat.evaluate, jaxpr) for name, jaxpr in jaxprs.items()}
    # A GPU goes by its maker's name here.
    default = branches.pop("gpu" if "gpu" in branches else setting.platforms[0])

    def switch(*args: Any) -> Any:
        return lax.platform_dependent(*args, default=default, **branches)

    return Outcome(compat.trace_closed(switch, [var.aval for var in program.source.invars]))
