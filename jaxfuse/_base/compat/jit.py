"""The equation of a `jax.jit`."""

from collections.abc import Sequence
from typing import Any

from jax import lax
from jax.extend.core import JaxprEqn, Var
from jaxfuse._base.compat.jaxprs import Jaxpr, closed, constants_as_inputs, default_params, opened
from jaxfuse._base.compat.names import name_of
from jaxfuse._base.jitted import jit


def is_inlinable_jit(eqn: JaxprEqn) -> bool:
    """Whether a `jit` equation means no more than its body does."""
    params = eqn.params
    placed = [*params["in_shardings"], *params["out_shardings"]]
    return (
        all(type(sharding).__name__ == "UnspecifiedValue" for sharding in placed)
        and all(layout is None for layout in (*params["in_layouts"], *params["out_layouts"]))
        and not params["compiler_options_kvs"]
        and "XLA" not in str(params["inline"])
    )


def jit_params(jaxpr: Jaxpr) -> dict[str, Any]:
    """Parameters with which JAX's own rules for `jit` accept `jaxpr`."""
    # Cached parameters would hold an earlier mesh, so the cache is passed by.
    params = dict(default_params.__wrapped__(_jitted_negation, 1), jaxpr=closed(jaxpr))
    for name in "in_shardings", "in_layouts", "donated_invars":
        params[name] *= len(jaxpr.invars)
    for name in "out_shardings", "out_layouts":
        params[name] *= len(jaxpr.outvars)
    return params


def _jitted_negation(x: Any) -> Any:
    return jit(lax.neg)(x)


def without_outer_jit(jaxpr: Jaxpr, operands: Sequence[Any]) -> tuple[Jaxpr, list[Any]]:
    """Open a jaxpr that is one `jit` call. JAX's own inlining would drop the source lines."""
    if [name_of(eqn) for eqn in jaxpr.eqns] != ["jit"] or not is_inlinable_jit(jaxpr.eqns[0]):
        return jaxpr, list(operands)
    (call,), values = jaxpr.eqns, dict(zip(jaxpr.invars, operands))
    body = constants_as_inputs(opened(call.params["jaxpr"]))
    results = dict(zip(call.outvars, body.outvars))
    outputs = [results.get(x, x) if isinstance(x, Var) else x for x in jaxpr.outvars]
    passed_by = list({x: None for x in outputs if isinstance(x, Var) and x in values})
    given = [values[x] if isinstance(x, Var) else x.val for x in (*call.invars, *passed_by)]
    whole = body.replace(invars=[*body.invars, *passed_by], outvars=outputs)
    return whole, [*call.params["jaxpr"].consts, *given]
