"""Do once, on joined operands, what every branch does to its own piece of a split."""

import functools
import math
from collections.abc import Sequence

from jax import lax
from jax.extend.core import JaxprEqn
from jaxfuse._base.compat import Atom, Shape, aval, name_of
from jaxfuse._base.sequences import inserted, with_item
from jaxfuse._graph.builder import Builder, shape
from jaxfuse._graph.graph import Refusal, explicit_spec, identity
from jaxfuse._graph.primitives import ELEMENTWISE, REDUCTIONS, VIEWS
from jaxfuse._graph.splice import can_splice

# These operations need branches of one shape, which can be given an axis of their own.
WITH_AXES = REDUCTIONS | VIEWS | {"slice"}
NOT_BROADCASTING = ("select_n", "clamp", "add_any")
PAIRWISE = {"reduce_sum": lax.add, "reduce_max": lax.max, "reduce_min": lax.min}
SUPPORTED = (ELEMENTWISE - {"pvary"}) | WITH_AXES


def run_once(build: Builder, cut: JaxprEqn, members: Sequence[JaxprEqn], short: int) -> list[Atom]:
    """The result of each member. They are in the order of the pieces of `cut`.

    A reduction over a last axis of up to `short` entries is written out.
    """
    first, axis = members[0], cut.params["axis"]
    columns = list(zip(*(eqn.invars for eqn in members)))
    results = [shape(eqn.outvars[0]) for eqn in members]
    if first.params.get("sharding") is not None and name_of(first) in ELEMENTWISE:
        raise Refusal("The branches reshard their results.")
    has_branch_axis = len(set(results)) == 1 and any(
        build.graph.producer(x, "unstack") for x in first.invars
    )
    if name_of(first) in ELEMENTWISE and cut.primitive is lax.split_p and not has_branch_axis:
        if len({with_item(result, axis) for result in results}) > 1:
            raise Refusal("The branches broadcast to different shapes.")
        widths = tuple(result[axis] for result in results)
        operands = [_joined(build, column, results[0], widths, axis) for column in columns]
        whole = with_item(results[0], axis, sum(widths))
        return build.split(_elementwise(build, first, operands, whole), widths, axis)
    if len(set(results)) > 1:
        raise Refusal("The branches differ in shape.")
    if name_of(first) in REDUCTIONS and first.params.get("out_sharding") is None:
        axes = tuple(a + (a >= axis) for a in first.params["axes"])
        reduced = _reduced(build, first, build.stack(columns[0], axis), axes, short)
        return build.unstack(reduced, axis - sum(a < axis for a in axes))
    if name_of(first) in WITH_AXES:
        return build.unstack(*_with_branch_axis(build, first, build.stack(columns[0], axis), axis))
    axis = axis if len(shape(cut.outvars[0])) == len(results[0]) else 0
    operands = [_stacked(build, column, results[0], axis) for column in columns]
    whole = inserted(results[0], axis, len(members))
    if _has_short_rows(build, operands, whole, short):
        flat = [build.reshape(x, _as_rows(shape(x))) if shape(x) else x for x in operands]
        made = _elementwise(build, first, flat, _as_rows(whole))
        return build.unstack(build.reshape(made, whole), axis)
    return build.unstack(_elementwise(build, first, operands, whole), axis)


def _has_short_rows(build: Builder, operands: Sequence[Atom], whole: Shape, short: int) -> bool:
    """A CPU runs its vectors across short rows, but only along one axis. So that must be long."""
    arrays = [x for x in operands if shape(x)]
    is_short = len(whole) > 2 and isinstance(whole[-1], int) and whole[-1] <= short
    are_alike = all(shape(x)[:-1] == whole[:-1] for x in arrays)
    return is_short and are_alike and can_splice(build.graph, arrays)


def _as_rows(sizes: Shape) -> Shape:
    return math.prod(sizes[:-1]), sizes[-1]


def _elementwise(build: Builder, eqn: JaxprEqn, operands: Sequence[Atom], result: Shape) -> Atom:
    if name_of(eqn) in NOT_BROADCASTING:
        operands = [build.broadcast(operand, result) for operand in operands]
    return build.emit(eqn.primitive, *operands, **eqn.params)


