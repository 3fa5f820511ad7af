"""A rewrite that has been built but not yet put to use, and what it is expected to cost."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from jax.extend.core import JaxprEqn, Var
from jaxfuse._base.compat import Atom, Dim, name_of
from jaxfuse._cost.fusing import is_only_reduced
from jaxfuse._cost.work import IN_PLACE_ROWS, LAST_CACHE_BYTES, Meter, is_pointwise
from jaxfuse._graph.builder import shape
from jaxfuse._graph.contraction import Contraction
from jaxfuse._graph.loop import Loop
from jaxfuse._graph.primitives import CONTRACTIONS, JOINS

CACHE_BYTES = 2**20
# A merge counts as hoisted if what it copies once is this many times what it copies at each step.
HOISTED_SHARE = 8
# A joined convolution may get a slower kernel than its parts: one of a single point, of which XLA
# makes a dot if it is narrow, and a sum of kernel gradients.
CONVOLUTION_DOUBT = 1.7


@dataclass(frozen=True)
class Proposal:
    """What a rule offers in place of a group's members."""

    replacements: Mapping[Var, Atom]
    # Other equations that go, such as the additions in a sum.
    also_removed: Sequence[JaxprEqn] = ()
    # For work that leaves a loop. The members are then equations of its body.
    loop: Loop | None = None
    # Nothing but the same work, done fewer times: it needs no margin for error.
    riskless: bool = False
    # Whether it needs the full margin in any case, since it shares no operand between dots.
    is_doubtful: bool = False
    # Which of a machine's wider margins it must reach.
    doubts: Sequence[str] = ()
    # Whether XLA fuses its light operations, so that they need no launch of their own.
    is_one_pass: bool = False
    # Whether its memory has been counted already.
    is_reserved: bool = False
    # Whether XLA makes the same merge later, so that ours only opens the way for others.
    is_known_to_xla: bool = False
    # Work that it saves beyond its equations, or with a negative amount, adds.
    credit: Mapping[str, float] = field(default_factory=dict)

    @property
    def steps(self) -> Dim:
        return self.loop.steps if self.loop else 1


@dataclass(frozen=True)
class Estimate:
    seconds_before: float
    seconds_after: float
    copied_bytes: int
    main: JaxprEqn | None
    # Whether its joins cost next to nothing: they are packed, hoisted, or undo a split.
    is_prepaid: bool
    # Whether nothing at all is copied for it.
    is_free: bool = False
    # Whether it is the same at every step of its loop.
    is_invariant: bool = False
    # How often its members run, if threads might do them side by side with other work.
    contests: int = 0
    # Whether its dots have one row, so that their time is that of reading their weights.
    is_streamed: bool = False
    # Whether it merges dots whose results are only reduced.
    is_reduced: bool = False
    # Whether it puts side by side kernels' gradients whose windows cost little to gather.
    is_wide_gradient: bool = False

    @property
    def speedup(self) -> float:
        if not self.seconds_after:
            return math.inf if self.seconds_before else 1.0
        return self.seconds_before / self.seconds_after

    @property
    def saving(self) -> float:
        return self.seconds_before - self.seconds_after


