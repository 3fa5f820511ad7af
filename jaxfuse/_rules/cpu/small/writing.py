"""Small dots, sums, lookups and factorisations, written out as elementwise arithmetic."""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn
from jaxfuse._base.compat import aval, name_of
from jaxfuse._base.platforms import CPU
from jaxfuse._graph.builder import entries, shape
from jaxfuse._graph.contraction import Contraction
from jaxfuse._graph.following import matrices_of, values_of
from jaxfuse._graph.primitives import FACTORISATIONS
from jaxfuse._graph.sharding import Labels
from jaxfuse._graph.storing import stored
from jaxfuse._rules.cpu.small import factorisations
from jaxfuse._rules.named import Named

Names = tuple[Hashable, ...]
_FLOATS = ("float32", "float64", "complex64", "complex128")
_COMBINING = {"sum": lax.add, "prod": lax.mul, "max": lax.max, "min": lax.min}
_COMBINING |= {"and": lax.bitwise_and, "or": lax.bitwise_or, "xor": lax.bitwise_xor}

# The passes over a matrix, and the kernels, that each step of a factorisation takes.
_BY_STEP = {"cholesky": (2, 3), "lu": (8, 6), "qr": (8, 6)}


class Writing(NamedTuple):
    """`function` takes a `Named` for each operand, and gives one for each result."""

    function: Callable[..., Sequence[Named]]
    settings: tuple[tuple[str, Hashable], ...]
    # The axes of each value.
    names: Sequence[Names]
    # The operations on single entries, and the kernels, that it takes.
    arithmetic: float
    kernels: int
    # Whether XLA then calls no library for it.
    is_inline: bool = True


def way_to_write(eqn: JaxprEqn, labels: Labels) -> Writing | None:
    name, values = name_of(eqn), values_of(eqn)
    if not all(map(entries, values)):
        return None
    if name in FACTORISATIONS:
        return _factorisation(eqn)
    if name == "gather":
        return _lookup(eqn, labels)
    if name == "dot_general":
        types = {aval(x).dtype.name for x in values}
        sides = (math.prod(x.sizes(x.free)) for x in Contraction.of(eqn).operands)
        if len(types) > 1 or types.isdisjoint(_FLOATS) or min(sides) > CPU.tile:
            return None
    elif name.removeprefix("reduce_") not in _COMBINING or not eqn.params.get("axes"):
        return None
    sizes = {x: n for own, value in zip(labels, values) for x, n in zip(own, shape(value))}
    size, results = math.prod(sizes.values()), entries(values[-1])
    summed = sorted((x for x in sizes if x not in labels[-1]), key=sizes.__getitem__)
    # The short axes are written out. A long one is folded, so that XLA calls no library for it.
    most, parts = CPU.tile if name == "dot_general" else CPU.lanes, {}
    for label in summed:
        terms = math.prod(parts.values())
        count = (
            sizes[label]
            if terms * sizes[label] <= most
            else size // terms // CPU.library_entries + 1
        )
        parts[label] = count if terms * count <= most and count <= sizes[label] else 1
    left = size // math.prod(parts.values())
    is_inline = left == results or left < CPU.library_entries
    # XLA would copy both operands of a dot to put its summed axes together.
    if not (is_inline or (name == "dot_general" and results <= CPU.tile and len(summed) > 1)):
        return None
    settings = ("kind", name.removeprefix("reduce_")), ("parts", tuple(parts.items()))
    arithmetic, kernels = (size, 1) if left == results else (size + CPU.tile * left, 3)
    return Writing(_reduced, settings, list(map(tuple, labels)), arithmetic, kernels, is_inline)


def written_out(
    *operands: jax.Array,
    function: Callable[..., Sequence[Named]],
    settings: tuple[tuple[str, Hashable], ...],
    names: Sequence[Names],
) -> list[jax.Array]:
    """`names` has the order in which the axes of each operand and each result lie."""
    results = function(*map(Named, operands, names), wanted=names[-1], **dict(settings))
    return [x.in_order(own).array for x, own in zip(results, names[len(operands) :])]


