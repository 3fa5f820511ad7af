"""The "sum" rule: `a @ b + c @ d` becomes one dot, joined on the axis that it sums over."""

from collections.abc import Hashable, Sequence

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn
from jaxfuse._base.compat import aval
from jaxfuse._choose.planner import Planner
from jaxfuse._choose.proposal import Proposal
from jaxfuse._graph.builder import Builder
from jaxfuse._graph.contraction import Contraction, Operand
from jaxfuse._graph.graph import Graph, Refusal
from jaxfuse._rules.merge import joining
from jaxfuse._rules.merge.terms import SUMS, Sum, Term, read_sum, runs, write_sum


def apply(graph: Graph, planner: Planner) -> None:
    read: set[JaxprEqn] = set()
    sums = []
    for root in reversed(graph.of_kind(SUMS)):
        if root not in read:
            sums.append(found := read_sum(graph, root))
            read.update(found.additions)
    for found in reversed(sums):
        _Merger(graph, planner, found).merge()


class _Merger:
    def __init__(self, graph: Graph, planner: Planner, found: Sum) -> None:
        self.graph, self.planner, self.root = graph, planner, found.additions[0]
        self.terms, self.additions = found.terms, found.additions
        self.by_dot = {term.op.eqn: term for term in self.terms if term.op}
        self.offered: dict[frozenset[JaxprEqn], list[Term]] = {}

    def merge(self) -> None:
        if len(self.by_dot) < 2:
            return
        found = runs(self.terms, lambda term: key(self.graph, term))
        groups = [[term.op.eqn for term in run if term.op] for run in found]
        for members in groups:
            merged = self.planner.merge(self.graph, "sum", members, self._propose, self._weight)
            if merged:
                self.terms = self.offered[frozenset(merged)]
        if len(groups) > 1:
            reason = "They are added up, but differ in type, precision, sharding or layout."
            if len({key(self.graph, run[0]) for run in found}) == 1:
                reason = "They are added up, but the terms between them may be there to cancel."
            self.planner.near_miss(self.graph, "sum", [eqns[0] for eqns in groups], reason)

    def _weight(self, eqn: JaxprEqn) -> int:
        return self.planner.entries(*eqn.invars)

    def _propose(self, members: Sequence[JaxprEqn]) -> Proposal:
        build, (result,) = Builder(self.graph, members[0]), self.root.outvars
        joined = [self.by_dot[eqn] for eqn in members]
        refuse_differences(self.planner, joined)
        taken = set(members)
        places = [i for i, term in enumerate(self.terms) if term.op and term.op.eqn in taken]
        if len({term.negative for term in joined}) == 1:
            ordered = joining.joining_order(self.graph, {eqn: eqn.invars for eqn in members})
            joined = [self.by_dot[eqn] for eqn in ordered]
        pairs = [signed(build, self.planner, term, joined[0].negative) for term in joined]
        value = joined[0].finish(build, join(build, pairs), len(members) == len(self.terms))
        # The merged term takes the place of the last member, and the others keep their order.
        terms, left_out = list(self.terms), set(places[:-1])
        terms[places[-1]] = Term(value, joined[0].negative)
        terms = [term for i, term in enumerate(terms) if i not in left_out]
        self.offered[frozenset(members)] = terms
        total = write_sum(Builder(self.graph, self.root), terms, aval(result).dtype)
        steps = [eqn for term in joined for eqn in term.steps]
        return Proposal({result: total}, [*self.additions[: len(self.terms)], *steps])


def refuse_differences(planner: Planner, terms: Sequence[Term]) -> None:
    """Apart, equal dots round alike, and their difference is exact."""
    if not planner.options.forced and len({term.negative for term in terms}) > 1:
        raise Refusal("One is subtracted from another, and they may be there to cancel.")


def signed(build: Builder, planner: Planner, term: Term, negative: bool) -> list[Operand]:
    assert term.op is not None
    pair = list(Contraction.of(term.op.eqn).operands)
    if term.negative != negative:
        side = min((0, 1), key=lambda side: planner.entries(pair[side].value))
        pair[side] = pair[side].holding(build.apply(lax.neg, pair[side].value))
    return pair


def key(graph: Graph, term: Term) -> Hashable:
    """Equal for terms that can be one dot, and None for one that cannot be joined."""
    op = term.op
    if op is None or op.groups != (1, 1):
        return None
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


def join(build: Builder, pairs: Sequence[Sequence[Operand]]) -> list[Operand]:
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
