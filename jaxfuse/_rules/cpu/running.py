"""The "running" rule: a cumulative reduction is a short loop over many runs at once.

XLA:CPU cuts the axis into runs too, but reduces a whole window afresh for each entry. Our runs are
as long as its own, so that a sum has the same brackets, and the same accuracy.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn
from jaxfuse._base.compat import aval, name_of
from jaxfuse._base.platforms import CPU, Work, copying
from jaxfuse._base.sequences import with_item
from jaxfuse._choose.planner import Planner
from jaxfuse._graph.builder import entries, shape
from jaxfuse._graph.graph import Graph
from jaxfuse._graph.match import Form, Match, Stated

Combine = Callable[[jax.Array, jax.Array], jax.Array]
# For each: how two values are combined, and the work of that in XLA's window and in our loop.
KINDS: dict[str, tuple[Combine, Work, Work]] = {
    "cumsum": (lax.add, Work(window_entries=1.5), Work(elementwise=1)),
    "cummax": (lax.max, Work(window_entries=3), Work(elementwise=4)),
    "cummin": (lax.min, Work(window_entries=3), Work(elementwise=4)),
    "cumlogsumexp": (jnp.logaddexp, Work(sines=4), Work(sines=1)),
}
OPERATIONS = list(KINDS)
RUN = 16


def match(graph: Graph, eqn: JaxprEqn, planner: Planner) -> Match | None:
    (x,), name, axis = eqn.invars, name_of(eqn), eqn.params["axis"]
    dtype, (_, in_a_window, in_a_loop) = aval(x).dtype, KINDS[name]
    if dtype.kind not in "fiu" or dtype.itemsize < CPU.working_bytes:
        return None
    count = shape(x)[axis]
    is_exact = dtype.kind != "f" or name in ("cummax", "cummin")
    # Where the order makes no difference, one run will do if there are rows enough for vectors.
    run = count if is_exact and entries(x) // count >= CPU.lanes else min(count, RUN)
    written = in_a_window * (min(count, RUN) * entries(x))
    work = (in_a_loop * (1 + (run < count)) + copying(3.5)) * entries(x)
    work += Work(kernels=4 * run, waits=1) + written * (1 / run) * (run < count)
    form = Form(_running, x, name=name, axis=axis, run=run, reverse=eqn.params["reverse"])
    return Match(form, stated=Stated(written, work))


def _running(x: jax.Array, *, name: str, axis: int, run: int, reverse: bool) -> jax.Array:
    combine, count = KINDS[name][0], x.shape[axis]
    runs, nothing = -(-count // run), _identity(name, x.dtype)
    spare = (runs * run - count, 0) if reverse else (0, runs * run - count)
    padded = jnp.pad(x, with_item([(0, 0)] * x.ndim, axis, spare), constant_values=nothing)
    steps = jnp.moveaxis(padded.reshape(with_item(x.shape, axis, runs, run)), axis + 1, 0)
    flat = steps.reshape(run, -1)

    def step(total: jax.Array, entry: jax.Array) -> tuple[jax.Array, jax.Array]:
        return (total := combine(total, entry)), total

    totals, within = lax.scan(step, jnp.full_like(flat[0], nothing), flat, reverse=reverse)
    within = within.reshape(steps.shape)
    if runs > 1:
        totals = totals.reshape(steps.shape[1:])
        if math.prod(totals.shape) < CPU.library_entries // RUN:
            totals = getattr(lax, name)(totals, axis, reverse)
        else:
            totals = _running(totals, name=name, axis=axis, run=min(run, runs), reverse=reverse)
        shift = (-1, 1, 0) if reverse else (1, -1, 0)
        before = lax.pad(totals, nothing, with_item([(0, 0, 0)] * x.ndim, axis, shift))
        within = combine(before[None], within)
    whole = jnp.moveaxis(within, 0, axis + 1).reshape(padded.shape)
    return lax.slice_in_dim(whole, spare[0], spare[0] + count, axis=axis)


def _identity(name: str, dtype: np.dtype) -> Any:
    ends = (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.array(0 if name == "cumsum" else ends[name == "cummin"], dtype)


def example_drawdown(rows: Any = (64, 3), steps: Any = (1000, 37)) -> Any:
    return lambda x: (lax.cummax(x, 1), lax.cummin(x, 0, reverse=True)), [(rows, steps)]


def example_running_totals(rows: Any = (16, 3), steps: Any = (4000, 37)) -> Any:
    return lambda x: (jnp.cumsum(x, 1), lax.cumlogsumexp(x, 1, reverse=True)), [(rows, steps)]
