"""The "running" rule: a cumulative reduction is a short loop over many runs at once.

XLA:CPU cuts the axis into runs too, but reduces a whole window afresh for each entry. Our runs are
as long as its own, so that a sum has the same brackets, and the same accuracy.
"""

import functools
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
from jaxfuse._graph.storing import stored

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
# What the runs, the runs of their totals and so on each take to compile.
OPERATIONS_OF_A_LEVEL = 100


def match(graph: Graph, eqn: JaxprEqn, planner: Planner) -> Match | None:
    (x,), name, axis = eqn.invars, name_of(eqn), eqn.params["axis"]
    dtype, (_, in_a_window, in_a_loop) = aval(x).dtype, KINDS[name]
    if dtype.kind not in "fiu" or dtype.itemsize < CPU.working_bytes:
        return None
    count = shape(x)[axis]
    # Where the order makes no difference, one run will do.
    run = count if dtype.kind != "f" or name in ("cummax", "cummin") else min(count, RUN)
    written = in_a_window * (min(count, RUN) * entries(x))
    work = (in_a_loop + copying(2)) * entries(x) + Work(waits=1) + _steps(run, entries(x) // run)
    if run < count:
        work += (in_a_loop + copying(1)) * entries(x) + written * (1 / run) + Work(waits=1)
    levels = 1 if run == count else math.ceil(math.log(count, RUN))
    form = Form(_running, x, name=name, axis=axis, run=run, reverse=eqn.params["reverse"])
    return Match(form, stated=Stated(written, work, levels * OPERATIONS_OF_A_LEVEL))


def _steps(count: int, width: int) -> Work:
    """A loop over a few entries is one kernel, in which each step waits for the last."""
    return Work(gathered=count) if width <= CPU.tile else Work(kernels=count)


def _running(x: jax.Array, *, name: str, axis: int, run: int, reverse: bool) -> jax.Array:
    combine, count = KINDS[name][0], x.shape[axis]
    runs, nothing = -(-count // run), _identity(name, x.dtype)
    spare = (runs * run - count, 0) if reverse else (0, runs * run - count)
    padded = jnp.pad(x, with_item([(0, 0)] * x.ndim, axis, spare), constant_values=nothing)
    steps = jnp.moveaxis(padded.reshape(with_item(x.shape, axis, runs, run)), axis + 1, 0)
    flat = stored(steps.reshape(run, -1))

    def step(total: jax.Array, entry: jax.Array) -> tuple[jax.Array, jax.Array]:
        return (total := combine(total, entry)), total

    def before(totals: jax.Array) -> jax.Array:
        """For each run, the reduction of all the earlier ones."""
        totals = totals.reshape(steps.shape[1:])
        if totals.size < RUN * RUN:
            totals = getattr(lax, name)(totals, axis, reverse)
        else:
            totals = _running(totals, name=name, axis=axis, run=min(run, runs), reverse=reverse)
        shift = (-1, 1, 0) if reverse else (1, -1, 0)
        return stored(
            lax.pad(totals, nothing, with_item([(0, 0, 0)] * x.ndim, axis, shift)).ravel()
        )

    # A logarithm is too dear to take twice, so each of these runs starts from the earlier ones.
    is_chained = runs > 1 and name == "cumlogsumexp"
    start = (
        before(stored(_logsumexp(list(flat)))) if is_chained else jnp.full_like(flat[0], nothing)
    )
    totals, within = lax.scan(step, start, flat, reverse=reverse)
    if runs > 1 and not is_chained:
        within = combine(before(totals)[None], within)
    whole = jnp.moveaxis(within.reshape(steps.shape), 0, axis + 1).reshape(padded.shape)
    return lax.slice_in_dim(whole, spare[0], spare[0] + count, axis=axis)


def _logsumexp(terms: list[jax.Array]) -> jax.Array:
    """As in `logaddexp`, the largest term stays out of the sum, which keeps the others' digits."""
    most = functools.reduce(lax.max, terms)
    others = sum(jnp.where(x == most, 0, jnp.exp(x - most)) for x in terms)
    # Counted in integers, since XLA would move a constant's subtraction to after the addition.
    ties = sum((x == most).astype(np.int32) for x in terms) - 1
    return most + jnp.log1p(others + jnp.asarray(ties, most.dtype))


def _identity(name: str, dtype: np.dtype) -> Any:
    ends = (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.array(0 if name == "cumsum" else ends[name == "cummin"], dtype)


def example_drawdown(rows: Any = (64, 4), steps: Any = (1000, 37)) -> Any:
    return lambda x: (lax.cummax(x, 1), lax.cummin(x, 0, reverse=True)), [(rows, steps)]


def example_running_totals(rows: Any = (16, 4), steps: Any = (4000, 37)) -> Any:
    return lambda x: (jnp.cumsum(x, 1), lax.cumlogsumexp(x, 1, reverse=True)), [(rows, steps)]
