"""Single operations that users find slow on XLA:CPU, each beside a twin that shows the gain.

The twins assume float32 and int32. Some lose at other sizes.
"""

import math
from collections.abc import Callable
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jax import lax

from benchmarks.suites.algebra import indices
from benchmarks.suites.science import stored
from benchmarks.workloads import Workload, normal, pair, weight

TOP = np.int32(2**31 - 1)


def _flipped(bits):
    return bits ^ ((bits >> 31) & TOP)


def ordered(x):
    """Integers in the order in which JAX sorts float32: both zeros are equal, and NaN is last."""
    keys = _flipped(lax.bitcast_convert_type(x, jnp.int32))
    return jnp.where(x != x, TOP, jnp.where(x == 0, 0, keys))


def unordered(keys):
    return lax.bitcast_convert_type(_flipped(keys), jnp.float32)


def order_of(keys):
    """A stable argsort of uint32 along the last axis. Each pass sorts one array: a digit, then
    a place.
    """
    low = max(1, (keys.shape[-1] - 1).bit_length())
    places, order = lax.broadcasted_iota(jnp.uint32, keys.shape, keys.ndim - 1), None
    take = partial(jnp.take_along_axis, axis=-1, mode="promise_in_bounds")
    for shift in range(0, 32, 32 - low):
        digits = (keys if order is None else take(keys, order)) >> shift
        moved = (lax.sort(digits << low | places) & (2**low - 1)).astype(jnp.int32)
        order = moved if order is None else take(order, moved)
    return order


def wide_order_of(keys):
    """The same in one pass, with 64-bit integers."""
    with jax.enable_x64():
        places = lax.broadcasted_iota(jnp.uint64, keys.shape, keys.ndim - 1)
        return lax.sort(keys.astype(jnp.uint64) << np.uint64(32) | places).astype(jnp.int32)


def unsigned(keys):
    return lax.bitcast_convert_type(keys, jnp.uint32) ^ np.uint32(2**31)


def float_sort(shape=(2**16,)) -> Workload:
    """XLA has a fast sort for a plain comparison of one array. A -0.0 comes back as 0.0."""
    return Workload(jnp.sort, (normal(*shape),), lambda x: unordered(lax.sort(ordered(x))))


def float_argsort(shape=(2**16,), axis=-1, wide=False) -> Workload:
    def fused(x):
        keys = unsigned(ordered(jnp.moveaxis(x, axis, -1)))
        return jnp.moveaxis((wide_order_of if wide else order_of)(keys), -1, axis)

    return Workload(partial(jnp.argsort, axis=axis), (normal(*shape),), fused)


def cell_order(count=2**16, cells=4096) -> Workload:
    """Particles are sorted by their cell. The twin does not know that the cells are few."""

    def fused(ids, x):
        return x[wide_order_of(unsigned(ids))]

    return Workload(
        lambda ids, x: x[jnp.argsort(ids)], (indices(cells, count), normal(count, 3)), fused
    )


def median(shape=(2**16 + 1,), counts=False) -> Workload:
    """Of an odd count. The twin sorts integers, or with `counts` finds the median bit by bit."""
    rank = shape[-1] // 2

    def fused(x):
        keys = ordered(x)

        def refine(bit, found):
            guess = found + (jnp.int32(1) << (31 - bit))
            below = (keys < guess[..., None]).astype(jnp.float32).sum(-1)
            return jnp.where(below <= rank, guess, found)

        least = jnp.full(shape[:-1], -TOP - 1)
        found = lax.fori_loop(0, 32, refine, least) if counts else lax.sort(keys)[..., rank]
        return jnp.where((x != x).any(-1), jnp.nan, unordered(found))

    return Workload(partial(jnp.median, axis=-1), (normal(*shape),), fused)


