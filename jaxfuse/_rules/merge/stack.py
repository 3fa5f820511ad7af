"""The "stack" rule: independent dots of one shape become one batched dot."""

from collections import Counter
from collections.abc import Hashable, Sequence

from jax.extend.core import JaxprEqn
from jaxfuse._choose.planner import Planner
from jaxfuse._choose.proposal import Proposal
from jaxfuse._graph.builder import Builder
from jaxfuse._graph.contraction import Contraction, Operand, contractions
from jaxfuse._graph.graph import Graph, identity
from jaxfuse._graph.primitives import CUTS
from jaxfuse._graph.schedule import buckets_by_key
from jaxfuse._rules.merge import joining
from jaxfuse._rules.merge.epilogue import sweep_with_epilogues


def apply(graph: Graph, planner: Planner) -> None:
    def propose(members: Sequence[JaxprEqn]) -> Proposal:
        build = Builder(graph, members[0])
        ordered = joining.joining_order(graph, {eqn: eqn.invars for eqn in members})
        ops = [Contraction.of(eqn) for eqn in ordered]
        lhs, rhs = (_stacked(build, column) for column in zip(*(op.operands for op in ops)))
        pieces = build.unstack(ops[0].emit(build, lhs, rhs), 0)
        return Proposal({op.result: piece for op, piece in zip(ops, pieces)})

    refused: set[Hashable] = set()

    def merge(key: Hashable, ready: list[JaxprEqn]) -> Sequence[JaxprEqn]:
        if not planner.options.forced:
            # Dots that share an operand are better joined, or left apart, than given copies of it.
            uses = Counter(identity(x) for eqn in ready for x in eqn.invars)
            ready = [eqn for eqn in ready if all(uses[identity(x)] == 1 for x in eqn.invars)]
        # Nearly every layer offers a stack, and the estimate for each is the same.
        operands = [graph.viewed(x) for eqn in ready for x in eqn.invars]
        kind = key, *((graph.reuse_of([x]), graph.producer(x, *CUTS) is None) for x in operands)
        if kind in refused and not planner.options.forced:
            return ()
        merged = planner.merge(graph, "stack", ready, propose)
        if not merged:
            refused.add(kind)
        return merged

    keys = [(op.eqn, _key(graph, op)) for op in contractions(graph) if op.is_dot]
    buckets = buckets_by_key(keys, merge)
    if buckets:
        sweep_with_epilogues(graph, planner, buckets)


def _key(graph: Graph, op: Contraction) -> Hashable:
    values = (*op.eqn.invars, op.result)
    sizes = tuple(operand.sizes(axes) for operand in op.operands for axes in operand.roles)
    return sizes, op.settings, joining.types(*values), op.eqn.ctx, joining.placement(graph, *values)


def _stacked(build: Builder, operands: Sequence[Operand]) -> Operand:
    if any(operand.roles != operands[0].roles for operand in operands):
        operands = joining.flattened(build, operands)
    return operands[0].with_new_axis(build.stack([x.value for x in operands], 0), "batch")
