"""The "tiny" rule: many rows times a tiny matrix become a few elementwise products.

XLA:CPU's kernels work on tiles that such a matrix mostly leaves empty.
"""

import math

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn
from jaxfuse._base.compat import aval
from jaxfuse._choose.prices import TILE
from jaxfuse._graph.builder import entries, shape
from jaxfuse._graph.contraction import Contraction
from jaxfuse._graph.graph import Graph
from jaxfuse._rules.matching import Match

OPERATIONS = ["dot_general"]
# With fewer, the launch is most of the time.
LEAST_ROWS = 2**14


def match(graph: Graph, eqn: JaxprEqn) -> Match | None:
    rows, matrix = Contraction.of(eqn).operands
    dtypes = {aval(x).dtype.name for x in (*eqn.invars, *eqn.outvars)}
    if (
        rows.roles[:2] == ((), (len(shape(rows.value)) - 1,))
        and math.prod(rows.sizes(rows.free)) >= LEAST_ROWS
        and len(shape(matrix.value)) == 2
        and max(shape(matrix.value)) <= TILE
        # XLA itself makes a plain product of a dot that sums over one entry.
        and entries(matrix.value) > math.prod(matrix.sizes(matrix.free))
        # A dot is fast with its reduction, and these products are not.
        and not graph.is_only_reduced(eqn.outvars[0])
        and dtypes in ({"float32"}, {"float64"})
    ):
        return Match(_products, rows.value, matrix.value, summed=matrix.summed[0])
    return None


def _products(rows: jax.Array, matrix: jax.Array, *, summed: int) -> jax.Array:
    pairs = zip(jnp.unstack(rows, axis=-1), jnp.unstack(matrix, axis=summed))
    first, *rest = (column[..., None] * row for column, row in pairs)
    return sum(rest, first)
