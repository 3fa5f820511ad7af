"""Add rows into bins, as accurately as the product with a one-hot matrix does.

A scatter adds one row after another, so a bin of many rows loses digits. A dot first adds runs of a
few hundred. So here a crowded bin is spread over several partial sums, which are then added to it.
"""

import jax
import jax.numpy as jnp
import numpy as np

# A partial sum takes about this many rows.
RUN = 128
# Multiples of the golden ratio spread evenly, whatever rhythm a bin's rows have.
_GOLDEN = np.uint32(0x9E3779B9)


def added_up(rows: jax.Array, ids: jax.Array, *, count: int) -> jax.Array:
    """`ids` has the leading axes of `rows`. An id of `count` belongs to no bin."""
    sums = jnp.zeros((count, *rows.shape[ids.ndim :]), rows.dtype)
    if ids.size <= 2 * RUN:
        return _add(sums, ids, rows)
    # Each row's bin has `parts` partial sums, or none if it is not crowded. They end at `ends`.
    parts = _add(jnp.zeros(count + 1, np.uint32), ids, np.uint32(1)).at[count].set(0) // RUN
    own, ends = (x.at[ids].get(mode="promise_in_bounds") for x in (parts, jnp.cumsum(parts)))
    turns = (jnp.arange(ids.size, dtype=np.uint32).reshape(ids.shape) * _GOLDEN) >> 8
    most = ids.size // RUN
    places = jnp.where(own > 0, ends - 1 - turns % jnp.maximum(own, 1), most)
    partial = _add(jnp.zeros((most, *sums.shape[1:]), rows.dtype), places, rows)
    owners = jnp.full(most, count, ids.dtype).at[places].set(ids, mode="drop")
    return _add(_add(sums, jnp.where(own > 0, count, ids), rows), owners, partial)


def _add(sums: jax.Array, places: jax.Array, rows: jax.typing.ArrayLike) -> jax.Array:
    return sums.at[places].add(rows, mode="drop", wrap_negative_indices=False)
