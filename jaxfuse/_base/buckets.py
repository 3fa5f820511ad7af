"""Size ranges: making them, checking them, and finding the one that a size is in."""

import itertools
import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Range = tuple[int, int | None]
Buckets = Mapping[str, Mapping[int, Sequence[Range]]]
MOST_COMBINATIONS = 1024


@dataclass(frozen=True)
class BucketedAxis:
    argument: str
    axis: int
    ranges: tuple[Range, ...]

    def range_of(self, size: int) -> Range | None:
        inside = (r for r in self.ranges if r[0] <= size and (r[1] is None or size < r[1]))
        return next(inside, None)


def uniform_buckets(low: int, high: int, step: int) -> list[Range]:
    """Ranges from `low` that end at each multiple of `step` up to `high`, then one with no end.

    >>> uniform_buckets(1, 48, step=16)
    [(1, 16), (16, 32), (32, 48), (48, None)]
    """
    if not _is_int(step) or step < 1:
        raise ValueError(f"step must be a positive integer, not {step!r}.")
    return _ranges(low, high, lambda edge: (edge // step + 1) * step)


def exp_buckets(low: int, high: int, base: float = 2) -> list[Range]:
    """Ranges from `low` that each grow by `base` up to `high`, then one with no end.

    >>> exp_buckets(1, 8)
    [(1, 2), (2, 4), (4, 8), (8, None)]
    """
    if not isinstance(base, numbers.Real) or not 1 < float(base) < math.inf:
        raise ValueError(f"base must be a number above 1, not {base!r}.")
    return _ranges(low, high, lambda edge: max(edge + 1, int(edge * base)))


def _ranges(low: int, high: int, after: Callable[[int], int]) -> list[Range]:
    if not (_is_int(low) and _is_int(high) and 0 <= low < high):
        raise ValueError(f"low and high must be integers with 0 <= low < high, not {low, high}.")
    edges = [int(low)]
    while edges[-1] < high:
        edges.append(int(min(after(edges[-1]), high)))
        if len(edges) > MOST_COMBINATIONS:
            raise ValueError(f"This makes over {MOST_COMBINATIONS} ranges. Use larger ranges.")
    return list(zip(edges, [*edges[1:], None]))


def parse_buckets(buckets: Any) -> tuple[BucketedAxis, ...]:
    if buckets is None:
        return ()
    if not isinstance(buckets, Mapping) or not all(
        isinstance(name, str) and isinstance(axes, Mapping) and all(map(_is_int, axes))
        for name, axes in buckets.items()
    ):
        raise TypeError(
            f"buckets must be {{argument name: {{axis: [(low, high), ...]}}}}, not {buckets!r}."
        )
    parsed = tuple(
        BucketedAxis(name, int(axis), _parse_ranges(f"buckets[{name!r}][{axis}]", ranges))
        for name, axes in buckets.items()
        for axis, ranges in axes.items()
    )
    if math.prod(len(axis.ranges) for axis in parsed) > MOST_COMBINATIONS:
        counts = " x ".join(f"{len(a.ranges)} ({a.argument}, axis {a.axis})" for a in parsed)
        raise ValueError(
            f"buckets has {counts} combinations of ranges; the limit is {MOST_COMBINATIONS} "
            "(1,024). Use fewer ranges, as exp_buckets gives."
        )
    return parsed


def _parse_ranges(where: str, given: Any) -> tuple[Range, ...]:
    ranges: list[Range] = []
    # One more than the limit is enough to refuse, however long the iterable is.
    pairs = (
        itertools.islice(given, MOST_COMBINATIONS + 1) if isinstance(given, Iterable) else [given]
    )
    for pair in pairs:
        low, high = pair if isinstance(pair, tuple | list) and len(pair) == 2 else (None, None)
        if low is None or not _is_int(low) or not (high is None or _is_int(high)):
            raise TypeError(f"{where} must list (low, high) pairs of integers, but has {pair!r}.")
        if low < 0 or (high is not None and high <= low):
            raise ValueError(f"{where} has the empty range {pair}: it needs 0 <= low < high.")
        ranges.append((int(low), None if high is None else int(high)))
    if not ranges:
        raise ValueError(f"{where} is empty. List at least one (low, high) range.")
    ranges.sort(key=lambda pair: pair[0])
    for first, second in itertools.pairwise(ranges):
        if first[1] is None or first[1] > second[0]:
            raise ValueError(
                f"{where} has the overlapping ranges {first} and {second}. "
                "Start each range where the last one ends, or later."
            )
    return tuple(ranges)


def _is_int(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)
