"""A parameter tree's structure, and checks that another tree has it too."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.core
import numpy as np
from jaxfuse._packing.layout import Leaf
from jaxfuse._transform.arguments.readable_values import key_of
from jaxfuse._transform.arguments.statics import is_array

_ADVICE = "Pass the tree that the plan was made for, or make a new plan with jaxfuse.prepack."


@dataclass(frozen=True)
class Tree:
    structure: Any
    paths: tuple[str, ...]
    leaves: tuple[Leaf, ...]
    # The leaves that are not arrays, by path. They stay with the plan.
    others: Mapping[str, Any]

    def arrays_of(self, params: Any) -> dict[str, Any]:
        named, structure = _named_leaves(params)
        for path, value in self.others.items():
            given = named.pop(path, None)
            if not _is_same(given, value):
                raise ValueError(
                    f"params has {given!r} at {path!r}, but the plan was made with {value!r}."
                )
        check_leaves("params", named, self.leaves)
        _check_settings(structure, self.structure)
        return named

    def build(self, arrays: Mapping[str, Any]) -> Any:
        return self.structure.unflatten(
            [arrays[p] if p in arrays else self.others[p] for p in self.paths]
        )


def describe(params: Any) -> Tree:
    named, structure = _named_leaves(params)
    leaves = tuple(
        Leaf(path, tuple(x.shape), str(x.dtype)) for path, x in named.items() if is_array(x)
    )
    return Tree(
        structure, tuple(named), leaves, {p: x for p, x in named.items() if not is_array(x)}
    )


def refuse_variables(tree: Tree) -> None:
    """Keras keeps its arrays in objects that are no pytrees, where nothing could be packed."""
    for path, value in tree.others.items():
        if any(hasattr(type(value), name) for name in ("assign", "stateless_call")):
            raise TypeError(
                f"params has a {type(value).__name__} at {path!r}, which is no array and cannot be "
                "packed. For Keras, pass [v.value for v in model.trainable_variables], and call "
                "model.stateless_call with them."
            )


def check_leaves(
    what: str, given: Mapping[str, Any], expected: Sequence[Leaf], advice: str = _ADVICE
) -> None:
    for leaf in expected:
        if leaf.path not in given:
            raise ValueError(f"{what} has no leaf {leaf.path!r}. {advice}")
        array = given[leaf.path]
        if not is_array(array):
            raise ValueError(f"{what} has {array!r} at {leaf.path!r}, not an array. {advice}")
        if tuple(array.shape) != leaf.shape or not _same_type(array, leaf.dtype):
            found, wanted = f"{array.dtype}{list(array.shape)}", f"{leaf.dtype}{list(leaf.shape)}"
            raise ValueError(
                f"{what} has {found} at {leaf.path!r}, where the plan has {wanted}. {advice}"
            )
        if not isinstance(array, jax.core.Tracer) and getattr(array, "is_deleted", bool)():
            raise ValueError(
                f"{what} has a deleted array at {leaf.path!r}. Was it packed with release=True?"
            )
    known = {leaf.path for leaf in expected}
    for path in given:
        if path not in known:
            raise ValueError(f"{what} has the extra leaf {path!r}. {advice}")


def _check_settings(given: Any, planned: Any) -> None:
    """A module's static fields, such as whether it drops out, stay with the plan."""
    pending = [(given, planned)]
    while pending:
        a, b = pending.pop()
        nodes = a.node_data(), b.node_data()
        if None in nodes or nodes[0][0].__qualname__ != nodes[1][0].__qualname__:
            continue
        settings = (map(_setting, jax.tree.leaves(x, lambda x: x is None)) for _, x in nodes)
        for own, other in zip(*settings) if not issubclass(nodes[0][0], Mapping) else ():
            if own != other:
                raise ValueError(
                    f"A {nodes[0][0].__name__} in params has the setting {own}, but the plan was "
                    f"made with {other}. {_ADVICE}"
                )
        pending += zip(a.children(), b.children())


def _setting(value: Any) -> str:
    """Equal in two modules that one piece of code has made, whose functions may be new ones."""
    if value is None or isinstance(value, int | float | str | enum.Enum | np.dtype):
        return repr(value)
    return str(getattr(value, "__name__", type(value).__name__))


def _is_same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    key = key_of(a)
    return bool(np.all(a == b)) if key is None else key == key_of(b)


def _same_type(array: Any, dtype: str) -> bool:
    """JAX narrows a 64-bit NumPy array on its way in."""
    is_wide = dtype in ("float64", "int64", "uint64", "complex128")
    return str(array.dtype) == dtype or (
        is_wide and array.dtype == jax.dtypes.canonicalize_dtype(np.dtype(dtype))
    )


def _named_leaves(params: Any) -> tuple[dict[str, Any], Any]:
    pairs, structure = jax.tree.flatten_with_path(params)
    named: dict[str, Any] = {}
    for keys, leaf in pairs:
        path = jax.tree_util.keystr(keys, simple=True, separator=".") or "params"
        # A key with a dot in it may look like two keys.
        while path in named:
            path += "'"
        named[path] = leaf
    return named, structure
