"""A sum of products over named indices, and the cheapest program for it."""

import functools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import opt_einsum
from jax import lax
from jax.extend.core import Primitive
from jaxfuse._base.platforms import CPU, Work
from jaxfuse._graph.builder import at_least_float32
from jaxfuse._rules.algebra import bins
from jaxfuse._rules.named import Named, contracted


class Label(NamedTuple):
    """An index."""

    number: int
    size: int


Labels = tuple[Label, ...]


class Given(NamedTuple):
    """An operand. Along an index that is repeated, its diagonal is taken."""

    position: int
    labels: Labels


class Mapped(NamedTuple):
    """An elementwise operation."""

    primitive: Primitive
    params: tuple[tuple[str, Any], ...]
    # What its operands were, before any cast was read through.
    types: tuple[Any, ...]
    operands: tuple["Factor", ...]


class OneHot(NamedTuple):
    """1 where `label` equals the entry of `ids`, and else 0."""

    ids: "Factor"
    label: Label
    # Whether an id that is out of range stands for the nearest one, and not for none.
    clips: bool


class Rows(NamedTuple):
    """The rows of a table at `ids`, by a `gather` with these parameters."""

    table: Given
    ids: "Factor"
    mode: Any
    fill_value: Any


class Sum(NamedTuple):
    factors: tuple["Factor", ...]
    one_hots: tuple[OneHot, ...]
    summed: Labels
    dtype: Any


Factor = Given | Mapped | Rows | Sum


def labels_of(factor: Factor | OneHot) -> Labels:
    match factor:
        case Given():
            found = factor.labels
        case Mapped():
            found = sum(sorted(map(labels_of, factor.operands), key=size_of, reverse=True), ())
        case Rows():
            found = *labels_of(factor.ids), *factor.table.labels[1:]
        case OneHot():
            found = *labels_of(factor.ids), factor.label
        case Sum():
            every = (x for each in (*factor.factors, *factor.one_hots) for x in labels_of(each))
            found = (x for x in every if x not in factor.summed)
    return tuple(dict.fromkeys(found))


def size_of(labels: Collection[Label]) -> int:
    return math.prod(label.size for label in set(labels))


def product_work(
    left: Collection[Label], right: Collection[Label], kept: Collection[Label]
) -> Work:
    """A dot reaches its full rate only with enough rows, columns and depth."""
    left, right = set(left), set(right)
    sides = left - right, right - left, left & right - set(kept)
    is_dense = min(map(size_of, sides)) >= CPU.tile and (left ^ right) <= set(kept)
    return (Work(multiplications=1) if is_dense else Work(fused_products=1)) * size_of(left | right)


class Step(NamedTuple):
    """Some of the values so far, multiplied, and summed over all indices but `kept`."""

    places: tuple[int, ...]
    operands: list[set[Label]]
    kept: set[Label]


def _steps(total: Sum) -> Iterator[Step]:
    """Once the lookups are done. A step's result goes last among the values."""
    values, wanted = [set(labels_of(x)) for x in total.factors], set(labels_of(total))
    for hot in total.one_hots:
        ids = set(labels_of(hot.ids))
        values = [own - {hot.label} | ids if hot.label in own else own for own in values]
        wanted = wanted - {hot.label} | ids if hot.label in wanted else wanted
    for places in _order(tuple(map(frozenset, values)), frozenset(wanted)):
        operands = [values[place] for place in places]
        values = [own for place, own in enumerate(values) if place not in places]
        values.append(set().union(*operands) & wanted.union(*values))
        yield Step(places, operands, values[-1])


@functools.lru_cache(maxsize=1024)
def _order(values: Sequence[frozenset[Label]], wanted: frozenset[Label]) -> list[tuple[int, ...]]:
    if len(values) <= 2:
        return [tuple(range(len(values)))]
    sizes = {label: label.size for own in values for label in own}
    search: Any = opt_einsum.paths.optimal
    return [tuple(sorted(pair)) for pair in search(values, wanted & sizes.keys(), sizes)]