def _reduced(
    *factors: Named, wanted: Names, kind: str, parts: tuple[tuple[Hashable, int], ...]
) -> list[Named]:
    """A reduction, or the sum of a product. `parts` says how many each summed axis is cut into."""
    sizes = {x: factor.size(x) for factor in factors for x in factor.names}
    combine, reduce = _COMBINING.get(kind, lax.add), getattr(lax, f"reduce_{kind}", lax.reduce_sum)
    lengths = {label: -(-sizes[label] // count) for label, count in parts}
    names = [*wanted, *(x for x in sizes if lengths.get(x, 1) > 1)]

    def product(cuts: dict[Hashable, range]) -> jax.Array:
        def cut(x: Named) -> jax.Array:
            for label in (label for label in cuts if label in x.names):
                x = x.taken(label, cuts[label])
            kept = [label for label in x.names if label in names]
            x = Named(lax.reshape(x.array, list(map(x.size, kept))), tuple(kept))
            return x.spread(names, [len(cuts.get(y, range(sizes[y]))) for y in names]).array

        return functools.reduce(lax.mul, map(cut, factors))

    alike: dict[tuple[int, ...], jax.Array] = {}
    ranges = (
        [range(sizes[x])[i : i + n] for i in range(0, sizes[x], n)] for x, n in lengths.items()
    )
    for cuts in itertools.product(*ranges):
        term = product(dict(zip(lengths, cuts)))
        alike[term.shape] = combine(alike[term.shape], term) if term.shape in alike else term
    axes = range(len(wanted), len(names))
    totals = (reduce(stored(x), axes) if axes else x for x in alike.values())
    return [Named(functools.reduce(combine, totals), wanted)]


def _lookup(eqn: JaxprEqn, labels: Labels) -> Writing | None:
    """Each member of a batch picks one entry along a short axis."""
    numbers, (table, _) = eqn.params["dimension_numbers"], eqn.invars
    if len(numbers.start_index_map) != 1 or not numbers.operand_batching_dims:
        return None
    (axis,) = numbers.start_index_map
    is_cut = [None in labels[2], labels[0].count(None) != 1, eqn.params["slice_sizes"][axis] != 1]
    if any(is_cut) or shape(table)[axis] > CPU.tile:
        return None
    fills = eqn.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    # As bytes, a NaN is equal to itself.
    fill = np.array(eqn.params["fill_value"], aval(table).dtype).tobytes() if fills else None
    settings = (("fill", fill),)
    size = shape(table)[axis] * entries(eqn.outvars[0])
    return Writing(_selected, settings, list(map(tuple, labels)), size, 1)


def _selected(table: Named, indices: Named, *, wanted: Names, fill: bytes | None) -> list[Named]:
    sizes = [(table if x in table.names else indices).size(x) for x in wanted]

    def entry(x: Named, place: int) -> jax.Array:
        kept = [label for label in x.names if label in wanted]
        cut = lax.reshape(x.taken(None, range(place, place + 1)).array, list(map(x.size, kept)))
        return Named(cut, tuple(kept)).spread(wanted, sizes).array

    index, found, count = entry(indices, 0), entry(table, 0), table.size(None)
    number = index.dtype.type
    for place in range(1, count):
        found = lax.select(lax.ge(index, number(place)), entry(table, place), found)
    if fill is not None:
        is_inside = lax.bitwise_and(lax.ge(index, number(0)), lax.lt(index, number(count)))
        found = lax.select(is_inside, found, lax.full(sizes, np.frombuffer(fill, found.dtype)[0]))
    return [Named(found, wanted)]


def _factorisation(eqn: JaxprEqn) -> Writing | None:
    name, a = name_of(eqn), eqn.invars[0]
    batch, (height, width) = matrices_of(eqn)
    is_known = aval(a).dtype.name in _FLOATS or "permutation_size" in eqn.params
    if max(height, width) > CPU.tile or not is_known or eqn.params.get("pivoting"):
        return None
    steps = min(height, width)
    names = [
        (*range(len(batch)), *("row", "column")[: len(shape(x)) - len(batch)])
        for x in values_of(eqn)
    ]
    passes, kernels = _BY_STEP.get(name, (1, 2))
    settings = ("algorithm", getattr(factorisations, name)), *eqn.params.items()
    size = passes * steps * entries(eqn.invars[-1])
    return Writing(_factorised, settings, names, size, 1 + kernels * steps)


def _factorised(*operands: Named, wanted: Names, algorithm: Any, **params: Any) -> list[Named]:
    batch = [x for x in operands[0].names if x not in ("row", "column")]
    names = "row", "column", *batch
    matrices = (
        x.spread(names, [x.size(y) if y in x.names else 1 for y in names]) for x in operands
    )
    results = algorithm(*(x.array for x in matrices), **params)
    return [Named(stored(x), (*names[: x.ndim - len(batch)], *batch)) for x in results]
