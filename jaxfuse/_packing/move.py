"""Pack and unpack real arrays, bit for bit, keeping them on their devices."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxfuse._base.jitted import jit
from jaxfuse._base.scopes import UNPACKING_SCOPE
from jaxfuse._packing.layout import Pack


def join(pack: Pack, leaves: Sequence[Any]) -> list[Any]:
    if pack.is_unchanged:
        return [_on_device(leaves[0])]
    if _any_traced(leaves):
        return pack.join(jnp, leaves)
    if all(isinstance(leaf, np.ndarray) for leaf in leaves):
        return [_on_device(np.ascontiguousarray(array)) for array in pack.join(np, leaves)]
    return jax.block_until_ready(_joiner(pack, leaves)(leaves))


def check(pack: Pack, leaves: Sequence[Any]) -> None:
    """Raise what `join` would raise for where the leaves are."""
    if (
        pack.is_unchanged
        or _any_traced(leaves)
        or not any(isinstance(x, jax.Array) for x in leaves)
    ):
        return
    try:
        _joiner(pack, leaves).lower(leaves)
    except ValueError as error:
        paths = ", ".join(repr(part.leaf.path) for part in pack.parts)
        raise ValueError(
            f"{paths} cannot be packed together. Put them on the same devices with "
            f"jax.device_put, as they were for prepack. Nothing has been deleted. JAX says: {error}"
        ) from error


def _joiner(pack: Pack, leaves: Sequence[Any]) -> Any:
    placement = _named_sharding(leaves[0])
    if placement is not None:
        placement = placement.update(spec=jax.P(*pack.packed_spec(_entries(leaves[0]), None)))
    return _compiled(_join_bits, pack.anonymous(), placement)


def cut(pack: Pack, stored: list[Any]) -> list[Any]:
    if pack.is_unchanged:
        return stored
    if _any_traced(stored):
        with jax.named_scope(UNPACKING_SCOPE):
            return pack.cut(jnp, stored)
    if all(isinstance(array, np.ndarray) for array in stored):
        return [np.array(leaf, order="C") for leaf in pack.cut(np, stored)]
    whole = _named_sharding(stored[0])
    specs = pack.leaf_specs(_entries(stored[0])) if whole else []
    placements = tuple(whole.update(spec=jax.P(*spec)) for spec in specs) if whole else None
    return list(_compiled(_cut_bits, pack.anonymous(), placements)(stored))


@functools.lru_cache(maxsize=256)
def _compiled(move: Any, pack: Pack, placement: Any) -> Any:
    return jit(functools.partial(move, pack), out_shardings=placement)


def _join_bits(pack: Pack, leaves: Sequence[jax.Array]) -> list[jax.Array]:
    stored = pack.join(jnp, list(map(_bits, leaves)))
    return [lax.bitcast_convert_type(x, leaves[0].dtype) for x in stored]


def _cut_bits(pack: Pack, stored: Sequence[jax.Array]) -> tuple[jax.Array, ...]:
    leaves = pack.cut(jnp, list(map(_bits, stored)))
    return tuple(lax.bitcast_convert_type(x, stored[0].dtype) for x in leaves)


def _bits(array: jax.Array) -> jax.Array:
    """XLA may move narrow floats by way of float32, which would change a NaN's bits."""
    narrow = jnp.issubdtype(array.dtype, jnp.floating) and jnp.finfo(array.dtype).bits in (8, 16)
    return lax.bitcast_convert_type(array, f"uint{8 * array.dtype.itemsize}") if narrow else array


def _on_device(array: Any) -> Any:
    """A 64-bit NumPy array stays one, if JAX would round it."""
    is_numpy = isinstance(array, np.ndarray | np.generic)
    keeps_type = is_numpy and jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype
    return jnp.asarray(array) if keeps_type else array


def _any_traced(arrays: Sequence[Any]) -> bool:
    return any(isinstance(array, jax.core.Tracer) for array in arrays)


def _named_sharding(array: Any) -> jax.NamedSharding | None:
    sharding = getattr(array, "sharding", None)
    return sharding if isinstance(sharding, jax.NamedSharding) else None


def _entries(array: Any) -> tuple[Any, ...]:
    return (*array.sharding.spec, *[None] * array.ndim)[: array.ndim]
