"""Rewrite a program at the moment that it is lowered."""

import contextlib
import contextvars
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from jax.interpreters import mlir
from jaxfuse._base import compat, failure
from jaxfuse._base.compat import Jaxpr
from jaxfuse._base.options import Options
from jaxfuse._base.reports.report import Report
from jaxfuse._base.steps import ESTIMATED, Step
from jaxfuse._engine.optimise import optimise, report_on
from jaxfuse._engine.program import Outcome, Program
from jaxfuse._engine.racing import heat
from jaxfuse._engine.racing.heat import Heat
from jaxfuse._engine.rewrite import Setting
from jaxfuse._transform.carrying import remembering, setting

_NOT_KEPT = "its rewrites are not kept between runs"
_suspended = contextvars.ContextVar("jaxfuse_suspended", default=False)
_inside = contextvars.ContextVar("jaxfuse_inside", default=False)


@contextlib.contextmanager
def _switched_on(flag: contextvars.ContextVar[bool]) -> Iterator[None]:
    token = flag.set(True)
    try:
        yield
    finally:
        flag.reset(token)


def as_written() -> contextlib.AbstractContextManager[None]:
    """Within this, whatever is lowered is not rewritten."""
    return _switched_on(_suspended)


def inside_a_program() -> contextlib.AbstractContextManager[None]:
    """Within this, whatever is lowered is part of a program that has had its rewrite."""
    return _switched_on(_inside)


def is_outermost() -> bool:
    return not (_inside.get() or _suspended.get())


def lower(
    context: Any, args: Sequence[Any], program: Program, options: Options, name: str = ""
) -> Any:
    its_heat = heat.current(options) if is_outermost() else None
    with inside_a_program():
        if _suspended.get():
            return _lowered(context, args, program, program.source)
        with failure.survivable(options, inputs=program.used_inputs):
            known = setting.from_lowering(program, options, context, args)
            return _rewritten(context, args, program, options, known, name, its_heat)
        outcome = Outcome(program.source, notes=[failure.note(options.failures[-1])])
        _note(name, report_on(program, outcome), options, outcome, its_heat)
        return _by_tracing(context, program.source, args)


def _rewritten(
    context: Any,
    args: Sequence[Any],
    program: Program,
    options: Options,
    known: Setting,
    name: str,
    its: Heat | None,
) -> Any:
    ledger, failures, memo = options.ledger, len(options.failures), None
    with failure.survivable(options, _NOT_KEPT):
        if not its or its.entrant in (None, ESTIMATED):
            memo = remembering.memo_for(context, args, program, options, known)
        # A race needs the rewrites of each of its programs, which are not kept.
        if memo and not (its and its.is_racing) and (recalled := memo.recalled()):
            _note(name, recalled[1], options, Outcome(program.source), its)
            return recalled[0]
    began = ledger.now()
    with ledger.adding("rewriting"):
        outcome = optimise(program, options, known, bool(options.watch), heat=its)
        report, results = report_on(program, outcome) if options.watch else None, None
        # After a failure nothing is kept, so that the next run warns of it too.
        if memo and report and len(options.failures) == failures:
            with failure.survivable(options, _NOT_KEPT):
                results = memo.kept(outcome, report, lambda: ledger.now() - began)
    if results is None:
        results = _lowered(context, args, program, outcome.jaxpr)
    _note(name, report, options, outcome, its)
    return results


def _lowered(context: Any, args: Sequence[Any], program: Program, jaxpr: Jaxpr) -> Any:
    with compat.undone_on_failure(context):
        if program.has_state:
            return _by_tracing(context, jaxpr, args)
        return compat.lower_in_place(context, jaxpr, args)


def _note(
    name: str, report: Report | None, options: Options, outcome: Outcome, its: Heat | None
) -> None:
    if its:
        its.lowerings, its.report = its.lowerings + 1, report
        if its.entrant in its.programs:
            # The bound on memory, or a failure, may have undone them.
            its.programs[its.entrant] = outcome.rewrites
    elif options.watch and report:
        options.watch.steps.append(Step(name, reports={ESTIMATED: report}))


def _by_tracing(context: Any, jaxpr: Jaxpr, args: Sequence[Any]) -> Any:
    """Slower, but it needs little of JAX, and is the one public way to turn refs into values."""
    return mlir.lower_fun(functools.partial(compat.evaluate, jaxpr))(context, *args)
