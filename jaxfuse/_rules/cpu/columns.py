"""The "columns" rule: columns that are joined, and later cut apart again, are never joined.

Each piece goes on its own through the lookups, scatters and elementwise operations in between. A
piece that nobody reads then drops out, and so does the work on the zeros that pad its gradient.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal, Var
from jaxfuse._base.compat import Atom, name_of
from jaxfuse._base.platforms import CPU
from jaxfuse._base.sequences import with_item
from jaxfuse._choose.planner import Planner
from jaxfuse._graph.builder import Builder, entries, shape, zero_for
from jaxfuse._graph.following import is_on_one_device, passing_axes, values_of
from jaxfuse._graph.graph import Graph
from jaxfuse._graph.match import Match
from jaxfuse._graph.primitives import CUTS, ELEMENTWISE, JOINS, SCATTERS, VIEWS
from jaxfuse._graph.resizing import cut_to

OPERATIONS = ["slice", "split"]
_PASSING = ELEMENTWISE | SCATTERS | {"gather", "broadcast_in_dim", "transpose"}
# One operand of zeros makes the result zero, or else all of them do.
_PRODUCTS = ("mul", "dot_general")
_LINEAR = VIEWS | CUTS | JOINS | {"slice", "rev", "neg", "reduce_sum", "add", "add_any", "sub"}
# The operations between a join and a cut that are looked through.
MOST_DEPTH = 32
# XLA itself takes a cut through elementwise work, but through none of these.
_OPAQUE = SCATTERS | {"gather", "dot_general"}


def match(graph: Graph, eqn: JaxprEqn, planner: Planner) -> Match | None:
    source = eqn.invars[0]
    if not isinstance(source, Var) or entries(source) < CPU.cached_entries:
        return None
    if graph.mesh is not None or not (graph.producer(source) and is_on_one_device([source])):
        return None
    graph.settle()
    cuts = list(dict.fromkeys(graph.users.get(source, [None])))
    if cuts[0] is not eqn or not all(x and name_of(x) in OPERATIONS for x in cuts):
        return None
    ranges = {
        x: own for cut in filter(None, cuts) for x, *own in _ranges(cut) if graph.users.get(x)
    }
    axes = {axis for axis, _ in ranges.values()}
    cutter = _Cutter(graph)
    if len(axes) != 1 or (axis := axes.pop()) is None or not cutter.is_joined(source, axis):
        return None
    pieces = {x: cutter.piece(source, axis, part) for x, (_, part) in ranges.items()}
    replacements = _without_zeros(graph, eqn, pieces)
    removed = _unused_after(graph, replacements)
    if not any(name_of(x) in _OPAQUE for x in removed):
        return None
    return Match(lambda: replacements, [eqn], [x for x in removed if x is not eqn])


def _ranges(cut: JaxprEqn) -> Iterator[tuple[Var, Any, Any]]:
    """Each result, with the one axis that it is cut along, and its part of that."""
    params = cut.params
    if name_of(cut) == "split":
        ends = itertools.pairwise(itertools.accumulate(params["sizes"], initial=0))
        yield from ((x, params["axis"], range(*own)) for x, own in zip(cut.outvars, ends))
        return
    axes = [a for a, n in enumerate(shape(cut.outvars[0])) if n != shape(cut.invars[0])[a]]
    is_known = all(isinstance(start, int) for start in params["start_indices"])
    if len(axes) != 1 or not is_known or set(params["strides"] or ()) - {1}:
        yield cut.outvars[0], None, None
    else:
        bounds = (params[key][axes[0]] for key in ("start_indices", "limit_indices"))
        yield cut.outvars[0], axes[0], range(*bounds)


class _Cutter:
    """Makes a part of a value from parts of its operands. None stands for zeros of padding."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._joined: dict[tuple[Atom, int], bool] = {}
        self._pieces: dict[tuple[Atom, int, range], Atom | None] = {}

    def is_joined(self, value: Atom, axis: int, depth: int = 0) -> bool:
        if not isinstance(value, Var) or depth > MOST_DEPTH:
            return False
        if (value, axis) not in self._joined:
            sources = self._sources(value, axis) or ()
            inner = [self.is_joined(x, a, depth + 1) for x, a in sources if a is not None]
            self._joined[value, axis] = self._parts(value, axis) is not None or any(inner)
        return self._joined[value, axis]

    def piece(self, value: Atom, axis: int, part: range) -> Atom | None:
        assert isinstance(value, Var)
        if (value, axis, part) not in self._pieces:
            self._pieces[value, axis, part] = self._made(value, axis, part)
        return self._pieces[value, axis, part]

    def _made(self, value: Var, axis: int, part: range) -> Atom | None:
        eqn = self.graph.source(value)
        build, sizes = Builder(self.graph, eqn), with_item(shape(value), axis, len(part))
        if (parts := self._parts(value, axis)) is not None:
            found, start = [], 0
            for x, size in parts:
                own = range(max(part.start - start, 0), min(part.stop - start, size))
                found += [(x and self._cut(build, x, axis, own), len(own))] if own else []
                start += size
            if not any(x for x, _ in found):
                return None
            joined = [x or _zeros(build, value, with_item(sizes, axis, n)) for x, n in found]
            return build.join(joined, axis)
        sources = self._sources(value, axis) or []
        operands = [x if a is None else self._cut(build, x, a, part) for x, a in sources]
        if _gives_zeros(eqn, [x is None for x in operands]):
            return None
        if name_of(eqn) in ("add", "add_any") and None in operands:
            return build.broadcast(next(filter(None, operands)), sizes)
        given = [
            new or _zeros(build, x, with_item(shape(x), a, len(part)))
            for new, (x, a) in zip(operands, sources)
        ]
        return build.emit(eqn.primitive, *given, **cut_to(eqn, len(part), sources[0][1], axis))

    def _cut(self, build: Builder, value: Atom, axis: int, part: range) -> Atom | None:
        is_spread = self.graph.producer(value, "broadcast_in_dim") and self._sources(value, axis)
        if is_spread or self.is_joined(value, axis, MOST_DEPTH):
            return self.piece(value, axis, part)
        sizes = shape(value)
        if len(part) == sizes[axis]:
            return value
        starts, limits = (
            with_item([0] * len(sizes), axis, part.start),
            with_item(sizes, axis, part.stop),
        )
        return build.emit(
            lax.slice_p, value, start_indices=starts, limit_indices=limits, strides=None
        )

    def _parts(self, value: Atom, axis: int) -> list[tuple[Atom | None, int]] | None:
        """What is side by side in it, if it is made by joining or padding along this axis alone."""
        eqn = self.graph.producer(value, "concatenate", "pad")
        if eqn is None or not is_on_one_device(values_of(eqn)):
            return None
        if name_of(eqn) == "concatenate":
            is_along = eqn.params["dimension"] == axis
            return [(x, shape(x)[axis]) for x in eqn.invars] if is_along else None
        (x, filling), config = eqn.invars, eqn.params["padding_config"]
        low, high, holes = config[axis]
        is_plain = min(low, high) >= 0 and not holes and not any(map(any, with_item(config, axis)))
        is_zero = isinstance(filling, Literal) and not np.any(filling.val)
        return [(None, low), (x, shape(x)[axis]), (None, high)] if is_plain and is_zero else None

    def _sources(self, value: Atom, axis: int) -> list[tuple[Atom, Any]] | None:
        """Each operand, with its axis that runs along this one, if it has one."""
        eqn = self.graph.producer(value, *_PASSING)
        if eqn is None or not is_on_one_device(values_of(eqn)):
            return None
        labels = passing_axes(self.graph, eqn)
        if labels is None or labels[-1][axis] is None:
            return None
        wanted = labels[-1][axis], shape(value)[axis]
        return [
            (x, next((a for a, found in enumerate(zip(own, shape(x))) if found == wanted), None))
            for x, own in zip(eqn.invars, labels)
        ]


