"""The "epilogue" rule: what follows every branch of a merge runs once, before the split."""

import contextlib
import functools
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from jax.extend.core import JaxprEqn, Var
from jaxfuse._base.compat import aval, name_of
from jaxfuse._choose.offer import Offer
from jaxfuse._choose.planner import Planner
from jaxfuse._graph.builder import Builder, shape
from jaxfuse._graph.graph import Graph, Refusal
from jaxfuse._graph.load import is_unpacking
from jaxfuse._graph.match import Match, Replacements
from jaxfuse._graph.primitives import ARITHMETIC, CUTS, JOINS, REDUCTIONS
from jaxfuse._graph.schedule import Cohort, Merge, sweep
from jaxfuse._rules.drivers.groups import GroupRule
from jaxfuse._rules.merge import lockstep


def sweep_with_epilogues(
    graph: Graph, planner: Planner, dots: Mapping[JaxprEqn, Sequence[Cohort]]
) -> None:
    """Merge the cohorts of `dots`. Epilogues go in the same sweep, since they make joins free."""
    if not planner.uses("epilogue"):
        sweep(graph, lambda eqn: dots.get(eqn, ()))
        return
    groups = {cohort for cohorts in dots.values() for cohort in cohorts}
    epilogues = _Epilogues(graph, planner, {cohort.expected for cohort in groups})
    for cohort in groups:
        cohort.merge = functools.partial(epilogues.follow, cohort.merge)
    sweep(graph, lambda eqn: dots.get(eqn) or epilogues.cohorts_of(eqn))


@dataclass
class _Chain:
    """The steps that follow one split. The policy is asked about the first, and only that."""

    accepted: bool = False