def can_look_up(total: Sum) -> bool:
    """Whether each one-hot matrix picks from a factor, or else sorts what is summed into bins."""
    picked = [hot.label for hot in total.one_hots]
    ids = {x for hot in total.one_hots for x in labels_of(hot.ids)}
    data = {x for factor in total.factors for x in labels_of(factor)}
    bins = [hot for hot in total.one_hots if hot.label not in total.summed]
    return (
        len(set(picked) - ids) == len(picked)
        and data.issuperset(set(picked) & set(total.summed))
        and len(bins) <= 1
        and not any(set(labels_of(hot.ids)).isdisjoint(total.summed) for hot in bins)
    )


def moves_brackets(total: Sum) -> bool:
    """Two factors can only be multiplied as they were."""
    return len(total.factors) > 2


def is_reciprocal(factor: Factor) -> bool:
    return isinstance(factor, Mapped) and (
        factor.params == (("y", -1),) or any(map(is_reciprocal, factor.operands))
    )


def work(factor: Factor) -> Work:
    match factor:
        case Given():
            is_diagonal = len(set(factor.labels)) < len(factor.labels)
            return Work(gathered=size_of(factor.labels) * is_diagonal)
        case Mapped():
            return sum(map(work, factor.operands), Work(fused_products=size_of(labels_of(factor))))
        case Rows():
            return Work(fused_products=size_of(labels_of(factor)))
    steps = list(_steps(factor))
    total = sum(map(work, factor.factors), Work(gathered=sum(size_of(s.kept) for s in steps[:-1])))
    for step in steps:
        left, right = (*step.operands, set())[:2]
        if moves_brackets(factor):
            total += Work(fused_products=size_of(left) + size_of(right))
            left, right = left & (right | step.kept), right & (left | step.kept)
        total += product_work(left, right, step.kept)
    for hot in factor.one_hots:
        read = (own for own in map(labels_of, factor.factors) if hot.label in own)
        rows = sum(size_of({*own, *labels_of(hot.ids)} - {hot.label}) for own in read)
        scattered = 2 * size_of(steps[-1].kept) * (hot.label not in factor.summed)
        total += Work(gathered=rows + scattered)
    return total


@dataclass(frozen=True)
class Evaluation:
    operands: Sequence[jax.Array]
    # Indices that have one value.
    fixed: Mapping[Label, Any] = field(default_factory=dict)

    def of(self, factor: Factor) -> Named:
        match factor:
            case Given():
                return self._given(factor)
            case Mapped():
                labels = [x for x in labels_of(factor) if x not in self.fixed]
                pairs = zip(factor.operands, factor.types)
                arrays = (spread(self.of(x), labels).astype(dtype) for x, dtype in pairs)
                return Named(factor.primitive.bind(*arrays, **dict(factor.params)), tuple(labels))
            case Rows():
                table, ids = self._given(factor.table), self.of(factor.ids)
                settings = {"mode": factor.mode, "fill_value": factor.fill_value}
                rows = table.array.at[ids.array].get(**settings, wrap_negative_indices=False)
                return Named(rows, ids.names + table.names[1:])
        return self.summed(factor, list(map(self.of, factor.factors)))

    def _given(self, factor: Given) -> Named:
        sizes, names = [label.size for label in factor.labels], list(factor.labels)
        array = jnp.reshape(self.operands[factor.position], sizes)
        for axis in reversed(range(len(names))):
            if names[axis] in self.fixed:
                place = self.fixed[names.pop(axis)]
                take = lax.index_in_dim if isinstance(place, int) else lax.dynamic_index_in_dim
                array = take(array, place, axis, False)
        while repeated := next((x for x in names if names.count(x) > 1), None):
            first, second, *_ = (axis for axis, name in enumerate(names) if name == repeated)
            places = np.arange(repeated.size, dtype=np.int32)
            array = jnp.moveaxis(array, (first, second), (0, 1))[places, places]
            names = [repeated, *(x for axis, x in enumerate(names) if axis not in (first, second))]
        return Named(array, tuple(names))

    def summed(self, total: Sum, values: list[Named]) -> Named:
        """Compute one sum from the values of its factors."""
        hots = [(hot, self.of(hot.ids)) for hot in total.one_hots]
        for hot, ids in hots:
            values = [_looked_up(x, hot, ids) if hot.label in x.names else x for x in values]
        wide = at_least_float32(total.dtype)
        for step in _steps(total):
            operands = [values[place] for place in step.places]
            if moves_brackets(total):
                others = step.operands[::-1]
                operands = [reduced(x, step.kept | own) for x, own in zip(operands, others)]
            values = [x for place, x in enumerate(values) if place not in step.places]
            values.append(_product(operands, step.kept, wide))
        (result,) = values
        for hot, ids in hots:
            result = result if hot.label in total.summed else _scattered(result, hot, ids, total)
        used = {x for each in (*total.factors, *total.one_hots) for x in labels_of(each)}
        repeats = size_of(set(total.summed) - used)
        array = result.array * repeats if repeats > 1 else result.array
        return result.holding(array.astype(total.dtype))


