"""The "scatter" rule: a scatter becomes a gather, or a sum into one place is spread over several.

XLA:CPU writes one update at a time. That is slow where each is a column, far apart in memory, and
where each addition must wait for the one before it, to the same place.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn
from jaxfuse._base.compat import aval, name_of
from jaxfuse._base.platforms import CPU, Work, copying
from jaxfuse._choose.planner import Planner
from jaxfuse._graph.builder import entries, shape
from jaxfuse._graph.graph import Graph
from jaxfuse._graph.match import Form, Guard, Match, Stated
from jaxfuse._graph.storing import stored

OPERATIONS = ["scatter", "scatter-add"]
# A run of additions takes turns among this many sums. This many pairs show whether there are runs.
SUMS, SAMPLES = 4, 64


def match(graph: Graph, eqn: JaxprEqn, planner: Planner) -> Match | None:
    (table, indices, updates), numbers = eqn.invars, eqn.params["dimension_numbers"]
    dtype, placed = aval(table).dtype, tuple(numbers.scatter_dims_to_operand_dims)
    is_plain = dtype.name in ("float32", "float64", "int32", "int64", "uint32")
    # `x.at[i].apply(f)` is a scatter too, with a function in place of its updates.
    applies = name_of(eqn) == "scatter" and eqn.params["update_jaxpr"] is not None
    is_of_places = placed == tuple(numbers.inserted_window_dims)
    if applies or numbers.operand_batching_dims or not (is_plain and is_of_places):
        return None
    others = [axis for axis in range(len(shape(table))) if axis not in placed]
    window = [shape(updates)[axis] for axis in numbers.update_window_dims]
    # Each index names one place on some axes, and its update covers all the others.
    if not placed or window != [shape(table)[axis] for axis in others]:
        return None
    count, leading = entries(indices) // len(placed), tuple(range(len(others)))
    if others and tuple(others) == leading == tuple(numbers.update_window_dims):
        return _as_a_gather(eqn, count)
    is_by_rows = placed == (0,) and len(shape(indices)) == 2 and 0 not in numbers.update_window_dims
    is_a_sum = name_of(eqn) == "scatter-add" and not eqn.params["unique_indices"]
    return _spread(eqn, count) if is_a_sum and is_by_rows else None


def _as_a_gather(eqn: JaxprEqn, count: int) -> Match | None:
    table, _, updates = eqn.invars
    adds = name_of(eqn) == "scatter-add"
    if entries(updates) < CPU.tile * count or (adds and entries(updates) > entries(table)):
        return None
    settings = {"adds": adds, "mode": eqn.params["mode"]}
    guard = Guard(_are_distinct, Work(gathered=count, launches=4)) if adds else None
    rows = entries(updates) // count
    # The entries of a column evict each other from the cache if they lie whole pages apart.
    gap = entries(table) // rows * aval(table).dtype.itemsize
    is_evicted = gap % CPU.page_bytes == 0 and rows > CPU.panel
    written = Work(gathered=entries(updates) * (3 if is_evicted else 0.4))
    stated = Stated(written, Work(gathered=count + entries(table) / 6, waits=5))
    return Match(Form(_gathered, *eqn.invars, **settings), guard=guard, stated=stated)


def _sources(table: jax.Array, indices: jax.Array, mode: Any) -> jax.Array:
    """For each place, the number of the last update that goes there, or -1."""
    axes = tuple(range(indices.shape[-1]))
    # XLA would work out constant indices while it compiles, and slowly.
    flat = stored(indices.reshape(-1, len(axes)))
    numbers = lax.ScatterDimensionNumbers((), axes, axes)
    nowhere = jnp.full(table.shape[-len(axes) :], -1, np.int32)
    return lax.scatter(nowhere, flat, lax.iota(np.int32, len(flat)), numbers, mode=mode).ravel()


def _are_distinct(
    table: jax.Array, indices: jax.Array, _: jax.Array, *, mode: Any, **__: Any
) -> jax.Array:
    filled = jnp.sum(_sources(table, indices, mode) >= 0, dtype=np.int32)
    return filled == math.prod(indices.shape[:-1])


def _gathered(
    table: jax.Array, indices: jax.Array, updates: jax.Array, *, adds: bool, mode: Any
) -> jax.Array:
    sources = _sources(table, indices, mode)
    rows = updates.reshape(table.size // len(sources), -1)
    places = jnp.broadcast_to(jnp.maximum(sources, 0), (len(rows), len(sources)))
    picked = jnp.take_along_axis(
        rows, places, 1, mode="promise_in_bounds", wrap_negative_indices=False
    )
    old = table.reshape(picked.shape)
    return jnp.where(sources >= 0, old + picked if adds else picked, old).reshape(table.shape)


def _spread(eqn: JaxprEqn, count: int) -> Match | None:
    table, indices, updates = eqn.invars
    is_narrow, places = entries(updates) <= count * SUMS, shape(table)[0]
    if not is_narrow or count < 4 * SUMS * places or aval(indices).dtype.itemsize < 4:
        return None
    # We have no wider type in which to test the rounding of such sums.
    if aval(table).dtype == np.float64:
        return None
    clips = eqn.params["mode"] == lax.GatherScatterMode.CLIP
    guard = Guard(_has_runs, Work(waits=2))
    work = Work(gathered=count / 2) + copying(2 * SUMS * entries(table))
    stated = Stated(Work(gathered=count), work)
    return Match(Form(_in_turns, *eqn.invars, clips=clips), guard=guard, stated=stated)


def _has_runs(_: jax.Array, indices: jax.Array, *__: jax.Array, **___: Any) -> jax.Array:
    gap = max(1, len(indices) // SAMPLES) | 1
    return jnp.mean(indices[:-1:gap] == indices[1::gap], dtype=np.float32) > 0.5


def _in_turns(
    table: jax.Array, indices: jax.Array, updates: jax.Array, *, clips: bool
) -> jax.Array:
    """Each sum takes one stretch of the updates, in order, so that neighbours still cancel."""
    count, stretch = len(table), len(indices) // SUMS
    index, end = jnp.clip(indices[:, 0], 0, count - 1) if clips else indices[:, 0], SUMS * stretch
    add: dict[str, Any] = {"mode": "drop", "wrap_negative_indices": False}

    def dealt(x: jax.Array) -> jax.Array:
        return x[:end].reshape(SUMS, stretch, *x.shape[1:]).swapaxes(0, 1)

    own, starts = dealt(index), lax.iota(np.int32, SUMS) * count
    places = jnp.where((own >= 0) & (own < count), own.astype(np.int32) + starts, -1)
    sums = jnp.zeros((SUMS * count, *table.shape[1:]), table.dtype)
    sums = sums.at[stored(places)].add(dealt(updates), **add)
    total = functools.reduce(lax.add, jnp.split(sums, SUMS), table)
    return total.at[index[end:]].add(updates[end:], **add)
