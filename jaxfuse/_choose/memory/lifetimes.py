"""Which arrays an offer adds or frees, and when, read from the graph.

Time is counted in levels: the dots, loops and calls on the longest path to an equation. XLA:CPU
runs an equation as soon as it can, so all that is at one level may be in memory at once.
"""

import math
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jax.extend.core import JaxprEqn, Var
from jaxfuse._base.compat import Atom, aval, name_of, xla_cpu
from jaxfuse._base.platforms import CPU
from jaxfuse._choose.offer import Offer
from jaxfuse._graph.builder import shape
from jaxfuse._graph.contraction import Contraction, Operand
from jaxfuse._graph.graph import Graph
from jaxfuse._graph.primitives import CONTRACTIONS, CUTS, ELEMENTWISE, JOINS, LIGHT, REDUCTIONS
from jaxfuse._graph.weights import way_back

_RENAMING = ("reshape", "squeeze", "optimization_barrier", "stored")


class Span(NamedTuple):
    """An array of the shape of `like` that is held from level `first` to level `last`."""

    graph: Graph
    like: Atom
    # The bytes of each entry, negative for an array that is no longer held.
    bytes: int
    first: int
    last: int
    # Whether it will be made before its loop, and so is held all through it.
    is_hoisted: bool = False


class Lifetimes:
    def __init__(self) -> None:
        self._levels: dict[JaxprEqn, int] = {}

    def level(self, graph: Graph, eqn: JaxprEqn | None) -> int:
        if eqn is None:
            return 0
        if eqn not in self._levels:
            for each in graph.in_order([eqn], self._levels):
                earlier = max(map(self._levels.__getitem__, graph.prerequisites(each)), default=0)
                self._levels[each] = earlier + (name_of(each) not in LIGHT)
        return self._levels[eqn]

    def spans(self, offer: Offer) -> list[Span]:
        graph, members, added = offer.graph, offer.members, offer.added
        home, loop = offer.home, offer.loop.eqn if offer.loop else None
        needed_until: dict[Atom, int] = defaultdict(int)
        stored: set[Atom] = set()
        spans: list[Span] = []
        returned: set[Atom] = set()
        # A loop waits for all that is made for it, so that is held at once, however it is chained.
        fed_at = sys.maxsize
        for old, new in offer.replacements.items():
            if not isinstance(new, Var):
                continue
            if old in graph.definition:
                until = self._last_use(graph, old)
                if None in graph.users.get(old, ()):
                    returned.add(_renamed(graph, new))
                else:
                    spans += self._freed(graph, old, is_cut=_is_piece(graph, new))
            else:
                until = fed_at = self.level(graph, loop)
                stored.add(_renamed(graph, new))
                spans += self._freed(home, old, is_cut=False)
                is_sliced = len(shape(new)) > len(shape(old))
                if xla_cpu.COPIES_STEPS_OF_ONE_ROW and is_sliced and 1 in shape(old):
                    made = self.level(graph, graph.producer(new))
                    spans.append(Span(graph, new, width_of(new), made, made))
            needed_until[new] = max(needed_until[new], until)

        dropped = (x for eqn in members for x in eqn.outvars if x not in offer.replacements)
        for old in () if offer.loop else dropped:
            spans += self._freed(graph, old, is_cut=False)

        as_before = {x for eqn in members for x in eqn.invars if isinstance(x, Var)}
        for eqn in reversed(added):
            level, name = self.level(graph, eqn), name_of(eqn)
            until = max(level, *(needed_until.pop(var, 0) for var in eqn.outvars))
            # What is made of packed weights alone is made by `pack`.
            is_packed = graph.is_packed(eqn.invars)
            if name not in _RENAMING and not is_packed:
                own = [
                    v for v in eqn.outvars if (_stores(eqn) or v in stored) and v not in returned
                ]
                is_hoisted = graph.reuse_of(eqn.invars) > 1
                first, last = (0, 0) if is_hoisted else (min(level, fed_at), until)
                spans += [Span(graph, var, width_of(var), first, last, is_hoisted) for var in own]
            for x in (x for x in eqn.invars if isinstance(x, Var)):
                is_read_once = _stores(eqn) and name not in _RENAMING
                needed_until[x] = max(needed_until[x], level if is_read_once else until)
                if name not in LIGHT or (offer.loop and name in REDUCTIONS):
                    stored.add(_renamed(graph, x))
            for x in Contraction.of(eqn).operands if name in CONTRACTIONS else ():
                if isinstance(x.value, Var) and x.value not in as_before and _is_copied(graph, x):
                    made = self.level(graph, graph.producer(x.value))
                    spans.append(Span(graph, x.value, width_of(x.value), made, level))
        spans += () if offer.loop else self._no_longer_fused(graph, members, added)
        return [*spans, *self._kept_longer(offer, needed_until)]

    def _no_longer_fused(
        self, graph: Graph, members: Sequence[JaxprEqn], added: Sequence[JaxprEqn]
    ) -> Iterator[Span]:
        """Operands that XLA's kernel may have computed as it read them, and that now get stored."""
        in_thin_dots = {
            x for eqn in added if _is_thin(eqn) for x in eqn.invars if isinstance(x, Var)
        }
        for eqn in (eqn for eqn in members if name_of(eqn) == "dot_general"):
            for x in eqn.invars:
                maker = graph.producer(x, *ELEMENTWISE)
                if maker is None or graph.reuse_of([x]) > 1:
                    continue
                is_thinned = x in in_thin_dots and not _is_thin(eqn)
                if graph.is_only_reduced(eqn.outvars[0]) or (
                    is_thinned and not graph.is_given(way_back(graph, x)[0])
                ):
                    first, last = self.level(graph, maker), self.level(graph, eqn)
                    yield Span(graph, x, width_of(x), first, last)

    def _kept_longer(self, offer: Offer, until: dict[Atom, int]) -> Iterator[Span]:
        """Values that exist already, and those that a loop must now store at every step."""
        graph, members = offer.graph, offer.members
        read_at: dict[Atom, int] = defaultdict(int)
        for eqn in () if offer.loop else members:
            for x in (x for x in eqn.invars if isinstance(x, Var)):
                read_at[x] = max(read_at[x], self.level(graph, eqn))
        for x, last in until.items():
            if x in graph.definition:
                before = (
                    max(read_at[x], self._last_use(graph, x)) if x in graph.users else read_at[x]
                )
                if before and last > before:
                    yield Span(graph, x, aval(x).dtype.itemsize, before + 1, last)
            elif offer.loop and x in offer.loop.histories:
                level = self.level(graph, offer.loop.eqn)
                yield Span(graph, x, width_of(x), level, max(level + 1, last))

    def _freed(self, graph: Graph, old: Var, is_cut: bool) -> list[Span]:
        """For a moment, a piece of a split that gets copied out is there beside the whole."""
        eqn = graph.producer(old)
        if eqn is None or not _stores(eqn) or graph.is_only_reduced(old):
            return []
        is_fused = all(user and name_of(user) in ELEMENTWISE for user in graph.users.get(old, ()))
        first = self.level(graph, eqn) + 2 * (is_cut and not is_fused)
        return [Span(graph, old, -width_of(old), first, self._last_use(graph, old))]

    def _last_use(self, graph: Graph, value: Atom) -> int:
        users = graph.users.get(value, ()) if isinstance(value, Var) else ()
        levels = (self.level(graph, user) + (name_of(user) in LIGHT) for user in users if user)
        return max(levels, default=0)


