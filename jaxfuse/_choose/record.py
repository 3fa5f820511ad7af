"""What became of each group: for a report, and to tell one rewritten program from another."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from jax.extend.core import JaxprEqn
from jaxfuse._base.compat import Atom, aval
from jaxfuse._base.options import Options
from jaxfuse._base.reports import display
from jaxfuse._base.reports.groups import Group, Member
from jaxfuse._base.rules import MERGES
from jaxfuse._choose import describe
from jaxfuse._choose.estimate import Estimate
from jaxfuse._choose.offer import Offer
from jaxfuse._choose.policy import Answer
from jaxfuse._choose.sizes import Sizes
from jaxfuse._graph.builder import shape
from jaxfuse._graph.graph import Graph


class Record:
    """What was decided. `groups` is filled only while `explaining`."""

    def __init__(self, options: Options, size: Sizes, explaining: bool) -> None:
        self._options, self._ranges, self.explaining = options, size.ranges, explaining
        self.groups: list[Group] = []
        self._made: list[tuple[str, Sequence[JaxprEqn]]] = []

    @property
    def rewrites(self) -> tuple[str, ...]:
        """The rewrites that were made, by their content: the rule, and the types it worked on."""

        def types(eqn: JaxprEqn) -> str:
            return f"{eqn.primitive}({', '.join(map(_type_name, eqn.invars))})"

        return tuple(f"{rule}: {' '.join(map(types, members))}" for rule, members in self._made)

    def made(self, offer: Offer, estimate: Estimate | None, reason: str) -> None:
        self._made.append((offer.rule, offer.members))
        self.answered(offer, estimate, Answer(True, reason))

    def answered(self, offer: Offer, estimate: Estimate | None, answer: Answer) -> None:
        if self.explaining:
            self.groups.append(self.group(offer, estimate, answer))

    def refused(
        self, graph: Graph, rule: str, members: Iterable[JaxprEqn], reason: str, advice: str = ""
    ) -> None:
        if self.explaining:
            described = tuple(describe.member(graph, eqn) for eqn in members)
            self.groups.append(
                Group(rule, described, ranges=self._ranges, reason=reason, advice=advice)
            )

    def group(self, offer: Offer, estimate: Estimate | None, answer: Answer) -> Group:
        members = tuple(describe.member(offer.home, eqn) for eqn in offer.members)
        group = Group(offer.rule, members, 0, self._ranges, *answer[:2], advice=answer.advice)
        if estimate is None:
            return group
        # A form that states its work and was turned down has not been built.
        added = offer.added if answer.is_yes or not offer.match.stated else ()
        alike = [eqn for eqn in added if eqn.primitive is offer.members[0].primitive]
        shapes = tuple(map(shape, alike[-1].invars)) if alike else ()
        group = replace(group, copied_bytes=estimate.copied_bytes, merged_shapes=shapes)
        if answer.is_yes and offer.match.prepares:
            return replace(group, reason=offer.match.prepares, estimate=1.0)
        advice = "" if answer.is_yes else self._advice(offer, estimate, members)
        saving = estimate.saving * offer.graph.runs
        return replace(group, estimate=estimate.speedup, saving=saving, advice=advice)

    def _advice(self, offer: Offer, estimate: Estimate, members: Sequence[Member]) -> str:
        rule = offer.rule
        if self._options.policy != "auto" or rule not in MERGES:
            return ""
        if estimate.speedup >= estimate.margin:
            return 'policy="always" or a policy function overrides that.'
        joins_arguments = rule in ("shared", "sum") and all(m.paths[1] for m in members)
        if joins_arguments and estimate.speedup < 1 and estimate.copied_bytes:
            return "" if _trains(offer) else "With few rows, prepack makes that copy only once."
        return 'policy="measure" would time it.' if estimate.speedup > 1.1 else ""


def _trains(offer: Offer) -> bool:
    """Whether it is differentiated, so that its weights change from call to call."""
    eqns = (*offer.members, *offer.home.callers)
    return any("jvp(" in str(eqn.source_info.name_stack) for eqn in eqns)


def _type_name(value: Atom) -> str:
    return f"{getattr(aval(value), 'dtype', '')}{display.shape(shape(value))}"
