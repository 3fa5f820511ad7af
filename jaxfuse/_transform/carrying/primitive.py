"""The primitives that carry a program, as written, until it is lowered.

Transformations around a decorated function apply to the program as written (see
`transformations.py`), so they cannot couple its branches or lose a custom derivative. The rewrite
happens at lowering, when the backward pass exists and the shardings are known.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jax.extend import core
from jax.extend.core.primitives import jit_p
from jax.interpreters import mlir
from jax.interpreters import partial_eval as pe
from jaxfuse._base import compat, failure
from jaxfuse._base.compat import Jaxpr, name_of
from jaxfuse._base.options import Options
from jaxfuse._engine.bucketed import Axes
from jaxfuse._engine.optimise import obstacle
from jaxfuse._engine.program import Program
from jaxfuse._engine.rewrite import for_derivatives, is_of_interest
from jaxfuse._graph.load import DERIVED_CALL, OUR_CALL
from jaxfuse._transform.carrying import lowering, marked_jit, refs


class _Call(core.Primitive):
    multiple_results = True

    def is_high(self, *_: Any, **__: Any) -> bool:
        """We expand the program ourselves, once it has been transformed."""
        return False

    def bind_with_trace(self, trace: Any, args: Any, avals: Any, params: Any, /) -> Any:
        if (kind := compat.trace_kind(trace)) == "plain":
            return super().bind_with_trace(trace, args, avals, params)
        program, options = program_in(params), params["options"]
        if kind != "stranger" and not program.has_state:
            if kind == "derives" and compat.register_call_rules:
                carried = {
                    "options": for_derivatives(program.source, options),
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


def params_for(program: Program, options: Options) -> dict[str, Any]:
    """The `Program`'s fields, apart: JAX's caches free a jaxpr, but no object that holds one."""
    about = {"paths": program.paths, "bucketed": program.bucketed, "options": options}
    return {"jaxpr": compat.closed(program.source), **about}


def program_in(params: dict[str, Any]) -> Program:
    """The program that an equation of either primitive carries."""
    if "paths" in params:
        return Program(compat.opened(params["jaxpr"]), params["paths"], params["bucketed"])
    return Program(compat.with_constants_held(params["call_jaxpr"]), bucketed=params["bucketed"])


def call(
    thunk: Callable[[], Any],
    options: Options,
    paths: Mapping[int, str] | None = None,
    bucketed: Axes = (),
    name: str = "",
) -> Any:
    """Trace `thunk`, and run it through the primitive. `paths` names values by their `id`."""
    run, unflatten = thunk, lambda result: result
    with failure.survivable(options):
        source, operands, tree = compat.trace(failure.users_code()(thunk))
        source, operands = compat.without_outer_jit(source, operands)
        own = [(paths or {}).get(id(x)) for x in operands]
        run, unflatten = _staged(source, operands, options, own, bucketed, name), tree.unflatten
    return unflatten(run())


def call_program(
    source: Jaxpr,
    operands: Sequence[Any],
    options: Options,
    paths: Sequence[str | None],
    bucketed: Axes,
) -> list[Any]:
    """The same, for what has been traced already."""
    run = functools.partial(compat.evaluate, source, *operands)
    with failure.survivable(options):
        run = _staged(source, operands, options, paths, bucketed, "")
    return run()


def _staged(
    source: Jaxpr,
    operands: Sequence[Any],
    options: Options,
    paths: Sequence[str | None],
    bucketed: Axes,
    name: str,
) -> Callable[[], list[Any]]:
    """All that may fail is done here, so that what is returned can run exactly once."""
    if obstacle(source) or not (source.is_high or is_of_interest(source)):
        return lambda: compat.evaluate(source, *operands)
    if any(map(compat.is_ref, source.invars)) and not options.watch:
        by_id = {id(x): path for x, path in zip(operands, paths) if path}
        own = dataclasses.replace(options, memory_share=1 / max(1, refs.count_merged(source)))
        merge = functools.partial(call, options=own, paths=by_id, bucketed=bucketed)
        return lambda: refs.run_in_stages(source, operands, merge)
    # A result that is an input stays outside, or a loop around us would store it at every step.
    given = dict(zip(source.invars, operands))
    computed = [isinstance(x, core.Var) and x not in given for x in source.outvars]
    trimmed, used = pe.dce_jaxpr(source, computed)
    needed = [operand for operand, is_used in zip(operands, used) if is_used]
    program = Program(trimmed, [path for path, is_used in zip(paths, used) if is_used], bucketed)
    if options.watch:
        bind = functools.partial(marked_jit.bind, name, program, options, needed)
    else:
        bind = functools.partial(call_p.bind, *needed, **params_for(program, options))
        for rules in compat.reading_rules():
            rules[call_p] = rules[jit_p]
    # `jit` takes the layout of a result from the last equation that it sees.
    constraints = {eqn.outvars[0]: eqn for eqn in source.eqns if _sets_layout(eqn)}

    def run() -> list[Any]:
        made = (x for x, is_computed in zip(source.outvars, computed) if is_computed)
        values = given | dict(zip(made, bind()))
        for var in constraints.keys() & values.keys():
            values[var] = constraints[var].primitive.bind(values[var], **constraints[var].params)
        return [values[x] if isinstance(x, core.Var) else x.val for x in source.outvars]

    return run


def _sets_layout(eqn: core.JaxprEqn) -> bool:
    is_constraint = name_of(eqn) in ("layout_constraint", "sharding_constraint")
    return name_of(eqn) == "relayout" or (is_constraint and eqn.params["layout"] is not None)


def _abstract_eval(*_: Any, **params: Any) -> Any:
    program = program_in(params)
    return [var.aval for var in program.source.outvars], program.outer_effects


def _lower(context: Any, *args: Any, **params: Any) -> Any:
    return lowering.lower(context, args, program_in(params).low, params["options"])


call_p.def_effectful_abstract_eval(_abstract_eval)
if compat.register_call_rules:
    compat.register_call_rules(derived_p, name=DERIVED_CALL)
for _primitive in call_p, derived_p:
    # A cached lowering would be given stand-ins that carry no shardings.
    mlir.register_lowering(_primitive, _lower, cacheable=False)
