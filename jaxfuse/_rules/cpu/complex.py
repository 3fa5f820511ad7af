"""The "complex" rule: a product of complex matrices becomes four real ones.

XLA:CPU's fastest kernels take real numbers only. The form with three products would cancel.
"""

import math
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn
from jaxfuse._base.compat import aval
from jaxfuse._choose.prices import COPY
from jaxfuse._graph.contraction import Contraction
from jaxfuse._graph.graph import Graph
from jaxfuse._rules.matching import Match

OPERATIONS = ["dot_general"]


def match(graph: Graph, eqn: JaxprEqn) -> Match | None:
    if {aval(x).dtype.name for x in (*eqn.invars, *eqn.outvars)} != {"complex64"}:
        return None
    lhs, rhs = Contraction.of(eqn).operands
    sides = lhs.sizes(lhs.free), lhs.sizes(lhs.summed), rhs.sizes(rhs.free)
    # Each array is copied into its parts, or out of them.
    if min(map(math.prod, sides)) < COPY or eqn.params["out_sharding"]:
        return None
    return Match(_by_parts, *eqn.invars, numbers=eqn.params["dimension_numbers"])


def _by_parts(a: jax.Array, b: jax.Array, *, numbers: Any) -> jax.Array:
    (rr, ri), (ir, ii) = (
        [lax.dot_general(x, y, numbers) for y in (b.real, b.imag)] for x in (a.real, a.imag)
    )
    return lax.complex(rr - ii, ri + ir)
