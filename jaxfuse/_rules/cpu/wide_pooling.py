"""Part of the "pooling" rule: wide windows that overlap are reduced along one axis at a time."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn
from jaxfuse._base.compat import Shape, aval, name_of
from jaxfuse._base.platforms import CPU, Work, copying
from jaxfuse._choose.planner import Planner
from jaxfuse._graph.builder import entries, shape
from jaxfuse._graph.graph import Graph
from jaxfuse._graph.match import Form, Match, Stated
from jaxfuse._graph.storing import stored
from jaxfuse._rules.cpu import pooling

Combine = Callable[[jax.Array, jax.Array], jax.Array]
# How two entries are combined, and what padding holds.
KINDS: dict[str, tuple[Combine, float]] = {
    "reduce_window_max": (lax.max, -np.inf),
    "reduce_window_min": (lax.min, np.inf),
    "reduce_window_sum": (lax.add, 0),
}
OPERATIONS = list(KINDS)


def match(graph: Graph, eqn: JaxprEqn, planner: Planner) -> Match | None:
    (x,), params, name = eqn.invars, eqn.params, name_of(eqn)
    window, strides, result = params["window_dimensions"], params["window_strides"], eqn.outvars[0]
    overlaps = sum(size > step for size, step in zip(window, strides))
    is_sum = name == "reduce_window_sum"
    is_dilated = {1, *params["base_dilation"], *params["window_dilation"]} != {1}
    # XLA's sum along one axis is fast, and one in a narrow type rounds in its own way.
    if aval(x).dtype.name not in ("float32", "float64") or is_dilated or overlaps <= is_sum:
        return None
    if math.prod(window) < CPU.fused_slices:
        return None
    each = 0.7 if is_sum or overlaps == 1 else 3
    written = Work(window_entries=each * math.prod(window) * entries(result))
    sizes = [size + sum(edges) for size, edges in zip(shape(x), params["padding"])]
    work = copying(math.prod(sizes)) + Work(waits=1)
    for axis, size in enumerate(window):
        for _, count in _digits(size) if size > 1 else ():
            work += (Work(window_entries=max(count, CPU.tile)) + copying(1)) * math.prod(sizes)
        sizes[axis] = shape(result)[axis]
    form = Form(_pooled, x, name=name, window=window, strides=strides, padding=params["padding"])
    guard = None if is_sum else pooling.guard_against_nans(x)
    return Match(form, guard=guard, stated=Stated(written, work, operations=50 * overlaps))


def _digits(size: int) -> Iterator[tuple[int, int]]:
    """A window as so many spans of 1, of 8, of 64 and so on, each few enough to be fused."""
    span = 1
    while size >= CPU.fused_slices:
        yield span, size % CPU.tile
        span, size = span * CPU.tile, size // CPU.tile
    yield span, size


def _pooled(x: jax.Array, *, name: str, window: Shape, strides: Shape, padding: Any) -> jax.Array:
    combine, nothing = KINDS[name]
    x = lax.pad(x, np.array(nothing, x.dtype), [(*edges, 0) for edges in padding])
    for axis, (size, stride) in enumerate(zip(window, strides)):
        if size > 1 or stride > 1:
            x = _along(stored(x), combine, axis, size, stride)
    return stored(x)


def _along(spans: jax.Array, combine: Combine, axis: int, size: int, stride: int) -> jax.Array:
    def shifts(x: jax.Array, start: int, gap: int, count: int, reach: int, step: int) -> Any:
        starts = range(start, start + gap * count, gap)
        return [lax.slice_in_dim(x, i, i + reach, step, axis) for i in starts]

    reach, covered, terms = spans.shape[axis] - size + 1, 0, []
    for span, count in _digits(size):
        if span > 1:
            gap = span // CPU.tile
            shorter = shifts(spans, 0, gap, CPU.tile, spans.shape[axis] - span + gap, 1)
            spans = stored(functools.reduce(combine, shorter))
        terms += shifts(spans, covered, span, count, reach, stride)
        covered += span * count
    return functools.reduce(combine, terms)


def example_wide_windows(size: Any = (32, 9), channels: Any = (32, 2), window: Any = (9, 5)) -> Any:
    def pooled(x: jax.Array) -> Any:
        sizes, steps = (1, window, window, 1), (1, 1, 2, 1)
        largest = lax.reduce_window(x, -jnp.inf, lax.max, sizes, steps, "SAME")
        return largest, lax.reduce_window(x, 0.0, lax.add, sizes, (1,) * 4, "SAME")

    return pooled, [(2, size, size, channels)]


def example_rolling_minimum(length: Any = (50_000, 170), window: Any = (200, 139)) -> Any:
    return lambda x: lax.reduce_window(x, jnp.inf, lax.min, (window,), (1,), "SAME"), [(length,)]
