"""Put rows of keys in order, wholly or in part. Each function takes matrices, and is stable."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxfuse._base.compat import xla_cpu
from jaxfuse._base.platforms import CPU, Work, copying
from jaxfuse._graph.storing import stored
from jaxfuse._rules.cpu.sorting.keys import Code

# A block's maximum is taken over this many vectors, and then over the entries of one.
BLOCK = CPU.tile * CPU.lanes
# The operations to compile, as `Stated` counts them: for one sort or heap, and for a longer form.
PLAIN_OPERATIONS, FORM_OPERATIONS = 50, 200


class Key(NamedTuple):
    array: jax.Array
    # How many of its low bits are used.
    width: int


def taken(rows: jax.Array, places: jax.Array, run: int | None = None) -> jax.Array:
    """The entries of each row at its own places, or the `run` of entries from each on."""
    window, collapsed = ((), (1,)) if run is None else ((2,), ())
    numbers = lax.GatherDimensionNumbers(window, collapsed, (1,), (0,), (0,))
    return lax.gather(rows, places[..., None], numbers, (1, run or 1), mode="promise_in_bounds")


def sorted_plainly(keys: jax.Array) -> jax.Array:
    """XLA's fastest sort is the stable one, of one array of integers."""
    return lax.sort(keys, dimension=1, is_stable=True)


def plain_sorting(count: int) -> Work:
    """For each entry."""
    is_by_digits = xla_cpu.SORTS_BY_DIGITS and count >= CPU.sorted_by_digits
    return Work(comparisons=2.5 if is_by_digits else max(3, math.log2(count)))


def order(keys: Sequence[Key]) -> jax.Array:
    """The argsort by the first key, then the next. Each pass sorts some digits above a place."""
    sizes, found = keys[0].array.shape, None
    low = _place_bits(sizes[1])
    for digits in _passes([key.width for key in keys], sizes[1]):
        dtype = np.uint32 if low + sum(width for *_, width in digits) <= 32 else np.uint64
        packed, shift = lax.broadcasted_iota(dtype, sizes, 1), low
        for index, start, width in digits:
            own = keys[index].array if found is None else taken(keys[index].array, found)
            own = (own >> own.dtype.type(start)).astype(dtype) & dtype(2**width - 1)
            packed, shift = packed | own << dtype(shift), shift + width
        moved = (sorted_plainly(packed) & dtype(2**low - 1)).astype(np.int32)
        found = moved if found is None else taken(found, moved)
    assert found is not None
    return found


def ordering(widths: Sequence[int], count: int) -> Work:
    """For each entry."""
    passes = len(_passes(widths, count))
    return (plain_sorting(count) + copying(2)) * passes + Work(gathered=passes - 1)


def _place_bits(count: int) -> int:
    return max(1, (count - 1).bit_length())


def _passes(widths: Sequence[int], count: int) -> list[list[tuple[int, int, int]]]:
    """The digits of each pass, from the least significant: a key's index, a first bit, a width."""
    passes, room = [], 0
    for index in reversed(range(len(widths))):
        start = 0
        while start < widths[index]:
            if not room:
                passes.append([])
                room = 64 - _place_bits(count)
            width = min(room, widths[index] - start)
            passes[-1].append((index, start, width))
            start, room = start + width, room - width
    return passes


def largest(
    bits: jax.Array, kept: int, width: int, key: Callable[[jax.Array], jax.Array] = lambda x: x
) -> jax.Array:
    """The places of the largest keys, in descending order. Of equal ones, the earlier is first."""
    rows, count = bits.shape
    if not is_taken_by_blocks(count, kept):
        return _largest_of_few(key(bits), kept, width)
    # They lie in the blocks with the largest maxima, or after the last whole block.
    end = count - count % BLOCK
    vectors = jnp.unstack(bits[:, :end].reshape(rows, -1, CPU.tile, CPU.lanes), axis=2)
    maxima = functools.reduce(lax.max, map(key, vectors)).max(2)
    starts = largest(stored(maxima), kept, width) * np.int32(BLOCK)
    starts = sorted_plainly(starts) if kept > 1 else starts
    chosen = jnp.concatenate([taken(bits, starts, BLOCK).reshape(rows, -1), bits[:, end:]], 1)
    block, offset = jnp.divmod(_largest_of_few(key(stored(chosen)), kept, width), np.int32(BLOCK))
    return taken(jnp.pad(starts, [(0, 0), (0, 1)], constant_values=end), block) + offset


