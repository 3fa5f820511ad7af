"""Arrays whose axes have names, for forms that must not depend on the order of axes."""

import math
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
from jax import lax
from jaxfuse._base.sequences import with_item

Name = Hashable


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Named:
    array: jax.Array
    names: tuple[Name, ...] = field(metadata={"static": True})

    def axis(self, name: Name) -> int:
        return self.names.index(name)

    def size(self, *names: Name) -> int:
        return math.prod(self.array.shape[self.axis(name)] for name in names)

    @property
    def innermost(self) -> Name:
        return next((name for name in reversed(self.names) if self.size(name) > 1), None)

    def holding(self, array: jax.Array) -> "Named":
        return Named(array, self.names)

    def renamed(self, old: Name, new: Name) -> "Named":
        return Named(self.array, with_item(self.names, self.axis(old), new))

    def in_order(self, names: Iterable[Name]) -> "Named":
        names = tuple(names)
        if self.lies_as(*([name] for name in names)):
            return Named(self.array.reshape(list(map(self.size, names))), names)
        return Named(lax.transpose(self.array, list(map(self.axis, names))), names)

    def split(self, name: Name, outer: Name, count: int) -> "Named":
        """`name` becomes `count` runs, along a new axis before it."""
        axis, sizes = self.axis(name), self.array.shape
        sizes = *sizes[:axis], count, sizes[axis] // count, *sizes[axis + 1 :]
        return Named(self.array.reshape(sizes), (*self.names[:axis], outer, *self.names[axis:]))

    def joined(self, outer: Name, name: Name) -> "Named":
        """The inverse of `split`."""
        names = tuple(each for each in self.names if each != outer)
        return Named(self.merged(*([outer, n] if n == name else [n] for n in names)), names)

    def merged(self, *runs: Sequence[Name]) -> jax.Array:
        """The array with one axis for each run of names."""
        moved = self.in_order(name for run in runs for name in run)
        return moved.array.reshape([self.size(*run) for run in runs])

    def spread(self, names: Sequence[Name], sizes: Sequence[int]) -> "Named":
        """Repeated along those of `names` that it lacks."""
        own = self.in_order(name for name in names if name in self.names)
        places = [names.index(name) for name in own.names]
        return Named(lax.broadcast_in_dim(own.array, sizes, places), tuple(names))

    def padded(self, name: Name, low: int, high: int, holes: int = 0) -> "Named":
        return self.padded_along({name: (low, high, holes)})

    def padded_along(self, edges: Mapping[Name, tuple[int, int, int]]) -> "Named":
        """Add zeros before, after and between the entries. A negative count crops."""
        for name, (low, high, holes) in edges.items():
            if not holes and min(low, high) < 0 < self.size(name) + min(low, 0) + min(high, 0):
                kept = self.taken(name, range(max(-low, 0), self.size(name) + min(high, 0)))
                return kept.padded_along({**edges, name: (max(low, 0), max(high, 0), 0)})
        if not any(map(any, edges.values())):
            return self
        config = [edges.get(name, (0, 0, 0)) for name in self.names]
        return self.holding(lax.pad(self.array, self.array.dtype.type(0), config))

    def taken(self, name: Name, places: range) -> "Named":
        if places.step < 0 and len(places) > 1:
            forward = self.taken(name, places[::-1])
            return self.holding(lax.rev(forward.array, [self.axis(name)]))
        if len(places) == self.size(name):
            return self
        step = places.step if len(places) > 1 else 1
        bounds = places[0], places[-1] + 1, step
        return self.holding(lax.slice_in_dim(self.array, *bounds, self.axis(name)))

    def lies_as(self, *runs: Collection[Name]) -> bool:
        """Whether `merged(*runs)` would need no copy, given the right order within each run."""
        long = (name for name in self.names if self.size(name) > 1)
        places = [next(i for i, run in enumerate(runs) if name in run) for name in long]
        return places == sorted(places)


def contracted(left: Named, right: Named, kept: Collection[Name] = (), dtype: Any = None) -> Named:
    """One dot of matrices, summed over the names that both have, but for those `kept`."""
    larger = max(left, right, key=lambda x: x.array.size)
    shared = [name for name in larger.names if name in left.names and name in right.names]
    batch, summed = ([name for name in shared if (name in kept) == way] for way in (True, False))
    rows, columns = ([name for name in x.names if name not in shared] for x in (left, right))
    lead = [[name] for name in batch]

    def matrix(x: Named, free: Sequence[Name]) -> tuple[jax.Array, int]:
        """A copy is far cheaper if the last axis stays last."""
        is_summed_last = x.innermost in summed or (x is left and x.innermost not in free)
        runs = (free, summed) if is_summed_last else (summed, free)
        return x.merged(*lead, *runs), len(lead) + (runs[1] is summed)

    (a, a_summed), (b, b_summed) = matrix(left, rows), matrix(right, columns)
    numbers: Any = ([a_summed], [b_summed]), (range(len(lead)),) * 2
    product = lax.dot_general(a, b, numbers, preferred_element_type=dtype)
    sizes = [*map(left.size, batch + rows), *map(right.size, columns)]
    return Named(product.reshape(sizes), (*batch, *rows, *columns))
