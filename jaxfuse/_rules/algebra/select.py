"""The "select" rule: where only a slice of a dot's result is used, only that is computed."""

import functools
from typing import NamedTuple

from jax import lax
from jax.extend.core import JaxprEqn, Literal, Var
from jaxfuse._base.compat import Atom, Dim, name_of
from jaxfuse._base.sequences import with_item
from jaxfuse._choose.planner import Planner
from jaxfuse._graph.builder import Builder, shape
from jaxfuse._graph.graph import Graph
from jaxfuse._graph.match import Match, Replacements
from jaxfuse._graph.splice import can_splice, splice
from jaxfuse._rules import along

# This rule only pays in a program that has a dot.
OPERATIONS, NEEDS = ["slice", "dynamic_slice", "split"], ["dot_general"]
TAKES_ANY_OPERANDS = True


class Window(NamedTuple):
    """The part of one axis that `eqn` takes from its operand, to make `result`."""

    eqn: JaxprEqn
    result: Var
    axis: int
    start: Atom | Dim
    size: int


def match(graph: Graph, eqn: JaxprEqn, planner: Planner) -> Match | None:
    if graph.sole_user(eqn.invars[0]) is None or not (window := _window(graph, eqn)):
        return None
    region = along.region(graph, eqn.invars[0], window.axis)
    dots = [each for each in region if name_of(each) == "dot_general"]
    return (
        Match(functools.partial(_on_the_window, graph, window, region), dots, [*region])
        if dots
        else None
    )


def _window(graph: Graph, eqn: JaxprEqn) -> Window | None:
    used = [var for var in eqn.outvars if graph.users.get(var)]
    if (
        len(used) != 1
        or not can_splice(graph, [eqn.invars[0], *used], whole=())
        or not shape(used[0])
    ):
        return None
    whole, part = shape(eqn.invars[0]), shape(used[0])
    axis = max(range(len(whole)), key=lambda a: whole[a] / part[a])
    if 2 * part[axis] > whole[axis] or set(eqn.params.get("strides") or [1]) != {1}:
        return None
    if name_of(eqn) == "split":
        start = sum(eqn.params["sizes"][: graph.piece_index[used[0]]])
    else:
        start = (eqn.params.get("start_indices") or eqn.invars[1:])[axis]
    return Window(eqn, used[0], axis, start, part[axis])


def _on_the_window(graph: Graph, window: Window, region: along.Region) -> Replacements:
    def cut(value: Atom, axis: int | None) -> Atom:
        if axis is None or not isinstance(value, Var):
            return value
        build, size = Builder(graph, window.eqn), window.size
        if not isinstance(start := window.start, Var | Literal):
            bounds = {"start_index": start, "limit_index": start + size, "axis": axis}
            return splice(build, lax.slice_in_dim, value, **bounds)[0]
        return splice(build, along.window, value, start, size=size, axis=axis)[0]

    made = along.on_a_part(graph, dict(reversed(region.items())), window.size, cut)
    return {window.result: _other_axes(graph, window, made[next(iter(region)).outvars[0]])}


def _other_axes(graph: Graph, window: Window, value: Atom) -> Atom:
    """What the slice takes on its other axes. A dynamic start is clamped to 0 on the one done."""
    eqn, params = window.eqn, dict(window.eqn.params)
    if shape(value) == shape(window.result):
        return value
    if name_of(eqn) == "slice":
        params["start_indices"] = with_item(params["start_indices"], window.axis, 0)
        params["limit_indices"] = with_item(params["limit_indices"], window.axis, window.size)
    return Builder(graph, eqn).emit(eqn.primitive, value, *eqn.invars[1:], **params)
