"""What a rule talks to. Each offer is verified, estimated, answered, given memory and recorded."""

import contextlib
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

from jax.extend.core import JaxprEqn, jaxprs_in_params
from jaxfuse._base import failure, rules
from jaxfuse._base.compat import Atom, Jaxpr, aval, name_of, xla_cpu
from jaxfuse._base.options import Options
from jaxfuse._base.rules import KINDS
from jaxfuse._choose.estimate import Estimate, Estimator
from jaxfuse._choose.memory.budget import MemoryBudget
from jaxfuse._choose.policy import Answer, Policy
from jaxfuse._choose.prices import prices_for
from jaxfuse._choose.proposal import Offer, Proposal
from jaxfuse._choose.record import Record
from jaxfuse._choose.sizes import ANY_SIZES, Sizes
from jaxfuse._graph.builder import shape
from jaxfuse._graph.graph import Graph, Refusal

Propose = Callable[[Sequence[JaxprEqn]], Proposal]


class Planner:
    def __init__(
        self,
        options: Options,
        platform: str,
        sizes: Sequence[Sizes] = ANY_SIZES,
        *,
        explaining: bool = False,
        is_bold: bool = False,
        assumes_the_worst: bool = False,
    ) -> None:
        self.options, self.sizes, self.platform = options, sizes, options.platform or platform
        self.is_cpu, self.prices = self.platform == "cpu", prices_for(self.platform)
        self.estimators = [Estimator(self.prices, size, self.is_cpu) for size in sizes]
        self.policy = Policy(options, self.is_cpu, is_bold)
        self.record = Record(options, sizes[0], explaining)
        self.budget = MemoryBudget(sizes[0], self.prices, options.memory_share, assumes_the_worst)
        # The bodies of scans that are one block of a longer scan's steps.
        self.blocks: set[Jaxpr] = set()
        self._rules = rules.in_effect(options.rules, self.is_cpu)
        self._asked: set[tuple[str, frozenset[JaxprEqn]]] = set()
        self._losses: set[Hashable] = set()
        self._gains: dict[JaxprEqn, tuple[float, float]] | None = None

    def uses(self, rule: str) -> bool:
        return rule in self._rules

    def entries(self, *atoms: Atom) -> int:
        """In all, on all devices."""
        return sum(math.prod(map(self.sizes[0], shape(atom))) for atom in atoms)

    def rewrite(
        self, graph: Graph, rule: str, members: Sequence[JaxprEqn], propose: Propose
    ) -> bool:
        """Put a proposal to use if the policy agrees, and say whether it did."""
        offer = self.choose(graph, rule, [members], propose)
        return bool(offer and self.carry_out(offer))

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

        With a `weight`, the light members may also be merged without the heavy ones. Groups with
        one `price_key` have one estimate, so a loss is built only once.
        """
        least, choices = self.options.min_branches, [members]
        if 1 < len(members) < least:
            reason = f"There are fewer than min_branches={least}."
            self.near_miss(graph, rule, members, reason, "Lower it.")
        if len(members) < least or price_key in self._losses:
            return ()
        if weight and not self.options.forced:
            choices += [part for part in _lighter_parts(members, weight) if len(part) >= least]
        if offer := self.choose(graph, rule, choices, propose, price_key=price_key):
            return self.carry_out(offer)
        return ()

    def extend(self, offer: Offer) -> Sequence[JaxprEqn]:
        """Carry out a further step of a group that was accepted. The user is not asked again."""
        if not self._is_sound(offer) or self._is_miscompiled(offer):
            return ()
        if not self.policy.is_forced(offer.rule):
            estimate = self._estimate(offer)
            if not self.policy.by_estimate(estimate).is_yes or self._shortage(offer, estimate):
                return ()
        return self.carry_out(offer)

    def insist(self, offer: Offer) -> None:
        """Carry out what the values depend on. Nobody is asked, but its memory is counted."""
        offer.verify()
        self.budget.reserve(offer, None)
        self.record.made(offer)
        self.record.answered(offer, None, Answer(True, "Another rewrite needs it to be right."))
        self.carry_out(offer)

    def carry_out(self, offer: Offer) -> Sequence[JaxprEqn]:
        offer.graph.redirect(offer.proposal.replacements)
        offer.graph.changed = True
        return offer.members

    def choose(
        self,
        graph: Graph,
        rule: str,
        choices: Sequence[Sequence[JaxprEqn]],
        propose: Propose,
        home: Graph | None = None,
        question: str = "",
        price_key: Hashable = None,
    ) -> Offer | None:
        """The best choice of members that the policy accepts. The caller carries it out.

        A rule is asked once about the same members, unless it has another `question`.
        """
        if self._gains is not None:
            return self._note_gain(self._gains, graph, rule, choices[0], propose)
        if not self._first_time(rule + question, choices[0]):
            return None
        offers = []
        for members in choices:
            try:
                offers.append(Offer(graph, rule, members, propose(members)))
            except Refusal as refusal:
                if not offers:
                    self.record.refused(home or graph, rule, members, *refusal.args)
                    return None
        if not all(map(self._is_sound, offers)):
            self.record.refused(home or graph, rule, choices[0], self.options.failures[-1].cause)
            return None
        if any(map(self._is_miscompiled, offers)):
            reason = "This version of XLA may get its maximum of 8-bit integers wrong."
            self.record.refused(home or graph, rule, choices[0], reason)
            return None
        is_unread = self.options.policy == "always" and not self.record.explaining
        if is_unread and self.policy.is_forced(rule):
            self.record.made(offers[0])
            return offers[0]
        return self._best(offers, price_key)

    def near_miss(
        self, graph: Graph, rule: str, members: Sequence[JaxprEqn], reason: str, advice: str = ""
    ) -> None:
        if self._gains is None and self._first_time(f"near {rule}", members):
            self.record.refused(graph, rule, members, reason, advice)

    @contextlib.contextmanager
    def dry_run(self) -> Iterator[dict[JaxprEqn, tuple[float, float]]]:
        """Within this, nothing is decided. It notes what each gain saves and the bytes it needs."""
        self._gains = {}
        try:
            yield self._gains
        finally:
            self._gains = None

    def _note_gain(
        self,
        gains: dict[JaxprEqn, tuple[float, float]],
        graph: Graph,
        rule: str,
        members: Sequence[JaxprEqn],
        propose: Propose,
    ) -> None:
        with contextlib.suppress(Refusal):
            estimate = self._estimate(offer := Offer(graph, rule, members, propose(members)))
            if estimate and self.policy.by_estimate(estimate).is_yes:
                gains.setdefault(members[0], (estimate.saving, self.budget.needed_for(offer)))

    def _is_sound(self, offer: Offer) -> bool:
        with failure.survivable(self.options, failure.left_out(offer.rule)):
            offer.verify()
            return True
        return False

    def _is_miscompiled(self, offer: Offer) -> bool:
        return self.is_cpu and xla_cpu.SATURATES_BYTES and any(map(_compares_bytes, offer.added))

    def _estimate(self, offer: Offer) -> Estimate | None:
        """The least favourable, where sizes are symbolic. A cure has none."""
        if KINDS[offer.rule] == "cure":
            return None
        shapes = (shape(x) for eqn in offer.members for x in eqn.invars)
        is_known = all(type(dim) is int for dim in itertools.chain([offer.proposal.steps], *shapes))
        estimates = (each.estimate(offer) for each in self.estimators[: 1 if is_known else None])
        return min(estimates, key=lambda estimate: estimate.speedup)

    def _best(self, offers: Sequence[Offer], price_key: Hashable) -> Offer | None:
        """The first offer is of the whole group, and any others are of its lighter parts."""
        whole, estimates = offers[0], {offer: self._estimate(offer) for offer in offers}
        refusals: dict[Offer, Answer] = {}
        for offer in sorted(offers, key=lambda offer: -getattr(estimates[offer], "saving", 0)):
            is_yes, reason = refusals[offer] = self._answer(offer, estimates[offer])
            if is_yes:
                apart = len(whole.members) - len(offer.members)
                reason += f" The {apart} largest stay apart." * bool(apart)
                self.record.made(offer)
                self.record.answered(offer, estimates[offer], Answer(True, reason))
                return offer
        is_repeated = price_key and not (self.options.forced or self.record.explaining)
        if is_repeated and all(each and each.speedup < 1 for each in estimates.values()):
            self._losses.add(price_key)
        # Stacking is the last resort for a group, and turning it down again is no news.
        earlier = {(rule, frozenset(whole.members)) for rule in ("shared", "sum")}
        if whole.rule != "stack" or self._asked.isdisjoint(earlier):
            self.record.answered(whole, estimates[whole], refusals[whole])
        return None

    def _answer(self, offer: Offer, estimate: Estimate | None) -> Answer:
        legal = Answer(False, "It would keep the values.")
        answer = self.policy.answer(
            offer.rule, estimate, lambda: self.record.group(offer, estimate, legal)
        )
        if answer.is_yes and (shortage := self._shortage(offer, estimate)):
            return Answer(False, f"{answer.reason[:-1]}, but {shortage}.")
        return answer

    def _shortage(self, offer: Offer, estimate: Estimate | None) -> str | None:
        if self.policy.is_forced(offer.rule):
            return None
        saving = estimate.saving if estimate and not self.policy.is_bold else None
        return self.budget.reserve(offer, saving)

    def _first_time(self, rule: str, members: Iterable[JaxprEqn]) -> bool:
        count = len(self._asked)
        self._asked.add((rule, frozenset(members)))
        return len(self._asked) > count


def _compares_bytes(eqn: JaxprEqn) -> bool:
    """Whether it takes a maximum or a minimum of 8-bit integers, at any depth."""
    if name_of(eqn) in ("reduce_max", "reduce_min"):
        return aval(eqn.outvars[0]).dtype in ("int8", "uint8")
    return any(_compares_bytes(x) for body in jaxprs_in_params(eqn.params) for x in body.eqns)


def _lighter_parts(
    members: Sequence[JaxprEqn], weight: Callable[[JaxprEqn], int]
) -> list[list[JaxprEqn]]:
    """The members below each of the two widest gaps in weight."""
    weights = {eqn: weight(eqn) for eqn in members}
    steps = itertools.pairwise(sorted(set(weights.values())))
    gaps = sorted(((high / low, low) for low, high in steps if high >= 2 * low), reverse=True)
    return [[eqn for eqn in members if weights[eqn] <= low] for _, low in gaps[:2]]
