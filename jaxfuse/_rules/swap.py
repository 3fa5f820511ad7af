"""The "swap" rule: the larger operand of a batched dot goes first, where XLA:CPU need not turn it.

`einsum` puts attention's values first and its far larger weights second.
"""

from collections.abc import Sequence

from jax.extend.core import JaxprEqn
from jaxfuse._base.compat import aval
from jaxfuse._cost.planner import Planner
from jaxfuse._cost.proposal import Proposal
from jaxfuse._graph.builder import Builder
from jaxfuse._graph.contraction import Contraction, swapped_order
from jaxfuse._graph.graph import Graph
from jaxfuse._rules import joining

LEAST_ELEMENTS, LEAST_RATIO = 2**17, 2


def apply(graph: Graph, planner: Planner) -> None:
    def propose(members: Sequence[JaxprEqn]) -> Proposal:
        graph.refresh(members[0])
        op, build = Contraction.of(members[0]), Builder(graph, members[0])
        lhs, rhs = op.operands
        order = swapped_order(len(lhs.batch), len(rhs.free), len(lhs.free))
        return Proposal({op.result: build.transpose(op.emit(build, rhs, lhs), order)})

    for op in joining.contractions(graph) if planner.machine.is_cpu else ():
        small, large = (joining.elements(planner, x) for x in op.eqn.invars)
        is_lopsided = large >= max(LEAST_ELEMENTS, LEAST_RATIO * small)
        is_plain = op.is_symmetric and op.eqn.params["out_sharding"] is None
        if is_lopsided and is_plain and op.turns_its_right and aval(op.result).dtype == "float32":
            planner.rewrite(graph, "swap", [op.eqn], propose)
