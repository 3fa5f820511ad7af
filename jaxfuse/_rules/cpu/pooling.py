"""The "pooling" rule: max pooling and its gradient compare shifted slices, in fused passes.

XLA:CPU visits one window at a time. For the gradient, it reduces an array of indices for each axis,
and then scatters one entry at a time.
"""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn
from jaxfuse._base.compat import Atom, Shape, aval, name_of, xla_cpu
from jaxfuse._base.platforms import CPU, Work, copying
from jaxfuse._choose.planner import Planner
from jaxfuse._graph.builder import entries, shape
from jaxfuse._graph.graph import Graph, Refusal
from jaxfuse._graph.match import Form, Guard, Match, Stated
from jaxfuse._graph.primitives import ELEMENTWISE, is_contraction
from jaxfuse._graph.storing import is_fusable, stored

OPERATIONS = ["reduce_window_max", "reduce_window_min", "select_and_scatter_add"]


class Pool(NamedTuple):
    window: Shape
    strides: Shape
    padding: Sequence[tuple[int, int]]
    result: Shape
    is_max: bool
    # Whether XLA may compute the image afresh wherever it is read.
    is_fusable: bool

    @property
    def overlaps(self) -> bool:
        return any(size > step for size, step in zip(self.window, self.strides))


def match(graph: Graph, eqn: JaxprEqn, planner: Planner) -> Match | None:
    x, params, is_gradient = eqn.invars[-1], eqn.params, len(eqn.invars) == 2
    window, strides = params["window_dimensions"], params["window_strides"]
    dilations = {1, *params.get("base_dilation", ()), *params.get("window_dilation", ())}
    is_float = jnp.issubdtype(aval(x).dtype, jnp.floating) and aval(x).dtype.itemsize >= 2
    count, result = math.prod(window), shape(eqn.invars[0] if is_gradient else eqn.outvars[0])
    if not is_float or dilations != {1} or count == 1:
        return None
    is_max = name_of(eqn) == "reduce_window_max" or params.get("select_prim") is lax.ge_p
    pool = Pool(window, strides, params["padding"], result, is_max, is_fusable(graph, x))
    compared = count * math.prod(result)
    if is_gradient:
        if count > np.iinfo(np.int8).max:
            raise Refusal("Its window has more elements than an 8-bit index can address.")
        passes = Work(fused_products=2 * compared, waits=1) + copying(entries(x))
        stated = Stated(Work(scattered_entries=compared), passes)
        return Match(Form(_gradient, *eqn.invars, pool=pool), stated=stated)
    if count >= CPU.fused_slices:
        return None
    if not pool.overlaps and _alone_reads_a_convolution(graph, eqn):
        raise Refusal("XLA pools this convolution's result without storing it.")
    # Windows that overlap along several axes take XLA a pass for each of their rows.
    passes = max(window) if sum(map(operator.gt, window, strides)) > 1 else 1
    visits = Work(windows=math.prod(result), window_entries=passes * compared)
    is_padded = any(map(any, pool.padding))
    form = Work(window_entries=compared, launches=2) + copying(entries(x)) * is_padded
    if guard := guard_against_nans(x):
        # A branch stores what enters it and what leaves it.
        form += copying(entries(x) * pool.is_fusable + math.prod(result))
        pool = pool._replace(is_fusable=False)
    return Match(Form(_pooled, x, pool=pool), guard=guard, stated=Stated(visits, form))


def _alone_reads_a_convolution(graph: Graph, pooling: JaxprEqn) -> bool:
    """Whether nothing else reads that, or the bias and the activation in between."""
    image, pending, between = shape(pooling.invars[0]), [pooling], set[JaxprEqn]()
    while pending:
        operands = (x for x in pending.pop().invars if shape(x) == image)
        found = {graph.producer(x, "conv_general_dilated", *ELEMENTWISE) for x in operands}
        new = [eqn for eqn in found - between if eqn]
        between.update(new)
        pending += (eqn for eqn in new if not is_contraction(eqn))
    readers = {user for eqn in between for user in graph.users[eqn.outvars[0]]}
    return any(map(is_contraction, between)) and readers <= {pooling, *between}


