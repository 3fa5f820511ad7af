"""Carry results that are not arrays out of `jit`."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jaxfuse._transform import contents, statics
from jaxfuse._transform.numbers import Arithmetic


@jax.tree_util.register_static
class Rest:
    """All of a result but its arrays. `jit` keeps it with the trace."""

    def __init__(self, tree: Any, arithmetic: Arithmetic | None) -> None:
        self.tree, self.arithmetic = tree, arithmetic
        self.constants: dict[int, Any] = {}
        # An argument that is returned is named by its index, so that the trace does not hold it.
        self.arguments: dict[int, int] = {}


class Split(tuple[list[Any], Rest]):
    """A result's leaves, with None for those that are not arrays, and the rest of it."""


jax.tree_util.register_pytree_node(Split, lambda x: (tuple(x), None), lambda _, x: Split(x))


def split(result: Any, given: Mapping[int, Any], arithmetic: Arithmetic | None = None) -> Any:
    """`given` has the call's static leaves. A result of arrays alone is left as it is."""
    leaves, tree = statics.flatten(result)
    rest, places = Rest(tree, arithmetic), {id(leaf): index for index, leaf in given.items()}
    for index, leaf in enumerate(leaves):
        if arithmetic is not None and index in arithmetic.outputs:
            leaves[index] = None
        elif not is_traced(leaf):
            leaves[index] = None
            if id(leaf) in places and not isinstance(leaf, int | float | str):
                rest.arguments[index] = places[id(leaf)]
            else:
                rest.constants[index] = leaf
    return Split((leaves, rest)) if any(leaf is None for leaf in leaves) else result


def join(result: Split, given: Sequence[Any], numbers: Sequence[Any]) -> tuple[Any, list[Any]]:
    """The result, and the leaves of it that did not come from the device."""
    leaves, rest = result
    own = rest.constants | {index: given[place] for index, place in rest.arguments.items()}
    if rest.arithmetic is not None:
        own |= rest.arithmetic.run(numbers) or {}
    return rest.tree.unflatten([own.get(i, x) for i, x in enumerate(leaves)]), list(own.values())


def is_traced(leaf: Any) -> bool:
    return statics.is_array(leaf) or statics.is_nnx_state(leaf)


def refuse_tracers(name: str, result: Any, known: Sequence[Any]) -> None:
    """A tracer that `jit` cannot reach would be dead on return. `known` ones are the caller's."""
    allowed = set(map(id, known))
    for path, leaf in jax.tree.leaves_with_path(result, is_leaf=statics.is_nnx_state):
        if not is_traced(leaf) and any(id(x) not in allowed for x in contents.tracers_in([leaf])):
            raise TypeError(
                f"{name} returned a value of type {type(leaf)} at "
                f"result{jax.tree_util.keystr(path)}, which holds a traced array but is not a "
                "valid JAX type. Return a tuple or a dict, or register the class as a pytree."
            )