class _Epilogues(GroupRule):
    """A key is the split whose pieces the members read. Those appear during another's sweep."""

    def __init__(self, graph: Graph, planner: Planner, group_sizes: set[int]) -> None:
        super().__init__("epilogue", graph, planner)
        self.group_sizes = group_sizes
        self.chains: dict[JaxprEqn, _Chain] = {}
        self.branch_counts: set[int] = set()
        self.cohorts: dict[Hashable, Cohort] = {}
        self.arrivals: Counter[Hashable] = Counter()
        self.branch: dict[JaxprEqn, int] = {}
        # The axis that merged branches lie along, by their number and shape.
        self.merged_axes: dict[Hashable, int] = {}

    def keys(self) -> tuple[()]:
        return ()

    def match(self, key: JaxprEqn, members: Sequence[JaxprEqn]) -> Match:
        def once() -> Replacements:
            build, short = Builder(self.graph, members[0]), self.planner.platform.short_axis
            pieces = lockstep.run_once(build, key, members, short)
            # The new split stands in for the old one.
            removed.append(self.graph.source(pieces[0]))
            return {eqn.outvars[0]: piece for eqn, piece in zip(members, pieces)}

        removed: list[JaxprEqn] = []
        return Match(once, members, removed, is_same_work=True)

    def follow(self, merge: Merge, ready: list[JaxprEqn]) -> Iterable[JaxprEqn]:
        merged = list(merge(ready))
        if merged and (cut := self.graph.producer(self.graph.current(merged[0].outvars[0]), *CUTS)):
            self._continue(_Chain(), cut)
            self.branch_counts.add(len(merged))
            self.group_sizes.add(len(merged))
        return merged

    def cohorts_of(self, eqn: JaxprEqn) -> Sequence[Cohort]:
        name = name_of(eqn)
        if name in CUTS and is_unpacking(eqn):
            self.chains.setdefault(eqn, _Chain())
        elif name in CUTS and len(eqn.outvars) in self.group_sizes:
            # A backward pass starts from the cut that mirrors a join of the branches. It may need
            # nothing from the forward pass, so it waits, in a cohort that never fills, for that.
            return [Cohort(self._start_backward, expected=2, optional=True)]
        elif name in JOINS and self.chains:
            self._undo(eqn)
        elif name in lockstep.SUPPORTED and self.chains:
            return self._cohorts(eqn)
        return ()

    def _cohorts(self, eqn: JaxprEqn) -> Sequence[Cohort]:
        cuts = [self.graph.producer(x, *CUTS) for x in eqn.invars]
        cuts = [cut if cut in self.chains else None for cut in cuts]
        cut, piece = next(((c, x) for c, x in zip(cuts, eqn.invars) if c), (None, None))
        if cut is None or not isinstance(piece, Var) or len(cut.outvars) < 2:
            return ()
        branch = self.branch[eqn] = self.graph.piece_index[piece]
        kind = (eqn.primitive, eqn.ctx, *eqn.params.items(), *(aval(x).dtype for x in eqn.invars))
        sizes = shape(piece) if name_of(eqn) in lockstep.WITH_AXES else None
        key = (*cuts, kind, sizes)
        # A branch may do the same thing to its piece twice: pair them up in order.
        self.arrivals[key, branch] += 1
        key = key, self.arrivals[key, branch]
        if key not in self.cohorts:
            merge = functools.partial(self._merge, cut)
            self.cohorts[key] = Cohort(merge, len(cut.outvars), optional=True)
        return [self.cohorts[key]]

    def _merge(self, cut: JaxprEqn, ready: list[JaxprEqn]) -> Sequence[JaxprEqn]:
        if len(ready) < len(cut.outvars):
            return ()
        members, chain = sorted(ready, key=self.branch.__getitem__), self.chains[cut]
        if self._gains_nothing(members[0]) and not self.planner.options.forced:
            return ()
        if chain.accepted:
            offer = Offer(self.graph, self.name, self.match(cut, members))
            merged = members if self.planner.decide([offer], is_further_step=True).accepted else ()
        else:
            merged = self.merge(cut, members)
        if merged and (new := self.graph.producer(self.graph.current(members[0].outvars[0]))):
            chain.accepted = True
            self._continue(chain, new)
        return merged

    def _gains_nothing(self, eqn: JaxprEqn) -> bool:
        """XLA:CPU moves a branch's last cheap steps past the split again, at a cost in threads."""
        # XLA:CPU has no vector instructions for complex numbers, so a wider array gains nothing.
        if self.planner.is_cpu and aval(eqn.outvars[0]).dtype.kind == "c":
            return True
        operands = (x for x in eqn.invars if isinstance(x, Var))
        is_packed = any(self.graph.is_packed([x]) for x in operands)
        last: JaxprEqn | None = eqn
        while last and name_of(last) in ARITHMETIC and self.planner.is_cpu and not is_packed:
            users = set(self.graph.users.get(last.outvars[0], ()))
            if len(users) != 1:
                return False
            (last,) = users
        return last is None or self._is_small_reduction(last)

    def _is_small_reduction(self, eqn: JaxprEqn) -> bool:
        """A reduction over axes of size 1 is only a reshape, and does not count."""
        if name_of(eqn) not in REDUCTIONS:
            return False
        before, after = (self.planner.entries(x) for x in (eqn.invars[0], *eqn.outvars))
        return after < before < self.planner.platform.joined_reduction_entries

    def _continue(self, chain: _Chain, cut: JaxprEqn) -> None:
        self.chains[cut] = chain
        self.merged_axes[_pieces(cut)] = cut.params["axis"]

    def _start_backward(self, ready: list[JaxprEqn]) -> Sequence[JaxprEqn]:
        (cut,) = ready
        axis: int = cut.params["axis"]
        target = self.merged_axes.get(_pieces(cut), axis)
        if name_of(cut) == "unstack" and target != axis:
            # One transpose here saves one for each value of the forward pass that it meets.
            build = Builder(self.graph, cut)
            pieces = build.unstack(build.move_axis(cut.invars[0], axis, target), target)
            self.graph.redirect(dict(zip(cut.outvars, pieces)))
            cut = self.graph.source(pieces[0])
        if len(cut.outvars) in self.branch_counts:
            self.chains.setdefault(cut, _Chain())
        return ready

    def _undo(self, join: JaxprEqn) -> None:
        """Drop a split that the program joins up again."""
        with contextlib.suppress(Refusal):
            if (whole := Builder(self.graph, join).undo(join)) is not None:
                self.graph.redirect({join.outvars[0]: whole})


def _pieces(cut: JaxprEqn) -> Hashable:
    return len(cut.outvars), shape(cut.outvars[0])
