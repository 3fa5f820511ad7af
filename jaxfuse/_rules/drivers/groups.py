"""The driver for groups: operations with one key, of which none needs another's result.

Its rule has a class `Merger`, which is derived from `GroupRule`.
"""

import abc
import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from types import ModuleType
from typing import Any

from jax.extend.core import JaxprEqn
from jaxfuse._base import failure
from jaxfuse._choose.offer import Offer
from jaxfuse._choose.planner import Planner
from jaxfuse._graph.graph import Graph
from jaxfuse._graph.match import Match
from jaxfuse._graph.schedule import Cohort, cohorts_by_key, sweep

# Merged dots may share an operand in turn, as when several inputs meet several weights.
MOST_PASSES = 3


class GroupRule(abc.ABC):
    """One pass of a rule over one graph."""

    # Whether it only gets what other rules have left, so that turning it down is no news.
    is_last_resort = False

    def __init__(self, name: str, graph: Graph, planner: Planner) -> None:
        self.name, self.graph, self.planner = name, graph, planner
        self._losses: set[Hashable] = set()

    @abc.abstractmethod
    def keys(self) -> Iterable[tuple[JaxprEqn, Hashable]]:
        """Each candidate, with a key that is equal for those that can be merged."""

    @abc.abstractmethod
    def match(self, key: Any, members: Sequence[JaxprEqn]) -> Match: ...

    def weight(self, key: Any, eqn: JaxprEqn) -> int:
        """Light members are also offered without the heavy ones."""
        return 1

    def price_key(self, key: Any, members: Sequence[JaxprEqn]) -> Hashable:
        """Equal for groups that have one estimate, so that a loss is built only once. Or None."""
        return None

    def sweep(self, cohorts: Mapping[JaxprEqn, Sequence[Cohort]]) -> None:
        sweep(self.graph, lambda eqn: cohorts.get(eqn, ()))

    def finish(self, is_first_pass: bool) -> bool:
        """Report near misses, and say whether another pass may find more."""
        return False

    def merge(self, key: Any, ready: Sequence[JaxprEqn]) -> Sequence[JaxprEqn]:
        """Offer the candidates that are ready together, and return those that were merged."""
        planner, least = self.planner, self.planner.options.min_branches
        if 1 < len(ready) < least:
            reason = f"There are fewer than min_branches={least}."
            planner.near_miss(self.graph, self.name, ready, reason, "Lower min_branches.")
        if len(ready) < least or not planner.is_first_time(self.name, ready):
            return ()
        offers, price_key = [], None
        with failure.survivable(planner.options, failure.left_out(self.name)):
            if (price_key := self.price_key(key, ready)) in self._losses:
                return ()
            parts = () if planner.options.forced else _lighter_parts(ready, key, self.weight)
            choices = [ready, *(part for part in parts if len(part) >= least)]
            offers = [Offer(self.graph, self.name, self.match(key, own)) for own in choices]
        decision = planner.decide(offers)
        if decision.accepted:
            return decision.accepted.members
        is_reported_once = self.is_last_resort or not planner.record.explaining
        answers = [planner.policy.by_estimate(each) for each in decision.estimates.values()]
        gains_nothing = len(answers) == len(offers) and not any(x.is_yes for x in answers)
        if price_key and gains_nothing and is_reported_once and not planner.options.forced:
            self._losses.add(price_key)
        earlier = {(name, frozenset(ready)) for name in ("shared", "sum")}
        if not self.is_last_resort or planner.asked.isdisjoint(earlier):
            decision.report_refusal(planner.record)
        return ()


def run(name: str, rule: ModuleType, graph: Graph, planner: Planner) -> None:
    for attempt in range(MOST_PASSES):
        merger: GroupRule = rule.Merger(name, graph, planner)
        cohorts, goes_on = {}, False
        with failure.survivable(planner.options, failure.left_out(name)):
            cohorts = cohorts_by_key(merger.keys(), merger.merge)
        if cohorts:
            merger.sweep(cohorts)
        with failure.survivable(planner.options, failure.left_out(name)):
            goes_on = merger.finish(is_first_pass=attempt == 0)
        if not goes_on:
            return


def _lighter_parts(
    members: Sequence[JaxprEqn], key: Hashable, weight: Callable[[Any, JaxprEqn], int]
) -> list[list[JaxprEqn]]:
    """The members below each of the two widest gaps in weight."""
    weights = {eqn: weight(key, eqn) for eqn in members}
    steps = itertools.pairwise(sorted(set(weights.values())))
    gaps = sorted(((high / low, low) for low, high in steps if high >= 2 * low), reverse=True)
    return [[eqn for eqn in members if weights[eqn] <= low] for _, low in gaps[:2]]
