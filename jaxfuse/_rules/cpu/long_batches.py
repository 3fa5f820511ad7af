"""The "pieces" rule, for a narrow network on very many points: it takes them a piece at a time.

All the values that its backward pass keeps would need memory that the system maps at every call.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var
from jaxfuse._base import compat
from jaxfuse._base.compat import Atom, Jaxpr, aval, name_of
from jaxfuse._base.platforms import Work, copying
from jaxfuse._base.sequences import with_item
from jaxfuse._choose.planner import Planner
from jaxfuse._graph.builder import Builder, entries, shape
from jaxfuse._graph.contraction import Contraction
from jaxfuse._graph.following import is_on_one_device, passing_axes, values_of
from jaxfuse._graph.graph import Graph, unscoped
from jaxfuse._graph.match import Match, Replacements, Stated
from jaxfuse._graph.primitives import LIGHT, VIEWS
from jaxfuse._graph.resizing import Axes, Resizer, inputs_of, results_of
from jaxfuse._graph.splice import splice
from jaxfuse._rules import along
from jaxfuse._rules.cpu import pieces
from jaxfuse._rules.cpu.small.regions import has_a_plain_type

OPERATIONS = ["dot_general"]
# With fewer points in a piece, its dots are no longer worth sharing between threads.
LEAST_POINTS = 1000


class Pass(NamedTuple):
    """Equations that treat each point alone, or add the points up and feed none of the others."""

    eqns: list[JaxprEqn]
    axes: Axes
    points: int


def match(graph: Graph, eqn: JaxprEqn, planner: Planner) -> Match | None:
    # A loop's temporary memory is mapped once for all its steps.
    if graph is not graph.program or graph.mesh is not None:
        return None
    if (found := planner.once(_passes, graph).get(eqn)) is None:
        return None
    results = results_of(graph, found.eqns)
    dots = [each for each in found.eqns if name_of(each) in OPERATIONS]
    # Without a weight's gradient, few values are kept, and XLA may fuse even those.
    if all(dot.outvars[0] in found.axes for dot in dots):
        return None
    held = _most_held(graph, found)
    counts = [n for n in range(2, found.points // LEAST_POINTS + 1) if found.points % n == 0]
    if held < pieces.LEAST_BYTES or not counts:
        return None
    count = min(counts, key=lambda n: abs(held / n - pieces.PIECE_BYTES))
    borders = [*inputs_of(found.eqns), *results]
    copied = sum(entries(x) * (1 if x in found.axes else count) for x in borders)
    products = Work(multiplications=sum(Contraction.of(x).multiplications for x in dots))
    again = copying(2 * copied) + Work(waits=count * len(dots), fresh_bytes=held / count)
    again += Work(fresh_bytes=sum(map(_bytes, results)))
    return Match(
        functools.partial(_replaced, graph, found, results, count),
        [eqn],
        found.eqns,
        stated=Stated(products + Work(fresh_bytes=held), products + again, 0),
    )


def _bytes(value: Atom) -> int:
    return entries(value) * aval(value).dtype.itemsize


def _most_held(graph: Graph, found: Pass) -> int:
    """The most bytes that are in use at once, in the order as written."""
    changes: dict[int, int] = defaultdict(int)
    for eqn in (eqn for eqn in found.eqns if name_of(eqn) not in VIEWS):
        for x in (x for x in eqn.outvars if x in found.axes):
            ends = (graph.position[user] for user in graph.users.get(x, ()) if user)
            changes[graph.position[eqn]] += _bytes(x)
            changes[max(ends, default=graph.position[eqn])] -= _bytes(x)
    return max(itertools.accumulate(changes[place] for place in sorted(changes)), default=0)


def _passes(graph: Graph) -> dict[JaxprEqn, Pass]:
    """Each under its first dot."""
    # How often the points have been brought together on the way to each equation.
    levels: dict[JaxprEqn, int] = {}
    own_axes: dict[JaxprEqn, Axes] = {}
    passes: dict[tuple[int, int], list[JaxprEqn]] = defaultdict(list)
    for eqn in graph.eqns:
        axes = own_axes[eqn] = _points_in(graph, eqn)
        makers = ((x, maker) for x in eqn.invars if (maker := graph.producer(x)))
        levels[eqn] = max(
            (
                levels[maker] + bool(own_axes[maker] and not (x in axes and x in own_axes[maker]))
                for x, maker in makers
            ),
            default=0,
        )
        if axes:
            passes[levels[eqn], max(shape(x)[axis] for x, axis in axes.items())].append(eqn)
    return {
        dots[0]: Pass(eqns, {x: axis for eqn in eqns for x, axis in own_axes[eqn].items()}, points)
        for (_, points), eqns in passes.items()
        if (dots := [eqn for eqn in eqns if name_of(eqn) in OPERATIONS])
    }


def _points_in(graph: Graph, eqn: JaxprEqn) -> Axes:
    """The one very long axis of each value that has one, if they all pass it on or add it up."""
    name, values = name_of(eqn), values_of(eqn)
    is_known = name in (LIGHT - {"iota"}) or name in ("dot_general", "stored")
    if not (is_known and is_on_one_device(values) and all(map(has_a_plain_type, values))):
        return {}
    long = [
        (i, a)
        for i, x in enumerate(values)
        for a, n in enumerate(shape(x))
        if n >= 2 * LEAST_POINTS
    ]
    if not long or (labels := passing_axes(graph, eqn)) is None:
        return {}
    label, *others = {labels[i][axis] for i, axis in long}
    is_kept = label in labels[-1] or name in ("dot_general", "reduce_sum")
    axes = {x: axis for i, axis in long if isinstance(x := values[i], Var)}
    is_whole = all(isinstance(values[i], Var) for i, _ in long)
    return axes if is_kept and is_whole and label is not None and not others else {}


def _replaced(graph: Graph, found: Pass, results: Sequence[Var], count: int) -> Replacements:
    for eqn in found.eqns:
        graph.refresh(eqn)
    current = {x: a for old, a in found.axes.items() if isinstance(x := graph.current(old), Var)}
    inputs, resizer = inputs_of(found.eqns), Resizer(current, found.points // count, {})
    body = resizer.copied(compat.opened(graph.like), inputs, found.eqns, results).to_jaxpr()
    axes = tuple(map(current.get, (*inputs, *results)))
    build = Builder(graph, unscoped(found.eqns[0]))
    return dict(zip(results, splice(build, _in_pieces, *inputs, body=body, axes=axes, count=count)))


def _in_pieces(
    *operands: jax.Array, body: Jaxpr, axes: tuple[int | None, ...], count: int
) -> list[jax.Array]:
    def step(_: None, index: jax.Array) -> tuple[None, list[jax.Array]]:
        def cut(x: jax.Array, axis: int) -> jax.Array:
            size = x.shape[axis] // count
            return along.window(x, index * np.int32(size), size=size, axis=axis)

        return None, compat.evaluate(
            body, *(x if a is None else cut(x, a) for x, a in zip(operands, axes))
        )

    def whole(x: jax.Array, axis: int | None) -> jax.Array:
        if axis is None:
            return lax.reduce_sum(x, [0])
        return jnp.moveaxis(x, 0, axis).reshape(with_item(x.shape[1:], axis, -1))

    return list(
        map(whole, lax.scan(step, None, lax.iota("int32", count))[1], axes[len(operands) :])
    )


def example_collocation_points(points: Any = (40_000, 8), width: Any = (40, 3)) -> Any:
    def loss(w: jax.Array, x: jax.Array) -> jax.Array:
        for _ in range(5):
            x = jnp.tanh(x @ w / width)
        return jnp.square(x).sum().real.astype("float32")

    return lambda w, x: jax.vjp(loss, w, x)[1](jnp.float32(1))[0], [(width, width), (points, width)]
