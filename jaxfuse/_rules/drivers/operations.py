"""The driver for operations.

Its rule has `OPERATIONS`, the names of the primitives that it looks at, and
`match(graph, eqn, planner)`. That returns a `Match`, several for the estimate to choose from, or
None. It may raise a `Refusal`, with a sentence for the report. Unless the rule sets
`TAKES_ANY_OPERANDS`, it sees only operands of known sizes in a device's memory.
"""

import dataclasses
from collections.abc import Sequence
from types import ModuleType

from jax.extend.core import JaxprEqn
from jaxfuse._base import failure
from jaxfuse._choose.offer import Offer
from jaxfuse._choose.planner import Planner
from jaxfuse._graph import forms
from jaxfuse._graph.graph import Graph, Refusal
from jaxfuse._graph.match import Match


def run(names: Sequence[str], rule: ModuleType, graph: Graph, planner: Planner) -> None:
    """`names` are those of the rule's lines in the table that have their turn now."""
    gone: set[JaxprEqn] = set()
    for eqn in graph.of_kind(rule.OPERATIONS):
        graph.refresh(eqn)
        offers: list[Offer] = []
        if eqn not in gone:
            with failure.survivable(planner.options, failure.left_out(names[0])):
                offers = _offers(names, rule, graph, eqn, planner)
        if offers and gone.isdisjoint([*offers[0].members, *offers[0].match.also_removed]):
            decision = planner.decide(offers)
            if decision.accepted:
                gone.update(decision.accepted.members, decision.accepted.match.also_removed)
            elif not (decision.is_a_loss and offers[0].match.stated):
                decision.report_refusal(planner.record)


def _offers(
    names: Sequence[str], rule: ModuleType, graph: Graph, eqn: JaxprEqn, planner: Planner
) -> list[Offer]:
    used = list(filter(planner.uses, names))
    if not (hasattr(rule, "TAKES_ANY_OPERANDS") or forms.can_replace(graph, eqn)):
        return []
    try:
        found = rule.match(graph, eqn, planner)
        matches = [found] if isinstance(found, Match) else list(found or ())
    except Refusal as refusal:
        if used:
            planner.near_miss(graph, used[0], [eqn], *refusal.args)
        return []
    offers = []
    for match in matches:
        own = (x for x in match.rules or names if x in (names if match.is_repair else used))
        if name := next(own, None):
            match = match if match.members else dataclasses.replace(match, members=[eqn])
            offers.append(Offer(graph, name, match))
    return offers
