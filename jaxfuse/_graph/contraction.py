"""A dot or a convolution, described by the role of each axis."""

import functools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from jax import lax
from jax.extend.core import JaxprEqn, Var
from jaxfuse._base.compat import Atom, Dim, Shape, aval, name_of
from jaxfuse._base.sequences import inserted, with_item
from jaxfuse._graph.builder import Builder, named_sharding, shape
from jaxfuse._graph.graph import Graph, Refusal, explicit_spec
from jaxfuse._graph.primitives import CONTRACTIONS


class Operand(NamedTuple):
    """`batch` and `summed` pair up, in order, with those of the other operand."""

    value: Atom
    batch: tuple[int, ...]
    summed: tuple[int, ...]
    free: tuple[int, ...]

    def sizes(self, axes: Sequence[int]) -> Shape:
        return tuple(shape(self.value)[axis] for axis in axes)

    @property
    def is_vector(self) -> bool:
        """Whether it has only one row, in each member of its batch."""
        return all(size == 1 for size in self.sizes(self.free))

    @property
    def roles(self) -> tuple[tuple[int, ...], ...]:
        return self.batch, self.summed, self.free

    def holding(self, value: Atom) -> "Operand":
        return self._replace(value=value)

    def with_new_axis(self, value: Atom, role: str, axis: int = 0) -> "Operand":
        """The operand for a `value` with one more axis, the first among those of its `role`."""
        shifted = Operand(value, *(tuple(a + (a >= axis) for a in axes) for axes in self.roles))
        return shifted._replace(**{role: (axis, *getattr(shifted, role))})

    def arranged(self, build: Builder, order: Sequence[str], flatten: Sequence[str]) -> "Operand":
        """Put the axes in `order` of role, and make those of each role in `flatten` into one."""
        moved = build.transpose(self.value, [a for role in order for a in getattr(self, role)])
        sizes: list[Dim] = []
        axes: dict[str, Any] = {}
        for role in order:
            own = self.sizes(getattr(self, role))
            own = (math.prod(own),) if role in flatten else own
            axes[role] = tuple(range(len(sizes), len(sizes) + len(own)))
            sizes += own
        return Operand(build.reshape(moved, sizes), **axes)

    @property
    def is_in_order(self) -> bool:
        """Whether a dot can read it as it lies: batch first, then each other role in one run."""
        batch, summed, free = ([a for a in own if shape(self.value)[a] != 1] for own in self.roles)
        return sorted([*batch, *summed, *free]) in ([*batch, *summed, *free], batch + free + summed)

    @property
    def storage_order(self) -> tuple[str, ...]:
        summed_first = self.summed and self.free and self.summed[0] < self.free[0]
        return ("batch", "summed", "free") if summed_first else ("batch", "free", "summed")


