"""Recognise what is structure and not data: views, repeats, identities and one-hot matrices."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Literal
from jaxfuse._base.compat import Atom, aval, name_of
from jaxfuse._graph.builder import shape
from jaxfuse._graph.graph import Graph
from jaxfuse._rules.algebra.indices import Axes, Index, flat, fresh, regrouped


def before_view(eqn: JaxprEqn, axes: Axes) -> Axes | None:
    """The indices of the operand, if the result, with `axes`, only rearranges or repeats it."""
    name, params = name_of(eqn), eqn.params
    sizes = shape(eqn.invars[0]) if eqn.invars else ()
    if name == "transpose":
        return [axes[params["permutation"].index(axis)] for axis in range(len(sizes))]
    if name == "broadcast_in_dim":
        return [axes[a] if n > 1 else [] for a, n in zip(params["broadcast_dimensions"], sizes)]
    if name == "squeeze" or (name == "reshape" and params["dimensions"] is None):
        return regrouped(flat(axes), sizes)
    if name == "tile":
        pairs = regrouped(flat(axes), (n for pair in zip(params["reps"], sizes) for n in pair))
        return pairs and pairs[1::2]
    is_idle_pad = name == "pad" and not any(map(any, params["padding_config"]))
    return axes if is_idle_pad or name in ("pvary", "copy") else None


def before_elementwise(eqn: JaxprEqn, axes: Axes) -> list[tuple[Atom, Axes]]:
    return [(x, [own if n > 1 else [] for own, n in zip(axes, shape(x))]) for x in eqn.invars]


def is_zero(graph: Graph, value: Atom) -> bool:
    value = graph.viewed(value)
    return isinstance(value, Literal) and not shape(value) and bool(value.val == 0)


class Ones(NamedTuple):
    """A matrix with ones where `axis` equals `other_axis`, or else the entry of `ids`."""

    axis: Sequence[Index]
    other_axis: Sequence[Index] = ()
    ids: tuple[Atom, Axes] | None = None
    clips: bool = False


def ones_in(graph: Graph, value: Atom, axes: Axes) -> Ones | None:
    while eqn := graph.producer(value):
        if name_of(eqn) == "eq":
            return _compared(graph, eqn, axes)
        if name_of(eqn) == "gather":
            return _rows_of_an_identity(graph, eqn, axes)
        before = axes if name_of(eqn) == "convert_element_type" else before_view(eqn, axes)
        if before is None:
            break
        value, axes = eqn.invars[0], before
    return None


def _compared(graph: Graph, eqn: JaxprEqn, axes: Axes) -> Ones | None:
    operands = before_elementwise(eqn, axes)
    left, right = (_counter(graph, *operand) for operand in operands)
    if left and right:
        return Ones(left, right)
    return Ones(left or right or (), ids=operands[bool(left)]) if left or right else None


def _rows_of_an_identity(graph: Graph, eqn: JaxprEqn, axes: Axes) -> Ones | None:
    """The ones of a lookup in an identity matrix, as in `jnp.eye(n)[ids]`."""
    table, ids = eqn.invars
    clips = eqn.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP
    if not (clips and takes_rows(eqn) and shape(table) == (shape(table)[0],) * 2):
        return None
    own = [fresh(size) for size in shape(table)]
    ones = ones_in(graph, table, own)
    is_identity = ones and not ones.ids and {*flat([ones.axis, ones.other_axis])} == {*flat(own)}
    is_identity = is_identity and all(len(flat([axis])) == 1 for axis in own)
    return Ones(axes[-1], ids=(ids, [*axes[:-1], []]), clips=True) if is_identity else None


def takes_rows(gather: JaxprEqn) -> bool:
    """Whether a gather takes whole rows, as `table[ids]` does."""
    table, ids = map(shape, gather.invars)
    rows = lax.GatherDimensionNumbers(
        tuple(range(len(ids) - 1, len(ids) + len(table) - 2)), (0,), (0,)
    )
    params = gather.params
    return (params["dimension_numbers"], params["slice_sizes"]) == (rows, (1, *table[1:]))


def _counter(graph: Graph, value: Atom, axes: Axes) -> Sequence[Index] | None:
    """The axis along which a value counts 0, 1, 2 and so on, if it does."""
    largest = float("inf")
    while (eqn := graph.producer(value)) and jnp.issubdtype(aval(value).dtype, jnp.integer):
        name, largest = name_of(eqn), min(largest, jnp.iinfo(aval(value).dtype).max)
        if name == "iota":
            axis = eqn.params["dimension"]
            return axes[axis] if shape(value)[axis] - 1 <= largest else None
        if name == "convert_element_type" or (name == "add" and is_zero(graph, eqn.invars[1])):
            value, axes = before_elementwise(eqn, axes)[0]
        elif _wraps_negatives(graph, eqn):
            value = eqn.invars[1]
        elif (before := before_view(eqn, axes)) is not None:
            value, axes = eqn.invars[0], before
        else:
            break
    return None


def _wraps_negatives(graph: Graph, eqn: JaxprEqn) -> bool:
    """Whether `eqn` wraps negative indices, as indexing does. That changes no counter."""
    test = graph.producer(eqn.invars[0], "lt") if name_of(eqn) == "select_n" else None
    return bool(test and test.invars[0] is eqn.invars[1] and is_zero(graph, test.invars[1]))


def takes_a_diagonal(graph: Graph, gather: JaxprEqn) -> bool:
    """The whole main diagonal of two axes of one size."""
    (sizes, places), numbers = map(shape, gather.invars), gather.params["dimension_numbers"]
    pair, join = tuple(numbers.start_index_map), graph.producer(gather.invars[1], "concatenate")
    if not join or len(join.invars) != 2 or len(pair) != 2 or numbers.operand_batching_dims:
        return False
    count, wanted = sizes[pair[0]], [1 if a in pair else n for a, n in enumerate(sizes)]
    axes = [fresh(count), []]
    return (
        (places, sizes[pair[1]], join.params["dimension"]) == ((count, 2), count, 1)
        and sorted(numbers.collapsed_slice_dims) == sorted(pair)
        and list(gather.params["slice_sizes"]) == wanted
        and all(flat([_counter(graph, x, axes) or ()]) == flat(axes) != [] for x in join.invars)
    )


def before_diagonal(gather: JaxprEqn, axes: Axes) -> Axes:
    numbers = gather.params["dimension_numbers"]
    (diagonal,) = (own for axis, own in enumerate(axes) if axis not in numbers.offset_dims)
    others, rank = (axes[axis] for axis in numbers.offset_dims), len(shape(gather.invars[0]))
    return [diagonal if a in numbers.start_index_map else next(others) for a in range(rank)]