def median_filter(size=256, window=3) -> Workload:
    """The twin sorts the shifted images by exchanging neighbours."""

    def shifts(x):
        count = size - window + 1
        return [x[i : i + count, j : j + count] for i, j in np.ndindex(window, window)]

    def fused(x):
        keys = shifts(ordered(x))
        for turn in range(len(keys)):
            for i in range(turn % 2, len(keys) - 1, 2):
                keys[i : i + 2] = jnp.minimum(*keys[i : i + 2]), jnp.maximum(*keys[i : i + 2])
        return jnp.where(keys[-1] == TOP, jnp.nan, unordered(keys[len(keys) // 2]))

    return Workload(
        lambda x: jnp.median(jnp.stack(shifts(x), -1), -1), (normal(size, size),), fused
    )


def nearest(rows=64, count=2048, kept=10) -> Workload:
    """Only the start of an argsort is used. `top_k` orders by bits, and takes the earlier of
    equals.
    """

    def fused(x):
        return lax.top_k(unordered(~ordered(x)), kept)[1]

    return Workload(lambda x: jnp.argsort(x)[:, :kept], (normal(rows, count),), fused)


def narrow_top_k(rows=2, count=50_000, kept=50) -> Workload:
    """XLA's fast `top_k` takes float32 only."""

    def fused(x):
        values, places = lax.top_k(x.astype(jnp.float32), kept)
        return values.astype(x.dtype), places

    return Workload(
        lambda x: tuple(lax.top_k(x, kept)), (normal(rows, count).astype(jnp.bfloat16),), fused
    )


def shuffle(count=50_000, kept=None) -> Workload:
    """JAX sorts by random keys, in a few rounds. If only the start is kept, the last is a
    `top_k`.
    """
    rounds = math.ceil(3 * math.log(count) / math.log(2**32 - 1))

    def fused(key):
        x = None
        for turn in range(rounds):
            key, own = jax.random.split(key)
            keys = jax.random.bits(own, (count,))
            if kept and turn == rounds - 1:
                order = lax.top_k(unordered(lax.bitcast_convert_type(keys, jnp.int32) ^ TOP), kept)[
                    1
                ]
            else:
                order = order_of(keys)
            x = order if x is None else x[order]
        return x

    return Workload(
        lambda key: jax.random.permutation(key, count)[:kept], (jax.random.key(0),), fused
    )


def unique(count=2**16, limit=5000) -> Workload:
    """JAX sorts the places too, though only the values are wanted."""

    def fused(x):
        x = lax.sort(x)
        places = jnp.cumsum(x != jnp.concatenate([x[:1], x[:-1]]))
        return jnp.full(limit, -1).at[places].set(x, mode="drop")

    return Workload(partial(jnp.unique, size=limit, fill_value=-1), (indices(limit, count),), fused)


def first_largest(x, axis):
    """Two plain reductions, which XLA vectorises. The first NaN wins. For up to 2^24 entries."""
    count, places = (
        x.shape[axis],
        lax.broadcasted_iota(jnp.int32, x.shape, axis).astype(jnp.float32),
    )
    is_best = x == x.max(axis, keepdims=True)
    first = jnp.where(x != x, places - count, jnp.where(is_best, places, count)).min(axis)
    return jnp.where(first < 0, first + count, first).astype(jnp.int32)


def argmax(shape=(32, 32_000), axis=1) -> Workload:
    return Workload(
        partial(jnp.argmax, axis=axis), (normal(*shape),), partial(first_largest, axis=axis)
    )


def running(name: str, shape=(64, 1024)) -> Workload:
    """XLA makes a running reduction from windows of 16, and so repeats its work."""
    plain, combine = {"logsumexp": (lax.cumlogsumexp, jnp.logaddexp), "max": (lax.cummax, lax.max)}[
        name
    ]

    def fused(x):
        return lax.scan(
            lambda total, row: (combine(total, row),) * 2, jnp.full(shape[0], -jnp.inf), x.T
        )[1].T

    return Workload(partial(plain, axis=1), (normal(*shape),), fused)


def remainder(x, y):
    """`x % y`, exactly, for a positive y and quotients below 1,024. Both partial products are
    exact.
    """
    high = lax.bitcast_convert_type(lax.bitcast_convert_type(y, jnp.int32) & -4096, jnp.float32)
    q = jnp.floor(abs(x) / y)
    left = (abs(x) - q * high) - q * (y - high)
    left = jnp.where(left < 0, left + y, jnp.where(left >= y, left - y, left))
    return jnp.where((x < 0) & (left != 0), y - left, left)


def periodic(count=2**18) -> Workload:
    """Displacements in a periodic box. XLA calls the C library's fmod for each."""

    def plain(x, side):
        return (x + side / 2) % side - side / 2

    def fused(x, side):
        is_near = (abs(x).max() < 1000 * side) & (side > 1e-20) & (side < 1e20)
        return lax.cond(
            is_near, lambda: remainder(x + side / 2, side) - side / 2, lambda: plain(x, side)
        )

    return Workload(plain, (normal(count, scale=20), jnp.float32(12.7)), fused)


def half_power(count=2**18) -> Workload:
    """The power -1.5 of squared distances, as in gravity."""

    def fused(x):
        return jnp.where(
            x == -jnp.inf, 0, 1 / jnp.sqrt(x) / abs(x) * jnp.where(x == 0, jnp.copysign(1, x), 1)
        )

    return Workload(lambda x: x**-1.5, (normal(count) ** 2,), fused)


def triangles(count=256, size=64) -> Workload:
    """A scatter to fixed, distinct places is a gather by the inverse map."""
    rows, columns = np.tril_indices(size)
    source = np.zeros((size, size), np.int32)
    source[rows, columns] = np.arange(rows.size)

    def plain(x):
        return jnp.zeros((count, size, size)).at[:, rows, columns].set(x)

    def fused(x):
        picked = jnp.take_along_axis(
            x, jnp.broadcast_to(source.ravel(), (count, size * size)), 1, mode="promise_in_bounds"
        )
        return jnp.where(np.tri(size, dtype=bool), picked.reshape(count, size, size), 0)

    return Workload(plain, (normal(count, rows.size),), fused)


def long_filter(count=2**16, taps=256, block=64) -> Workload:
    """Overlapping blocks of the signal times a banded matrix, whose zeros need finite values."""
    plain, spans = partial(jnp.correlate, mode="valid"), -(-(taps - 1) // block) + 1
    blocks, lags = (
        -(-(count - taps + 1) // block),
        np.arange(spans * block)[:, None] - np.arange(block),
    )

    def banded(x, k):
        rows = jnp.pad(x, (0, (blocks + spans - 1) * block - count)).reshape(-1, block)
        band = jnp.where((lags >= 0) & (lags < taps), k[lags.clip(0, taps - 1)], 0)
        return (jnp.concatenate([rows[i : i + blocks] for i in range(spans)], 1) @ band).ravel()[
            : count - taps + 1
        ]

    return Workload(
        plain,
        (normal(count), normal(taps)),
        lambda x, k: lax.cond(jnp.isfinite(x.sum()), banded, plain, x, k),
    )


def wide_pool(size=20, channels=256, window=13) -> Workload:
    """A maximum over a large window is one along each axis."""

    def fused(x):
        for axis in 1, 2:
            edges = [(window // 2,) * 2 if a == axis else (0, 0) for a in range(4)]
            x = lax.optimization_barrier(jnp.pad(x, edges, constant_values=-jnp.inf))
            x = reduce(
                jnp.maximum, [lax.slice_in_dim(x, i, i + size, axis=axis) for i in range(window)]
            )
        return x

    def plain(x):
        return lax.reduce_window(x, -jnp.inf, lax.max, (1, window, window, 1), (1,) * 4, "SAME")

    return Workload(plain, (normal(2, size, size, channels),), fused)


def top_of_blocks(steps=12, entries=64_000, k=8, block=128) -> Workload:
    """The k largest entries lie in the k blocks with the largest maxima. Ties go the same way."""

    def best(x):
        blocks = x.reshape(-1, block)
        chosen = jnp.sort(lax.top_k(blocks.max(1), k)[1])
        values, places = lax.top_k(blocks[chosen].reshape(-1), k)
        return values, chosen[places // block] * block + places % block

    return Workload(
        partial(lax.map, partial(lax.top_k, k=k)), (normal(steps, entries),), partial(lax.map, best)
    )


def flattened_features(batch=1024, size=8, channels=16) -> Workload:
    """XLA fuses the reshape with the bias's broadcast, and finds each channel by division."""

    def plain(bias, x):
        return jax.nn.relu(x + bias).reshape(batch, -1)

    def fused(bias, x):
        return jax.nn.relu(x.reshape(batch, -1) + stored(jnp.tile(bias, size * size)))

    return Workload(plain, (normal(channels), normal(batch, size, size, channels)), fused)


def first_token_train(batch=16, length=65, width=192, heads=3) -> Workload:
    """A classifier reads one token, so its last block needs the others only as keys and values.

    The gradient as written pads with zeros and multiplies them. So an infinity in an unread token
    gives it NaNs, which the twin does not have.
    """

    def block(w, x, rows):
        normed = jax.nn.standardize(x)
        projections = normed[:, rows] @ w["q"], normed @ w["k"], normed @ w["v"]
        q, k, v = (y.reshape(batch, -1, heads, width // heads) for y in projections)
        x = x[:, rows] + nn.dot_product_attention(q, k, v).reshape(batch, -1, width) @ w["out"]
        return x + jax.nn.gelu(jax.nn.standardize(x) @ w["up"]) @ w["down"]

    def first(rows):
        return lambda w, x: block(w, x, rows)[:, 0]

    w = {name: weight(width, width) for name in ("q", "k", "v", "out")}
    w |= {"up": weight(width, 4 * width), "down": weight(4 * width, width)}
    return pair(first(slice(None)), first(slice(1)), (w, normal(batch, length, width)), True)


OPERATIONS: dict[str, Callable[[], Workload]] = {
    "float_sort": float_sort,
    "float_argsort": float_argsort,
    "cell_order": cell_order,
    "median": median,
    "median_filter": median_filter,
    "nearest": nearest,
    "narrow_top_k": narrow_top_k,
    "shuffle": shuffle,
    "unique": unique,
    "argmax": argmax,
    "running_logsumexp": partial(running, "logsumexp"),
    "running_max": partial(running, "max"),
    "periodic": periodic,
    "half_power": half_power,
    "triangles": triangles,
    "long_filter": long_filter,
    "wide_pool": wide_pool,
    "top_of_blocks": top_of_blocks,
    "flattened_features": flattened_features,
    "first_token_train": first_token_train,
}
