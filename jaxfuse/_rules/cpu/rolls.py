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
from jaxfuse._base.compat import aval
from jaxfuse._base.platforms import CPU, Work, copying
from jaxfuse._choose.planner import Planner
from jaxfuse._graph.builder import Builder, entries, shape
from jaxfuse._graph.graph import Graph
from jaxfuse._graph.match import Match, Replacements, Stated
from jaxfuse._graph.splice import can_splice, splice
from jaxfuse._graph.storing import stored

OPERATIONS = ["concatenate"]


def match(graph: Graph, eqn: JaxprEqn, planner: Planner) -> Match | None:
    found = planner.once(_rolls, graph).get(eqn)
    if found is None:
        return None
    source, axis, shifts = found
    size = entries(source)
    if aval(source).dtype.itemsize < CPU.working_bytes or not can_splice(graph, [source], (axis,)):
        return None

    def replacements() -> Replacements:
        settings = {"axis": axis, "shifts": tuple(shifts.values())}
        made = splice(Builder(graph, eqn), _from_one_copy, graph.current(source), **settings)
        return {roll.outvars[0]: new for roll, new in zip(shifts, made)}

    written = Work(branches=size * len(shifts))
    return Match(
        replacements, list(shifts), stated=Stated(written, copying(size) + Work(kernels=4))
    )


def _rolls(graph: Graph) -> dict[JaxprEqn, tuple[Var, int, dict[JaxprEqn, int]]]:
    """Those of one array along one axis, with their shifts, under the first of them."""
    groups: dict[tuple[Var, int], dict[JaxprEqn, int]] = defaultdict(dict)
    for eqn in graph.of_kind(OPERATIONS):
        cuts = [cut for x in eqn.invars if (cut := graph.producer(x, "slice"))]
        if (
            len(cuts) != 2
            or len(eqn.invars) != 2
            or any(x.params["strides"] and max(x.params["strides"]) > 1 for x in cuts)
        ):
            continue
        (end, start), axis = cuts, eqn.params["dimension"]
        source = end.invars[0]
        if not isinstance(source, Var) or start.invars[0] is not source:
            continue
        if shape(source) != shape(eqn.outvars[0]) or not all(
            isinstance(n, int) for n in shape(source)
        ):
            continue
        length, first = shape(source)[axis], end.params["start_indices"][axis]
        is_a_roll = (start.params["start_indices"][axis], start.params["limit_indices"][axis]) == (
            0,
            first,
        )
        if is_a_roll and 0 < first < length:
            groups[source, axis][eqn] = first if 2 * first <= length else first - length
    return {next(iter(own)): (*key, own) for key, own in groups.items()}


def _from_one_copy(x: jax.Array, *, axis: int, shifts: tuple[int, ...]) -> list[jax.Array]:
    """A result starts at the entry of `x` that its shift names."""
    cut, length = functools.partial(lax.slice_in_dim, axis=axis), x.shape[axis]
    low, high = max(0, -min(shifts)), max(0, *shifts)
    x = stored(x)
    # Parts that are stored make the concatenation a plain copy.
    parts = [cut(x, length - low, length), x, cut(x, 0, high)]
    wide = stored(lax.concatenate([stored(p) if p is not x else p for p in parts if p.size], axis))
    return [cut(wide, low + shift, low + shift + length) for shift in shifts]


def example_periodic_laplacian(rows: Any = (64, 6), columns: Any = (96, 5)) -> Any:
    def laplacian(u: jax.Array) -> jax.Array:
        return (
            jnp.roll(u, 1, 0) + jnp.roll(u, -1, 0) + jnp.roll(u, 1, 1) + jnp.roll(u, -1, 1) - 4 * u
        )

    return laplacian, [(rows, columns)]