def estimate(meter: Meter, members: Sequence[JaxprEqn], proposal: Proposal) -> Estimate:
    graph, loop = meter.graph, proposal.loop
    home = loop.body if loop else graph
    added = graph.added_for(proposal.replacements.values())
    removed = [*members, *proposal.also_removed]
    repeats = meter.size(proposal.steps)
    before = repeats * sum(map(meter.within(home).seconds, removed))
    before += meter.machine.time(proposal.credit)
    products = (eqn.outvars[0] for eqn in members if name_of(eqn) == "dot_general")
    fused = [x for x in products if is_only_reduced(home, x)]
    if meter.machine.is_cpu and loop:
        # As written, these are never stored.
        before -= repeats * meter.machine.time({"result": sum(map(meter.elements, fused))})
    if meter.machine.is_cpu:
        # XLA fuses the additions of a sum into one kernel.
        additions = sum(name_of(eqn) in ("add", "add_any", "sub") for eqn in proposal.also_removed)
        before -= repeats * meter.machine.time({"kernel": max(0, additions - 1)})
    after = sum(meter.seconds(eqn) / graph.reuse_of(eqn.invars) for eqn in added)
    if proposal.is_one_pass:
        launches = sum(meter.work(eqn).get("kernel", 0) for eqn in added)
        after -= meter.machine.time({"kernel": launches - 1})
    is_sum = len(proposal.replacements) == 1
    is_gradient = meter.is_kernel_gradient(members[0])
    may_slow = is_pointwise(members[0]) or (is_sum and is_gradient)
    if meter.machine.is_cpu and len(members) > 1 and may_slow:
        after *= CONVOLUTION_DOUBT
    written, read = _stored(added, proposal)
    stored, recast = [*written, *read], repeats * meter.recast_by_updates(written)
    after += meter.machine.time({"copy": sum(map(meter.elements, stored)), "recast": recast})

    joins = [eqn for eqn in added if name_of(eqn) in JOINS or name_of(eqn) == "transpose"]
    copies = [eqn for eqn in joins if graph.reuse_of(eqn.invars) < math.inf]
    dots = [eqn for eqn in added if name_of(eqn) in CONTRACTIONS]
    if dots and all(map(_has_a_vector, members)) and not all(map(_has_a_vector, dots)):
        after += meter.machine.time({"first_matrix": 1})
    rows = {eqn: meter.rows(eqn) for eqn in dots}
    results = meter.bytes(eqn.outvars[0] for eqn in dots) * (len(proposal.replacements) > 1)
    late = (eqn.outvars[0] for eqn in copies if not all(map(graph.is_given, eqn.invars)))
    computed = [eqn for eqn in added if eqn.primitive is members[0].primitive]
    copied = meter.bytes([*(eqn.outvars[0] for eqn in copies), *stored])
    # Packing is a choice. A result, or a weight that XLA repacks for many rows, may outgrow the
    # cache, and that can cost more than a join saves.
    repacked = (meter.bytes(eqn.invars[1:]) for eqn in dots if rows[eqn] > IN_PLACE_ROWS)
    is_free = not copied and (not joins or max(results, sum(repacked)) <= CACHE_BYTES)
    # A join that leaves a loop is as good as packed, but a wider weight has a longer stride.
    each_step = meter.bytes(eqn.outvars[0] for eqn in copies if graph.reuse_of(eqn.invars) == 1)
    strides = (meter.work(eqn).get("strided_multiply") for eqn in dots)
    # With many rows, a dot is bound by arithmetic, and a join saves it little.
    has_many_rows = meter.machine.is_cpu and any(n > IN_PLACE_ROWS for n in rows.values())
    is_hoisted = each_step * HOISTED_SHARE < copied and not any(strides) and not has_many_rows
    # A copy that outgrows the cache takes the room below which memory costs no time.
    is_hoisted &= not meter.machine.is_cpu or copied <= LAST_CACHE_BYTES
    is_prepaid = (
        len(members) > 1
        and not proposal.is_doubtful
        and name_of(members[0]) != "scan"
        and (is_free or (is_hoisted and results + meter.bytes(late) <= CACHE_BYTES))
    )
    # One dot in a loop, or one that leaves it to share a weight, gains from the cache instead.
    is_contested = proposal.is_doubtful if loop else len(members) > 1 or graph.runs == 1
    # With a mesh, the other threads are busy with the other devices.
    is_contested &= name_of(members[0]) in CONTRACTIONS and graph.mesh is None
    return Estimate(
        before,
        after,
        copied,
        computed[-1] if computed else None,
        is_prepaid,
        is_prepaid and is_free,
        all(graph.reuse_of(eqn.invars) > 1 for eqn in members),
        repeats * is_contested,
        all(n == 1 for n in rows.values()),
        loop is None and len(fused) == len(members) > 1,
        is_gradient and not is_sum and meter.gathers_cheaply(members[0]),
    )


def _has_a_vector(eqn: JaxprEqn) -> bool:
    return name_of(eqn) == "dot_general" and Contraction.of(eqn).has_a_vector


def _stored(added: Sequence[JaxprEqn], proposal: Proposal) -> tuple[list[Atom], list[Atom]]:
    """What a loop would newly write a slice of at every step, and what it would read one of."""
    if proposal.loop is None:
        return [], []
    used = {x: None for eqn in added for x in eqn.invars if isinstance(x, Var)}
    fed = [new for old, new in proposal.replacements.items() if len(shape(new)) > len(shape(old))]
    return [x for x in used if x in proposal.loop.histories], fed
