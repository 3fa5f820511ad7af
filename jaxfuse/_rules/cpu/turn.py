"""The "turn" rule: a loop constant is transposed once, where XLA:CPU would do so at every step."""

import functools
from collections.abc import Sequence

from jax.extend.core import JaxprEqn
from jaxfuse._choose.planner import Planner
from jaxfuse._choose.proposal import Proposal
from jaxfuse._graph.builder import Builder
from jaxfuse._graph.contraction import Contraction, Operand, contractions, swapped_order
from jaxfuse._graph.graph import Graph

# A smaller operand is turned in the nearest caches.
LEAST_ENTRIES = 2**14


def apply(graph: Graph, planner: Planner) -> None:
    def is_wanted(op: Contraction, x: Operand) -> bool:
        # Beside a larger operand or result, turning it is a small part of the dot.
        sizes = map(planner.entries, (*op.eqn.invars, op.result))
        is_large = planner.entries(x.value) >= max(LEAST_ENTRIES, *sizes)
        return is_large and not x.is_in_order and graph.reuse_of([x.value]) > 1

    def propose(sides: Sequence[bool], members: Sequence[JaxprEqn]) -> Proposal:
        op, build = Contraction.of(members[0]), Builder(graph, members[0])
        order = "batch", "free", "summed"
        lhs, rhs = (x.arranged(build, order, ()) if s else x for x, s in zip(op.operands, sides))
        if sides[0] or not (rhs.batch and op.is_symmetric and not op.is_sharded(graph)):
            return Proposal({op.result: op.emit(build, lhs, rhs)})
        # On the right of a batched dot, XLA would turn it back at every step.
        back = swapped_order(len(lhs.batch), len(rhs.free), len(lhs.free))
        return Proposal({op.result: build.transpose(op.emit(build, rhs, lhs), back)})

    for op in contractions(graph) if graph.reuses else ():
        graph.refresh(op.eqn)
        sides = [is_wanted(op, x) for x in Contraction.of(op.eqn).operands]
        if op.is_dot and sum(sides) == 1:
            planner.rewrite(graph, "turn", [op.eqn], functools.partial(propose, sides))
