"""A match in its place in a graph, and the checks that every replacement must pass."""

import functools
from collections.abc import Hashable, Mapping

from jax.extend.core import JaxprEqn
from jaxfuse._base.compat import Atom, Dim, aval
from jaxfuse._graph import forms
from jaxfuse._graph.builder import is_on_device, shape
from jaxfuse._graph.graph import Graph, Refusal, explicit_spec
from jaxfuse._graph.loop import Loop
from jaxfuse._graph.match import Form, Match, Replacements
from jaxfuse._graph.primitives import is_contraction


class Offer:
    """A match on offer. Its replacement is built on first use, and is dead until it is accepted."""

    def __init__(self, home: Graph, rule: str, match: Match, loop: Loop | None = None) -> None:
        """`home` holds the members. If they leave a `loop`, the graph around it gets the rest."""
        self.home, self.rule, self.match, self.members = home, rule, match, match.members
        self.loop, self.graph = loop, loop.outer if loop else home
        self.steps: Dim = loop.steps if loop else 1
        own = match.replacement
        own = {self.members[-1]: own} if isinstance(own, Form) else own
        self._forms: Mapping[JaxprEqn, Form] = own if isinstance(own, Mapping) else {}

    @functools.cached_property
    def replacements(self) -> Replacements:
        if callable(self.match.replacement):
            return self.match.replacement()
        made = (forms.built(self.graph, *pair, self.match.guard) for pair in self._forms.items())
        return {old: new for own in made for old, new in own.items()}

    @functools.cached_property
    def added(self) -> list[JaxprEqn]:
        return self.graph.added_for(self.replacements.values())

    @functools.cached_property
    def removed(self) -> list[JaxprEqn]:
        """The members, and whatever serves only them."""
        # Building it may find more that goes.
        _ = self.replacements
        graph, gone = self.home, dict.fromkeys([*self.members, *self.match.also_removed])
        for pair in self._forms.items():
            for eqn in reversed(forms.covered_by(graph, *pair)):
                if all(user in gone for x in eqn.outvars for user in graph.users.get(x, [None])):
                    gone[eqn] = None
        return list(gone)

    def carry_out(self) -> None:
        self.match.if_accepted()
        if self.loop:
            self.loop.move_out(self.replacements)
        else:
            self.graph.redirect(self.replacements)
            self.graph.changed = True

    def verify(self) -> None:
        """Raise a `TypeError` for a mistake of the rule's, or a `Refusal` for another sharding."""
        for old, new in self.replacements.items():
            # What is made before a loop for each of its steps has one more axis.
            skip = int(bool(self.loop) and shape(new) == (self.steps, *shape(old)))
            if _type_of(old) != _type_of(new, skip):
                raise TypeError(f'The rule "{self.rule}" put {aval(new)} in place of {aval(old)}.')
            guesses = zip(self.graph.spec(old) or (), (self.graph.spec(new) or ())[skip:])
            is_moved = any(ours and ours != theirs for theirs, ours in guesses)
            if is_moved or explicit_spec(old) != explicit_spec(new)[skip:]:
                raise Refusal("The rewritten form would be sharded differently.")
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
    """Without its sharding, or whether it is weak, which has had its effect by now."""
    kind = (getattr(aval(value), name, None) for name in ("dtype", "manual_axis_type"))
    return *kind, shape(value)[skip:], is_on_device(value)
