"""Choose the program to run: by platform, by buckets, by measurement, or by the policy alone."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn
from jax.extend.core.primitives import jit_p
from jaxfuse._base import compat, failure, platforms
from jaxfuse._base.compat import Jaxpr
from jaxfuse._base.options import Options, disabled
from jaxfuse._base.reports import display
from jaxfuse._base.reports.report import Report
from jaxfuse._base.steps import BOLD, ESTIMATED, WRITTEN
from jaxfuse._choose.compiling import CompileBudget
from jaxfuse._choose.planner import Planner
from jaxfuse._choose.sizes import Sizes
from jaxfuse._engine import dispatch, memory_check
from jaxfuse._engine.program import Outcome, Program
from jaxfuse._engine.racing import trial, verdicts
from jaxfuse._engine.racing.heat import Heat
from jaxfuse._engine.racing.made_up import Entrant
from jaxfuse._engine.racing.verdicts import Verdict
from jaxfuse._engine.rewrite import Setting, rewrite
from jaxfuse._graph.load import Loader
from jaxfuse._graph.mapping import with_each_eqn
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
    heat: Heat | None = None,
) -> Outcome:
    """While `explaining`, it records its reasons."""
    if reason := _reason_to_leave(program):
        return Outcome(program.source, notes=[f"{reason}: it runs as written."])
    with failure.survivable(options, inputs=program.used_inputs):
        if options.platform or len(setting.platforms) == 1:
            return _for_one_platform(program, options, setting, explaining, may_run, heat)
        return _for_each_platform(program, options, setting)
    return Outcome(program.source, notes=[failure.note(options.failures[-1])])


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
    heat: Heat | None = None,
) -> Outcome:
    # An array of a symbolic size is never known to be small.
    is_symbolic = _is_symbolic(program) and not options.forced

    @functools.cache
    def plan(is_bold: bool, assumes_the_worst: bool = is_symbolic) -> Outcome:
        manner = {"is_bold": is_bold, "assumes_the_worst": assumes_the_worst}
        return _planned(program, options, setting, explaining=explaining, **manner)

    def undone(outcome: Outcome, reason: str, *notes: str) -> Outcome:
        changes: dict[str, Any] = {"merged": False, "reason": reason, "saving": 0.0}
        kept = [dataclasses.replace(g, **changes) if g.merged else g for g in outcome.groups]
        written = _as_written(program, options)
        return Outcome(written, kept, [*outcome.notes, *notes], outcome.seconds)

    verdict = _verdict(program, options, setting, plan, may_run, heat)
    outcome, notes = plan(verdict.winner == BOLD), [verdict.note] * bool(verdict.note)
    outcome = outcome._replace(notes=notes)
    if verdict.winner == WRITTEN:
        return undone(outcome, "Autotuning did not confirm it: the program runs as written.")
    if verdict.fits or not outcome.is_memory_in_doubt:
        return outcome
    cause, written = trial.compiling_obstacle(program, setting), _as_written(program, options)
    excess = None if cause else memory_check.excess(written, outcome.jaxpr, options, setting)
    if excess is None:
        cause = cause or "this backend gives no figure"
        notes.append(
            f"The compiler cannot be asked about its memory, since {cause}. So every rewrite"
            " that could exceed the bound on memory is left out."
        )
        outcome = (outcome if is_symbolic else plan(False, True))._replace(notes=notes)
        reason = "Together with the other rewrites, it could need too much memory."
        return undone(outcome, reason) if outcome.is_memory_in_doubt else outcome
    if not excess:
        return outcome
    note = (
        f"By the compiler's figures, the rewrites would be {display.size(excess)} over the bound"
        " on memory: it runs as written. With `without=`, you can leave some of them out."
    )
    reason = "Together with the other rewrites, it needs too much memory."
    return undone(outcome, reason, note)


def _planned(program: Program, options: Options, setting: Setting, **manner: bool) -> Outcome:
    def within_the_budget(sizes: Sequence[Sizes]) -> tuple[Planner, Jaxpr]:
        platform = platforms.named(options.platform or setting.platforms[0])
        budget = CompileBudget(platform, program.source)
        planner = functools.partial(Planner, options, setting.platforms[0], sizes, budget, **manner)
        jaxpr = rewrite(program.source, setting, first := planner())
        if not budget.asks_for_a_second_pass(jaxpr):
            return first, jaxpr
        return (second := planner()), rewrite(program.source, setting, second)

    plans = list(map(within_the_budget, dispatch.guesses(program)))
    planners = [planner for planner, _ in plans]
    return Outcome(
        dispatch.choose_when_run(program, plans),
        [group for planner in planners for group in planner.record.groups],
        seconds=sum(p.estimators[0].seconds_in(jaxpr) for p, jaxpr in plans if p.record.explaining),
        rewrites=planners[0].record.rewrites,
        is_memory_in_doubt=not options.forced and any(p.budget.is_in_doubt for p in planners),
    )


def _verdict(
    program: Program,
    options: Options,
    setting: Setting,
    plan: Callable[[bool], Outcome],
    may_run: bool,
    heat: Heat | None,
) -> Verdict:
    """Three programs race under "measure". On a GPU, "auto" races its own against the original."""

    def planned(is_bold: bool) -> Entrant:
        return Entrant(plan(is_bold).jaxpr, setting, plan(is_bold).rewrites)

    entrants = {
        ESTIMATED: lambda: planned(False),
        WRITTEN: lambda: Entrant(_as_written(program, options), setting, ()),
    }
    is_gpu = (options.platform or setting.platforms[0]) == "gpu"
    if options.policy == "measure":
        entrants[BOLD] = lambda: planned(True)
    if heat and heat.is_racing and (verdict := heat.verdict(program, setting, entrants)):
        return verdict
    if options.policy != "measure" and (options.forced or not (is_gpu and plan(False).rewrites)):
        return Verdict(ESTIMATED, "")
    return verdicts.reached(program, options, setting, entrants, "call", may_run)


def _as_written(program: Program, options: Options) -> Jaxpr:
    """Left in place, a decorated function inside would make the rewrites that were turned down."""
    body_of = Loader(options).body_if_ours

    def as_a_jit(eqn: JaxprEqn) -> JaxprEqn:
        body = body_of(eqn)
        return eqn if body is None else eqn.replace(primitive=jit_p, params=compat.jit_params(body))

    has_inner = compat.contains(program.source, lambda eqn: body_of(eqn) is not None)
    return with_each_eqn(program.source, as_a_jit) if has_inner else program.source


def _is_symbolic(program: Program) -> bool:
    dims = (dim for var in program.source.invars for dim in var.aval.shape)
    return any(map(jax.export.is_symbolic_dim, dims))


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
