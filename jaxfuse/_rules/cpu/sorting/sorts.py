"""The "sort" rule: XLA sorts one array of integers, or no more is sorted than is read.

For floats, or for several arrays at once, XLA:CPU calls a compiled function for each comparison.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn
from jaxfuse._base.compat import Atom, aval, name_of, xla_cpu
from jaxfuse._base.platforms import CPU, Work, copying
from jaxfuse._choose.planner import Planner
from jaxfuse._graph.builder import Builder, entries, shape
from jaxfuse._graph.graph import Graph, Refusal
from jaxfuse._graph.match import Form, Match, Replacements, Stated
from jaxfuse._graph.splice import can_splice, splice
from jaxfuse._graph.storing import is_fusable
from jaxfuse._rules.cpu.sorting import forms, ordering, reading
from jaxfuse._rules.cpu.sorting.forms import Rows, Sort
from jaxfuse._rules.cpu.sorting.keys import TYPES, Code
from jaxfuse._rules.cpu.sorting.ordering import FORM_OPERATIONS, PLAIN_OPERATIONS
from jaxfuse._rules.cpu.sorting.reading import Pick

OPERATIONS = ["sort", "top_k"]
# Each rank that is selected is compiled on its own.
MOST_PICKS = 6
_KERNELS = Work(launches=8)


def match(graph: Graph, eqn: JaxprEqn, planner: Planner) -> Iterator[Match]:
    x, axis = eqn.invars[0], eqn.params["dimension" if name_of(eqn) == "sort" else "axis"]
    rows = Rows(shape(x), axis, is_fusable(graph, x))
    names = {aval(each).dtype.name for each in eqn.invars}
    # In a `shard_map`, a form's results all differ between devices if any operand does.
    is_even = len({aval(each).manual_axis_type for each in (*eqn.invars, *eqn.outvars)}) == 1
    if is_even and 1 < rows.length < 2**31 and names <= {*TYPES, "complex64", "complex128"}:
        yield from (_for_sort if name_of(eqn) == "sort" else _for_top_k)(graph, eqn, rows)


def _comparing(operands: Sequence[Atom], keys: int, count: int) -> Work:
    """XLA's own sort."""
    is_plain = keys == 1 and aval(operands[0]).dtype.kind in "iu"
    if is_plain and len(operands) == 1:
        return ordering.plain_sorting(count) * entries(operands[0])
    each = 5 if not xla_cpu.SORTS_BY_DIGITS else 1.6 if is_plain else 3
    return Work(comparisons=each * math.log2(count) * entries(operands[0]))


def _for_top_k(graph: Graph, eqn: JaxprEqn, rows: Rows) -> Iterator[Match]:
    x, kept = eqn.invars[0], eqn.params["k"]
    count = entries(x) // rows.length
    if aval(x).dtype == np.float32:
        written = ordering.in_a_heap(rows.length, kept) * count
    else:
        written = _comparing([x, x], 1, rows.length)
    work = ordering.taking_largest(rows.length, kept, Code(aval(x).dtype).width) * count
    work += _KERNELS * 2 + copying(entries(x) * rows.is_fusable)
    if eqn.params.get("is_stable", True):
        stated = Stated(written, work, ordering.operations_for_largest(rows.length, kept))
        yield Match(Form(forms.top_k, x, rows=rows, kept=kept), stated=stated)


