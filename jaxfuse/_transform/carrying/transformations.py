"""How JAX's transformations pass through our primitive: each applies to the program as written.

Where `jit` has a rule that we can call, we do, so that the two behave alike. Where JAX offers its
own rules for calls, `primitive.py` uses those to differentiate, and not the ones here.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.core
from jax.extend.core import JaxprEqn
from jax.extend.core.primitives import jit_p
from jax.interpreters import ad, batching
from jax.interpreters import partial_eval as pe
from jaxfuse._base import compat, failure
from jaxfuse._engine.program import Program
from jaxfuse._engine.rewrite import for_derivatives
from jaxfuse._transform.carrying import executables
from jaxfuse._transform.carrying.primitive import (
    call,
    call_p,
    call_program,
    derived_p,
    params_for,
    program_in,
)

# Import these from here, so that the primitives have all their rules.
__all__ = ["call", "call_program"]


def _traced_like_jit(rules: dict[Any, Callable[..., Any]], *args: Any, **params: Any) -> Any:
    """Apply one of `jit`'s rules from values to values, and carry what it computes."""
    program = program_in(params)
    # Beside arrays, a rule returns such things as axes and symbolic zeros.
    outline: list[Any] = []

    def transformed() -> list[Any]:
        result = rules[jit_p](*args, **compat.jit_params(program.source))
        leaves, tree = jax.tree.flatten(result, is_leaf=lambda x: type(x) is ad.Zero)
        outline[:] = tree, [None if isinstance(x, jax.core.Tracer) else x for x in leaves]
        return [x for x in leaves if isinstance(x, jax.core.Tracer)]

    is_mapped = rules is batching.fancy_primitive_batchers
    bucketed = program.bucketed.mapped(args[0].size) if is_mapped else program.bucketed
    arrays = call(transformed, params["options"], bucketed=bucketed)
    tree, others = outline
    return tree.unflatten(_filled(others, arrays))


def _partial_eval(trace: Any, *tracers: Any, **params: Any) -> Any:
    program, options = program_in(params), params["options"]
    unknown = [tracer for tracer in tracers if not tracer.is_known()]
    if not unknown:
        return trace.default_process_primitive(call_p, tracers, params)
    options = for_derivatives(program.source, options)
    remainder: list[Program] = []

    def known_part() -> Any:
        known = [tracer.pval.get_known() for tracer in tracers]
        results, residuals, rest = compat.partially_evaluate(program.source, known)
        remainder.append(Program(rest, bucketed=program.bucketed))
        return results, residuals

    results, residuals = call(known_part, options, bucketed=program.bucketed)
    later = params_for(remainder[0], options)
    return _filled(results, trace.default_process_primitive(call_p, [*residuals, *unknown], later))


def _transpose(cotangents: Any, *args: Any, **params: Any) -> Any:
    program, options = program_in(params), params["options"]
    # A zero cotangent must stay symbolic: multiplied out, it would turn an infinity into NaN.
    nonzero = [type(cotangent) is not ad.Zero for cotangent in cotangents]
    source, used = pe.dce_jaxpr(program.source, nonzero)
    needed = [i for i, is_used in enumerate(used) if is_used]
    linear = [i for i in needed if ad.is_undefined_primal(args[i])]

    def forward(inputs: dict[int, Any]) -> list[Any]:
        return compat.evaluate(source, *(inputs.get(i, args[i]) for i in needed))

    def backward() -> dict[int, Any]:
        transposed = jax.linear_transpose(
            forward, {i: program.source.invars[i].aval for i in linear}
        )
        return transposed([ct for ct, is_live in zip(cotangents, nonzero) if is_live])[0]

    gradients = call(backward, options, bucketed=program.bucketed) if linear else {}
    return [gradients.get(i) for i in range(len(args))]


def _like_jit(rules: dict[Any, Callable[..., Any]], *args: Any) -> Any:
    """Apply one of `jit`'s rules from equation to equations."""
    *others, eqn = args
    program, options = program_in(eqn.params), eqn.params["options"]
    as_jit = eqn.replace(primitive=jit_p, params=compat.jit_params(program.source))

    def ours(result: Any) -> Any:
        if not isinstance(result, JaxprEqn) or result.primitive is not jit_p:
            return [ours(item) for item in result] if type(result) is list else result
        if (
            rules is pe.dce_rules
            and len(result.outvars) == len(eqn.outvars)
            and result.invars == eqn.invars
        ):
            return eqn
        paths = dict(zip(map(id, eqn.invars), program.paths))
        source = compat.opened(result.params["jaxpr"])
        part = Program(source, [paths.get(id(x)) for x in result.invars], program.bucketed)
        return result.replace(
            primitive=call_p, params=params_for(part, options), effects=part.outer_effects
        )

    results = rules[jit_p](*others, as_jit)
    with failure.survivable(options):
        return tuple(map(ours, results))
    return results


def _filled(slots: Sequence[Any], values: Sequence[Any]) -> list[Any]:
    """`slots`, with `values` in place of its Nones."""
    rest = iter(values)
    return [next(rest) if slot is None else slot for slot in slots]


for primitive in call_p, derived_p:
    primitive.def_impl(executables.evaluate)
ad.primitive_transposes[call_p] = _transpose
pe.custom_partial_eval_rules[call_p] = _partial_eval
for rules in ad.primitive_jvps, batching.fancy_primitive_batchers, compat.checkify_rules():
    rules[call_p] = functools.partial(_traced_like_jit, rules)
for rules in pe.dce_rules, pe.partial_eval_jaxpr_custom_rules:
    rules[call_p] = functools.partial(_like_jit, rules)
compat.checkify_rules()[derived_p] = compat.checkify_rules()[call_p]
rules, entry = compat.key_reuse_rule(lambda eqn: program_in(eqn.params).low.source)
rules[call_p] = rules[derived_p] = entry
