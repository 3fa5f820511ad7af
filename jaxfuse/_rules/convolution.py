"""The "convolution" rule: in a loop or a branch, a convolution takes the one order that is fast.

XLA:CPU sorts the axes of a convolution itself only outside of those, and runs any other order in a
plain loop. Every gradient of a convolution has another order.
"""

import functools
from collections.abc import Sequence

from jax import lax
from jax.extend.core import JaxprEqn
from jaxfuse._base.compat import Atom
from jaxfuse._cost.planner import Planner
from jaxfuse._cost.proposal import Proposal
from jaxfuse._cost.work import fast_order, is_out_of_order
from jaxfuse._graph.builder import Builder
from jaxfuse._graph.contraction import Contraction
from jaxfuse._graph.graph import Graph
from jaxfuse._graph.splice import can_splice


def apply(graph: Graph, planner: Planner) -> None:
    if graph.is_nested and planner.machine.is_cpu:
        for eqn in graph.of_kind(["conv_general_dilated"]):
            graph.refresh(eqn)
            is_free = can_splice(graph, eqn.invars, whole=()) and not eqn.params["out_sharding"]
            if is_free and is_out_of_order(Contraction.of(eqn)):
                planner.rewrite(graph, "convolution", [eqn], functools.partial(_propose, graph))


def _propose(graph: Graph, members: Sequence[JaxprEqn]) -> Proposal:
    (eqn,), build = members, Builder(graph, members[0])
    written = eqn.params["dimension_numbers"]
    fast = fast_order(len(written.lhs_spec))

    def moved(x: Atom, old: Sequence[int], new: Sequence[int]) -> Atom:
        return build.transpose(x, [axis for _, axis in sorted(zip(new, old))])

    operands = map(moved, eqn.invars, written, fast)
    params = eqn.params | {"dimension_numbers": fast}
    result = build.emit(lax.conv_general_dilated_p, *operands, **params)
    return Proposal({eqn.outvars[0]: moved(result, fast.out_spec, written.out_spec)})
