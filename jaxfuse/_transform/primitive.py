"""The primitive that carries a program, as written, until it is lowered.

Transformations around a decorated function apply to the program as written (see
`transformations.py`), so they cannot couple its branches or lose a custom derivative. The rewrite
happens at lowering, when the backward pass exists and the shardings are known.
"""

import contextlib
import contextvars
import functools
import gc
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import mlir
from jax.interpreters import partial_eval as pe
from jaxfuse._base import compat
from jaxfuse._base.compat import Jaxpr
from jaxfuse._base.options import Options
from jaxfuse._engine.bucketed import Axes
from jaxfuse._engine.optimise import optimise
from jaxfuse._engine.program import Program
from jaxfuse._engine.rewrite import Setting, is_contraction
from jaxfuse._graph.load import OUR_CALL
from jaxfuse._transform import refs, setting

_suspended = contextvars.ContextVar("jaxfuse_suspended", default=False)


class _Call(core.Primitive):
    multiple_results = True

    def bind_with_trace(self, trace: Any, args: Any, avals: Any, params: Any, /) -> Any:
        program, kind = params["program"], compat.trace_kind(trace)
        if kind == "stranger" or (kind == "rules" and program.has_state):
            with core.set_current_trace(trace):
                return compat.evaluate(program.source, *args)
        return super().bind_with_trace(trace, args, avals, params)


call_p = _Call(OUR_CALL)


@contextlib.contextmanager
def as_written() -> Iterator[None]:
    """Within this, whatever is traced or lowered is not rewritten."""
    token = _suspended.set(True)
    try:
        yield
    finally:
        _suspended.reset(token)


def params_for(program: Program, options: Options, preview: bool = False) -> dict[str, Any]:
    """`jaxpr` is for readers of a trace. With `preview`, it shows the merges that types allow."""
    shown = program.source
    if preview and options.policy != "measure" and not _suspended.get():
        shown = _optimised(program, options, setting.from_types(program, options))
    return {"jaxpr": compat.closed(shown), "program": program, "options": options}


def call(
    thunk: Callable[[], Any],
    options: Options,
    paths: dict[int, str] | None = None,
    bucketed: Axes = (),
) -> Any:
    """Trace `thunk`, and run it through the primitive. `paths` names values by their `id`."""
    source, operands, tree = compat.trace(thunk)
    source, operands = compat.without_outer_jit(source, operands)
    if source.is_high or not compat.contains(source, is_contraction):
        return tree.unflatten(compat.evaluate(source, *operands))
    if any(map(refs.is_ref, source.invars)):
        merge = functools.partial(call, options=options, paths=paths, bucketed=bucketed)
        return tree.unflatten(refs.run_in_stages(source, operands, merge))
    # A result that is an input stays outside, or a loop around us would store it at every step.
    given = dict(zip(source.invars, operands))
    computed = [isinstance(x, core.Var) and x not in given for x in source.outvars]
    trimmed, used = pe.dce_jaxpr(source, computed)
    operands = [operand for operand, is_used in zip(operands, used) if is_used]
    program = Program(trimmed, [(paths or {}).get(id(x)) for x in operands], bucketed)
    results = iter(
        call_p.bind(*operands, **params_for(program, options, preview=paths is not None))
    )
    return tree.unflatten(
        next(results) if is_computed else given[x] if isinstance(x, core.Var) else x.val
        for x, is_computed in zip(source.outvars, computed)
    )


@contextlib.contextmanager
def _collector_paused(options: Options) -> Iterator[None]:
    """A rewrite makes many small objects, and searching them for cycles would double its time."""
    # Measuring holds large arrays, which must not wait.
    pause = gc.isenabled() and options.policy != "measure"
    if pause:
        gc.disable()
    try:
        yield
    finally:
        if pause:
            gc.enable()


def _optimised(program: Program, options: Options, known: Setting) -> Jaxpr:
    if known not in program.derived or options.policy == "measure":
        with _collector_paused(options):
            program.derived[known] = optimise(program, options, known).jaxpr
    return program.derived[known]


@call_p.def_effectful_abstract_eval
def _abstract_eval(*_: Any, program: Program, **__: Any) -> Any:
    return [var.aval for var in program.source.outvars], program.outer_effects


@call_p.def_impl
def _run(*args: Any, **params: Any) -> Any:
    program = params["program"]
    if jax.config.jax_disable_jit:
        return compat.evaluate(program.source, *args)
    return program.derived.setdefault("jit", jax.jit(functools.partial(call_p.bind, **params)))(
        *args
    )


def _lower(context: Any, *args: Any, program: Program, options: Options, **_: Any) -> Any:
    jaxpr = program.source
    if not _suspended.get():
        jaxpr = _optimised(program, options, setting.from_lowering(program, options, context, args))
    if program.has_state:
        # Tracing again is the one public way to have JAX turn refs into values.
        return mlir.lower_fun(functools.partial(compat.evaluate, jaxpr))(context, *args)
    return compat.lower_in_place(context, jaxpr, args)


# Not cached, since a cached rule is given stand-ins that carry no shardings.
mlir.register_lowering(call_p, _lower, cacheable=False)
