"""The "tiny" rule: many rows times a tiny matrix become a few elementwise products.

XLA:CPU's kernels work on tiles that such a matrix mostly leaves empty.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn
from jaxfuse._base.compat import aval
from jaxfuse._cost.planner import Planner
from jaxfuse._cost.proposal import Proposal
from jaxfuse._cost.work import TILE
from jaxfuse._graph.builder import Builder, shape
from jaxfuse._graph.contraction import Contraction
from jaxfuse._graph.graph import Graph
from jaxfuse._graph.splice import can_splice, splice
from jaxfuse._rules import joining

# With fewer, the launch is most of the time.
LEAST_ROWS = 2**14


def apply(graph: Graph, planner: Planner) -> None:
    def propose(members: Sequence[JaxprEqn]) -> Proposal:
        graph.refresh(members[0])
        op, build = Contraction.of(members[0]), Builder(graph, members[0])
        matrix = op.operands[1].arranged(build, ("batch", "summed", "free"), ())
        (result,) = splice(build, _products, op.eqn.invars[0], matrix.value)
        return Proposal({op.result: result}, is_one_pass=True)

    for op in joining.contractions(graph) if planner.machine.is_cpu else ():
        if _is_candidate(graph, op):
            planner.rewrite(graph, "tiny", [op.eqn], propose)


def _is_candidate(graph: Graph, op: Contraction) -> bool:
    (rows, matrix), dtypes = op.operands, {aval(x).dtype for x in (*op.eqn.invars, op.result)}
    return (
        op.is_symmetric
        and len(shape(matrix.value)) == 2
        and rows.roles[:2] == ((), (len(shape(rows.value)) - 1,))
        and can_splice(graph, [matrix.value], whole=(0, 1))
        and max(shape(matrix.value)) <= TILE
        and can_splice(graph, [rows.value, op.result], whole=(-1,))
        and math.prod(rows.sizes(rows.free)) >= LEAST_ROWS
        and dtypes in ({jnp.dtype("float32")}, {jnp.dtype("float64")})
    )


def _products(rows: jax.Array, matrix: jax.Array) -> jax.Array:
    *kept, last = range(rows.ndim)
    products = (
        lax.mul(lax.expand_dims(column, [last]), lax.expand_dims(row, kept))
        for column, row in zip(lax.unstack(rows, last), lax.unstack(matrix))
    )
    return functools.reduce(lax.add, products)