def _stores(eqn: JaxprEqn) -> bool:
    """Whether its result gets memory of its own, and is not fused into whatever uses it."""
    name = name_of(eqn)
    return name not in LIGHT or name in JOINS or name in ("transpose", "gather")


def _is_thin(eqn: JaxprEqn) -> bool:
    """Whether it is a dot with too few rows or columns for XLA's library kernels."""
    operands = Contraction.of(eqn).operands if name_of(eqn) == "dot_general" else ()
    sides = (math.prod(x.sizes(x.free)) for x in operands)
    return any(isinstance(side, int) and side < CPU.tile for side in sides)


def width_of(value: Atom) -> int:
    return max(aval(value).dtype.itemsize, CPU.working_bytes)


def _renamed(graph: Graph, value: Atom) -> Atom:
    while (eqn := graph.producer(value, *_RENAMING)) and isinstance(eqn.invars[0], Var):
        value = eqn.invars[0]
    return value


def _is_piece(graph: Graph, value: Atom) -> bool:
    return graph.producer(graph.viewed(value), *CUTS) is not None


def _is_copied(graph: Graph, operand: Operand) -> bool:
    """Whether XLA makes a copy of an operand: a wider one, or one with its axes sorted by role."""
    if graph.is_packed([operand.value]):
        return False
    return aval(operand.value).dtype.itemsize < CPU.working_bytes or not operand.is_in_order
