"""The "sum" rule: `a @ b + c @ d` becomes one dot, joined on the axis that it sums over."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn
from jaxfuse._base.compat import aval
from jaxfuse._cost.planner import Planner
from jaxfuse._cost.proposal import Proposal
from jaxfuse._graph.builder import Builder
from jaxfuse._graph.contraction import Contraction, Operand
from jaxfuse._graph.graph import Graph
from jaxfuse._rules import joining
from jaxfuse._rules.terms import SUMS, Term, is_inner, read_sum, write_sum


def apply(graph: Graph, planner: Planner) -> None:
    for root in graph.of_kind(SUMS):
        if not is_inner(graph, root):
            _Sum(graph, planner, root).merge()


class _Sum:
    def __init__(self, graph: Graph, planner: Planner, root: JaxprEqn) -> None:
        self.graph, self.planner, self.root = graph, planner, root
        self.terms, self.additions = read_sum(graph, root)
        self.by_dot = {term.op.eqn: term for term in self.terms if term.op}
        self.offered: dict[frozenset[JaxprEqn], list[Term]] = {}

    def merge(self) -> None:
        groups: dict[Hashable, list[JaxprEqn]] = defaultdict(list)
        for eqn, term in self.by_dot.items():
            if term.op and term.op.groups == (1, 1):
                groups[_key(self.graph, term, term.op)].append(eqn)
        for members in groups.values():
            merged = self.planner.merge(self.graph, "sum", members, self._propose, self._weight)
            if merged:
                self.terms = self.offered[frozenset(merged)]
        if len(groups) > 1:
            reason = "They are added up, but differ in type, precision, sharding or layout."
            self.planner.near_miss(self.graph, "sum", [eqns[0] for eqns in groups.values()], reason)

    def _weight(self, eqn: JaxprEqn) -> int:
        return joining.elements(self.planner, *eqn.invars)

    def _propose(self, members: Sequence[JaxprEqn]) -> Proposal:
        build = Builder(self.graph, members[0])
        ordered = joining.joining_order(self.graph, {eqn: eqn.invars for eqn in members})
        joined = [self.by_dot[eqn] for eqn in ordered]
        pairs = [self._signed(build, term, joined[0].negative) for term in joined]
        merged = Term(joined[0].finish(build, _join(build, pairs)), joined[0].negative)
        # The merged term takes the place of the first member, and the others keep their order.
        taken = set(members)
        terms = [
            merged if term is self.by_dot[members[0]] else term
            for term in self.terms
            if not term.op or term.op.eqn not in taken or term.op.eqn is members[0]
        ]
        self.offered[frozenset(members)] = terms
        total = write_sum(Builder(self.graph, self.root), terms)
        steps = [eqn for term in joined for eqn in term.steps]
        return Proposal({self.root.outvars[0]: total}, [*self.additions[: len(self.terms)], *steps])

    def _signed(self, build: Builder, term: Term, negative: bool) -> list[Operand]:
        assert term.op is not None
        pair = list(Contraction.of(term.op.eqn).operands)
        if term.negative != negative:
            side = min((0, 1), key=lambda side: joining.elements(self.planner, pair[side].value))
            pair[side] = pair[side].holding(build.apply(lax.neg, pair[side].value))
        return pair


def _key(graph: Graph, term: Term, op: Contraction) -> Hashable:
    values = (*op.eqn.invars, op.result)
    if op.is_dot:
        layout: Hashable = tuple((x.sizes(x.batch), x.sizes(x.free)) for x in op.operands)
    else:
        layout = op.window(0, "summed"), op.window(1, "summed")
    # Negating an integer wraps around, which a wider result would show.
    dtypes = {aval(value).dtype for value in values}
    negatable = len(dtypes) == 1 or all(jnp.issubdtype(dtype, jnp.inexact) for dtype in dtypes)
    sign = None if negatable else term.negative
    placement = joining.placement(graph, *values)
    return layout, op.settings, joining.types(*values), op.eqn.ctx, placement, term.steps_key, sign


def _join(build: Builder, pairs: Sequence[Sequence[Operand]]) -> list[Operand]:
    columns: Sequence[Sequence[Operand]] = list(zip(*pairs))
    indices = [joining.joinable_index(build.graph, column, "summed") for column in columns]
    if None in indices:
        columns, indices = [joining.flattened(build, column, "summed") for column in columns], [0]
    axes = [column[0].summed[indices[0] or 0] for column in columns]
    shards = max(build.graph.shards(column[0].value, axis) for column, axis in zip(columns, axes))
    return [
        column[0].holding(build.join([operand.value for operand in column], axis, shards))
        for column, axis in zip(columns, axes)
    ]
