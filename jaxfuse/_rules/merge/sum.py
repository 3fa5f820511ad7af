"""The "sum" rule: `a @ b + c @ d` becomes one dot, joined on the axis that it sums over."""

from collections.abc import Hashable, Iterator, Sequence

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn
from jaxfuse._base.compat import aval
from jaxfuse._base.sequences import with_item
from jaxfuse._choose.planner import Planner
from jaxfuse._graph.builder import Builder
from jaxfuse._graph.contraction import Contraction, Operand
from jaxfuse._graph.graph import Graph, Refusal
from jaxfuse._graph.match import Match, Replacements
from jaxfuse._rules.drivers.groups import GroupRule
from jaxfuse._rules.merge import joining
from jaxfuse._rules.merge.terms import SUMS, Sum, Term, read_sum, runs, write_sum


class Merger(GroupRule):
    """A key is the last addition of a sum, and the number of a run of dots in it."""

    def keys(self) -> Iterator[tuple[JaxprEqn, Hashable]]:
        self._sums: dict[JaxprEqn, Sum] = {}
        read: set[JaxprEqn] = set()
        for root in reversed(self.graph.of_kind(SUMS)):
            if root not in read:
                self._sums[root] = found = read_sum(self.graph, root)
                read.update(found.additions)
                for number, run in enumerate(self._runs(found)):
                    yield from ((term.op.eqn, (root, number)) for term in run if term.op)

    def _runs(self, found: Sum) -> list[list[Term]]:
        if sum(term.op is not None for term in found.terms) < 2:
            return []
        own = runs(found.terms, lambda term: key(self.graph, term))
        if len(own) > 1:
            reason = "They are added up, but differ in dtype, precision, sharding or layout."
            if len({key(self.graph, run[0]) for run in own}) == 1:
                reason = "They are added up, but reordering their terms could lose accuracy."
            firsts = [run[0].op.eqn for run in own if run[0].op]
            self.planner.near_miss(self.graph, "sum", firsts, reason)
        return own

    def weight(self, key: Hashable, eqn: JaxprEqn) -> int:
        return self.planner.entries(*eqn.invars)

    def match(self, key: tuple[JaxprEqn, int], members: Sequence[JaxprEqn]) -> Match:
        graph, root, found, taken = self.graph, key[0], self._sums[key[0]], set(members)
        places = [i for i, term in enumerate(found.terms) if term.op and term.op.eqn in taken]
        by_dot = {term.op.eqn: term for i in places if (term := found.terms[i]).op}
        after = Sum([], found.additions)

        def merged() -> Replacements:
            build, joined = Builder(graph, members[0]), list(by_dot.values())
            refuse_differences(self.planner, joined)
            if len({term.negative for term in joined}) == 1:
                ordered = joining.joining_order(graph, {eqn: eqn.invars for eqn in by_dot})
                joined = [by_dot[eqn] for eqn in ordered]
            pairs = [signed(build, self.planner, term, joined[0].negative) for term in joined]
            value = joined[0].finish(build, join(build, pairs), len(members) == len(found.terms))
            # The merged term takes the place of the last member, and the others keep their order.
            terms = with_item(found.terms, places[-1], Term(value, joined[0].negative))
            left_out, (result,) = set(places[:-1]), root.outvars
            after.terms.extend(term for i, term in enumerate(terms) if i not in left_out)
            return {result: write_sum(Builder(graph, root), after.terms, aval(result).dtype)}

        steps = [eqn for term in by_dot.values() for eqn in term.steps]
        removed = [*found.additions[: len(found.terms)], *steps]
        return Match(merged, members, removed, if_accepted=lambda: self._sums.update({root: after}))


def refuse_differences(planner: Planner, terms: Sequence[Term]) -> None:
    """Apart, equal dots round alike, and their difference is exact."""
    if not planner.options.forced and len({term.negative for term in terms}) > 1:
        raise Refusal("One is subtracted from another, so merging could lose accuracy.")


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
