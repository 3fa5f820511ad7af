"""LAPACK's algorithms as arithmetic. A matrix is the first two axes, and any others are a batch.

They take the same pivots and signs as LAPACK, and fail where it does. Each step treats a whole row
or matrix, and masks what it must not touch, so that there is little to compile.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from jax import lax
from jaxfuse._base.compat import xla_cpu

Array = jax.Array


def cholesky(a: Array) -> list[Array]:
    row, columns, failures = _places(a)[0], [], []
    for k in range(len(a)):
        rest = given = _cut(a, k, 1)
        for own in columns:
            rest = lax.sub(rest, lax.mul(own, _conjugate(_cut(own, k))))
        pivot = _real(_cut(rest, k))
        failures.append(_is(lax.le, pivot, 0))
        failures += [lax.ne(pivot, pivot)] * xla_cpu.FAILS_AT_A_NAN_PIVOT
        root = lax.sqrt(pivot)
        # LAPACK leaves the upper triangle as it was.
        upper = _where(_is(lax.eq, row, k), _as(root, a), given)
        columns.append(_where(_is(lax.gt, row, k), _over(rest, root), upper))
    factor = lax.concatenate(columns, 1)
    failure = complex(np.nan, np.nan) if _is_complex(a) else np.nan
    return [_where(functools.reduce(lax.bitwise_or, failures), _like(a, failure), factor)]


def lu(a: Array) -> list[Array]:
    """The factors, the pivots and the permutation."""
    (height, width), (row, column) = a.shape[:2], _places(a)
    order, pivots = lax.broadcasted_iota("int32", (height, 1, *a.shape[2:]), 0), []
    for k in range(min(height, width)):
        place = _largest_below(_cut(a, k, 1), k)
        pivots.append(place)
        if k == height - 1:
            break
        top = _row_at(a, place, k)
        a = _exchanged(a, k, place, top)
        order = _exchanged(order, k, place, _row_at(order, place, k))
        # Below a pivot of zero there are only zeros, which stay.
        pivot = _cut(top, k, 1)
        scales = lax.div(_cut(a, k, 1), _where(_is(lax.eq, pivot, 0), _like(a, 1), pivot))
        rest = _where(_is(lax.eq, column, k), scales, lax.sub(a, lax.mul(scales, top)))
        is_changed = lax.bitwise_and(_is(lax.gt, row, k), _is(lax.ge, column, k))
        a = _where(is_changed, rest, a)
    return [a, lax.squeeze(lax.concatenate(pivots, 0), [1]), lax.squeeze(order, [1])]


def lu_pivots_to_permutation(pivots: Array, *, permutation_size: int) -> list[Array]:
    """The pivots of a matrix are a column."""
    order = lax.broadcasted_iota("int32", (permutation_size, *pivots.shape[1:]), 0)
    for k in range(min(len(pivots), permutation_size)):
        place = _cut(pivots, k)
        order = _exchanged(order, k, place, _row_at(order, place, 0))
    return [lax.squeeze(order, [1])]


def triangular_solve(
    a: Array,
    b: Array,
    *,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    conjugate_a: bool,
    unit_diagonal: bool,
) -> list[Array]:
    a = _conjugate(a) if conjugate_a else a
    is_turned, along = transpose_a == left_side, 0 if left_side else 1
    found: dict[int, Array] = {}
    for i in range(len(a))[:: 1 if lower != is_turned else -1]:
        own = _cut(a, i, int(is_turned))
        rest = _cut(b, i, along)
        for k, x in found.items():
            rest = lax.sub(rest, lax.mul(_cut(own, k, int(not is_turned)), x))
        found[i] = rest if unit_diagonal else lax.div(rest, _cut(own, i, int(not is_turned)))
    return [lax.concatenate([found[i] for i in range(len(a))], along)]


def qr(a: Array, *, full_matrices: bool, **_: object) -> list[Array]:
    (height, width), reflections = a.shape[:2], []
    kept = height if full_matrices else min(height, width)
    # LAPACK reflects a last row only to make its diagonal entry real.
    for k in range(min(height - (not _is_complex(a)), width)):
        v, tau, diagonal = _reflection(_cut(a, k, 1), k)
        reflections.append((k, v, tau))
        is_on_it = lax.bitwise_and(*(_is(lax.eq, place, k) for place in _places(a)))
        a = _where(is_on_it, diagonal, _reflected(a, k, v, _conjugate(tau)))
    places = (lax.broadcasted_iota("int32", (height, kept, *a.shape[2:]), axis) for axis in (0, 1))
    q, r = _as(lax.eq(*places), a), lax.slice_in_dim(a, 0, kept)
    for reflection in reversed(reflections):
        q = _reflected(q, *reflection)
    return [q, _where(lax.le(*_places(r)), r, _like(a, 0))]


def _reflected(x: Array, k: int, v: Array, tau: Array) -> Array:
    """From row and column `k` on. As in LAPACK, a zero of the reflection spreads no NaN."""

    def times(own: Array, y: Array) -> Array:
        return _where(_is(lax.eq, own, 0), _like(x, 0), lax.mul(own, y))

    along = total(times(_conjugate(_cut(v, i)), _cut(x, i)) for i in range(k, len(x)))
    is_changed = lax.bitwise_and(*(_is(lax.ge, place, k) for place in _places(x)))
    is_changed = lax.bitwise_and(is_changed, _is(lax.ne, tau, 0))
    return _where(is_changed, lax.sub(x, times(v, times(along, tau))), x)


def total(terms: Iterable[Array]) -> Array:
    return functools.reduce(lax.add, terms)


def _reflection(x: Array, k: int) -> tuple[Array, Array, Array]:
    """Householder's vector and factor for a column from row `k`, and the entry that is left."""

    def parts_of(x: Array) -> list[Array]:
        own = (_cut(x, i) for i in range(k, len(x)))
        return [p for y in own for p in ([lax.real(y), lax.imag(y)] if _is_complex(x) else [y])]

    first, *others = map(lax.abs, parts_of(x))
    rest = functools.reduce(lax.max, others)
    is_done, scale = _is(lax.eq, rest, 0), lax.max(first, rest)
    # Squares of the entries themselves could overflow or vanish.
    scale = _where(lax.bitwise_or(is_done, _is(lax.eq, scale, np.inf)), _like(scale, 1), scale)
    parts = parts_of(scaled := _over(x, scale))
    norm = lax.sqrt(total(map(lax.square, parts)))
    # The sign of a zero counts too.
    sign = lax.min(parts[0], lax.div(_like(norm, 1), parts[0]))
    beta = _where(_is(lax.lt, sign, 0), norm, lax.neg(norm))
    gap = lax.sub(_cut(scaled, k), _as(beta, x))
    v = _where(_is(lax.eq, _places(x)[0], k), _like(x, 1), lax.div(scaled, gap))
    tau = _where(is_done, _like(x, 0), _over(lax.neg(gap), beta))
    return v, tau, _where(is_done, _cut(x, k), _as(lax.mul(beta, scale), x))


