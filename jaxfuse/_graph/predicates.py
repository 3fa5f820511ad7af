"""A `while_loop` under `vmap` has a predicate for each member of the batch."""

from typing import Any

import jax
import jax.core
from jax import lax
from jax.extend.core import JaxprEqn
from jaxfuse._base import compat
from jaxfuse._base.compat import Shape, aval, name_of
from jaxfuse._graph.builder import shape


def members_of(eqn: JaxprEqn) -> Shape:
    """The shape of its predicate, with which every carry starts."""
    is_while = name_of(eqn) == "while"
    return shape(compat.opened(eqn.params["cond_jaxpr"]).outvars[0]) if is_while else ()


def with_one_predicate(eqn: JaxprEqn) -> JaxprEqn:
    """The loop as JAX lowers it: while any member goes on, the others keep their values."""
    if not (members := members_of(eqn)):
        return eqn
    params, axes = eqn.params, range(len(members))
    middle, start = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

    def goes_on(*operands: jax.Array) -> jax.Array:
        return _run(params["cond_jaxpr"], *operands)[0]

    def step(*operands: jax.Array) -> list[jax.Array]:
        mask = goes_on(*operands[:middle], *operands[start:])
        pairs = zip(_run(params["body_jaxpr"], *operands[middle:]), operands[start:])
        return [lax.select(lax.broadcast_in_dim(mask, x.shape, axes), x, old) for x, old in pairs]

    types = list(map(aval, eqn.invars))
    test = compat.trace_closed(
        lambda *x: lax.reduce_or(goes_on(*x), axes), types[:middle] + types[start:]
    )
    new = {
        "cond_jaxpr": compat.closed(test),
        "body_jaxpr": compat.closed(compat.trace_closed(step, types)),
    }
    return eqn.replace(
        [*eqn.invars[:middle], *eqn.invars], params=params | new | {"body_nconsts": start}
    )


def _run(body: Any, *operands: jax.Array) -> list[jax.Array]:
    return jax.core.eval_jaxpr(compat.opened(body), getattr(body, "consts", ()), *operands)
