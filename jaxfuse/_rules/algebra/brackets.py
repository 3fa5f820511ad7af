"""The guards for any rewrite that moves brackets: where it cannot vouch, the written form runs.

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
from jaxfuse._rules.cpu.confining import always

# The new terms may be this many times the size of the written ones, which costs three bits.
MOST_GROWTH = 8
# Probes of each size, for a row or a column. With fewer, chance would hide a loss or feign one.
SAMPLES = 16
# The factors are compiled into the program, since making them is slow, and repeat after this prime.
PERIOD = 32_749

# A linear map on arrays that have one more axis, the first, for probes.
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


def with_sizes(moved: Moved, x: jax.Array, sizes: Sequence[int]) -> list[jax.Array]:
    """The result, which has these `sizes`; the size of its written terms; and that of its own."""
    # A base makes the written terms larger, which leaves room for chance, and each probe dearer.
    samples = SAMPLES if moved.base is None else SAMPLES // 2
    count = -(-samples // min(math.prod(sizes[axis] for axis in side) for side in moved.sides))
    probes = _probes(x, max(2, count))
    middles = moved.inner(probes)
    both = moved.outer(lax.concatenate([middles, _roundings(x, middles, moved.kept)], 0))
    sums, terms = lax.split(both, [len(probes)] * 2)
    terms = _mean_size(terms)
    if moved.base is not None:
        # The base's own terms are at most the written ones and these together.
        terms = lax.max(terms, _mean_size(sums[:1]))
        sums = lax.add(moved.base(_probes(x, count)), sums[:count])
    return [lax.index_in_dim(sums, 0, keepdims=False), _mean_size(sums), terms]


def keeps_its_digits(
    written: jax.Array,
    terms: jax.Array,
    sides: Sequence[Sequence[int]],
    operands: Sequence[jax.Array],
) -> jax.Array:
    """Whether new brackets are accurate, by `with_sizes`. A missing value alone is no loss."""
    is_missing = jnp.isnan(written)
    written, terms = (jnp.where(is_missing, 0, x) for x in (written, terms))
    room = lax.sub(lax.mul(written, lax.full_like(written, MOST_GROWTH)), terms)
    checks = [_has_room(room, side) for side in (sides if all(sides) else [()])]
    if all(sides):
        longer = max(sides, key=lambda side: math.prod(room.shape[axis] for axis in side))
        checks.append(_has_few_losses(written, terms, longer))

    def cannot_overflow() -> jax.Array:
        """With no overflow, each NaN is an operand's, and any brackets give the same ones."""
        largest = (jnp.fmax(jnp.abs(x), 1).max() * x.size for x in operands)
        return functools.reduce(lax.mul, largest) < jnp.finfo(terms.dtype).max / SAMPLES**3

    checks.append(lax.cond(is_missing.any(), cannot_overflow, lambda: True))
    return functools.reduce(lax.bitwise_and, checks)


def can_be_scaled(factors: Sequence[jax.Array], terms: int) -> jax.Array:
    """Whether they are small enough for `scaled`."""
    growth = functools.reduce(lax.mul, (jnp.abs(x).max(initial=1) for x in factors))
    return growth <= 2.0 ** _spare_bits(factors, terms)


def scaled(
    factors: Sequence[jax.Array], terms: int, reordered: Callable[[Sequence[jax.Array]], jax.Array]
) -> jax.Array:
    """A sum that had no brackets, kept in range. Its `terms` and its rounding stay the same.

    But a product in another order may overflow, or underflow and then be enlarged. So all factors
    but one are scaled up, by a power of two that is more than the others can enlarge anything. A
    product then underflows only if the whole term does.
    """
    bits = _spare_bits(factors, terms)
    smallest, *_, largest = sorted(range(len(factors)), key=lambda place: factors[place].size)
    # XLA would move a constant scale to the end of the product, so this one is computed.
    scale = jnp.where(always(factors[smallest]), 2.0**bits, 1).astype(factors[0].dtype)
    own = [x if place == largest else x * scale for place, x in enumerate(factors)]
    return reordered(own) * 2.0 ** (-bits * (len(factors) - 1))


def _spare_bits(factors: Sequence[jax.Array], terms: int) -> int:
    return (jnp.finfo(factors[0].dtype).maxexp - 2 - terms.bit_length()) // len(factors)


def _probes(x: jax.Array, count: int) -> jax.Array:
    """`x`, then copies of it with random factors."""
    others = [_at_random(lax.broadcast(x, [count - 1]), seed=1)] if count > 1 else []
    return lax.concatenate([lax.expand_dims(x, [0]), *others], 0)


def _roundings(x: jax.Array, middles: jax.Array, kept: Mapping[int, int]) -> jax.Array:
    """Probes as large as each inner sum or as its terms, since both are rounded."""
    floor = _underflow(x, middles, kept)
    least = lax.max(lax.abs(lax.index_in_dim(middles, 0, keepdims=False)), floor)
    return _at_random(lax.max(lax.abs(middles), lax.broadcast(least, [len(middles)])), seed=2)


def _at_random(x: jax.Array, seed: int) -> jax.Array:
    """Each entry times a factor of its own, from the normal distribution."""
    table = np.random.default_rng(seed).standard_normal(min(x.size, PERIOD), x.dtype)
    repeats = -(-x.size // table.size)
    factors = lax.reshape(lax.broadcast(table, [repeats]), [repeats * table.size])
    return lax.mul(x, lax.reshape(lax.slice(factors, [0], [x.size]), x.shape))


def _mean_size(copies: jax.Array) -> jax.Array:
    total = functools.reduce(lax.add, lax.unstack(lax.abs(copies)))
    return lax.mul(total, lax.full_like(total, 1 / len(copies)))


def _underflow(x: jax.Array, middles: jax.Array, kept: Mapping[int, int]) -> jax.Array:
    """The size whose rounding equals what an underflow may lose."""
    summed, limits = [axis for axis in range(x.ndim) if axis not in kept], jnp.finfo(x.dtype)
    depth, sizes = math.prod(x.shape[axis] for axis in summed), middles.shape[1:]
    floor = lax.full(sizes, depth * limits.tiny / limits.eps, x.dtype)
    if not kept:
        return floor
    # A column of zeros, as for a token that is masked, loses nothing.
    has_digits = lax.reduce_or(lax.ne(x, lax.full_like(x, 0)), summed)
    places = [kept[axis] for axis in sorted(kept)]
    in_order = lax.transpose(has_digits, np.argsort(places).tolist())
    spread = lax.broadcast_in_dim(in_order, sizes, sorted(places))
    return lax.select(spread, floor, lax.full_like(floor, 0))


def _has_few_losses(written: jax.Array, terms: jax.Array, axes: Sequence[int]) -> jax.Array:
    """In a sum of sizes, large entries would hide a block of small ones that cancel.

    By chance, up to one entry in fifty has terms that are this much too large.
    """
    is_lost = lax.gt(terms, lax.mul(written, lax.full_like(written, MOST_GROWTH**2)))
    counts = lax.reduce_sum(lax.convert_element_type(is_lost, np.int32), axes)
    most = math.prod(written.shape[axis] for axis in axes) // MOST_GROWTH + MOST_GROWTH // 2
    return lax.reduce_and(lax.le(counts, np.int32(most)), range(counts.ndim))


def _has_room(room: jax.Array, axes: Sequence[int]) -> jax.Array:
    """An overflow leaves none."""
    total = lax.reduce_sum(room, axes)
    is_fine = lax.bitwise_and(lax.ge(total, lax.full_like(total, 0)), lax.is_finite(total))
    return lax.reduce_and(is_fine, range(total.ndim))
