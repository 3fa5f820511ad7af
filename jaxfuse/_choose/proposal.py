"""A rewrite that has been built but not yet put to use, and the checks that every one must pass."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from jax.extend.core import JaxprEqn, Var
from jaxfuse._base.compat import Atom, Dim, aval
from jaxfuse._graph.builder import is_on_device, shape
from jaxfuse._graph.graph import Graph, explicit_spec
from jaxfuse._graph.loop import Loop
from jaxfuse._graph.primitives import is_contraction


@dataclass(frozen=True)
class Proposal:
    """What a rule offers in place of a group's members."""

    replacements: Mapping[Var, Atom]
    # Other equations that go, such as the additions in a sum.
    also_removed: Sequence[JaxprEqn] = ()
    # For work that leaves a loop. The members are then equations of its body.
    loop: Loop | None = None
    # Nothing but the same work, done fewer times: its estimate needs no margin.
    is_same_work: bool = False
    # Whether its memory has been counted already.
    is_reserved: bool = False
    # If it gains nothing itself: a sentence on the rewrites that it opens the way for.
    prepares: str = ""
    # The seconds that it saves beyond its equations.
    also_saved: float = 0.0

    @property
    def steps(self) -> Dim:
        return self.loop.steps if self.loop else 1


class Offer:
    """A proposal in its place: the graph that gets it, and the equations that go and come."""

    def __init__(
        self, graph: Graph, rule: str, members: Sequence[JaxprEqn], proposal: Proposal
    ) -> None:
        self.graph, self.rule, self.members, self.proposal = graph, rule, members, proposal
        # The graph of the members.
        self.home = proposal.loop.body if proposal.loop else graph
        self.added = graph.added_for(proposal.replacements.values())

    def verify(self) -> None:
        """Raise a `TypeError` if the rule has made a mistake that types or parameters show."""
        for old, new in self.proposal.replacements.items():
            # What is made before a loop for each of its steps has one more axis.
            skip = int(shape(new) == (self.proposal.steps, *shape(old)) and self.graph != self.home)
            if _type_of(old) != _type_of(new, skip):
                raise TypeError(f'The rule "{self.rule}" put {aval(new)} in place of {aval(old)}.')
        old, new = (list(filter(is_contraction, eqns)) for eqns in (self.members, self.added))
        if old and new and max(map(_summing_bytes, new)) < min(map(_summing_bytes, old)):
            raise TypeError(f'The rule "{self.rule}" sums in a narrower type.')
        before, after = ({eqn.params["precision"] is None for eqn in own} for own in (old, new))
        if (before, after) == ({False}, {True}):
            raise TypeError(f'The rule "{self.rule}" dropped a precision.')


def _summing_bytes(eqn: JaxprEqn) -> int:
    dtype = aval(eqn.outvars[0]).dtype
    return dtype.itemsize // (2 if dtype.kind == "c" else 1)


def _type_of(value: Atom, skip: int = 0) -> Hashable:
    """All but whether it is weak, which has had its effect by now."""
    kind = (getattr(aval(value), name, None) for name in ("dtype", "manual_axis_type"))
    return *kind, shape(value)[skip:], explicit_spec(value)[skip:], is_on_device(value)
