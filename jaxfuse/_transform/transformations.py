"""How JAX's transformations pass through our primitive: each applies to the program as written.

Where `jit` has a rule that we can call, we do, so that the two behave alike.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn
from jax.extend.core.primitives import jit_p
from jax.interpreters import ad, batching
from jax.interpreters import partial_eval as pe
from jaxfuse._base import compat
from jaxfuse._base.options import Options
from jaxfuse._engine.program import Program
from jaxfuse._engine.rewrite import checkpoints_a_loop
from jaxfuse._transform.primitive import call, call_p, params_for


def _jvp(primals: Any, tangents: Any, *, program: Program, options: Options, **_: Any) -> Any:
    zeros: list[Any] = []

    def differentiated() -> Any:
        results, changes = ad.primitive_jvps[jit_p](
            primals, tangents, **compat.jit_params(program.source)
        )
        zeros.extend(change if type(change) is ad.Zero else None for change in changes)
        return results, [change for change in changes if type(change) is not ad.Zero]

    results, changes = call(differentiated, options, bucketed=program.bucketed)
    return results, _filled(zeros, changes)


def _batch(axis: Any, args: Any, axes: Any, *, program: Program, options: Options, **_: Any) -> Any:
    result_axes: list[Any] = []

    def batched() -> Any:
        rule = batching.fancy_primitive_batchers[jit_p]
        results, out = rule(axis, args, axes, **compat.jit_params(program.source))
        result_axes.extend(out)
        return list(results)

    return call(batched, options, bucketed=program.bucketed.mapped(axis.size)), result_axes


def _partial_eval(trace: Any, *tracers: Any, **params: Any) -> Any:
    program, options = params["program"], params["options"]
    unknown = [tracer for tracer in tracers if not tracer.is_known()]
    if not unknown:
        return trace.default_process_primitive(call_p, tracers, params)
    if checkpoints_a_loop(program.source, differentiated=False):
        options = dataclasses.replace(options, checkpointed=True)
    remainder: list[Program] = []

    def known_part() -> Any:
        known = [tracer.pval.get_known() for tracer in tracers]
        results, residuals, rest = compat.partially_evaluate(program.source, known)
        remainder.append(Program(rest, bucketed=program.bucketed))
        return results, residuals

    results, residuals = call(known_part, options, bucketed=program.bucketed)
    later = params_for(remainder[0], options)
    return _filled(results, trace.default_process_primitive(call_p, [*residuals, *unknown], later))


def _transpose(cotangents: Any, *args: Any, program: Program, options: Options, **_: Any) -> Any:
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


def _checkify(*args: Any, program: Program, options: Options, **_: Any) -> Any:
    rule = compat.checkify_rules()[jit_p]
    checked = functools.partial(rule, *args, **compat.jit_params(program.source))
    return call(checked, options, bucketed=program.bucketed)


def _like_jit(rules: dict[Any, Callable[..., Any]], *args: Any) -> Any:
    """Apply one of `jit`'s rules from equation to equations."""
    *others, eqn = args
    program, options = eqn.params["program"], eqn.params["options"]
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

    return tuple(map(ours, rules[jit_p](*others, as_jit)))


def _filled(slots: Sequence[Any], values: Sequence[Any]) -> list[Any]:
    """`slots`, with `values` in place of its Nones."""
    rest = iter(values)
    return [next(rest) if slot is None else slot for slot in slots]


def register() -> None:
    ad.primitive_jvps[call_p] = _jvp
    ad.primitive_transposes[call_p] = _transpose
    batching.fancy_primitive_batchers[call_p] = _batch
    pe.custom_partial_eval_rules[call_p] = _partial_eval
    compat.checkify_rules()[call_p] = _checkify
    for rules in pe.dce_rules, pe.partial_eval_jaxpr_custom_rules:
        rules[call_p] = functools.partial(_like_jit, rules)