def is_taken_by_blocks(count: int, kept: int) -> bool:
    return count >= 4 * kept * BLOCK


def operations_for_largest(count: int, kept: int) -> int:
    return FORM_OPERATIONS if is_taken_by_blocks(count, kept) else PLAIN_OPERATIONS


def taking_largest(count: int, kept: int, width: int) -> Work:
    """For each row."""
    if is_taken_by_blocks(count, kept):
        maxima = Work(window_entries=count) + taking_largest(count // BLOCK, kept, width)
        return maxima + _taking_of_few(kept * BLOCK + count % BLOCK, kept, width) * 1.5
    return _taking_of_few(count, kept, width)


def in_a_heap(count: int, kept: int) -> Work:
    """XLA's `top_k` for a row of float32. In random order, few entries enter the heap."""
    entering = kept * (1 + math.log(count / kept))
    return Work(comparisons=0.6 * count + 3.5 * entering * math.log2(kept + 1))


def _taking_of_few(count: int, kept: int, width: int) -> Work:
    if kept == 1:
        return Work(comparisons=count / 2)
    if _uses_a_heap(count, kept, width):
        return in_a_heap(count, kept) + copying(count)
    return ordering([width], count) * count


def _uses_a_heap(count: int, kept: int, width: int) -> bool:
    heap, sort = in_a_heap(count, kept), ordering([width], count) * count
    return width <= 32 and kept < count and CPU.seconds(heap) < CPU.seconds(sort)


def _largest_of_few(keys: jax.Array, kept: int, width: int) -> jax.Array:
    if kept == 1:
        return lax.argmax(keys, 1, np.int32)[:, None]
    if _uses_a_heap(keys.shape[1], kept, width):
        # XLA's heap takes only float32, but compares its bits.
        code = Code(np.dtype(np.float32))
        return lax.top_k(code.values(code.bits_of(keys)), kept)[1]
    return order([Key(~keys, width)])[:, :kept]


def at_ranks(keys: jax.Array, ranks: Sequence[jax.Array]) -> list[jax.Array]:
    """The key that each row would have at each of its ranks, found bit by bit by counting."""
    one, width, count = keys.dtype.type(1), 8 * keys.dtype.itemsize, keys.shape[1]
    # YNNPACK adds up long rows, but only of floats.
    counter = np.float32 if 4 * CPU.lanes <= count <= 2**24 else np.int32

    def counted(mask: jax.Array) -> jax.Array:
        return lax.reduce_sum(mask.astype(counter), [1]).astype(np.int32)

    def search(rank: jax.Array, steps: jax.typing.ArrayLike) -> jax.Array:
        def refine(step: jax.Array, found: jax.Array) -> jax.Array:
            guess = found | one << (width - 1 - step).astype(keys.dtype)
            return jnp.where(counted(keys < guess[:, None]) <= rank, guess, found)

        return lax.fori_loop(np.int32(0), steps, refine, jnp.zeros_like(keys[:, 0]))

    found = [search(ranks[0], np.int32(width))]
    for before, rank in itertools.pairwise(ranks):
        # A quantile reads two neighbours, and the second then needs no search.
        is_near, is_above = (
            ((rank == before) | (rank == before + 1)).all(),
            keys > found[-1][:, None],
        )
        following = jnp.where(is_above, keys, ~keys.dtype.type(0)).min(1)
        near = jnp.where(count - counted(is_above) > rank, found[-1], following)
        far = search(rank, jnp.where(is_near, np.int32(0), np.int32(width)))
        found.append(jnp.where(is_near, near, far))
    return found


def exchanged(columns: Sequence[jax.Array]) -> list[jax.Array]:
    """The columns of the sorted rows, by Batcher's network. Equal keys must be alike in all."""
    found = list(columns)
    for i, j in exchanges(len(found)):
        found[i], found[j] = lax.min(found[i], found[j]), lax.max(found[i], found[j])
    return found


def exchanges(count: int) -> Iterator[tuple[int, int]]:
    for level in range(_place_bits(count)):
        run = 2**level
        for gap in (run >> shift for shift in range(level + 1)):
            for i in range(gap % run, count - gap):
                is_paired = (i - gap % run) // gap % 2 == 0
                if is_paired and i // (2 * run) == (i + gap) // (2 * run):
                    yield i, i + gap