@dataclass(frozen=True)
class Contraction:
    eqn: JaxprEqn
    operands: tuple[Operand, Operand]

    @staticmethod
    def of(eqn: JaxprEqn) -> "Contraction":
        lhs, rhs = eqn.invars
        numbers = eqn.params["dimension_numbers"]
        if eqn.primitive is lax.conv_general_dilated_p:
            (rows, channels, *_), (filters, depth, *_), _ = numbers
            pair = Operand(lhs, (), (channels,), (rows,)), Operand(rhs, (), (depth,), (filters,))
            return Contraction(eqn, pair)

        (lhs_summed, rhs_summed), (lhs_batch, rhs_batch) = numbers
        left = Operand(lhs, *_roles(len(shape(lhs)), lhs_batch, lhs_summed))
        right = Operand(rhs, *_roles(len(shape(rhs)), rhs_batch, rhs_summed))
        return Contraction(eqn, (left, right))

    @property
    def result(self) -> Var:
        return self.eqn.outvars[0]

    @property
    def is_dot(self) -> bool:
        return self.eqn.primitive is lax.dot_general_p

    @property
    def groups(self) -> tuple[int, int]:
        """A convolution's feature and batch group counts."""
        params = self.eqn.params
        return params.get("feature_group_count", 1), params.get("batch_group_count", 1)

    @property
    def settings(self) -> Hashable:
        """Every parameter that a merged operation must have in common with its members."""
        # The result's type and sharding stand for the first two. A dot's axes can be realigned.
        implied = ["preferred_element_type", "out_sharding"] + ["dimension_numbers"] * self.is_dot
        params = tuple(item for item in self.eqn.params.items() if item[0] not in implied)
        return name_of(self.eqn), params

    @property
    def mergeable(self) -> bool:
        values = [*self.eqn.invars, self.result]
        return all(isinstance(value, Var) and _is_ordinary(aval(value)) for value in values)

    def is_sharded(self, graph: Graph) -> bool:
        return any(any(graph.spec(value) or ()) for value in (*self.eqn.invars, self.result))

    def result_axis(self, side: int, axis: int) -> int:
        """Where a free axis of an operand ends up."""
        if not self.is_dot:
            return self.eqn.params["dimension_numbers"].out_spec[side]
        lhs = self.operands[0]
        return len(lhs.batch) + side * len(lhs.free) + self.operands[side].free.index(axis)

    def window(self, side: int, role: str) -> Shape:
        """A convolution operand's shape, without the axis that has `role`."""
        operand = self.operands[side]
        return with_item(shape(operand.value), getattr(operand, role)[0])

    def giving(self, result: Var) -> "Contraction":
        """This contraction with the sharding of another result, as a pattern for `emit`."""
        return Contraction(self.eqn.replace(outvars=[result]), self.operands)

    @property
    def multiplications(self) -> Dim:
        """The multiplications of a dot. A convolution has more."""
        lhs = self.operands[0]
        return math.prod(shape(self.result)) * math.prod(lhs.sizes(lhs.summed))

    @property
    def has_a_vector(self) -> bool:
        return any(operand.is_vector for operand in self.operands)

    @property
    def is_outer_product(self) -> bool:
        return all(size == 1 for size in self.operands[0].sizes(self.operands[0].summed))

    @property
    def is_symmetric(self) -> bool:
        """Whether the operation treats its two operands alike, so that they can be exchanged."""
        precision = self.eqn.params["precision"]
        alike = precision is None or (isinstance(precision, tuple) and precision[0] == precision[1])
        return self.is_dot and alike

    def emit(
        self, build: Builder, lhs: Operand, rhs: Operand, dtype: Any = None, new_axis: int = 0
    ) -> Atom:
        """The same operation on other operands. The result may have one more axis, `new_axis`."""
        params = dict(self.eqn.params)
        if dtype is not None:
            params["preferred_element_type"] = dtype
        if self.is_dot:
            params["dimension_numbers"] = (lhs.summed, rhs.summed), (lhs.batch, rhs.batch)
            if params["out_sharding"] is not None:
                params["out_sharding"] = self._result_sharding(lhs, rhs, new_axis)
        return build.emit(self.eqn.primitive, lhs.value, rhs.value, **params)

    def _result_sharding(self, lhs: Operand, rhs: Operand, new_axis: int) -> Any:
        """The sharding that was asked for, with any new axis left whole."""
        spec = explicit_spec(self.result)
        rank = len(lhs.batch) + len(lhs.free) + len(rhs.free)
        asked = self.eqn.params["out_sharding"]
        if not any(spec):
            return asked.update(spec=type(asked.spec)(*[None] * rank))
        if rank not in (len(spec), len(spec) + 1):
            raise Refusal("Merging would reshape a result whose sharding was asked for.")
        return named_sharding(
            self.result, inserted(spec, new_axis, ()) if rank > len(spec) else spec
        )


def contractions(graph: Graph) -> list[Contraction]:
    return [op for op in map(Contraction.of, graph.of_kind(CONTRACTIONS)) if op.mergeable]


def swapped_order(batch: int, first: int, second: int) -> tuple[int, ...]:
    """The transposition that exchanges the `first` and `second` free axes of a dot's result."""
    middle = batch + first
    return *range(batch), *range(middle, middle + second), *range(batch, middle)


@functools.cache
def _roles(rank: int, batch: Sequence[int], summed: Sequence[int]) -> tuple[tuple[int, ...], ...]:
    free = (axis for axis in range(rank) if axis not in summed and axis not in batch)
    return tuple(map(int, batch)), tuple(map(int, summed)), tuple(free)


@functools.lru_cache(maxsize=4096)
def _is_ordinary(value: Any) -> bool:
    manual, spec = value.manual_axis_type, value.sharding.spec
    partial_sum = manual.unreduced or manual.reduced or spec.unreduced or spec.reduced
    return not partial_sum and 0 not in value.shape
