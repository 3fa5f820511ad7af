"""The most memory that the rewrites could add, whatever XLA fuses, copies or starts early."""

from jax.extend.core import JaxprEqn, Var
from jaxfuse._base.compat import Atom, aval
from jaxfuse._cost.lifetimes import WORKING_BYTES
from jaxfuse._cost.work import Meter
from jaxfuse._graph.contraction import Contraction
from jaxfuse._graph.graph import Graph
from jaxfuse._graph.primitives import is_contraction

# Smaller arrays come and go layer by layer, and the budget's estimate is enough for them.
LEAST_BYTES = 4 * 2**20


def bytes_at_stake(meter: Meter) -> int:
    """Every large array that a new equation makes or reads, as if all were stored at once.

    The largest of the others counts too, since XLA may now run things in another order.
    """
    graph, touched, largest = meter.graph, {}, 0
    graph.settle()
    for eqn in graph.eqns:
        for x in (*eqn.invars, *eqn.outvars):
            if not isinstance(x, Var) or not hasattr(aval(x), "dtype"):
                continue
            size = meter.elements(x) * max(aval(x).dtype.itemsize, WORKING_BYTES)
            if size < LEAST_BYTES or _is_read_in_place(graph, eqn, x):
                continue
            if eqn not in graph.as_written:
                touched[x] = size
            elif x in eqn.outvars:
                largest = max(largest, size)
    return sum(touched.values()) + largest


def _is_read_in_place(graph: Graph, eqn: JaxprEqn, x: Atom) -> bool:
    """An input needs no memory, unless it is widened or turned."""
    if graph.producer(x) or aval(x).dtype.itemsize < WORKING_BYTES:
        return False
    if not is_contraction(eqn):
        return True
    lhs, rhs = Contraction.of(eqn).operands
    own, other, last = (lhs, rhs, "summed") if x is lhs.value else (rhs, lhs, "free")
    return own.is_in_order and (other.is_vector or own.storage_order[-1] == last)
