"""Find equations that can run together, during one topological sort.

Candidates wait in cohorts by key while everything else runs. Whatever is in one cohort when
nothing else can run is independent, and merging it cannot close a cycle with another group.
"""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from jax.extend.core import JaxprEqn
from jaxfuse._graph.graph import Graph

# Given the waiting equations, rewrites some and returns those.
Merge = Callable[[list[JaxprEqn]], Iterable[JaxprEqn]]


@dataclass(eq=False)
class Cohort:
    """Equations with one key."""

    merge: Merge
    # How many equations will ever come, less those that have left.
    expected: int = 0
    # Whether to give up on this cohort before one that may hold dots.
    optional: bool = False
    waiting: dict[JaxprEqn, None] = field(default_factory=dict)
    version: int = 0


# The cohorts of an equation whose operands are all final.
Matcher = Callable[[JaxprEqn], Sequence[Cohort]]


def cohorts_by_key(
    keys: Iterable[tuple[JaxprEqn, Hashable]],
    merge: Callable[[Hashable, list[JaxprEqn]], Iterable[JaxprEqn]],
) -> dict[JaxprEqn, list[Cohort]]:
    """The cohorts of each equation that has a key in common with another."""
    members: dict[Hashable, dict[JaxprEqn, None]] = defaultdict(dict)
    for eqn, key in keys:
        members[key][eqn] = None
    cohorts: dict[JaxprEqn, list[Cohort]] = {}
    for key, eqns in members.items():
        if len(eqns) > 1:
            cohort = Cohort(lambda ready, key=key: merge(key, ready), len(eqns))
            for eqn in eqns:
                cohorts.setdefault(eqn, []).append(cohort)
    return cohorts


def sweep(graph: Graph, match: Matcher) -> None:
    graph.settle()
    _Sweep(graph, match).run()
    graph.settle()


class _Sweep:
    def __init__(self, graph: Graph, match: Matcher) -> None:
        self.graph, self.match = graph, match
        self.dependents: dict[JaxprEqn, list[JaxprEqn]] = defaultdict(list)
        self.blockers: dict[JaxprEqn, int] = dict.fromkeys(graph.eqns, 0)
        for eqn in graph.eqns:
            for earlier in graph.prerequisites(eqn):
                self.dependents[earlier].append(eqn)
                self.blockers[eqn] += 1
        self.ready = [graph.position[eqn] for eqn, count in self.blockers.items() if not count]
        self.held: dict[JaxprEqn, list[Cohort]] = {}
        self.arrival: dict[JaxprEqn, int] = {}
        graph.withheld = self.held
        self.touched: dict[Cohort, None] = {}
        self.queue: list[tuple[tuple[int, int, int], int, int, Cohort]] = []
        self.ticket = itertools.count()

    def run(self) -> None:
        while True:
            self._drain()
            cohort = self._best()
            if cohort is None:
                return
            members = sorted(cohort.waiting, key=self.graph.position.__getitem__)
            merged = set(cohort.merge(members))
            for eqn in members:
                for left in list(self.held[eqn]) if eqn in merged else [cohort]:
                    self._leave(eqn, left)

    def _drain(self) -> None:
        while self.ready:
            eqn = self.graph.eqns[heapq.heappop(self.ready)]
            self.graph.refresh(eqn)
            cohorts = list(self.match(eqn))
            if not cohorts:
                self._finish(eqn)
                continue
            self.held[eqn], self.arrival[eqn] = cohorts, next(self.ticket)
            for cohort in cohorts:
                cohort.waiting[eqn] = None
                self.touched[cohort] = None

    def _best(self) -> Cohort | None:
        """The largest cohort that is complete; failing that, the one that has waited longest."""
        for cohort in self.touched:
            cohort.version += 1
            if size := len(cohort.waiting):
                first = self.graph.position[next(iter(cohort.waiting))]
                complete = size >= cohort.expected
                rank = (0, -size, first) if complete else (2, first, -size)
                if cohort.optional and not complete:
                    rank = (1, self.arrival[next(iter(cohort.waiting))], 0)
                heapq.heappush(self.queue, (rank, next(self.ticket), cohort.version, cohort))
        self.touched.clear()
        while self.queue:
            _, _, version, cohort = heapq.heappop(self.queue)
            if version == cohort.version:
                return cohort
        return None

    def _leave(self, eqn: JaxprEqn, cohort: Cohort) -> None:
        del cohort.waiting[eqn]
        cohort.expected -= 1
        self.touched[cohort] = None
        self.held[eqn].remove(cohort)
        if not self.held[eqn]:
            del self.held[eqn]
            self._finish(eqn)

    def _finish(self, eqn: JaxprEqn) -> None:
        for later in self.dependents[eqn]:
            self.blockers[later] -= 1
            if not self.blockers[later]:
                heapq.heappush(self.ready, self.graph.position[later])