def _smallest_common(column: Sequence[Atom], result: Shape) -> Shape:
    """`result`, with size 1 on each axis that every operand broadcasts along."""
    shapes = {shape(atom) for atom in column if shape(atom)}
    return tuple(1 if all(s[a] == 1 for s in shapes) else size for a, size in enumerate(result))


def _is_uniform(column: Sequence[Atom]) -> bool:
    return len(set(map(identity, column))) == 1


def _joined(
    build: Builder, column: Sequence[Atom], result: Shape, widths: Shape, axis: int
) -> Atom:
    if _is_uniform(column) and shape(column[0])[axis : axis + 1] in ((), (1,)):
        return column[0]
    common = _smallest_common(column, result)
    parts = [build.broadcast(x, with_item(common, axis, width)) for x, width in zip(column, widths)]
    return build.join(parts, axis)


def _stacked(build: Builder, column: Sequence[Atom], result: Shape, axis: int) -> Atom:
    own = shape(column[0])
    if _is_uniform(column):
        others = with_item(range(len(own) + 1), axis)
        return build.broadcast(column[0], inserted(own, axis, 1), others) if own else column[0]
    common = _smallest_common(column, result)
    return build.stack([build.broadcast(x, common) for x in column], axis)


def _reduced(build: Builder, eqn: JaxprEqn, x: Atom, axes: tuple[int, ...], short: int) -> Atom:
    combine = PAIRWISE.get(name_of(eqn))
    size = shape(x)[-1]
    is_short = axes == (len(shape(x)) - 1,) and isinstance(size, int) and 0 < size <= short
    # A sum in a narrow type would be rounded after every term.
    is_exact = aval(x).dtype.itemsize >= 4 or name_of(eqn) in ("reduce_max", "reduce_min")
    if not (combine and is_short and is_exact and build.graph.shards(x, -1) == 1):
        return build.emit(eqn.primitive, x, **eqn.params | {"axes": axes})
    entries = [build.column(x, index) for index in range(size)]
    return functools.reduce(functools.partial(build.apply, combine), entries)


def _with_branch_axis(build: Builder, eqn: JaxprEqn, x: Atom, axis: int) -> tuple[Atom, int]:
    """`eqn` on an operand with one more axis, and where that axis ends up."""
    name, params, count = name_of(eqn), eqn.params, shape(x)[axis]
    old, new = shape(eqn.invars[0]), shape(eqn.outvars[0])

    def shifted(axes: Sequence[int], past: int) -> tuple[int, ...]:
        return tuple(a + (a >= past) for a in axes)

    reshards = name in VIEWS and any(explicit_spec(eqn.outvars[0])) and not any(explicit_spec(x))
    if params.get("out_sharding") is not None or reshards:
        raise Refusal("The branches reshard their results.")
    if name == "broadcast_in_dim":
        kept = params["broadcast_dimensions"]
        place = kept[axis - 1] + 1 if axis else 0
        axes = inserted(shifted(kept, place), axis, place)
        return build.broadcast(x, inserted(new, place, count), axes), place
    if name == "transpose":
        order = params["permutation"]
        place = order.index(axis) if axis < len(order) else axis
        return build.transpose(x, inserted(shifted(order, axis), place, axis)), place
    if name == "slice":
        fills = {"start_indices": 0, "limit_indices": count, "strides": 1}
        grown = {k: params[k] and inserted(params[k], axis, fill) for k, fill in fills.items()}
        return build.emit(eqn.primitive, x, **grown), axis
    if name == "reshape" and params["dimensions"] is not None:
        raise Refusal("The branches transpose as they reshape.")
    outside = [math.prod(new[:place]) for place in range(len(new) + 1)]
    if math.prod(old[:axis]) not in outside:
        raise Refusal("The branches reshape across the joined axis.")
    place = outside.index(math.prod(old[:axis]))
    return build.reshape(x, inserted(new, place, count)), place
