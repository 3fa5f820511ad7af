"""Decide on each proposal, carry it out, and record the answer."""

import contextlib
import itertools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from jax.extend.core import JaxprEqn
from jaxfuse._base import display, failure
from jaxfuse._base.compat import Jaxpr
from jaxfuse._base.options import Options
from jaxfuse._base.report import Group, Member
from jaxfuse._base.rules import MERGES, REARRANGING
from jaxfuse._cost import describe
from jaxfuse._cost.lifetimes import Lifetimes
from jaxfuse._cost.machines import machine_for
from jaxfuse._cost.margins import margins
from jaxfuse._cost.memory import MemoryBudget
from jaxfuse._cost.overlap import overlap_seconds
from jaxfuse._cost.proposal import Estimate, Proposal, estimate
from jaxfuse._cost.stakes import Stakes, bytes_at_stake, unpacked_bytes
from jaxfuse._cost.work import ANY_SIZES, Meter, Sizes
from jaxfuse._graph.builder import shape
from jaxfuse._graph.graph import Graph, Refusal

Propose = Callable[[Sequence[JaxprEqn]], Proposal]
# For an offer whose price nobody will read.
UNPRICED = Estimate(0, 0, 0, None, False)
# XLA fuses its own join into the dot, which is worth more than merging a few epilogues.
LEAST_KNOWN_TO_XLA = 4


@dataclass(frozen=True)
class Decision:
    # Which question this was. It does not depend on sizes, so a bucket's sizes agree on it.
    name: str
    # Equal for the same group in repeated layers.
    kind: str
    merged: bool
    # The estimates: the time as written, and the speed-up of a merge.
    seconds: float
    speedup: float


@dataclass(frozen=True)
class Offer:
    members: Sequence[JaxprEqn]
    proposal: Proposal
    estimate: Estimate
    # The same, if launches cost as little as they can.
    wary: Estimate


