"""Whole operations, on arrays of any shape and type, in terms of `ordering`.

A key and its place need 64 bits, whatever the program has. So every type here is spelt out.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxfuse._base.compat import Shape, xla_cpu
from jaxfuse._base.sequences import with_item
from jaxfuse._graph.storing import stored
from jaxfuse._rules.cpu.sorting import ordering
from jaxfuse._rules.cpu.sorting.keys import Code
from jaxfuse._rules.cpu.sorting.ordering import Key, taken


class Rows(NamedTuple):
    """An array as a matrix, whose rows run along one of its axes."""

    sizes: Shape
    axis: int
    # Whether XLA would compute the array afresh for each reader.
    is_fusable: bool = False

    @property
    def length(self) -> int:
        return self.sizes[self.axis]

    @property
    def is_last(self) -> bool:
        return all(size == 1 for size in self.sizes[self.axis + 1 :])

    @property
    def has_blocks(self) -> bool:
        """Whether a row's largest entry is found faster through the maxima of its blocks."""
        return self.is_last and ordering.is_taken_by_blocks(self.length, 1)

    def of(self, x: jax.Array) -> jax.Array:
        return jnp.moveaxis(x, self.axis, -1).reshape(-1, x.shape[self.axis])

    def stored_bits(self, x: jax.Array) -> jax.Array:
        bits = self.of(Code(x.dtype).bits(x))
        return stored(bits) if self.is_fusable or not self.is_last else bits

    def restored(self, rows: jax.Array) -> jax.Array:
        return jnp.moveaxis(rows.reshape(*with_item(self.sizes, self.axis), -1), -1, self.axis)


class Sort(NamedTuple):
    rows: Rows
    keys: int
    # For each operand: whether its result is read, and whether it only numbers the places.
    is_read: tuple[bool, ...]
    is_iota: tuple[bool, ...]


def _real_parts(x: jax.Array) -> list[jax.Array]:
    return [x.real, x.imag] if jnp.iscomplexobj(x) else [x]


def _moved(operands: Sequence[jax.Array], places: jax.Array, sort: Sort) -> list[jax.Array]:
    def moved(x: jax.Array) -> jax.Array:
        if jnp.iscomplexobj(x):
            return taken(sort.rows.of(x), places)
        code = Code(x.dtype)
        return code.values(taken(sort.rows.of(code.bits(x)), places))

    return [
        sort.rows.restored(places.astype(x.dtype) if is_iota else moved(x)) if is_read else x
        for x, is_read, is_iota in zip(operands, sort.is_read, sort.is_iota)
    ]


def by_order(*operands: jax.Array, sort: Sort) -> list[jax.Array]:
    with jax.enable_x64(True):
        parts = [(Code(x.dtype), x) for own in operands[: sort.keys] for x in _real_parts(own)]
        keys = [Key(sort.rows.of(code.ascending(code.bits(x))), code.width) for code, x in parts]
        return _moved(operands, ordering.order(keys), sort)


def one_end(*operands: jax.Array, sort: Sort, kept: int, is_last: bool) -> list[jax.Array]:
    """Only the first or the last few are right. XLA drops the zeros that stand for the rest."""
    code, rows = Code(operands[0].dtype), sort.rows
    with jax.enable_x64(True):
        if is_last:
            bits = rows._replace(is_fusable=True).stored_bits(jnp.flip(operands[0], rows.axis))
            places = ordering.largest(bits, kept, code.width, code.ascending)
            places = np.int32(rows.length - 1) - places[:, ::-1]
        else:
            bits = rows.stored_bits(operands[0])
            places = ordering.largest(bits, kept, code.width, code.descending)
        rest = (rows.length - kept, 0) if is_last else (0, rows.length - kept)
        edges = with_item([(0, 0)] * len(rows.sizes), rows.axis, rest)
        results = _moved(operands, places, sort)
        return [jnp.pad(x, edges) if own else x for x, own in zip(results, sort.is_read)]


