"""Speed-ups, from times that were taken in rounds."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

# Fewer rounds give no interval.
LEAST_ROUNDS = 3


def speedup(before: Sequence[float], after: Sequence[float]) -> tuple[float, float, float]:
    """The lower quartile, the median and the upper quartile of the ratio in each round."""
    low, middle, high = statistics.quantiles(
        [b / a for b, a in zip(before, after)], method="inclusive"
    )
    return low, middle, high


class Standing(NamedTuple):
    """The median speed-up so far, within its 95% confidence interval (a box plot's notch)."""

    low: float
    middle: float
    high: float


def standing(before: Sequence[float], after: Sequence[float]) -> Standing:
    low, middle, high = speedup(before, after)
    error = 1.57 * (high - low) / len(before) ** 0.5
    return Standing(middle - error, middle, middle + error)
