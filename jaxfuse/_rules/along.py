"""Follow one axis back through equations, so that they can be done on a part of it."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn, Var
from jaxfuse._base.compat import Atom, name_of
from jaxfuse._base.sequences import with_item
from jaxfuse._graph.builder import Builder, shape
from jaxfuse._graph.graph import Graph
from jaxfuse._graph.primitives import ELEMENTWISE, REDUCTIONS, VIEWS
from jaxfuse._graph.sharding import axis_labels
from jaxfuse._graph.splice import can_splice

# Each entry along an axis that these keep comes from the same entry of the operands.
PASSING = (ELEMENTWISE - {"pvary"}) | REDUCTIONS | VIEWS | {"dot_general"}
# For each equation, the axis of its result that is cut, and that of each operand, if any.
Region = dict[JaxprEqn, tuple[Any, Sequence[int | None]]]


def region(
    graph: Graph, end: Atom, axis: int, enters: Callable[[JaxprEqn], bool] = lambda _: True
) -> Region:
    """The equations that serve only `end`, along its `axis`, from the last to the first."""
    uses = len(graph.users[end]) if isinstance(end, Var) else 0
    return serving(graph, [(end, axis)] * uses, enters)


def serving(
    graph: Graph, uses: Iterable[tuple[Atom, int | None]], enters: Callable[[JaxprEqn], bool]
) -> Region:
    """The same for several ends. Each use of a value names the axis that it cuts, if any."""
    found: Region = {}
    claims: dict[Var, list[int | None]] = defaultdict(list)
    queue: list[int] = []

    def claim(value: Atom, axis: int | None) -> None:
        eqn = graph.producer(value, *PASSING)
        if isinstance(value, Var) and eqn in graph.position and enters(eqn):
            if value not in claims:
                heapq.heappush(queue, -graph.position[eqn])
            claims[value].append(axis)

    for use in uses:
        claim(*use)
    while queue:
        eqn = graph.eqns[-heapq.heappop(queue)]
        axes = claims[result := eqn.outvars[0]]
        if axes[0] is None or axes != [axes[0]] * len(graph.users[result]):
            continue
        if (sources := _sources(graph, eqn, axes[0])) is not None:
            found[eqn] = axes[0], sources
            for value, source in zip(eqn.invars, sources):
                claim(value, source)
    return found


def on_a_part(
    graph: Graph, found: Region, size: int, cut: Callable[[Atom, int | None], Atom]
) -> dict[Var, Atom]:
    """Add the equations of `found`, in its order, on `size` entries. `cut` gives their inputs."""
    made: dict[Var, Atom] = {}
    axes = {eqn.outvars[0]: axis for eqn, (axis, _) in found.items()}
    for eqn, (axis, sources) in found.items():
        sizes = None if axis is None else with_item(shape(eqn.outvars[0]), axis, size)
        params = {k: sizes if k in ("shape", "new_sizes") else v for k, v in eqn.params.items()}
        operands = (
            made[x] if isinstance(x, Var) and x in made and axes[x] == source else cut(x, source)
            for x, source in zip(eqn.invars, sources)
        )
        made[eqn.outvars[0]] = Builder(graph, eqn).emit(eqn.primitive, *operands, **params)
    return made


def _sources(graph: Graph, eqn: JaxprEqn, axis: int) -> list[int | None] | None:
    """The axis of each operand that runs along `axis` of the result."""
    labels = axis_labels(graph, eqn)
    size = shape(eqn.outvars[0])[axis]
    if not labels or not (found := axes_with(graph, eqn, labels[-1][axis], size)):
        return None
    is_lost = all(a is None for a in found[:-1]) and name_of(eqn) != "broadcast_in_dim"
    return None if is_lost else found[:-1]


def axes_with(graph: Graph, eqn: JaxprEqn, label: Hashable, size: int) -> list[int | None] | None:
    """The axis of each operand and result that has this label and size, unless it is sharded."""
    labels, values = axis_labels(graph, eqn), [*eqn.invars, *eqn.outvars]
    if labels is None or eqn.params.get("out_sharding") is not None:
        return None
    axes = [
        next((a for a, found in enumerate(zip(own, shape(x))) if found == (label, size)), None)
        for x, own in zip(values, labels)
    ]
    arrays = (pair for pair in zip(values, axes) if shape(pair[0]))
    return (
        axes if all(can_splice(graph, [x], () if a is None else (a,)) for x, a in arrays) else None
    )


def window(x: jax.Array, start: jax.Array, *, size: int, axis: int) -> jax.Array:
    # A negative index has been dealt with already: one that is left is clamped.
    return lax.dynamic_slice_in_dim(x, start, size, axis, allow_negative_indices=False)