def guard_against_nans(image: Atom) -> Guard | None:
    is_needed = xla_cpu.POOLING_MAY_DROP_NANS and aval(image).dtype.itemsize >= 4
    return (
        Guard(_has_no_nan, Work(launches=2, window_entries=entries(image))) if is_needed else None
    )


def _has_no_nan(x: jax.Array, **_: object) -> jax.Array:
    """XLA's result may be finite in spite of one. A mask of -inf passes."""
    return ~jnp.isnan(jnp.abs(x).sum())


def _shifts(x: jax.Array, pool: Pool) -> list[jax.Array]:
    if any(map(any, pool.padding)):
        worst = np.array(-np.inf if pool.is_max else np.inf, x.dtype)
        x = lax.pad(x, worst, [(*edges, 0) for edges in pool.padding])
    x = stored(x) if pool.is_fusable and pool.overlaps else x
    spans = (np.array(pool.result) - 1) * pool.strides + 1
    corners = itertools.product(*map(range, pool.window))
    return [lax.slice(x, corner, (spans + corner).tolist(), pool.strides) for corner in corners]


def _pooled(x: jax.Array, *, pool: Pool) -> jax.Array:
    result = functools.reduce(lax.max if pool.is_max else lax.min, _shifts(x, pool))
    # Each reader would otherwise do more than to pass over the image once.
    return stored(result) if pool.is_fusable or pool.overlaps else result


def _gradient(cotangent: jax.Array, x: jax.Array, *, pool: Pool) -> jax.Array:
    """As in XLA, an entry wins unless the best before it passes the test. So may padding."""
    best, *others = _shifts(x, pool)
    winner = lax.full_like(cotangent, 0, np.int8)
    for number, other in enumerate(others, 1):
        stays = (lax.ge if pool.is_max else lax.le)(best, other)
        best = lax.select(stays, best, other)
        winner = lax.select(stays, winner, lax.full_like(winner, number))
    if pool.overlaps or pool.is_fusable:
        cotangent, winner = stored(cotangent), stored(winner)
    return _handed_out(cotangent, winner, pool, x.shape)


def _handed_out(cotangent: jax.Array, winner: jax.Array, pool: Pool, sizes: Shape) -> jax.Array:
    """The image is cut into blocks as long as the strides. A few windows cover each."""
    strides, lows = np.array(pool.strides), np.array([low for low, _ in pool.padding])
    blocks, reach = -(-(sizes + lows) // strides), -(-np.array(pool.window) // strides)
    # Each axis of blocks is followed by one for the places in a block.
    split = [int(size) for pair in zip(blocks, strides) for size in pair]
    numbers = np.arange(math.prod(pool.window), dtype=np.int8).reshape(pool.window)
    numbers = np.pad(numbers, [(0, n) for n in reach * strides - pool.window], constant_values=-1)
    shares = []
    for back in np.ndindex(*reach):
        edges = [(b, int(n - b - m), 0) for b, n, m in zip(back, blocks, pool.result)]
        own, part = (
            lax.broadcast_in_dim(lax.pad(x, x.dtype.type(0), edges), split, range(0, len(split), 2))
            for x in (winner, cotangent)
        )
        places = numbers[tuple(slice(b * s, (b + 1) * s) for b, s in zip(back, strides))]
        wanted = lax.broadcast_in_dim(places, split, range(1, len(split), 2))
        shares.append(lax.select(lax.eq(own, wanted), part, lax.full_like(part, 0)))
    whole = functools.reduce(lax.add, shares).reshape((blocks * strides).tolist())
    return lax.slice(whole, lows.tolist(), (lows + sizes).tolist())
