"""The indices of a formula while it is read. A reshape may split one, and an identity join two."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass


@dataclass(eq=False)
class Index:
    size: int
    # Whether it is an index of the result, and so is not summed over.
    is_kept: bool = False
    # What it has turned out to be, outermost first.
    parts: tuple["Index", ...] = ()


# For each axis of an array, the indices that run along it. An axis of size 1 has none.
Axes = Sequence[Sequence[Index]]


def fresh(size: int, is_kept: bool = False) -> list[Index]:
    return [Index(size, is_kept)] * (size > 1)


def resolved(indices: Iterable[Index]) -> list[Index]:
    return [x for index in indices for x in (resolved(index.parts) if index.parts else [index])]


def flat(axes: Axes) -> list[Index]:
    return resolved(index for axis in axes for index in axis)


def extent(indices: Iterable[Index]) -> int:
    """How many entries these indices span. One that is repeated counts once."""
    return math.prod(index.size for index in set(resolved(indices)))


def regrouped(indices: Iterable[Index], sizes: Iterable[int]) -> list[list[Index]] | None:
    """The indices as axes of these sizes, or None if an axis would end inside an index's step."""
    pending, axes = list(indices), []
    for size in sizes:
        axes.append([])
        while size > 1:
            first, *pending = resolved(pending)
            if first.size % size == 0 and first.size > size:
                first.parts = Index(size, first.is_kept), Index(first.size // size, first.is_kept)
                pending.insert(0, first)
            elif size % first.size:
                return None
            else:
                axes[-1].append(first)
                size //= first.size
    return axes


def equate(one: Sequence[Index], other: Sequence[Index]) -> bool:
    """Make two axes of one length run together, if one of them is only summed over."""
    if extent(one) != extent(other):
        return False
    if any(index.is_kept for index in resolved(one)):
        one, other = other, one
    one, other = resolved(one), resolved(other)
    if any(index.is_kept for index in one) or len({*one, *other}) < len(one) + len(other):
        return False
    if (axes := regrouped(other, [index.size for index in one])) is None:
        return False
    for index, axis in zip(one, axes):
        index.parts = tuple(axis)
    return True
