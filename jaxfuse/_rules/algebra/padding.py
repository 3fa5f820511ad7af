"""Part of the "select" rule: a gradient that is padded with zeros is worked out without them.

Where a program reads one token, its backward pass pads that token's cotangent to the whole length.
We follow the zeros forward while they stay zeros, and then go back through the forward pass, whose
other rows nothing reads any more.
"""

import functools
import heapq
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var
from jaxfuse._base.compat import Atom, name_of
from jaxfuse._base.sequences import with_item
from jaxfuse._choose.planner import Planner
from jaxfuse._graph.builder import Builder, shape, zero_for
from jaxfuse._graph.graph import Graph
from jaxfuse._graph.match import Match, Replacements
from jaxfuse._graph.primitives import VIEWS
from jaxfuse._graph.sharding import axis_labels
from jaxfuse._graph.splice import splice
from jaxfuse._rules import along
from jaxfuse._rules.algebra.structure import is_zero

# This rule only pays in a program that has a dot.
OPERATIONS, NEEDS = ["pad"], ["dot_general"]
# Their result is zero wherever any operand is, or the first one, or all of them.
_ANY = {"mul", "dot_general"}
_FIRST = {"div", "neg", "convert_element_type", "reduce_sum", *VIEWS}
_ALL = {"add", "add_any", "sub", "select_n"}


def match(graph: Graph, eqn: JaxprEqn, planner: Planner) -> Match | None:
    (x, filling), edges = eqn.invars, eqn.params["padding_config"]
    padded = [axis for axis, own in enumerate(edges) if any(own)]
    if len(padded) != 1 or not is_zero(graph, filling) or not graph.users.get(eqn.outvars[0]):
        return None
    (axis,), (start, after, between) = padded, edges[padded[0]]
    if between or min(start, after) < 0 or start + after < shape(x)[axis]:
        return None
    window = _Window(graph, eqn, axis)
    found = window.behind | window.ahead
    dots = [each for each in found if name_of(each) == "dot_general"]
    if not dots:
        return None
    return Match(window.replacements, dots, [eqn, *found])