def _largest_below(x: Array, k: int) -> Array:
    """The first row from `k` on where a column is largest."""
    sizes = lax.add(lax.abs(lax.real(x)), lax.abs(lax.imag(x))) if _is_complex(x) else lax.abs(x)
    best = _cut(sizes, k)
    place = lax.full(best.shape, k, "int32")
    for i in range(k + 1, len(x)):
        is_larger = lax.gt(_cut(sizes, i), best)
        best, place = _where(is_larger, _cut(sizes, i), best), _where(is_larger, np.int32(i), place)
    return place


def _exchanged(x: Array, k: int, place: Array, its_row: Array) -> Array:
    row = _places(x)[0]
    return _where(_is(lax.eq, row, k), its_row, _where(lax.eq(row, place), _cut(x, k), x))


def _row_at(x: Array, place: Array, first: int) -> Array:
    found = _cut(x, first)
    for i in range(first + 1, len(x)):
        found = _where(_is(lax.eq, place, i), _cut(x, i), found)
    return found


def _places(a: Array) -> tuple[Array, Array]:
    """The number of each row and of each column."""
    ones = [1] * (a.ndim - 2)
    rows = lax.broadcasted_iota("int32", (a.shape[0], 1, *ones), 0)
    return rows, lax.broadcasted_iota("int32", (1, a.shape[1], *ones), 1)


def _cut(x: Array, index: int, axis: int = 0) -> Array:
    return lax.slice_in_dim(x, index, index + 1, axis=axis)


def _where(*operands: Array | np.number) -> Array:
    sizes = np.broadcast_shapes(*(x.shape for x in operands))
    return lax.select(*(lax.broadcast_in_dim(x, sizes, range(x.ndim)) for x in operands))


def _is(compare: Callable[..., Array], x: Array, number: float) -> Array:
    return compare(x, _like(x, number))


def _like(x: Array, number: complex) -> Any:
    return x.dtype.type(number)


def _as(x: Array, like: Array) -> Array:
    return lax.convert_element_type(x, like.dtype)


def _over(x: Array, real: Array) -> Array:
    if not _is_complex(x):
        return lax.div(x, real)
    return lax.complex(lax.div(lax.real(x), real), lax.div(lax.imag(x), real))


def _is_complex(x: Array) -> bool:
    return x.dtype.kind == "c"


def _real(x: Array) -> Array:
    return lax.real(x) if _is_complex(x) else x


def _conjugate(x: Array) -> Array:
    return lax.conj(x) if _is_complex(x) else x