class Planner:
    """The cost model yields to `answers`, by a decision's name or kind, then to `otherwise`."""

    def __init__(
        self,
        options: Options,
        platform: str,
        sizes: Sequence[Sizes] = ANY_SIZES,
        answers: Mapping[str, bool] | None = None,
        explaining: bool = False,
        otherwise: bool | None = None,
    ) -> None:
        self.options, self.sizes, self.explaining = options, sizes, explaining
        self.answers, self.otherwise = answers or {}, otherwise
        self.machine = machine_for(options.platform or platform)
        self.groups: list[Group] = []
        self.decisions: list[Decision] = []
        # The bodies of scans that are one block of a longer scan's steps.
        self.blocks: set[Jaxpr] = set()
        # Whether a wrong guess at what XLA does could take the result past the bound on memory.
        self.doubts_memory = False
        # Whether to charge each rewrite the most memory that it could need, and not our guess.
        self.assumes_the_worst = False
        self._stakes = Stakes()
        self._wary_savings: list[float] = []
        # Those of constants that leave a loop, which other rewrites may have counted on already.
        self._hoisted_savings: list[float] = []
        self._least_saving = self.machine.least_saving
        self._meters: list[Meter] = []
        self._lifetimes = Lifetimes()
        self._asked: set[tuple[str, frozenset[JaxprEqn]]] = set()
        self._losses: set[Hashable] = set()
        self._counts: Counter[str] = Counter()
        self._scouted: dict[JaxprEqn, tuple[float, float]] | None = None

    def start(self, program: Graph) -> None:
        self._meters = [Meter(program, size, self.machine, program) for size in self.sizes]
        wary = self.machine.wary
        self._wary_meters = [Meter(program, size, wary, program) for size in self.sizes]
        freed = unpacked_bytes(program) if self.assumes_the_worst else 0
        self.budget = MemoryBudget(self._meters[0], self.options.memory_share, freed)

    def reconsider(self, graph: Graph) -> None:
        for meter in (*self._meters, *self._wary_meters):
            meter.forget(graph)

    def finish(self, graphs: Sequence[Graph]) -> None:
        """With every graph of a program that has changed."""
        at_stake = sum(bytes_at_stake(self._meters[0].within(graph)) for graph in graphs)
        self.doubts_memory = self.budget.is_in_doubt(at_stake, self.assumes_the_worst)
        overlap = sum(overlap_seconds(self._wary_meters[0].within(graph)) for graph in graphs)
        self._least_saving += self.machine.overlap_share * overlap

    @property
    def gains_little(self) -> bool:
        """Whether it has only rearranged the same work, to save less than threads may cost."""
        savings = self._wary_savings or self._hoisted_savings
        return bool(savings) and sum(savings) < self._least_saving

    def seconds(self, jaxpr: Jaxpr) -> float:
        """A rough price of the whole program, once it is rewritten."""
        return self.machine.time(self._meters[0].whole(jaxpr))

    def uses(self, rule: str) -> bool:
        return rule in self.options.rules

    @contextlib.contextmanager
    def scouting(self) -> Iterator[dict[JaxprEqn, tuple[float, float]]]:
        """Within this, nothing is decided. It notes what each gain saves and the bytes it needs."""
        self._scouted = {}
        try:
            yield self._scouted
        finally:
            self._scouted = None

    def merge(
        self,
        graph: Graph,
        rule: str,
        members: Sequence[JaxprEqn],
        propose: Propose,
        weight: Callable[[JaxprEqn], int] | None = None,
        price_key: Hashable = None,
    ) -> Sequence[JaxprEqn]:
        """Merge `members` if the policy agrees, and return those that were merged.

        With a `weight`, the cost model may also merge the light members without the heavy ones.
        Groups with one `price_key` have one price, so a sure loss is built only once.
        """
        if price_key in self._losses:
            return ()
        least = self.options.min_branches
        if len(members) < least:
            if len(members) > 1:
                self.near_miss(
                    graph, rule, members, f"There are fewer than min_branches={least}.", "Lower it."
                )
            return ()
        choices = [members]
        if weight and not self.options.forced:
            choices += [part for part in _lighter_parts(members, weight) if len(part) >= least]
        count = len(self.decisions)
        if offer := self.choose(graph, rule, choices, propose):
            return self.carry_out(graph, offer)
        is_loss = max((each.speedup for each in self.decisions[count:]), default=1) < 1
        if price_key and is_loss and self.options.policy == "auto" and not self.explaining:
            self._losses.add(price_key)
        return ()

    def rewrite(
        self, graph: Graph, rule: str, members: Sequence[JaxprEqn], propose: Propose
    ) -> bool:
        """Put a proposal to use if the policy agrees, and say whether it did."""
        offer = self.choose(graph, rule, [members], propose)
        return bool(offer and self.carry_out(graph, offer))

    def carry_out(self, graph: Graph, offer: Offer) -> Sequence[JaxprEqn]:
        graph.redirect(offer.proposal.replacements)
        graph.changed = True
        return offer.members

    def choose(
        self,
        graph: Graph,
        rule: str,
        choices: Sequence[Sequence[JaxprEqn]],
        propose: Propose,
        home: Graph | None = None,
        question: str = "",
    ) -> Offer | None:
        """The best choice of members that the policy accepts. The caller carries it out.

        A rule is asked once about the same members, unless it has another `question`.
        """
        if self._scouted is not None:
            with contextlib.suppress(Refusal):
                offer = self._priced(graph, choices[0], propose(choices[0]))
                if self.expects_gain(offer)[0]:
                    spans = self._lifetimes.spans(graph, offer.members, offer.proposal)
                    found = offer.estimate.saving, self.budget.size_of(spans)
                    self._scouted.setdefault(offer.members[0], found)
            return None
        if not self._first_time(rule + question, choices[0]):
            return None
        try:
            offers = [self.offer(graph, rule, members, propose(members)) for members in choices]
        except Refusal as refusal:
            self._record(home or graph, rule, choices[0], *refusal.args)
            return None
        verdicts = []
        for offer in sorted(offers, key=lambda offer: -offer.estimate.saving):
            merged, reason = self._decide(graph, rule, offer)
            verdicts.append((offer, merged, reason))
            if merged:
                break
        offer, merged, reason = next(v for v in verdicts[::-1] if v[1] or v[0] is offers[0])
        if merged and offer is not offers[0]:
            reason += f" The {len(choices[0]) - len(offer.members)} largest stay apart."
        # Stacking is the last resort for a group, and turning it down again is no news.
        is_old = any((other, frozenset(choices[0])) in self._asked for other in ("shared", "sum"))
        if self.explaining and (merged or rule != "stack" or not is_old):
            self.groups.append(self._group(graph, rule, offer, merged, reason))
        return offer if merged else None

    def offer(
        self, graph: Graph, rule: str, members: Sequence[JaxprEqn], proposal: Proposal
    ) -> Offer:
        if self.options.policy == "always" and rule in MERGES and not self.explaining:
            return Offer(members, proposal, UNPRICED, UNPRICED)
        return self._priced(graph, members, proposal)

    def _priced(self, graph: Graph, members: Sequence[JaxprEqn], proposal: Proposal) -> Offer:
        """With the least favourable estimate, where sizes are symbolic."""
        dims = [proposal.steps, *(dim for eqn in members for x in eqn.invars for dim in shape(x))]
        count = 1 if all(type(dim) is int for dim in dims) else None

        def least(meters: Sequence[Meter]) -> Estimate:
            found = (estimate(meter.within(graph), members, proposal) for meter in meters[:count])
            return min(found, key=lambda each: each.speedup)

        expected = least(self._meters)
        may_be_less = self.machine.wary_seconds and expected.saving > 0
        wary = least(self._wary_meters) if may_be_less else expected
        return Offer(members, proposal, expected, wary)

    def reserve_memory(
        self, graph: Graph, rule: str, offer: Offer, was_measured: bool = False
    ) -> str | None:
        """Take what an offer needs from the budget, or say why that cannot be done."""
        if offer.proposal.is_reserved or (self.options.forced and rule in MERGES):
            return None
        spans = self._lifetimes.spans(graph, offer.members, offer.proposal)
        charged = (
            self._stakes.worst(graph, offer.proposal, spans) if self.assumes_the_worst else spans
        )
        if excess := self.budget.excess(charged):
            needs = "could need" if self.assumes_the_worst else "needs"
            return f"it {needs} memory, and is {display.size(excess)} over the budget"
        mapping = self.machine.time({"mapped_byte": self.budget.newly_mapped(spans)})
        if not was_measured and mapping > max(0, offer.estimate.saving * graph.runs):
            return "its temporary memory would cost more time than it saves"
        self.budget.spend(charged)
        if self.assumes_the_worst:
            self._stakes.note(graph, charged)
        self._lifetimes.note(spans)
        return None

    def near_miss(
        self, graph: Graph, rule: str, members: Sequence[JaxprEqn], reason: str, advice: str = ""
    ) -> None:
        if self.explaining and self._scouted is None and self._first_time(f"near {rule}", members):
            self._record(graph, rule, members, reason, advice)

    def expects_gain(self, offer: Offer) -> tuple[bool, str]:
        """The cost model's own answer."""
        expected, proposal = offer.estimate, offer.proposal
        margin, wary_margin = margins(self.machine, offer.members, proposal, expected)
        verdict = (
            f"Estimated at {expected.speedup:.2f}x, copying {display.size(expected.copied_bytes)}"
        )
        if proposal.is_known_to_xla and expected.speedup >= margin:
            if len(offer.members) < LEAST_KNOWN_TO_XLA or expected.is_invariant:
                return False, "XLA joins these itself, and too few operations follow to merge."
            return True, "XLA would join these too. Doing it here lets what follows be merged."
        if expected.speedup < margin:
            unmeasured = "" if self.machine.is_cpu else " on a platform that we have not measured"
            shortfall = f"a merge needs {margin:.2f}x" if margin > 1 else "that is no gain"
            return False, f"{verdict}; {shortfall}{unmeasured}."
        if offer.wary.speedup < wary_margin:
            return (
                False,
                f"{verdict}; but that rests too much on the price of launches, which varies.",
            )
        return True, f"{verdict}."

    def _decide(self, graph: Graph, rule: str, offer: Offer) -> tuple[bool, str]:
        policy = self.options.policy
        label = f"{rule} of {len(offer.members)}"
        self._counts[label] += 1
        name = f"{label}, number {self._counts[label]}"
        kind = f"{label}, {[[shape(x) for x in eqn.invars] for eqn in offer.members]}"
        answer = self.answers.get(name, self.answers.get(kind, self.otherwise))
        if policy == "always" and rule in MERGES:
            merged, reason = True, 'The policy is "always".'
        elif callable(policy) and (rule in MERGES or self.expects_gain(offer)[0]):
            group = self._group(graph, rule, offer, False, "It is legal to merge.")
            with failure.users_code():
                merged = bool(policy(group))
            reason = f"The policy function {'accepted' if merged else 'declined'} it."
        elif answer is not None:
            merged, reason = (
                answer,
                f"The fastest program measured {'has' if answer else 'lacks'} it.",
            )
        else:
            merged, reason = self.expects_gain(offer)
        if merged and (shortage := self.reserve_memory(graph, rule, offer, answer is not None)):
            merged, reason = False, f"{reason[:-1]}, but {shortage}."
        expected = offer.estimate
        if merged:
            is_constant = offer.proposal.loop and offer.proposal.riskless
            savings = self._hoisted_savings if is_constant else self._wary_savings
            # What it is credited with for later rewrites, those will count.
            saving = offer.wary.saving - offer.proposal.credit.get("second", 0)
            savings.append(saving * graph.runs if rule in REARRANGING else math.inf)
        self.decisions.append(
            Decision(name, kind, merged, expected.seconds_before, expected.speedup)
        )
        return merged, reason

    def _group(self, graph: Graph, rule: str, offer: Offer, merged: bool, reason: str) -> Group:
        home, expected = offer.proposal.loop.body if offer.proposal.loop else graph, offer.estimate
        members = tuple(describe.member(home, eqn) for eqn in offer.members)
        shapes = tuple(map(shape, expected.main.invars)) if expected.main else ()
        ranges = self.sizes[0].ranges
        speedup = 1.0 if offer.proposal.is_known_to_xla else expected.speedup
        # The gain of "blocks" is that of the hoists which follow it.
        is_own = not offer.proposal.is_known_to_xla and rule != "blocks"
        saving = expected.saving * graph.runs * is_own
        advice = "" if merged else self._advice(rule, offer, members)
        facts = expected.copied_bytes, ranges, merged, reason, speedup, shapes, saving, advice
        return Group(rule, members, *facts)

    def _advice(self, rule: str, offer: Offer, members: Sequence[Member]) -> str:
        if self.options.policy != "auto" or rule not in MERGES:
            return ""
        if self.expects_gain(offer)[0]:
            return 'policy="always" or a policy function overrides that.'
        joins_arguments = rule in ("shared", "sum") and all(m.paths[1] for m in members)
        if joins_arguments and offer.estimate.speedup < 1 and offer.estimate.copied_bytes:
            return "For inference with few rows, prepack makes that copy only once."
        return 'policy="measure" would time it.' if offer.estimate.speedup > 1.1 else ""

    def _record(
        self, graph: Graph, rule: str, members: Iterable[JaxprEqn], reason: str, advice: str = ""
    ) -> None:
        if self.explaining:
            described = tuple(describe.member(graph, eqn) for eqn in members)
            self.groups.append(
                Group(rule, described, ranges=self.sizes[0].ranges, reason=reason, advice=advice)
            )

    def _first_time(self, rule: str, members: Iterable[JaxprEqn]) -> bool:
        count = len(self._asked)
        self._asked.add((rule, frozenset(members)))
        return len(self._asked) > count


def _lighter_parts(
    members: Sequence[JaxprEqn], weight: Callable[[JaxprEqn], int]
) -> list[list[JaxprEqn]]:
    """The members below each of the two widest gaps in weight."""
    weights = {eqn: weight(eqn) for eqn in members}
    steps = itertools.pairwise(sorted(set(weights.values())))
    gaps = sorted(((high / low, low) for low, high in steps if high >= 2 * low), reverse=True)
    return [[eqn for eqn in members if weights[eqn] <= low] for _, low in gaps[:2]]
