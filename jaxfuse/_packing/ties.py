"""Find arrays that stand in several leaves, and the packs that would copy them."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.core
from jaxfuse._packing.layout import Pack

REASON = "It is the same array as another leaf, and is stored only once."


def identities(arrays: Mapping[str, Any]) -> dict[str, int]:
    """Equal for paths that hold one array. One shape or tracer may stand for many arrays."""
    stand_ins = jax.ShapeDtypeStruct | jax.core.Tracer
    return {
        path: -index if isinstance(array, stand_ins) else id(array)
        for index, (path, array) in enumerate(arrays.items())
    }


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
