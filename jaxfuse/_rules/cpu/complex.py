"""The "complex" rule: a product of complex matrices becomes four real ones.

XLA:CPU's fastest kernels take real numbers only. The form with three products would cancel.
"""

from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn
from jaxfuse._base.compat import aval
from jaxfuse._base.platforms import CPU, Work
from jaxfuse._choose.planner import Planner
from jaxfuse._graph.builder import entries
from jaxfuse._graph.contraction import Contraction
from jaxfuse._graph.graph import Graph
from jaxfuse._graph.match import Form, Match, Stated

OPERATIONS = ["dot_general"]


def match(graph: Graph, eqn: JaxprEqn, planner: Planner) -> Match | None:
    if {aval(x).dtype.name for x in (*eqn.invars, *eqn.outvars)} != {"complex64"}:
        return None
    products = Contraction.of(eqn).multiplications
    if products < CPU.least_products or eqn.params["out_sharding"]:
        return None
    # Each array is copied into its parts, or out of them.
    parts = Work(
        multiplications=4 * products, gathered=sum(map(entries, (*eqn.invars, *eqn.outvars)))
    )
    form = Form(_by_parts, *eqn.invars, numbers=eqn.params["dimension_numbers"])
    return Match(form, stated=Stated(Work(complex_products=products), parts))


def _by_parts(a: jax.Array, b: jax.Array, *, numbers: Any) -> jax.Array:
    (rr, ri), (ir, ii) = (
        [lax.dot_general(x, y, numbers) for y in (b.real, b.imag)] for x in (a.real, a.imag)
    )
    return lax.complex(rr - ii, ri + ir)
