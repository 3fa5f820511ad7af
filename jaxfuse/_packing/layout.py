"""Which leaves make up each packed array, and the moves between the two forms."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np
from jax import lax
from jaxfuse._base.sequences import inserted, with_item


@dataclass(frozen=True)
class Leaf:
    path: str
    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True)
class Part:
    leaf: Leaf
    # The leaf's axes, in the order in which they are stored.
    order: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.leaf.shape[axis] for axis in self.order)

    @property
    def is_transposed(self) -> bool:
        return list(self.order) != sorted(self.order)


@dataclass(frozen=True)
class Pack:
    """One packed array, or its layers. `xp` is `numpy` or `jax.numpy`."""

    name: str
    parts: tuple[Part, ...]
    reason: str
    axis: int = 0
    # Whether `axis` is a new one.
    stacked: bool = False
    # Each of this many devices holds its share of every part, side by side.
    shards: int = 1
    # Whether each index of the first axis, a layer, is stored as an array of its own.
    unstacked: bool = False

    @staticmethod
    def of(leaf: Leaf, reason: str) -> "Pack":
        """One leaf, as it is."""
        return Pack(leaf.path, (Part(leaf, tuple(range(len(leaf.shape)))),), reason)

    @property
    def is_unchanged(self) -> bool:
        return len(self.parts) == 1 and not self.parts[0].is_transposed and not self.unstacked

    @property
    def shape(self) -> tuple[int, ...]:
        first = self.parts[0].shape
        if len(self.parts) == 1:
            return first
        if self.stacked:
            return inserted(first, self.axis, len(self.parts))
        return with_item(first, self.axis, sum(part.shape[self.axis] for part in self.parts))

    @property
    def stored(self) -> list[Leaf]:
        """This array's entries in the packed tree."""
        whole = replace(self.parts[0].leaf, path=self.name, shape=self.shape)
        if not self.unstacked:
            return [whole]
        return [Leaf(f"{self.name}.{i}", self.shape[1:], whole.dtype) for i in range(self.shape[0])]

    def join(self, xp: Any, leaves: Sequence[Any]) -> list[Any]:
        """An array for each of `stored`."""
        whole = self._joined(xp, leaves)
        return list(whole) if self.unstacked else [whole]

    def _joined(self, xp: Any, leaves: Sequence[Any]) -> Any:
        arrays = [xp.transpose(leaf, part.order) for leaf, part in zip(leaves, self.parts)]
        if len(arrays) == 1:
            return arrays[0]
        if self.stacked:
            return xp.stack(arrays, self.axis)
        joined = xp.concatenate([self._by_shard(array) for array in arrays], self._inner_axis)
        return joined.reshape(self.shape)

    def cut(self, xp: Any, stored: Sequence[Any]) -> list[Any]:
        packed = (np if xp is np else lax).stack(stored) if self.unstacked else stored[0]
        if len(self.parts) == 1:
            arrays = [packed]
        elif self.stacked:
            arrays = (
                xp.moveaxis(packed, self.axis, 0)
                if xp is np
                else xp.unstack(packed, axis=self.axis)
            )
        else:
            ends = accumulate(part.shape[self.axis] // self.shards for part in self.parts[:-1])
            pieces = xp.split(self._by_shard(packed), list(ends), self._inner_axis)
            arrays = [piece.reshape(part.shape) for piece, part in zip(pieces, self.parts)]
        return [
            xp.transpose(array, tuple(np.argsort(part.order).tolist()))
            if part.is_transposed
            else array
            for array, part in zip(arrays, self.parts)
        ]

    def packed_spec(self, spec: Sequence[Any] | None, whole: Any) -> Any:
        """The stored arrays' sharding, from the first leaf's. A new axis gets `whole`."""
        if spec is None:
            return None
        moved = tuple(spec[axis] for axis in self.parts[0].order)
        return (inserted(moved, self.axis, whole) if self.stacked else moved)[self.unstacked :]

    def leaf_specs(self, spec: Sequence[Any]) -> list[list[Any]]:
        spec = (None, *spec) if self.unstacked else spec
        own = with_item(spec, self.axis) if self.stacked else spec
        return [[own[axis] for axis in np.argsort(part.order).tolist()] for part in self.parts]

    def anonymous(self) -> "Pack":
        """Without names, so that repeated layers are equal."""
        parts = tuple(Part(replace(part.leaf, path=""), part.order) for part in self.parts)
        return replace(self, name="", parts=parts, reason="")

    @property
    def _inner_axis(self) -> int:
        return self.axis + (self.shards > 1)

    def _by_shard(self, array: Any) -> Any:
        if self.shards == 1:
            return array
        local = array.shape[self.axis] // self.shards
        return array.reshape(with_item(array.shape, self.axis, self.shards, local))

    def can_join(self) -> bool:
        """Whether the parts fit together."""
        parts = self.parts
        if not parts or any(sorted(p.order) != list(range(len(p.leaf.shape))) for p in parts):
            return False
        if self.unstacked and not all(part.shape and part.shape[0] for part in parts):
            return False
        if len(parts) == 1:
            return True
        if len({(p.leaf.dtype, len(p.order)) for p in parts}) > 1 or self.shards < 1:
            return False
        if not 0 <= self.axis < len(parts[0].order) + self.stacked:
            return False
        if self.stacked:
            return len({part.shape for part in parts}) == 1
        even = all(part.shape[self.axis] % self.shards == 0 for part in parts)
        return even and len({with_item(part.shape, self.axis) for part in parts}) == 1
