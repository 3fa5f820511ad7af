"""The "rolls" rule: the rolls of an array are slices of one copy that has its opposite edges added.

A roll is a concatenation. XLA:CPU fuses that as a branch at each entry, and then cannot vectorise.
"""

import functools
from collections import defaultdict
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var
from jaxfuse._base.platforms import CPU, Work, copying
from jaxfuse._choose.planner import Planner
from jaxfuse._graph.builder import Builder, entries, shape
from jaxfuse._graph.graph import Graph
from jaxfuse._graph.match import Match, Replacements, Stated
from jaxfuse._graph.splice import can_splice, splice
from jaxfuse._graph.storing import stored
from jaxfuse._rules.cpu.small.regions import has_a_plain_type

OPERATIONS = ["concatenate"]


def match(graph: Graph, eqn: JaxprEqn, planner: Planner) -> Match | None:
    if (found := _roll(graph, eqn)) is None:
        return None
    (source, axis, _), rolls = found, planner.once(_rolls, graph)
    shifts, size, last = rolls[source, axis], entries(source), len(shape(source)) - 1
    # A branch on another axis is taken once for a whole row, unless the rows have branches too.
    is_slow = len(rolls[source, last]) > 1 and shape(source)[last] >= CPU.lanes
    # Outside a loop, a large copy needs fresh memory.
    is_cached = size >= CPU.cached_entries and (graph.runs > 1 or size <= CPU.threaded_entries)
    if not (is_slow and is_cached) or eqn is not next(iter(shifts), None):
        return None
    if not (has_a_plain_type(source) and can_splice(graph, [source], (axis,))):
        return None

    def replacements() -> Replacements:
        settings = {"axis": axis, "shifts": tuple(shifts.values())}
        made = splice(Builder(graph, eqn), _from_one_copy, graph.current(source), **settings)
        return {roll.outvars[0]: new for roll, new in zip(shifts, made)}

    stated = Stated(Work(branches=size * len(shifts)), copying(size) + Work(kernels=4))
    return Match(replacements, list(shifts), stated=stated)


def _rolls(graph: Graph) -> dict[tuple[Var, int], dict[JaxprEqn, int]]:
    """Those of each array along each axis, with their shifts."""
    found: dict[tuple[Var, int], dict[JaxprEqn, int]] = defaultdict(dict)
    for eqn in graph.of_kind(OPERATIONS):
        if roll := _roll(graph, eqn):
            found[roll[:2]][eqn] = roll[2]
    return found


def _roll(graph: Graph, eqn: JaxprEqn) -> tuple[Var, int, int] | None:
    """The array, the axis and the shift, if this joins the end of an array to its start."""
    cuts = [cut for x in eqn.invars if (cut := graph.producer(x, "slice"))]
    if len(cuts) != 2 or len(eqn.invars) != 2:
        return None
    (end, start), axis, sizes = (
        (x.params for x in cuts),
        eqn.params["dimension"],
        shape(eqn.outvars[0]),
    )
    source, other = (x.invars[0] for x in cuts)
    if not isinstance(source, Var) or other is not source or shape(source) != sizes:
        return None
    strides, first = (
        [*(end["strides"] or ()), *(start["strides"] or ())],
        end["start_indices"][axis],
    )
    is_plain = all(isinstance(n, int) for n in (*sizes, first)) and set(strides) <= {1}
    if not is_plain or (start["start_indices"][axis], start["limit_indices"][axis]) != (0, first):
        return None
    return source, axis, first if 2 * first <= sizes[axis] else first - sizes[axis]


def _from_one_copy(x: jax.Array, *, axis: int, shifts: tuple[int, ...]) -> list[jax.Array]:
    """A result starts at the entry of `x` that its shift names."""
    cut, length = functools.partial(lax.slice_in_dim, axis=axis), x.shape[axis]
    low, high = max(0, -min(shifts)), max(0, *shifts)
    x = stored(x)
    # Parts that are stored make the concatenation a plain copy.
    parts = [cut(x, length - low, length), x, cut(x, 0, high)]
    wide = stored(lax.concatenate([stored(p) if p is not x else p for p in parts if p.size], axis))
    return [cut(wide, low + shift, low + shift + length) for shift in shifts]


def example_periodic_laplacian(rows: Any = (200, 6), columns: Any = (160, 5)) -> Any:
    def laplacian(u: jax.Array) -> jax.Array:
        return (
            jnp.roll(u, 1, 0) + jnp.roll(u, -1, 0) + jnp.roll(u, 1, 1) + jnp.roll(u, -1, 1) - 4 * u
        )

    return laplacian, [(rows, columns)]
