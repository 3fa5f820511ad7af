"""The "stack" rule: independent dots of one shape become one batched dot."""

import functools
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence

from jax.extend.core import JaxprEqn
from jaxfuse._graph.builder import Builder
from jaxfuse._graph.contraction import Contraction, Operand, contractions
from jaxfuse._graph.graph import Graph, identity
from jaxfuse._graph.match import Match, Replacements
from jaxfuse._graph.primitives import CUTS
from jaxfuse._graph.schedule import Cohort
from jaxfuse._rules.drivers.groups import GroupRule
from jaxfuse._rules.merge import joining
from jaxfuse._rules.merge.epilogue import sweep_with_epilogues


class Merger(GroupRule):
    is_last_resort = True

    def keys(self) -> list[tuple[JaxprEqn, Hashable]]:
        return [(op.eqn, _key(self.graph, op)) for op in contractions(self.graph) if op.is_dot]

    def match(self, key: Hashable, members: Sequence[JaxprEqn]) -> Match:
        return Match(functools.partial(_batched, self.graph, members), members)

    def price_key(self, key: Hashable, members: Sequence[JaxprEqn]) -> Hashable:
        """Nearly every layer offers a stack, and the estimate for each is the same."""
        graph = self.graph
        operands = [graph.viewed(x) for eqn in members for x in eqn.invars]
        return key, *((graph.reuse_of([x]), graph.producer(x, *CUTS) is None) for x in operands)

    def sweep(self, cohorts: Mapping[JaxprEqn, Sequence[Cohort]]) -> None:
        sweep_with_epilogues(self.graph, self.planner, cohorts)

    def merge(self, key: Hashable, ready: Sequence[JaxprEqn]) -> Sequence[JaxprEqn]:
        if not self.planner.options.forced:
            # Dots that share an operand are better joined, or left apart, than given copies of it.
            uses = Counter(identity(x) for eqn in ready for x in eqn.invars)
            ready = [eqn for eqn in ready if all(uses[identity(x)] == 1 for x in eqn.invars)]
        return super().merge(key, ready)


def _batched(graph: Graph, members: Sequence[JaxprEqn]) -> Replacements:
    build = Builder(graph, members[0])
    ordered = joining.joining_order(graph, {eqn: eqn.invars for eqn in members})
    ops = [Contraction.of(eqn) for eqn in ordered]
    lhs, rhs = (_stacked(build, column) for column in zip(*(op.operands for op in ops)))
    return dict(zip((op.result for op in ops), build.unstack(ops[0].emit(build, lhs, rhs), 0)))


def _key(graph: Graph, op: Contraction) -> Hashable:
    values = (*op.eqn.invars, op.result)
    sizes = tuple(operand.sizes(axes) for operand in op.operands for axes in operand.roles)
    return sizes, op.settings, joining.types(*values), op.eqn.ctx, joining.placement(graph, *values)


def _stacked(build: Builder, operands: Sequence[Operand]) -> Operand:
    if any(operand.roles != operands[0].roles for operand in operands):
        operands = joining.flattened(build, operands)
    return operands[0].with_new_axis(build.stack([x.value for x in operands], 0), "batch")
