"""The "store" rule: a costly value is stored, where XLA:CPU would compute it in each reader."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var
from jaxfuse._base.compat import aval, name_of
from jaxfuse._base.platforms import CPU, Work, copying
from jaxfuse._choose.planner import Planner
from jaxfuse._graph.builder import Builder, entries
from jaxfuse._graph.graph import Graph
from jaxfuse._graph.match import Match, Replacements, Stated
from jaxfuse._graph.rereading import worth_storing
from jaxfuse._graph.storing import stored_p

# XLA takes these for cheap.
OPERATIONS = ["sin", "cos"]


def match(graph: Graph, eqn: JaxprEqn, planner: Planner) -> Match | None:
    (result,) = eqn.outvars
    if aval(result).dtype.itemsize < CPU.working_bytes or not _is_large(graph, eqn):
        return None
    if (times := planner.once(_repeated, graph).get(result)) is None:
        return None

    def replacements() -> Replacements:
        withheld, graph.withheld = graph.withheld, [eqn]
        build = Builder(graph, eqn)
        value = build.emit(eqn.primitive, *eqn.invars, **eqn.params)
        graph.withheld = withheld
        return {result: build.emit(stored_p, value)}

    once = Work(sines=entries(result))
    return Match(replacements, stated=Stated(once * times, once + copying(entries(result)), 1))


def _is_large(graph: Graph, eqn: JaxprEqn) -> bool:
    return graph.runs * entries(eqn.outvars[0]) >= CPU.cached_entries


def _repeated(graph: Graph) -> dict[Var, float]:
    def pays(eqn: JaxprEqn, times: float) -> bool:
        return name_of(eqn) in OPERATIONS and times > 1

    return worth_storing(graph.eqns, graph.outputs, pays)


def example_coupled_phases(rows: Any = (256, 6), columns: Any = (128, 5)) -> Any:
    def pull(x: jax.Array) -> jax.Array:
        s = jnp.sin(x)
        return s[::-1] + s[:, ::-1] - 2 * s

    return pull, [(rows, columns)]
