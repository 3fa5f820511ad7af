"""The guard for any rewrite that moves brackets: where it cannot vouch, the written form runs.

Rounding costs a sum a share of the size of its terms, the root of their squares. The written
brackets may cancel first, exactly, so all that we know of their error is that it is at least such a
share of the result. So the new form must have no row or column of results far smaller than their
terms. An overflow or an underflow fails the same test.

One sum of random terms is often small by chance, which the written form would have met too. So a
short row or column is lengthened by copies, in which the last operand has other signs.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# The terms may be this many times the size of their sums, which costs three bits.
MOST_CANCELLING = 8
# With this many random sums in a row, about one row in 100,000 is too small by chance.
SAMPLES = 8


class Moved(NamedTuple):
    """A product with new brackets."""

    # Of the operand that the written form takes last, in which it is linear. That has a new first
    # axis, for the copies, and so has the result.
    products: Callable[[jax.Array], tuple[jax.Array, ...]]
    # From what `products` gave for the true operand, result first: the squared size of its terms.
    terms: Callable[..., jax.Array]
    # The axes of that operand that are summed over.
    summed: Sequence[int]
    # The axes of the result that run along a row, and those that run along a column.
    sides: Sequence[Sequence[int]]


def least_copies(sizes: Sequence[int], sides: Sequence[Sequence[int]]) -> int:
    """For a result of these `sizes`."""
    return -(-SAMPLES // min(math.prod(sizes[axis] for axis in side) for side in sides))


def guarded(
    moved: Moved, operand: jax.Array, tries: Sequence[int], as_written: Callable[[], jax.Array]
) -> jax.Array:
    """Each of `tries` is a number of copies. More may vouch for rows that are much alike."""
    if not tries:
        return as_written()
    products = moved.products(_copies(operand, tries[0], moved.summed))
    result, *others = (lax.index_in_dim(x, 0, keepdims=False) for x in products)
    sums = lax.reduce_sum(lax.square(products[0]), [0])
    allowed = lax.mul(sums, lax.full_like(sums, MOST_CANCELLING**2 / tries[0]))
    terms = moved.terms(result, *others)
    sides = moved.sides if all(moved.sides) else [()]
    checks = (_is_within(terms, allowed, side) for side in sides)
    otherwise = functools.partial(guarded, moved, operand, tries[1:], as_written)
    return lax.cond(functools.reduce(lax.bitwise_and, checks), lambda: result, otherwise)


def squared(x: jax.Array) -> jax.Array:
    """At least the square, and so large that the product of two does not underflow."""
    return _not_small(lax.square(x), like=x)


def not_small(x: jax.Array) -> jax.Array:
    """The same for a sum of products of `squared` values."""
    return _not_small(x, like=x)


def _not_small(x: jax.Array, like: jax.Array) -> jax.Array:
    """A true zero stays one: it has no error."""
    least = lax.full_like(x, 2 * jnp.finfo(x.dtype).tiny ** 0.5)
    return lax.select(lax.eq(like, lax.full_like(x, 0)), like, lax.add(x, least))


def _is_within(terms: jax.Array, allowed: jax.Array, axes: Sequence[int]) -> jax.Array:
    room = lax.reduce_sum(lax.sub(allowed, terms), axes)
    is_fine = lax.bitwise_and(lax.ge(room, lax.full_like(room, 0)), lax.is_finite(room))
    return lax.reduce_and(is_fine, range(room.ndim))


def _copies(x: jax.Array, count: int, summed: Sequence[int]) -> jax.Array:
    """The first is `x` itself."""
    if count == 1:
        return lax.expand_dims(x, [0])
    sizes = [size if axis in summed else 1 for axis, size in enumerate(x.shape)]
    signs = np.random.default_rng(0).choice(np.array([-1, 1], x.dtype), (count, *sizes))
    signs[0] = 1
    return lax.mul(lax.expand_dims(x, [0]), signs)