def _gives_zeros(eqn: JaxprEqn, are_zeros: Sequence[bool]) -> bool:
    name = name_of(eqn)
    if name == "gather":
        fills = (
            eqn.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
            and eqn.params["fill_value"] != 0
        )
        return are_zeros[0] and not fills
    if name == "div":
        return (
            are_zeros[0]
            and isinstance(eqn.invars[1], Literal)
            and bool(np.all(abs(eqn.invars[1].val) > 0))
        )
    return any(are_zeros) if name in _PRODUCTS else name in _LINEAR and all(are_zeros)


def _without_zeros(graph: Graph, cut: JaxprEqn, pieces: dict[Var, Atom | None]) -> dict[Var, Atom]:
    """Replacements for the pieces, and for all that follows from those that are zeros."""
    found = dict(pieces)
    for eqn in graph.eqns[graph.position[cut] :] if None in found.values() else ():
        are_zeros = [isinstance(x, Var) and found.get(x, x) is None for x in eqn.invars]
        if not any(are_zeros) or not is_on_one_device(values_of(eqn)):
            continue
        if _gives_zeros(eqn, are_zeros):
            found.update(dict.fromkeys(eqn.outvars))
        elif name_of(eqn) in ("add", "add_any"):
            other = eqn.invars[are_zeros[0]]
            if isinstance(other, Var) and shape(other) == shape(eqn.outvars[0]):
                found[eqn.outvars[0]] = found.get(other) or other
    build = Builder(graph, cut)
    return {old: new or _zeros(build, old, shape(old)) for old, new in found.items()}


def _zeros(build: Builder, like: Atom, sizes: Sequence[int]) -> Atom:
    return build.broadcast(zero_for(like), sizes)


def _unused_after(graph: Graph, replacements: dict[Var, Atom]) -> list[JaxprEqn]:
    added = graph.added_for(replacements.values())
    used = (*replacements.values(), *(x for eqn in added for x in eqn.invars))
    needed = {x for x in used if isinstance(x, Var)}
    gone: dict[JaxprEqn, None] = {}
    for eqn in reversed(graph.eqns):
        kept = (x for x in eqn.outvars if x not in replacements)
        if not eqn.effects and not any(
            x in needed or any(user not in gone for user in graph.users.get(x, ())) for x in kept
        ):
            gone[eqn] = None
    return list(gone)


def example_unread_messages(
    edges: Any = (700, 6), width: Any = (96, 3), kinds: Any = (5, 3)
) -> Any:
    def received(x: jax.Array, scales: jax.Array) -> jax.Array:
        messages = jnp.concatenate([x * scale[:, None] for scale in scales], 1)
        sums = jax.ops.segment_sum(
            messages, 7 * jnp.arange(edges) % (edges // 2 + 1), edges // 2 + 1
        )
        return sums[:, -width:]

    return received, [(edges, width), (kinds, edges)]
