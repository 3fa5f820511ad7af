"""Find arrays that stand in several leaves, and the packs that would copy them."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.core
from jaxfuse._packing.layout import Pack
from jaxfuse._transform.arguments.statics import is_concrete

REASON = "It is the same array as another leaf, and is stored only once."


def identities(arrays: Mapping[str, Any]) -> dict[str, int]:
    """Equal for paths that hold one array. One shape or tracer may stand for many arrays."""
    numbers: dict[Hashable, int] = {}

    def number(path: str, array: Any) -> int:
        if isinstance(array, jax.ShapeDtypeStruct | jax.core.Tracer):
            return numbers.setdefault(path, len(numbers))
        own = buffers(array)
        return numbers.setdefault((own, array.aval) if own else id(array), len(numbers))

    return {path: number(path, array) for path, array in arrays.items()}


def buffers(array: Any) -> tuple[Hashable, ...]:
    """Where a JAX array lies. `device_put` makes two arrays of one, in the same place."""
    if not is_concrete(array):
        return ()
    shards = array.addressable_shards if array.size and not array.is_deleted() else ()
    return tuple((shard.device, shard.data.unsafe_buffer_pointer()) for shard in shards)


def contents(pack: Pack, identity: Mapping[str, int]) -> Hashable:
    """Equal for packs that one array can serve, as those of layers that share their weights."""
    return pack.anonymous(), tuple(identity[part.leaf.path] for part in pack.parts)


def copied(packs: Sequence[Pack], identity: Mapping[str, int]) -> set[str]:
    """The paths of the arrays that these packs would hold more than once."""
    numbers: dict[Hashable, int] = {}
    places = defaultdict(set)
    for pack in packs:
        number = numbers.setdefault(contents(pack, identity), len(numbers))
        for index, part in enumerate(pack.parts):
            places[identity[part.leaf.path]].add((number, index))
    return {path for path, array in identity.items() if len(places[array]) > 1}


def copies(pack: Pack, paths: set[str]) -> bool:
    return not pack.is_unchanged and any(part.leaf.path in paths for part in pack.parts)
