"""The guard for any rewrite that moves brackets: where it cannot vouch, the written form runs.

Rounding costs a sum a share of the size of its terms. The written brackets may cancel first, and
exactly, so we can count on no more error there than that of their last sum. The new form is kept if
its terms are about as small as those, in every row and in every column of the result.

Both sizes come from probes: a sum is as large as its terms once each has a random factor. Probes go
through the same dots as further columns, which costs far less than a pass over squares.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# The new terms may be this many times the size of the written ones, which costs three bits.
MOST_GROWTH = 8
# Of each size, for a row or a column. With fewer, chance would hide a loss, or show a false one.
SAMPLES = 8

# It takes and gives arrays that have one more axis, the first, for probes.
Linear = Callable[[jax.Array], jax.Array]


class Moved(NamedTuple):
    """`outer(inner(x)) + base(x)`, where the written form takes in `x` last of all."""

    inner: Linear
    outer: Linear
    base: Linear | None
    # The axes of `x` that `inner` keeps, with their places in its result.
    kept: Mapping[int, int]
    # The axes of the result that run along a row, and those that run along a column.
    sides: Sequence[Sequence[int]]


def guarded(
    moved: Moved, x: jax.Array, sizes: Sequence[int], as_written: Callable[[], jax.Array]
) -> jax.Array:
    """The result, which has these `sizes`."""
    count = -(-SAMPLES // min(math.prod(sizes[axis] for axis in side) for side in moved.sides))
    probes = _probes(x, max(2, count), keeps_the_first=True)
    middles = moved.inner(probes)
    size = lax.max(_size(middles), _underflow(x, middles, moved.kept))
    both = moved.outer(lax.concatenate([middles, _probes(size, len(probes))], 0))
    sums, terms = lax.split(both, [len(probes)] * 2)
    if moved.base is not None:
        # The base's own terms are at most the written ones and these together.
        terms = lax.concatenate([terms, sums[:1]], 0)
        sums = lax.add(moved.base(probes[:count]), sums[:count])
    written = _mean_size(sums)
    room = lax.sub(lax.mul(written, lax.full_like(written, MOST_GROWTH)), _mean_size(terms))
    sides = moved.sides if all(moved.sides) else [()]
    is_sound = functools.reduce(lax.bitwise_and, (_has_room(room, side) for side in sides))
    result = lax.index_in_dim(sums, 0, keepdims=False)
    return lax.cond(is_sound, lambda: result, as_written)


def _probes(x: jax.Array, count: int, keeps_the_first: bool = False) -> jax.Array:
    """Copies of `x` in which each entry has a factor of its own, of size 1 on average."""
    sizes = count, *x.shape
    bits = lax.reshape(lax.iota(np.uint32, math.prod(sizes)), sizes)
    # A hash, since a table would be compiled into the program, and a generator is slow.
    for multiplier in 0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35:
        bits = lax.bitwise_xor(bits, lax.shift_right_logical(bits, np.uint32(15)))
        bits = lax.mul(lax.add(bits, np.uint32(1 + keeps_the_first)), np.uint32(multiplier))
    whole = lax.convert_element_type(lax.bitcast_convert_type(bits, np.int32), x.dtype)
    factors = lax.mul(whole, lax.full_like(whole, 3**0.5 / 2**31))
    if keeps_the_first:
        is_first = lax.eq(lax.broadcasted_iota(np.int32, sizes, 0), np.int32(0))
        factors = lax.select(is_first, lax.full_like(factors, 1), factors)
    return lax.mul(lax.broadcast(x, [count]), factors)


def _mean_size(copies: jax.Array) -> jax.Array:
    total = functools.reduce(lax.add, lax.unstack(lax.abs(copies)))
    return lax.mul(total, lax.full_like(total, 1 / len(copies)))


def _size(middles: jax.Array) -> jax.Array:
    """Of a sum or of its terms, whichever is larger: both are rounded."""
    return lax.max(lax.abs(lax.index_in_dim(middles, 0, keepdims=False)), _mean_size(middles))


def _underflow(x: jax.Array, middles: jax.Array, kept: Mapping[int, int]) -> jax.Array:
    """The size whose rounding equals what an underflow may lose. Zeros lose nothing."""
    summed, limits = [axis for axis in range(x.ndim) if axis not in kept], jnp.finfo(x.dtype)
    has_digits = lax.reduce_or(lax.ne(x, lax.full_like(x, 0)), summed)
    depth = math.prod(x.shape[axis] for axis in summed)
    least = lax.convert_element_type(has_digits, x.dtype)
    least = lax.mul(least, lax.full_like(least, depth * limits.tiny / limits.eps))
    places = [kept[axis] for axis in sorted(kept)]
    in_order = lax.transpose(least, np.argsort(places).tolist())
    return lax.broadcast_in_dim(in_order, middles.shape[1:], sorted(places))


def _has_room(room: jax.Array, axes: Sequence[int]) -> jax.Array:
    """An overflow leaves none."""
    total = lax.reduce_sum(room, axes)
    is_fine = lax.bitwise_and(lax.ge(total, lax.full_like(total, 0)), lax.is_finite(total))
    return lax.reduce_and(is_fine, range(total.ndim))
