"""Decide on offers: each is verified, estimated, answered, given its budgets and recorded."""

import contextlib
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from jax.extend.core import JaxprEqn, jaxprs_in_params
from jaxfuse._base import failure, platforms, rules
from jaxfuse._base.compat import Atom, Jaxpr, aval, contains, name_of, xla_cpu
from jaxfuse._base.options import Options
from jaxfuse._choose.compiling import CompileBudget, Option, added_size
from jaxfuse._choose.decision import Decision
from jaxfuse._choose.estimate import Estimate, Estimator
from jaxfuse._choose.memory.budget import MemoryBudget
from jaxfuse._choose.offer import Offer
from jaxfuse._choose.policy import Answer, Policy
from jaxfuse._choose.record import Record
from jaxfuse._choose.sizes import ANY_SIZES, Sizes
from jaxfuse._graph.builder import shape
from jaxfuse._graph.graph import Graph, Refusal

T = TypeVar("T")


class Planner:
    def __init__(
        self,
        options: Options,
        platform: str,
        sizes: Sequence[Sizes] = ANY_SIZES,
        compiling: CompileBudget | None = None,
        *,
        explaining: bool = False,
        is_bold: bool = False,
        assumes_the_worst: bool = False,
    ) -> None:
        self.options, self.sizes = options, sizes
        self.platform = platforms.named(options.platform or platform)
        self.is_cpu = self.platform is platforms.CPU
        self.estimators = [Estimator(self.platform, size) for size in sizes]
        self.policy = Policy(options, self.platform, is_bold)
        self.record = Record(options, sizes[0], explaining)
        self.budget = MemoryBudget(sizes[0], self.platform, options.memory_share, assumes_the_worst)
        self.compiling = compiling or CompileBudget(self.platform)
        # The bodies of scans that are one block of a longer scan's steps.
        self.blocks: set[Jaxpr] = set()
        # The bodies of loops whose small operations have been written out already.
        self.laid_out: set[Jaxpr] = set()
        # The groups that have been offered or reported, which a later pass may find again.
        self.asked: set[tuple[str, frozenset[JaxprEqn]]] = set()
        self._rules = rules.in_effect(options.rules, self.is_cpu)
        self._found: dict[Hashable, Any] = {}

    def uses(self, rule: str) -> bool:
        return rule in self._rules

    def entries(self, *atoms: Atom) -> int:
        """The total entries of these values, on all devices."""
        return sum(math.prod(map(self.sizes[0], shape(atom))) for atom in atoms)

    def once(self, find: Callable[[Graph], T], graph: Graph) -> T:
        """What `find` gave when it was first asked about this graph."""
        if (find, graph) not in self._found:
            self._found[find, graph] = find(graph)
        return self._found[find, graph]

    def is_first_time(self, rule: str, members: Iterable[JaxprEqn]) -> bool:
        count = len(self.asked)
        self.asked.add((rule, frozenset(members)))
        return len(self.asked) > count

    def near_miss(
        self, graph: Graph, rule: str, members: Sequence[JaxprEqn], reason: str, advice: str = ""
    ) -> None:
        if self.is_first_time(f"near {rule}", members):
            self.record.refused(graph, rule, members, reason, advice)

    def decide(self, offers: Sequence[Offer], is_further_step: bool = False) -> Decision:
        """Carry out the best of some offers for the same operations, if one is accepted.

        A further step of a rewrite that was accepted is not recorded, nor put to the user again.
        """
        decision = Decision(offers)
        for offer in self._candidates(decision):
            with self._trying(decision, offer):
                self._verify(offer)
                if not is_further_step and (answer := self._users_answer(decision, offer)):
                    decision.answers[offer] = answer
                    if not answer.is_yes:
                        decision.is_vetoed = True
                        break
                if shortage := self._shortage(offer, decision.estimates.get(offer)):
                    decision.refuse(offer, shortage)
                    continue
                decision.accepted = offer
                break
        if not decision.accepted and (
            repair := next((x for x in offers if x.match.is_repair), None)
        ):
            repair.verify()
            self.budget.reserve(repair, None)
            decision.accepted = repair
            decision.answers[repair] = Answer(True, "Another rewrite depends on this one.")
        if offer := decision.accepted:
            self.compiling.spend(decision.compiling.get(offer, 0))
            if not is_further_step:
                self.record.made(offer, decision.estimates.get(offer), decision.reason)
            offer.carry_out()
        return decision

    def gain_of(self, offer: Offer) -> Estimate | None:
        """An offer's estimate, if it would be accepted. Nothing is decided."""
        with contextlib.suppress(Refusal):
            estimate = self._estimate(offer)
            return estimate if self.policy.by_estimate(estimate).is_yes else None

    def _candidates(self, decision: Decision) -> list[Offer]:
        """The offers that gain enough and can be compiled in time, best first."""
        offers = [offer for offer in decision.offers if self.uses(offer.rule)]
        is_forced = any(self.policy.is_forced(offer.rule) for offer in offers)
        is_unread = is_forced and self.options.policy == "always" and not self.record.explaining
        options: dict[Offer, Option] = {}
        for offer in () if is_unread else offers:
            with self._trying(decision, offer):
                decision.estimates[offer] = estimate = self._estimate(offer)
                decision.answers[offer] = answer = self.policy.by_estimate(estimate)
                if answer.is_yes and not is_forced:
                    options[offer] = Option(estimate.saving * offer.graph.runs, added_size(offer))
        if is_forced:
            return offers if is_unread else list(decision.estimates)
        decision.compiling = self.compiling.affordable(options) if options else {}
        for offer in options.keys() - decision.compiling.keys():
            decision.refuse(offer, "others save more for the time that they take to compile")
        return list(decision.compiling)

    @contextlib.contextmanager
    def _trying(self, decision: Decision, offer: Offer) -> Iterator[None]:
        """A refusal or a failure in the block becomes the answer to this one offer."""
        failures = len(self.options.failures)
        with failure.survivable(self.options, failure.left_out(offer.rule)):
            try:
                yield
            except Refusal as refusal:
                decision.estimates.pop(offer, None)
                decision.answers[offer] = Answer(False, *refusal.args)
        if len(self.options.failures) > failures:
            decision.estimates.pop(offer, None)
            decision.answers[offer] = Answer(False, self.options.failures[-1].cause)

    def _verify(self, offer: Offer) -> None:
        offer.verify()
        if self.is_cpu and xla_cpu.SATURATES_BYTES and any(map(_holds_a_byte_maximum, offer.added)):
            raise Refusal("This version of XLA may get its maximum of 8-bit integers wrong.")

    def _estimate(self, offer: Offer) -> Estimate:
        """The least favourable, where sizes are symbolic."""
        shapes = (shape(x) for eqn in offer.members for x in eqn.invars)
        is_known = all(type(dim) is int for dim in itertools.chain([offer.steps], *shapes))
        estimates = (each.estimate(offer) for each in self.estimators[: 1 if is_known else None])
        return min(estimates, key=lambda estimate: estimate.speedup)

    def _users_answer(self, decision: Decision, offer: Offer) -> Answer | None:
        legal, estimate = Answer(False, "It would keep the values."), decision.estimates.get(offer)
        return self.policy.by_user(offer.rule, lambda: self.record.group(offer, estimate, legal))

    def _shortage(self, offer: Offer, estimate: Estimate | None) -> str | None:
        if self.policy.is_forced(offer.rule):
            return None
        # The same work in a better order mostly takes the place of copies that XLA would make.
        is_reordering = offer.match.is_same_work and offer.rule not in rules.MERGES
        pays = estimate and not (is_reordering or self.policy.is_bold)
        return self.budget.reserve(offer, estimate.saving if estimate and pays else None)


def _holds_a_byte_maximum(eqn: JaxprEqn) -> bool:
    """Whether it takes a maximum or a minimum of 8-bit integers, at any depth."""
    if name_of(eqn) in ("reduce_max", "reduce_min"):
        return aval(eqn.outvars[0]).dtype in ("int8", "uint8")
    return any(contains(body, _holds_a_byte_maximum) for body in jaxprs_in_params(eqn.params))
