"""Keep work beside its dot. XLA starts all work early, but moves none out of a branch."""

from collections.abc import Sequence

import jax
from jax import lax
from jax.extend.core import JaxprEqn
from jaxfuse._base import compat
from jaxfuse._base.compat import Atom, Jaxpr
from jaxfuse._graph.builder import Builder
from jaxfuse._graph.graph import Graph, Refusal, unscoped
from jaxfuse._graph.resizing import inputs_of
from jaxfuse._graph.splice import can_splice, splice


def in_a_branch(graph: Graph, eqns: Sequence[JaxprEqn], witness: Atom) -> Atom:
    """The last result of `eqns`, from a branch that waits for `witness` and is always taken."""
    inputs, result = inputs_of(eqns), eqns[-1].outvars[0]
    if not can_splice(graph, [witness, *inputs, result]):
        raise Refusal("Doing it in a branch would make devices wait for each other.")
    body = compat.rebuilt(compat.opened(graph.like), inputs, [result], eqns, frozenset())
    operands = map(graph.current, (witness, *inputs))
    (confined,) = splice(Builder(graph, unscoped(eqns[-1])), _confined, *operands, body=body)
    graph.confined[graph.source(confined)] = eqns
    return confined


def always(witness: jax.Array) -> jax.Array:
    """True for any value, which XLA does not work out."""
    entry = lax.reshape(lax.slice(witness, [0] * witness.ndim, [1] * witness.ndim), ())
    return lax.bitwise_or(lax.eq(entry, entry), lax.ne(entry, entry))


def _confined(witness: jax.Array, *operands: jax.Array, body: Jaxpr) -> jax.Array:
    (result,) = (var.aval for var in body.outvars)
    return lax.cond(
        always(witness),
        lambda *operands: compat.evaluate(body, *operands)[0],
        lambda *_: lax.full(result.shape, 0, result.dtype),
        *operands,
    )