def spread(x: Named, labels: Sequence[Any]) -> jax.Array:
    return x.spread(labels, [label.size for label in labels]).array


def reduced(x: Named, kept: Collection[Any]) -> Named:
    axes = [axis for axis, name in enumerate(x.names) if name not in kept]
    return Named(x.array.sum(axes), tuple(n for n in x.names if n in kept)) if axes else x


def _product(operands: Sequence[Named], kept: set[Any], dtype: Any) -> Named:
    left, right = set(operands[0].names), set(operands[-1].names)
    if left != right and (left & right) - kept and left ^ right <= kept:
        types = {x.array.dtype for x in operands}
        common = at_least_float32(*types) if len(types) > 1 else types.pop()
        a, b = (x.holding(x.array.astype(common)) for x in operands)
        # A kernel reads its left operand along the summed axis.
        is_turned = a.innermost in kept and b.innermost not in kept
        return contracted(*((b, a) if is_turned else (a, b)), kept, dtype)
    by_size = sorted(operands, key=lambda x: -x.array.size)
    names = tuple(dict.fromkeys(name for x in by_size for name in x.names))
    arrays = (spread(x, names).astype(dtype) for x in operands)
    return reduced(Named(functools.reduce(jnp.multiply, arrays), names), kept)


def _in_range(hot: OneHot, ids: jax.Array) -> jax.Array:
    """The ids in 32 bits, with one past the end for those that match nothing."""
    last = min(hot.label.size - 1, jnp.iinfo(ids.dtype).max)
    clipped = jnp.clip(ids, 0, last)
    places = clipped.astype(np.int32)
    return places if hot.clips else jnp.where(clipped == ids, places, np.int32(hot.label.size))


def _looked_up(x: Named, hot: OneHot, ids: Named) -> Named:
    batch = [name for name in ids.names if name in x.names]
    rest = [name for name in x.names if name not in (*batch, hot.label)]
    ids = ids.in_order(dict.fromkeys([*batch, *ids.names]))

    def rows(table: jax.Array, ids: jax.Array) -> jax.Array:
        return table.at[ids].get(mode="fill", fill_value=0, wrap_negative_indices=False)

    take = functools.reduce(lambda fn, _: jax.vmap(fn), batch, rows)
    table = x.in_order([*batch, hot.label, *rest]).array
    return Named(take(table, _in_range(hot, ids.array)), (*ids.names, *rest))


def _scattered(x: Named, hot: OneHot, ids: Named, total: Sum) -> Named:
    batch = [name for name in ids.names if name not in total.summed]
    rest: list[Any] = [name for name in x.names if name not in ids.names]
    ids = ids.in_order(dict.fromkeys([*batch, *ids.names]))

    added = functools.partial(bins.added_up, count=hot.label.size)
    add = functools.reduce(lambda fn, _: jax.vmap(fn), batch, added)
    array = add(spread(x, [*ids.names, *rest]), _in_range(hot, ids.array))
    return Named(array, (*batch, hot.label, *rest))