def values_alone(
    x: jax.Array, *unread: jax.Array, rows: Rows, is_stable: bool, by_exchanges: bool
) -> list[jax.Array]:
    def sort(keys: jax.Array) -> jax.Array:
        if by_exchanges:
            return stored(jnp.stack(ordering.exchanged(jnp.unstack(keys, axis=1)))).T
        return ordering.sorted_plainly(keys)

    def as_written() -> jax.Array:
        return lax.sort(x, rows.axis, is_stable)

    form = lambda: rows.restored(_by_tags(x, rows, sort))  # noqa: E731
    return [_with_the_same_ties(x, rows, is_stable, form, as_written), *unread]


def at_ranks(x: jax.Array, *ranks: jax.Array, rows: Rows, is_stable: bool) -> list[jax.Array]:
    """Each of `ranks`, and each result, has the shape of `x` without its axis."""
    flat = [rank.ravel() for rank in ranks]

    def form() -> jax.Array:
        return _by_tags(x, rows, lambda keys: jnp.stack(ordering.at_ranks(keys, flat), 1))

    def as_written() -> jax.Array:
        return taken(rows.of(lax.sort(x, rows.axis, is_stable)), jnp.stack(flat, 1))

    found = _with_the_same_ties(x, rows, is_stable, form, as_written)
    return [column.reshape(ranks[0].shape) for column in jnp.unstack(found, axis=1)]


def of_columns_at_ranks(*operands: jax.Array, count: int) -> list[jax.Array]:
    """The operands are `count` columns and then the ranks, all of one shape."""
    code = Code(operands[0].dtype)
    columns = list(map(code.bits, operands[:count]))
    keys = ordering.exchanged([code.tagged(x, place, count) for place, x in enumerate(columns)])

    def at(rank: jax.Array) -> jax.Array:
        bits = code.untagged(lax.select_n(rank, *keys), count, lambda i: lax.select_n(i, *columns))
        return code.values(bits)

    return list(map(at, operands[count:]))


def _by_tags(x: jax.Array, rows: Rows, arrange: Callable[[jax.Array], jax.Array]) -> jax.Array:
    code = Code(x.dtype)
    bits = rows.of(code.bits(x))
    keys = code.tagged(bits, lax.broadcasted_iota(bits.dtype, bits.shape, 1), rows.length)
    return code.values(code.untagged(arrange(keys), rows.length, functools.partial(taken, bits)))


def keeps_ties(count: int, is_stable: bool) -> bool:
    return is_stable or count <= xla_cpu.ALWAYS_SORTED_STABLY


def _with_the_same_ties(
    x: jax.Array,
    rows: Rows,
    is_stable: bool,
    form: Callable[[], Any],
    as_written: Callable[[], Any],
) -> jax.Array:
    """Only XLA's unstable sort itself knows where it puts -0.0 among zeros."""
    code = Code(x.dtype)
    if keeps_ties(rows.length, is_stable) or not code.is_float:
        return form()
    return lax.cond(~code.is_unusual(code.bits(x)).any(), form, as_written)


def top_k(x: jax.Array, *, rows: Rows, kept: int) -> list[jax.Array]:
    code = Code(x.dtype)
    with jax.enable_x64(True):
        bits = rows.stored_bits(x)
        places = ordering.largest(bits, kept, code.width, code.by_bits)
        return [
            rows.restored(code.values(code.as_rounded(taken(bits, places)))),
            rows.restored(places),
        ]


def first_extreme(x: jax.Array, *, rows: Rows, is_max: bool, dtype: Any) -> jax.Array:
    code = Code(x.dtype)
    key = code.ascending if is_max else code.descending_from_nan
    if not rows.has_blocks:
        return lax.argmax(key(code.bits(x)), rows.axis, dtype)
    places = ordering.largest(rows.stored_bits(x), 1, code.width, key)
    return places.reshape(with_item(rows.sizes, rows.axis)).astype(dtype)
