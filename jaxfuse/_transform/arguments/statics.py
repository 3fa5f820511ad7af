"""Part a call's arguments into the arrays, which are traced, and all else, which is not."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.core
import numpy as np


def is_array(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind not in "OSUMm"
    return isinstance(leaf, jax.Array | jax.Ref | jax.ShapeDtypeStruct)


def is_traced(leaf: Any) -> bool:
    """A NumPy integer, as from `np.prod(shape)`, stands where a Python one would."""
    return is_array(leaf) and not isinstance(leaf, np.integer | np.bool_)


def is_concrete(leaf: Any) -> bool:
    """Whether it is a JAX array that lies on devices, as a tracer does not."""
    return isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)


def is_hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def with_arrays(
    args: Sequence[Any], kwargs: Mapping[str, Any], arrays: Iterable[Any]
) -> tuple[list[Any], dict[str, Any]]:
    """The same arguments, with `arrays` for the leaves that are traced, in JAX's order."""
    rest = iter(arrays)

    def filled(argument: Any) -> Any:
        leaves, tree = jax.tree.flatten(argument)
        # A hashable argument with no arrays is passed on whole, like a static one of `jit`.
        if not any(map(is_traced, leaves)) and is_hashable(argument):
            return argument
        return tree.unflatten([next(rest) if is_traced(x) else x for x in leaves])

    return list(map(filled, args)), {name: filled(kwargs[name]) for name in sorted(kwargs)}


def only_arrays(argument: Any) -> Any:
    """A tree of the same arrays. JAX's errors name them by their places in it."""
    leaves = jax.tree.leaves(argument)
    arrays = list(filter(is_traced, leaves))
    return argument if arrays and len(arrays) == len(leaves) else arrays
