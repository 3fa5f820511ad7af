"""The "narrow" rule: a weight of a narrow type is not widened before its dot needs it.

XLA:CPU widens all such weights to float32 at the start, and so writes and reads a copy of the whole
model. It has a kernel for bfloat16 if the result is float32. And it moves no work out of a branch,
so any other weight is widened inside a branch that is always taken.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var
from jaxfuse._base import compat
from jaxfuse._base.compat import Jaxpr, aval
from jaxfuse._cost import widening
from jaxfuse._cost.planner import Planner
from jaxfuse._cost.proposal import Proposal
from jaxfuse._graph.builder import Builder
from jaxfuse._graph.contraction import Contraction
from jaxfuse._graph.graph import Graph, Refusal
from jaxfuse._graph.splice import can_splice, splice
from jaxfuse._rules import joining


def apply(graph: Graph, planner: Planner) -> None:
    for op in joining.contractions(graph) if planner.machine.is_cpu else ():
        weight = widening.widened_weight(graph, op)
        if weight is None or not can_splice(graph, op.eqn.invars, whole=()):
            continue
        # A weight that is widened once for several dots would be widened for each.
        is_alone = all(graph.sole_user(step.outvars[0]) for step in weight.steps)
        if is_alone and weight.readers == 1 and graph.is_given(weight.stored):
            propose = functools.partial(_propose, graph, weight.steps)
            planner.rewrite(graph, "narrow", [op.eqn], propose)


def _propose(graph: Graph, steps: Sequence[JaxprEqn], members: Sequence[JaxprEqn]) -> Proposal:
    graph.refresh(members[0])
    op, build = Contraction.of(members[0]), Builder(graph, members[0])
    dtype = aval(op.result).dtype
    wide = jnp.dtype(jnp.float32) if dtype.itemsize < 4 else None
    product = op.emit(build, *op.operands, dtype=wide)
    if widening.widened_weight(graph, Contraction.of(graph.source(product))) is None:
        return Proposal({op.result: build.cast(product, dtype)})
    if not can_splice(graph, [*op.eqn.invars, op.result]):
        raise Refusal("Widening it in a branch would make devices wait for each other.")
    eqns = [*steps, graph.source(product)]
    made = {eqn.outvars[0] for eqn in eqns}
    used = (x for eqn in eqns for x in eqn.invars if isinstance(x, Var) and x not in made)
    inputs = list(dict.fromkeys(used))
    other = next((x for x in op.eqn.invars if x not in made), op.eqn.invars[0])
    body = compat.rebuilt(compat.opened(graph.like), inputs, [product], eqns, frozenset())
    (result,) = splice(build, _confined, other, *inputs, body=body)
    return Proposal({op.result: build.cast(result, dtype)}, steps)


def _confined(witness: jax.Array, *operands: jax.Array, body: Jaxpr) -> jax.Array:
    entry = lax.reshape(lax.slice(witness, [0] * witness.ndim, [1] * witness.ndim), ())
    # True for any value, which XLA does not work out.
    always = lax.bitwise_or(lax.eq(entry, entry), lax.ne(entry, entry))
    (result,) = (var.aval for var in body.outvars)
    return lax.cond(
        always,
        lambda *operands: compat.evaluate(body, *operands)[0],
        lambda *_: lax.full(result.shape, 0, result.dtype),
        *operands,
    )
