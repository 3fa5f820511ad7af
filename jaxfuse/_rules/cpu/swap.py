"""The "swap" rule: the larger operand of a batched dot goes first, where XLA:CPU need not turn it.

`einsum` puts attention's values first and its far larger weights second.
"""

import math
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn
from jaxfuse._base.compat import aval
from jaxfuse._choose.prices import TILE
from jaxfuse._graph.builder import entries
from jaxfuse._graph.contraction import Contraction, swapped_order
from jaxfuse._graph.graph import Graph
from jaxfuse._rules.matching import Match

OPERATIONS = ["dot_general"]
# The result gets turned in its place, so that must be smaller too.
LEAST_ENTRIES, LEAST_RATIO = 2**17, 2


def match(graph: Graph, eqn: JaxprEqn) -> Match | None:
    (lhs, rhs), (result,) = Contraction.of(eqn).operands, eqn.outvars
    others = LEAST_RATIO * max(entries(lhs.value), entries(result))
    is_turned = rhs.batch and rhs.free and rhs.is_in_order and rhs.storage_order[-1] == "summed"
    if (
        is_turned
        and entries(rhs.value) >= max(LEAST_ENTRIES, others)
        and math.prod(lhs.sizes(lhs.free)) >= TILE
        and aval(result).dtype == "float32"
    ):
        numbers = (rhs.summed, lhs.summed), (rhs.batch, lhs.batch)
        order = swapped_order(len(lhs.batch), len(rhs.free), len(lhs.free))
        return Match(_swapped, rhs.value, lhs.value, numbers=numbers, order=order)
    return None


def _swapped(x: jax.Array, y: jax.Array, *, numbers: Any, order: tuple[int, ...]) -> jax.Array:
    return lax.dot_general(x, y, numbers, preferred_element_type="float32").transpose(order)
