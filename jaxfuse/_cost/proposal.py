"""A rewrite that has been built but not yet put to use, and what it is expected to cost."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from jax.extend.core import JaxprEqn, Var
from jaxfuse._base.compat import Atom, Dim
from jaxfuse._cost.work import IN_PLACE_ROWS, Meter
from jaxfuse._graph.graph import Graph
from jaxfuse._graph.primitives import CONTRACTIONS, JOINS

# Members this many equations apart, on average, are in different layers.
FAR_APART = 64
CACHE_BYTES = 2**20
# A merge counts as hoisted if what it copies once is this many times what it copies at each step.
HOISTED_SHARE = 8


@dataclass(frozen=True)
class Proposal:
    """What a rule offers in place of a group's members."""

    replacements: Mapping[Var, Atom]
    # Other equations that go, such as the additions in a sum.
    also_removed: Sequence[JaxprEqn] = ()
    # For work that leaves a loop: the loop's body, its steps, and what it must store for them all.
    body: Graph | None = None
    steps: Dim = 1
    stored: Sequence[Atom] = ()
    # Nothing but the same work, done fewer times: it needs no margin for error.
    riskless: bool = False


@dataclass(frozen=True)
class Estimate:
    seconds_before: float
    seconds_after: float
    copied_bytes: int
    # Memory that is needed for a moment, and memory that may be held for the whole call.
    brief_bytes: int
    lasting_bytes: int
    main: JaxprEqn | None
    # Whether its joins cost next to nothing: they are packed, hoisted, or undo a split.
    is_prepaid: bool

    @property
    def speedup(self) -> float:
        if not self.seconds_after:
            return math.inf if self.seconds_before else 1.0
        return self.seconds_before / self.seconds_after

    @property
    def saving(self) -> float:
        return self.seconds_before - self.seconds_after


def estimate(meter: Meter, members: Sequence[JaxprEqn], proposal: Proposal) -> Estimate:
    graph, home = meter.graph, proposal.body or meter.graph
    added = graph.added_for(proposal.replacements.values())
    removed = [*members, *proposal.also_removed]
    repeats = meter.size(proposal.steps)
    before = repeats * sum(map(meter.within(home).seconds, removed))
    after = sum(meter.seconds(eqn) / graph.reuse_of(eqn.invars) for eqn in added)
    after += meter.machine.time({"copy": sum(map(meter.elements, proposal.stored))})

    joins = [
        eqn for eqn in added if eqn.primitive.name in JOINS or eqn.primitive.name == "transpose"
    ]
    copies = [eqn for eqn in joins if graph.reuse_of(eqn.invars) < math.inf]
    dots = [eqn for eqn in added if eqn.primitive.name in CONTRACTIONS]
    # The compiler is free to start on arguments at once, for every layer.
    early = {eqn for eqn in copies if all(graph.is_given(x) for x in eqn.invars)}
    lasting = meter.bytes([*(eqn.outvars[0] for eqn in early), *proposal.stored])
    brief = meter.bytes(eqn.outvars[0] for eqn in copies if eqn not in early)
    if len(proposal.replacements) > 1:
        brief += meter.bytes(eqn.outvars[0] for eqn in dots)
    places = [home.position.get(eqn, 0) for eqn in members]
    if max(places) - min(places) > FAR_APART * len(members):
        brief, lasting = 0, lasting + brief
    computed = [eqn for eqn in added if eqn.primitive is members[0].primitive]
    copied = meter.bytes([*(eqn.outvars[0] for eqn in copies), *proposal.stored])
    # Packing is a choice. A result, or a weight that XLA repacks for many rows, may outgrow the
    # cache, and that can cost more than a join saves.
    repacked = (meter.bytes(eqn.invars[1:]) for eqn in dots if meter.rows(eqn) > IN_PLACE_ROWS)
    is_free = not copied and (not joins or max(brief + lasting, sum(repacked)) <= CACHE_BYTES)
    # A join that leaves a loop is as good as packed, but a wider weight has a longer stride.
    each_step = meter.bytes(eqn.outvars[0] for eqn in copies if graph.reuse_of(eqn.invars) == 1)
    strides = (meter.work(eqn).get("strided_multiply") for eqn in dots)
    is_hoisted = each_step * HOISTED_SHARE < copied and not any(strides)
    is_prepaid = len(members) > 1 and (is_free or (is_hoisted and brief <= CACHE_BYTES))
    return Estimate(
        before,
        after,
        copied,
        brief,
        lasting,
        computed[-1] if computed else None,
        is_prepaid,
    )
