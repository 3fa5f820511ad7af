"""The "flatten" rule: a weight's gradient that sums over several axes sums over one.

XLA:CPU would transpose and reshape an operand in one kernel, with whatever computes it. That
kernel has no tiles, and is several times slower than a transpose alone.
"""

import math

import jax
from jax import lax
from jax.extend.core import JaxprEqn
from jaxfuse._base.compat import aval, xla_cpu
from jaxfuse._graph.builder import entries
from jaxfuse._graph.contraction import Contraction
from jaxfuse._graph.graph import Graph
from jaxfuse._rules.matching import Match

OPERATIONS = ["dot_general"]
# A smaller operand is transposed in the nearest caches.
LEAST_ENTRIES = 2**14


def match(graph: Graph, eqn: JaxprEqn) -> Match | None:
    op = Contraction.of(eqn)
    lhs, rhs = op.operands
    leading = tuple(range(len(lhs.summed)))
    if (
        len(leading) > 1
        and lhs.summed == rhs.summed == leading
        and not (lhs.batch or op.has_a_vector)
        and entries(lhs.value) >= LEAST_ENTRIES
        and all(aval(x).dtype in ("float32", "float64") for x in (*eqn.invars, *eqn.outvars))
    ):
        dtype = aval(op.result).dtype
        return Match(_flattened, *eqn.invars, summed=len(leading), dtype=dtype)
    return None


def _flattened(
    x: jax.Array, y: jax.Array, *, summed: int, dtype: jax.typing.DTypeLike
) -> jax.Array:
    depth = math.prod(x.shape[:summed])
    left, axis = x.reshape(depth, -1), 0
    if not xla_cpu.READS_A_TURNED_LEFT_OPERAND:
        # Without the barrier, XLA folds the transpose back into the dot, for a slower kernel.
        left, axis = lax.optimization_barrier(left.T), 1
    numbers = ([axis], [0]), ((), ())
    product = lax.dot_general(left, y.reshape(depth, -1), numbers, preferred_element_type=dtype)
    return product.reshape(x.shape[summed:] + y.shape[summed:])