def _for_sort(graph: Graph, eqn: JaxprEqn, rows: Rows) -> Iterator[Match]:
    x, keys, is_stable = eqn.invars[0], eqn.params["num_keys"], eqn.params["is_stable"]
    is_read = tuple(bool(graph.users.get(result)) for result in eqn.outvars)
    sort = Sort(
        rows, keys, is_read, tuple(reading.is_iota(graph, y, rows.axis) for y in eqn.invars)
    )
    # XLA drops an operand that is neither compared nor read.
    used = [y for place, y in enumerate(eqn.invars) if place < keys or is_read[place]]
    written, size = _comparing(used, keys, rows.length), entries(x)

    def offered(replacement: Any, work: Work, operations: int, *gone: JaxprEqn) -> Match:
        return Match(
            replacement, also_removed=gone, stated=Stated(written, work + _KERNELS, operations)
        )

    is_simple = keys == 1 and aval(x).dtype.name in TYPES
    is_alone = is_simple and len(used) == 1 and Code(aval(x).dtype).has_room_to_tag(rows.length)
    if is_alone:
        yield from _for_values(graph, eqn, rows, offered)
    # The other forms move whole entries, so they must put ties where XLA does.
    if not forms.keeps_ties(rows.length, is_stable):
        if is_alone:
            return
        raise Refusal("It is not stable, and only XLA's own sort has its order of ties.")
    widths = [w for y in eqn.invars[:keys] for w in _widths(aval(y).dtype)]
    moved = Work(gathered=sum(a and not b for a, b in zip(is_read, sort.is_iota)) / 2)
    work = (ordering.ordering(widths, rows.length) + moved) * size
    yield offered(Form(forms.by_order, *eqn.invars, sort=sort), work, PLAIN_OPERATIONS)
    start, end = reading.span_read(graph, eqn)
    if is_simple and (kept := min(end, rows.length - start)) < rows.length:
        work = ordering.taking_largest(rows.length, kept, widths[0]) * (size // rows.length)
        form = Form(forms.one_end, *eqn.invars, sort=sort, kept=kept, is_last=kept < end)
        operations = ordering.operations_for_largest(rows.length, kept)
        yield offered(form, work + _KERNELS + copying(size), operations)


def _widths(dtype: np.dtype) -> list[int]:
    return [4 * dtype.itemsize] * 2 if dtype.kind == "c" else [8 * dtype.itemsize]


def _for_values(
    graph: Graph, eqn: JaxprEqn, rows: Rows, offered: Callable[..., Match]
) -> Iterator[Match]:
    """For one key, and nothing that moves with it."""
    x, is_stable = eqn.invars[0], eqn.params["is_stable"]
    size, is_short = entries(x), rows.length <= xla_cpu.ALWAYS_SORTED_STABLY
    form = functools.partial(Form, forms.values_alone, *eqn.invars, rows=rows, is_stable=is_stable)
    tagging = copying(2 * size)
    work = ordering.plain_sorting(rows.length) * size + tagging
    yield offered(
        form(by_exchanges=False), work, 2 * PLAIN_OPERATIONS if is_stable else FORM_OPERATIONS
    )
    exchanges = size / rows.length * len(list(ordering.exchanges(rows.length))) if is_short else 0
    if rows.length <= CPU.short_axis:
        work = Work(elementwise=4 * exchanges * rows.length) + tagging * 2
        yield offered(form(by_exchanges=True), work, FORM_OPERATIONS)
    picks = reading.picks_of(graph, eqn) if can_splice(graph, [x]) else None
    if not picks or (count := sum(pick.per_row for pick in picks)) > MOST_PICKS:
        return
    if is_short:
        work = Work(elementwise=4 * exchanges * count) + copying(size)
        operations = FORM_OPERATIONS
    else:
        # A quantile's two ranks take one search, in which each bit takes a pass.
        words = max(1, aval(x).dtype.itemsize // 4)
        search = Work(elementwise=8 * words * size, launches=6) * (32 * words)
        work, operations = search * -(-count // 2) + tagging, FORM_OPERATIONS * (1 + count)
    replacement = functools.partial(_picked, graph, eqn, rows, picks, is_short)
    yield offered(replacement, work, operations, *(pick.eqn for pick in picks))


def _picked(
    graph: Graph, sort: JaxprEqn, rows: Rows, picks: Sequence[Pick], is_short: bool
) -> Replacements:
    build, x = Builder(graph, sort), sort.invars[0]
    # Ranks of several quantiles come as all the lower ones, and then all the upper ones.
    own = [pick.ranks(build, rows.axis) for pick in picks]
    places = sorted(
        (place, index) for index, ranks in enumerate(own) for place in range(len(ranks))
    )
    ranks = [own[index][place] for place, index in places]
    if is_short:
        columns = reading.columns_of(build, x, rows.axis)
        found = splice(build, forms.of_columns_at_ranks, *columns, *ranks, count=rows.length)
    else:
        is_stable = sort.params["is_stable"]
        found = splice(build, forms.at_ranks, x, *ranks, rows=rows, is_stable=is_stable)
    return {
        pick.eqn.outvars[0]: pick.result(
            build, [y for y, at in zip(found, places) if at[1] == index]
        )
        for index, pick in enumerate(picks)
    }


def example_sorted_rows(rows: Any = (16, 4), count: Any = (2000, 21)) -> Any:
    return lambda x: (jnp.sort(x), jnp.sort(x, 0)), [(rows, count)]


def example_ranked_pairs(rows: Any = (16, 4), count: Any = (2000, 21)) -> Any:
    def ranked(x: jax.Array, y: jax.Array) -> Any:
        return lax.sort_key_val(x, y), jnp.argsort(y, descending=True), jnp.lexsort((x, y))

    return ranked, [(rows, count)] * 2


def example_quantiles(rows: Any = (256, 4), count: Any = (200, 21)) -> Any:
    return lambda x: jnp.quantile(x, np.array([0.1, 0.5]), axis=1), [(rows, count)]


def example_median_of_shifts(length: Any = (20_000, 21), shifts: Any = (5, 4)) -> Any:
    def smoothed(x: jax.Array) -> jax.Array:
        return jnp.median(jnp.stack([x[i : i + length] for i in range(shifts)], 1), 1)

    return smoothed, [(length + shifts,)]


def example_best_few(rows: Any = (8, 2), count: Any = (20_000, 1100), kept: Any = (8, 2)) -> Any:
    def best(x: jax.Array) -> Any:
        return lax.top_k(x, kept), jnp.argsort(x)[:, :kept], jnp.sort(x[::-1])[:, -kept:]

    return best, [(rows, count)]
