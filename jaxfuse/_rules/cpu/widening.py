"""Which weights XLA:CPU converts to float32 before it multiplies by them."""

from typing import NamedTuple

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var
from jaxfuse._base.compat import Atom, aval, name_of, xla_cpu
from jaxfuse._base.platforms import CPU
from jaxfuse._graph.builder import entries
from jaxfuse._graph.contraction import Contraction
from jaxfuse._graph.graph import Graph
from jaxfuse._graph.primitives import CUTS
from jaxfuse._graph.weights import has_bfloat16_kernel, is_turned_for_a_vector, way_back


class Weight(NamedTuple):
    stored: Atom
    # The equations that lead from `stored` to the dot's operand.
    steps: list[JaxprEqn]
    entries: int
    # How many operations need all of it.
    readers: int


def is_widened_whole(stack: Atom) -> bool:
    """Whether XLA widens all of an array for a loop that reads or writes slices of it."""
    return aval(stack).dtype == jnp.bfloat16 and xla_cpu.WIDENS_BFLOAT16_STACKS


def widened_weight(graph: Graph, op: Contraction) -> Weight | None:
    """The larger operand of a dot, if that is stored in a narrow type and gets widened."""
    if not op.is_dot or not jnp.issubdtype(aval(op.result).dtype, jnp.floating):
        return None
    other, own = sorted(op.operands, key=lambda operand: entries(operand.value))
    count = entries(own.value)
    if count < CPU.cached_entries or hasattr(op.eqn.params["precision"], "accumulation_type"):
        return None
    value, steps = way_back(graph, own.value)
    if aval(value).dtype.itemsize >= 4 or not isinstance(value, Var):
        return None
    if is_turned_for_a_vector(other, steps) or has_bfloat16_kernel(op, other.is_vector):
        return None
    users = (user for user in graph.users.get(value, ()) if user)
    readers = sum(name_of(user) not in ("gather", *CUTS) for user in users)
    return Weight(value, steps, count, max(1, readers))
