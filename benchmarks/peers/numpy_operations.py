"""The suite "operations" as a NumPy user would write it, with the same results."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.workloads import Workload


def top_k(x: np.ndarray, kept: int) -> tuple[np.ndarray, np.ndarray]:
    places = np.argpartition(-x, kept)[:, :kept]
    values = np.take_along_axis(x, places, 1)
    order = np.argsort(-values)
    return np.take_along_axis(values, order, 1), np.take_along_axis(places, order, 1)


def triangles(x: np.ndarray, size: int = 64) -> np.ndarray:
    filled = np.zeros((len(x), size, size), x.dtype)
    filled[:, *np.tril_indices(size)] = x
    return filled


def unique(x: np.ndarray, limit: int = 5000) -> np.ndarray:
    values = np.unique(x)
    return np.pad(values, (0, limit - len(values)), constant_values=-1)


OPERATIONS: dict[str, Callable[..., Any]] = {
    "float_sort": np.sort,
    "float_argsort": partial(np.argsort, kind="stable"),
    "cell_order": lambda ids, x: x[np.argsort(ids, kind="stable")],
    "median": np.median,
    "median_filter": lambda x: np.median(sliding_window_view(x, (3, 3)), (2, 3)),
    "nearest": lambda x: top_k(-x, 10)[1],
    "unique": unique,
    "argmax": partial(np.argmax, axis=1),
    "running_logsumexp": partial(np.logaddexp.accumulate, axis=1),
    "running_max": partial(np.maximum.accumulate, axis=1),
    "periodic": lambda x, side: (x + side / 2) % side - side / 2,
    "half_power": lambda x: x**-1.5,
    "triangles": triangles,
    "long_filter": np.correlate,
    "top_of_blocks": partial(top_k, kept=8),
    "flattened_features": lambda bias, x: np.maximum(x + bias, 0).reshape(len(x), -1),
}


def prepare(workload: str, work: Workload) -> Callable[[], Any] | None:
    fn = OPERATIONS.get(workload)
    return fn and partial(fn, *map(np.asarray, work.args))
