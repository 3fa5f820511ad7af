"""The parameters of an equation whose values have their axes in another order."""

from collections.abc import Sequence
from typing import Any

from jax.extend.core import JaxprEqn
from jaxfuse._base.compat import Atom, name_of
from jaxfuse._base.sequences import with_item
from jaxfuse._graph.primitives import CUMULATIVE, ELEMENTWISE, LIGHT, SCATTERS

# For each new axis, the old one.
Order = Sequence[int]
REORDERABLE = (
    LIGHT - {"iota"} | CUMULATIVE | SCATTERS | {"dot_general", "dynamic_update_slice", "copy"}
)
REORDERABLE |= {"argmax", "argmin"}
# Parameters with an item for each axis of the first operand, or of the result.
_BY_OPERAND = ("start_indices", "limit_indices", "strides", "padding_config", "slice_sizes")
_BY_RESULT = ("shape", "new_sizes")


def with_last(axis: int | None, rank: int) -> Order:
    return range(rank) if axis is None else (*with_item(range(rank), axis), axis)


def reordered(
    eqn: JaxprEqn, operands: Sequence[Atom], orders: Sequence[Order]
) -> tuple[Sequence[Atom], dict[str, Any]]:
    """Its operands and parameters. Each order moves one axis last, and they pass it together.

    Only a dot's result keeps the order that dots give.
    """
    name, params, first, last = name_of(eqn), dict(eqn.params), orders[0], orders[-1]
    if name in ELEMENTWISE:
        return operands, params
    for key, value in eqn.params.items():
        if value is None:
            continue
        if key in _BY_OPERAND or key in _BY_RESULT:
            params[key] = tuple(value[axis] for axis in (last if key in _BY_RESULT else first))
        elif key in ("axis", "dimension"):
            params[key] = (last if name == "stack" else first).index(value)
        elif key in ("axes", "dimensions"):
            params[key] = tuple(sorted(map(first.index, value)))
        elif key == "permutation":
            params[key] = tuple(first.index(value[axis]) for axis in last)
        elif key == "broadcast_dimensions":
            params[key] = tuple(last.index(value[axis]) for axis in first)
        elif name == "dot_general" and key == "dimension_numbers":
            params[key] = tuple(
                tuple(tuple(map(order.index, axes)) for order, axes in zip(orders, role))
                for role in value
            )
        elif key == "dimension_numbers":
            window, *of_table, of_indices = value
            moved = (tuple(map(first.index, axes)) for axes in of_table)
            params[key] = type(value)(
                tuple(sorted(map(orders[2].index, window))), *moved, of_indices
            )
    if name in ("dynamic_slice", "dynamic_update_slice"):
        count = len(operands) - len(first)
        operands = [*operands[:count], *(operands[count + axis] for axis in first)]
    return operands, params
