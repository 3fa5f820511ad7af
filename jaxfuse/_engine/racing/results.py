"""Whether two programs in a race have computed the same thing.

This catches a wrong program, not a loss of digits: inputs are made up, and a loop may amplify
rounding.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jaxfuse._base import compat
from jaxfuse._base.compat import Jaxpr, aval

MOST_ENTRIES = 2**16
# Of a result's largest entry. One that is itself this small beside the others may be all rounding.
TOLERANCE = 0.05
# A few entries may fall on the other side of a threshold.
OUTLIERS = 0.01


def samples(results: Sequence[jax.Array]) -> list[np.ndarray]:
    """On the host, so that the device is free for the next program."""

    def sample(x: Any) -> np.ndarray:
        is_whole = getattr(x, "is_fully_addressable", True)
        whole = x if is_whole else multihost_utils.process_allgather(x, tiled=True)
        # A step that shares no factor with the size meets every row and column.
        steps = itertools.count(max(1, math.ceil(x.size / MOST_ENTRIES)))
        step = next(n for n in steps if math.gcd(n, x.size) == 1)
        return np.asarray(whole).ravel()[::step].copy()

    arrays = (x for x in results if isinstance(x, jax.Array | np.ndarray | np.generic))
    plain = (jax.random.key_data(x) if _is_key(x) else x for x in arrays)
    return [sample(x) for x in plain if jnp.issubdtype(x.dtype, jnp.number) or x.dtype == bool]


def agree(expected: Sequence[np.ndarray], found: Sequence[np.ndarray], source: Jaxpr) -> bool:
    """Integers count only in a program without floats, whose rounding may move an `argmax`."""
    if not compat.contains(source, lambda eqn: any(_is_float(aval(x)) for x in eqn.outvars)):
        return all(map(np.array_equal, expected, found))
    pairs = [
        (a.astype(complex), b.astype(complex)) for a, b in zip(expected, found) if _is_float(a)
    ]
    pairs = [(a[np.isfinite(a)], b[np.isfinite(a)]) for a, b in pairs]
    sizes = [np.abs(a).max(initial=0) for a, _ in pairs]
    least = TOLERANCE * max(sizes, default=0)
    with np.errstate(all="ignore"):
        far = (~(np.abs(a - b) <= TOLERANCE * max(n, least)) for (a, b), n in zip(pairs, sizes))
        return all(own.sum() <= OUTLIERS * own.size for own in far)


def _is_key(value: Any) -> bool:
    return jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def _is_float(value: Any) -> bool:
    return hasattr(value, "dtype") and jnp.issubdtype(value.dtype, jnp.inexact)
