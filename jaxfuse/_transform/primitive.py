"""The primitives that carry a program, as written, until it is lowered.

Transformations around a decorated function apply to the program as written (see
`transformations.py`), so they cannot couple its branches or lose a custom derivative. The rewrite
happens at lowering, when the backward pass exists and the shardings are known.
"""

import contextlib
import contextvars
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.extend.core.primitives import jit_p
from jax.interpreters import mlir
from jax.interpreters import partial_eval as pe
from jaxfuse._base import compat, failure
from jaxfuse._base.compat import Jaxpr, name_of
from jaxfuse._base.options import Options
from jaxfuse._engine.bucketed import Axes
from jaxfuse._engine.optimise import checked, draft, obstacle
from jaxfuse._engine.program import Outcome, Program
from jaxfuse._engine.rewrite import Setting, checkpoints_a_loop
from jaxfuse._graph.load import DERIVED_CALL, OUR_CALL
from jaxfuse._graph.primitives import is_contraction
from jaxfuse._transform import refs, setting

_suspended = contextvars.ContextVar("jaxfuse_suspended", default=False)


class _Call(core.Primitive):
    multiple_results = True

    def bind_with_trace(self, trace: Any, args: Any, avals: Any, params: Any, /) -> Any:
        program, options, kind = params["program"], params["options"], compat.trace_kind(trace)
        if kind == "plain":
            return super().bind_with_trace(trace, args, avals, params)
        if kind != "stranger" and not program.has_state:
            if kind == "derives" and compat.register_call_rules:
                carried = {
                    "options": for_derivatives(program, options),
                    "bucketed": program.bucketed,
                }
                with core.set_current_trace(trace):
                    return derived_p.bind(*args, call_jaxpr=program.source, **carried)
            if kind == "maps" or not program.source.is_high:
                return super().bind_with_trace(trace, args, avals, params)
        with core.set_current_trace(trace):
            return compat.evaluate(program.source, *args)


call_p = _Call(OUR_CALL)
# What `call_p` becomes under differentiation, where JAX has rules of its own to offer a call.
derived_p = core.Primitive(DERIVED_CALL)
compat.NAMES.update({call_p: OUR_CALL, derived_p: DERIVED_CALL})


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
    shown = program.low.source
    if preview and options.policy != "measure" and not _suspended.get():
        shown = _drafted(program.low, options, setting.from_types(program, options)).jaxpr
    return {"jaxpr": compat.closed(shown), "program": program, "options": options}


def program_in(params: dict[str, Any]) -> Program:
    """The program that an equation of either primitive carries."""
    if "program" in params:
        return params["program"]
    return Program(compat.with_constants_held(params["call_jaxpr"]), bucketed=params["bucketed"])


def for_derivatives(program: Program, options: Options) -> Options:
    recomputes = checkpoints_a_loop(program.source, differentiated=False)
    return dataclasses.replace(options, checkpointed=True) if recomputes else options


def call(
    thunk: Callable[[], Any],
    options: Options,
    paths: dict[int, str] | None = None,
    bucketed: Axes = (),
) -> Any:
    """Trace `thunk`, and run it through the primitive. `paths` names values by their `id`."""
    run = thunk
    with failure.survivable(options):
        run = _staged(failure.users_code()(thunk), options, paths, bucketed)
    return run()


