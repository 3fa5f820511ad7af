"""The "layout" rule: a large weight that serves few rows goes first in its dot.

XLA:CPU repacks the right operand of a dot on every call, and reads the left one where it lies.
"""

from collections.abc import Sequence

from jax import lax
from jax.extend.core import JaxprEqn

from jaxfuse._cost.planner import Planner
from jaxfuse._cost.proposal import Proposal
from jaxfuse._graph.builder import Builder, shape
from jaxfuse._graph.contraction import Contraction
from jaxfuse._graph.graph import Graph
from jaxfuse._rules import joining

# Below this, a weight is repacked within the cache, and the order makes no difference.
LEAST_ELEMENTS = 2**15
LEAST_RATIO = 4


def apply(graph: Graph, planner: Planner) -> None:
    def propose(members: Sequence[JaxprEqn]) -> Proposal:
        op, build = Contraction.of(members[0]), Builder(graph, members[0])
        order = ("batch", "free", "summed")
        rows, weight = (x.arranged(build, order, order[1:]) for x in op.operands)
        # Without the barrier, XLA folds the transpose into the dot and swaps the operands back.
        result = build.emit(lax.optimization_barrier_p, op.emit(build, weight, rows))
        return Proposal({op.result: build.reshape(build.transpose(result, (1, 0)), shape(op.result))})

    for op in joining.contractions(graph):
        graph.refresh(op.eqn)
        if _is_candidate(graph, planner, op):
            offer = planner.choose(graph, "layout", [[op.eqn]], propose)
            if offer is not None:
                planner.carry_out(graph, offer)


def _is_candidate(graph: Graph, planner: Planner, op: Contraction) -> bool:
    if not planner.machine.measured or not op.is_symmetric or op.operands[0].batch:
        return False
    rows, weight = (joining.elements(planner, value) for value in op.eqn.invars)
    lopsided = weight >= max(LEAST_ELEMENTS, LEAST_RATIO * rows)
    # Turning a weight round costs more than it saves, unless that is done once for many uses.
    is_ready = op.operands[1].storage_order[-1] == "summed" or graph.reuse_of(op.eqn.invars[1:]) > 1
    return lopsided and is_ready and graph.mesh is None and not op.is_sharded(graph)
