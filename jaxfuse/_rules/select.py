"""The "select" rule: where only a slice of a dot's result is used, only that is computed."""

import functools
import heapq
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import jax
from jax import lax
from jax.extend.core import JaxprEqn, Var
from jaxfuse._base.compat import Atom, name_of
from jaxfuse._base.sequences import with_item
from jaxfuse._cost.planner import Planner
from jaxfuse._cost.proposal import Proposal
from jaxfuse._graph.builder import Builder, shape
from jaxfuse._graph.graph import Graph
from jaxfuse._graph.primitives import ELEMENTWISE, REDUCTIONS, VIEWS
from jaxfuse._graph.sharding import axis_labels
from jaxfuse._graph.splice import can_splice, splice

# Each entry along an axis that these keep comes from the same entry of the operands.
PASSING = (ELEMENTWISE - {"pvary"}) | REDUCTIONS | VIEWS | {"dot_general"}
# For each equation, the axis of its result that is cut, and that of each operand, if any.
Region = dict[JaxprEqn, tuple[int, Sequence[int | None]]]


class Window(NamedTuple):
    """The part of one axis that `eqn` takes from its operand, to make `result`."""

    eqn: JaxprEqn
    result: Var
    axis: int
    start: Atom | int
    size: int


def apply(graph: Graph, planner: Planner) -> None:
    gone: set[JaxprEqn] = set()
    for eqn in reversed(graph.of_kind(["slice", "dynamic_slice", "split"])):
        if graph.sole_user(eqn.invars[0]) is None or not (window := _window(graph, eqn)):
            continue
        region = _region(graph, window)
        dots = [each for each in region if name_of(each) == "dot_general"]
        if dots and gone.isdisjoint(region):
            propose = functools.partial(_propose, graph, window, region)
            if planner.rewrite(graph, "select", dots, propose):
                gone.update(region)


def _window(graph: Graph, eqn: JaxprEqn) -> Window | None:
    used = [var for var in eqn.outvars if graph.users.get(var)]
    if len(used) != 1 or not can_splice(graph, [eqn.invars[0], *used]) or not shape(used[0]):
        return None
    whole, part = shape(eqn.invars[0]), shape(used[0])
    axis = max(range(len(whole)), key=lambda a: whole[a] / part[a])
    if 2 * part[axis] > whole[axis] or set(eqn.params.get("strides") or [1]) != {1}:
        return None
    if name_of(eqn) == "split":
        start = sum(eqn.params["sizes"][: graph.piece_index[used[0]]])
    else:
        start = (eqn.params.get("start_indices") or eqn.invars[1:])[axis]
    return Window(eqn, used[0], axis, start if hasattr(start, "aval") else int(start), part[axis])


def _region(graph: Graph, window: Window) -> Region:
    """The equations of whose results nothing but the window is used, from the last to the first."""
    region: Region = {}
    claims: dict[Var, list[int | None]] = defaultdict(list)
    queue: list[int] = []

    def claim(value: Atom, axis: int | None) -> None:
        eqn = graph.producer(value, *PASSING)
        if isinstance(value, Var) and eqn in graph.position:
            if value not in claims:
                heapq.heappush(queue, -graph.position[eqn])
            claims[value].append(axis)

    claim(window.eqn.invars[0], window.axis)
    while queue:
        eqn = graph.eqns[-heapq.heappop(queue)]
        axes = claims[result := eqn.outvars[0]]
        if axes[0] is None or axes != [axes[0]] * len(graph.users[result]):
            continue
        if (sources := _sources(graph, eqn, axes[0])) is not None:
            region[eqn] = axes[0], sources
            for value, axis in zip(eqn.invars, sources):
                claim(value, axis)
    return region


def _sources(graph: Graph, eqn: JaxprEqn, axis: int) -> list[int | None] | None:
    """The axis of each operand that runs along `axis` of the result."""
    arrays = [x for x in eqn.invars if shape(x)]
    labels = axis_labels(graph, eqn) if can_splice(graph, arrays) else None
    if labels is None or eqn.params.get("out_sharding") is not None:
        return None
    wanted = labels[-1][axis], shape(eqn.outvars[0])[axis]
    sources = [
        next((a for a, found in enumerate(zip(own, shape(x))) if found == wanted), None)
        for x, own in zip(eqn.invars, labels)
    ]
    is_lost = all(a is None for a in sources) and name_of(eqn) != "broadcast_in_dim"
    return None if is_lost else sources


def _propose(graph: Graph, window: Window, region: Region, members: Sequence[JaxprEqn]) -> Proposal:
    made: dict[Var, Atom] = {}

    def cut(value: Atom, axis: int | None) -> Atom:
        if axis is None or not isinstance(value, Var):
            return value
        if value in made:
            return made[value]
        build, size = Builder(graph, window.eqn), window.size
        if isinstance(start := window.start, int):
            bounds = {"start_index": start, "limit_index": start + size, "axis": axis}
            return splice(build, lax.slice_in_dim, value, **bounds)[0]
        return splice(build, _dynamic_slice, value, start, size=size, axis=axis)[0]

    for eqn, (axis, sources) in reversed(region.items()):
        sizes = with_item(shape(eqn.outvars[0]), axis, window.size)
        params = {k: sizes if k in ("shape", "new_sizes") else v for k, v in eqn.params.items()}
        operands = map(cut, eqn.invars, sources)
        made[eqn.outvars[0]] = Builder(graph, eqn).emit(eqn.primitive, *operands, **params)
    rest = _other_axes(graph, window, cut(window.eqn.invars[0], window.axis))
    return Proposal({window.result: rest}, [eqn for eqn in region if eqn not in members])


def _other_axes(graph: Graph, window: Window, value: Atom) -> Atom:
    """What the slice takes on its other axes. A dynamic start is clamped to 0 on the one done."""
    eqn, params = window.eqn, dict(window.eqn.params)
    if shape(value) == shape(window.result):
        return value
    if name_of(eqn) == "slice":
        params["start_indices"] = with_item(params["start_indices"], window.axis, 0)
        params["limit_indices"] = with_item(params["limit_indices"], window.axis, window.size)
    return Builder(graph, eqn).emit(eqn.primitive, value, *eqn.invars[1:], **params)


def _dynamic_slice(x: jax.Array, start: jax.Array, *, size: int, axis: int) -> jax.Array:
    # A negative index has been dealt with already: one that is left is clamped.
    return lax.dynamic_slice_in_dim(x, start, size, axis, allow_negative_indices=False)