def _staged(
    thunk: Callable[[], Any],
    options: Options,
    paths: dict[int, str] | None,
    bucketed: Axes,
) -> Callable[[], Any]:
    """All that may fail is done here, so that what is returned can run exactly once."""
    source, operands, tree = compat.trace(thunk)
    source, operands = compat.without_outer_jit(source, operands)
    if obstacle(source) or not (source.is_high or compat.contains(source, is_contraction)):
        return lambda: tree.unflatten(compat.evaluate(source, *operands))
    if any(map(refs.is_ref, source.invars)):
        merge = functools.partial(call, options=options, paths=paths, bucketed=bucketed)
        return lambda: tree.unflatten(refs.run_in_stages(source, operands, merge))
    # A result that is an input stays outside, or a loop around us would store it at every step.
    given = dict(zip(source.invars, operands))
    computed = [isinstance(x, core.Var) and x not in given for x in source.outvars]
    trimmed, used = pe.dce_jaxpr(source, computed)
    needed = [operand for operand, is_used in zip(operands, used) if is_used]
    program = Program(trimmed, [(paths or {}).get(id(x)) for x in needed], bucketed)
    params = params_for(program, options, preview=paths is not None)
    for rules in compat.reading_rules():
        rules[call_p] = rules[jit_p]
    # `jit` takes the layout of a result from the last equation that it sees.
    constraints = {eqn.outvars[0]: eqn for eqn in source.eqns if _sets_layout(eqn)}

    def run() -> Any:
        made = (x for x, is_computed in zip(source.outvars, computed) if is_computed)
        values = given | dict(zip(made, call_p.bind(*needed, **params)))
        for var in constraints.keys() & values.keys():
            values[var] = constraints[var].primitive.bind(values[var], **constraints[var].params)
        return tree.unflatten(
            values[x] if isinstance(x, core.Var) else x.val for x in source.outvars
        )

    return run


def _sets_layout(eqn: core.JaxprEqn) -> bool:
    is_constraint = name_of(eqn) in ("layout_constraint", "sharding_constraint")
    return name_of(eqn) == "relayout" or (is_constraint and eqn.params["layout"] is not None)


def _drafted(program: Program, options: Options, known: Setting) -> Outcome:
    if known not in program.derived or options.policy == "measure":
        program.derived[known] = draft(program, options, known)
    return program.derived[known]


def _optimised(program: Program, options: Options, known: Setting) -> Jaxpr:
    program.derived[known] = checked(program, options, known, _drafted(program, options, known))
    return program.derived[known].jaxpr


def _abstract_eval(*_: Any, program: Program, **__: Any) -> Any:
    return [var.aval for var in program.source.outvars], program.outer_effects


def _run(primitive: core.Primitive, *args: Any, **params: Any) -> Any:
    program = program_in(params)
    # To find the operation that made a NaN, JAX runs a function again, and expects no `jit`.
    if jax.config.jax_disable_jit or jax.config.jax_debug_nans or jax.config.jax_debug_infs:
        return compat.evaluate(program.source, *args)
    return _compiled(primitive, program, params)(*args)


def _compiled(primitive: core.Primitive, program: Program, params: dict[str, Any]) -> Any:
    if primitive is call_p:
        return program.derived.setdefault("jit", jax.jit(functools.partial(call_p.bind, **params)))
    kept = _derived_calls.setdefault(params["call_jaxpr"], {})
    key = params["options"], params["bucketed"]
    if key not in kept:
        # The program has a jaxpr of its own, so this entry does not keep its key alive.
        kept[key] = _compiled(call_p, program, params_for(program, params["options"]))
    return kept[key]


_derived_calls: "weakref.WeakKeyDictionary[Jaxpr, dict[Any, Any]]" = weakref.WeakKeyDictionary()


def _lower(context: Any, *args: Any, **params: Any) -> Any:
    program, options = program_in(params).low, params["options"]
    with failure.survivable(options), contextlib.ExitStack() as watched:
        jaxpr = program.source
        if not _suspended.get():
            known = setting.from_lowering(program, options, context, args)
            watched.enter_context(options.watch(program, known))
            jaxpr = _optimised(program, options, known)
        with compat.undone_on_failure(context):
            if program.has_state:
                return _lower_by_tracing(context, jaxpr, args)
            return compat.lower_in_place(context, jaxpr, args)
    return _lower_by_tracing(context, program.source, args)


def _lower_by_tracing(context: Any, jaxpr: Jaxpr, args: Sequence[Any]) -> Any:
    """Slower, but it needs little of JAX, and is the one public way to turn refs into values."""
    return mlir.lower_fun(functools.partial(compat.evaluate, jaxpr))(context, *args)


call_p.def_effectful_abstract_eval(_abstract_eval)
if compat.register_call_rules:
    compat.register_call_rules(derived_p, name=DERIVED_CALL)
for _primitive in call_p, derived_p:
    _primitive.def_impl(functools.partial(_run, _primitive))
    # Not cached, since a cached rule is given stand-ins that carry no shardings.
    mlir.register_lowering(_primitive, _lower, cacheable=False)