class _Window:
    """The part of an axis that a `pad` fills, and the equations that need work on no more."""

    def __init__(self, graph: Graph, pad: JaxprEqn, axis: int) -> None:
        self.graph, self.pad = graph, pad
        self.start, self.length = (
            int(pad.params["padding_config"][axis][0]),
            shape(pad.outvars[0])[axis],
        )
        self.size = shape(pad.invars[0])[axis]
        # The values that are zero outside the window, with its axis.
        self.axes: dict[Atom, int] = {pad.outvars[0]: axis}
        self.ahead: along.Region = {}
        queue, seen = [graph.position[pad]], {pad}
        while queue:
            eqn = graph.eqns[heapq.heappop(queue)]
            if eqn is pad or self._follow(eqn):
                users = set(graph.users[eqn.outvars[0]] if eqn.outvars[0] in self.axes else ())
                for user in filter(None, users - seen):
                    seen.add(user)
                    heapq.heappush(queue, graph.position[user])

    def _axis_of(self, value: Atom) -> int | None:
        return self.axes.get(value) if isinstance(value, Var) else None

    def _follow(self, eqn: JaxprEqn) -> bool:
        graph, name = self.graph, name_of(eqn)
        graph.refresh(eqn)
        own = list(map(self._axis_of, eqn.invars))
        known = [place for place, axis in enumerate(own) if axis is not None]
        labels = axis_labels(graph, eqn) if name in _ANY | _FIRST | _ALL else None
        if (
            not labels
            or not known
            or (label := labels[known[0]][self.axes[eqn.invars[known[0]]]]) is None
        ):
            return False
        found = along.axes_with(graph, eqn, label, self.length)
        if found is None:
            return False
        *sources, axis = found
        is_kept = [a is not None and a == b for a, b in zip(own, sources)]
        if name in _ALL:
            terms = list(zip(eqn.invars, is_kept))[name == "select_n" :]
            stays_zero = all(is_padded or is_zero(graph, x) for x, is_padded in terms)
        else:
            stays_zero = any(is_kept) if name in _ANY else is_kept[0]
        is_lost = axis is None and name not in ("dot_general", "reduce_sum")
        if not stays_zero or is_lost or any(own[place] != sources[place] for place in known):
            return False
        self.ahead[eqn] = axis, sources
        if axis is not None:
            self.axes[eqn.outvars[0]] = axis
        return True

    @functools.cached_property
    def slices(self) -> dict[JaxprEqn, int]:
        """The slices that take just this window, with its axis."""
        return {eqn: axis for eqn in self.graph.of_kind(["slice"]) for axis in self._cuts(eqn)}

    @functools.cached_property
    def behind(self) -> along.Region:
        """The equations of which only the window is then read."""
        claims = [
            (x, source)
            for eqn, (_, sources) in self.ahead.items()
            for x, source in zip(eqn.invars, sources)
            if self._axis_of(x) is None
        ]
        claims += [(eqn.invars[0], axis) for eqn, axis in self.slices.items()]
        return along.serving(self.graph, claims, lambda eqn: eqn not in self.ahead)

    def _cuts(self, eqn: JaxprEqn) -> list[int]:
        """The axis along which a slice takes just this window, if it takes all of the others."""
        whole, part = shape(eqn.invars[0]), shape(eqn.outvars[0])
        cut = [axis for axis, size in enumerate(whole) if part[axis] != size]
        own = [(eqn.params["start_indices"][a], part[a], whole[a]) for a in cut]
        is_dense = set(eqn.params["strides"] or [1]) == {1}
        return cut if is_dense and own == [(self.start, self.size, self.length)] else []

    def replacements(self) -> Replacements:
        graph, build = self.graph, Builder(self.graph, self.pad)
        found, read_whole = self.behind | self.ahead, set[Atom]()

        def cut(value: Atom, axis: int | None) -> Atom:
            if value is self.pad.outvars[0] and axis == self.axes[value]:
                return self.pad.invars[0]
            if isinstance(value, Var):
                read_whole.add(value)
            if axis is None or not isinstance(value, Var):
                return value
            bounds = {
                "start_index": self.start,
                "limit_index": self.start + self.size,
                "axis": axis,
            }
            return splice(build, lax.slice_in_dim, value, **bounds)[0]

        in_order = sorted(found.items(), key=lambda pair: graph.position[pair[0]])
        made = along.on_a_part(graph, dict(in_order), self.size, cut)
        served = (eqn for eqn in self.slices if graph.producer(eqn.invars[0]) in self.behind)
        new = {eqn.outvars[0]: made[graph.source(eqn.invars[0]).outvars[0]] for eqn in served}
        for eqn, (axis, _) in self.ahead.items():
            (result,) = eqn.outvars
            if axis is None:
                new[result] = made[result]
            elif result in read_whole or not all(user in found for user in graph.users[result]):
                new[result] = self._padded(made[result], axis)
        return new

    def _padded(self, x: Atom, axis: int) -> Atom:
        edges = self.start, self.length - self.start - self.size, 0
        config = with_item([(0, 0, 0)] * len(shape(x)), axis, edges)
        return Builder(self.graph, self.pad).emit(lax.pad_p, x, zero_for(x), padding_config=config)


def example_one_token(batch: Any = (8, 2), length: Any = (64, 5), width: Any = (96, 3)) -> Any:
    def loss(weights: Any, x: jax.Array) -> jax.Array:
        up, down = weights
        return jnp.sum(jnp.arctan((x + jnp.arctan(x @ up) @ down)[:, -1]))

    return jax.value_and_grad(loss), [
        [(width, 2 * width), (2 * width, width)],
        (batch, length, width),
    ]
