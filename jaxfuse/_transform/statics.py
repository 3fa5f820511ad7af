"""Carry leaves that are not arrays through `jit`, as part of a tree's structure."""

import functools
import inspect
import sys
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

# How far into a mutable object we look for a change that calls for a new trace.
DEPTH = 4


def is_array(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind not in "OSUMm"
    return isinstance(leaf, jax.Array | jax.Ref | jax.ShapeDtypeStruct)


def is_nnx_class(kind: type) -> bool:
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and issubclass(kind, (nnx.Variable, nnx.Pytree))


def is_nnx_state(node: Any) -> bool:
    return is_nnx_class(type(node))


@jax.tree_util.register_static
class Static:
    """Equal to another only if a trace made with one is good for both."""

    def __init__(self, value: Any) -> None:
        self.value = value
        if _is_mutable(value):
            self.key: Hashable = _Same(value), _history(_Same(value)).version_now(value)
        else:
            # 1, 1.0 and True are equal, and so are 0.0 and -0.0.
            leaves = jax.tree.leaves(value)
            exact = [(type(x), repr(x) if isinstance(x, float | complex) else 0) for x in leaves]
            self.key = None if isinstance(value, float | complex) else value, *exact

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self.key == other.key


def hide(tree: Any) -> Any:
    def hidden(leaf: Any) -> Any:
        return leaf if is_array(leaf) or is_nnx_state(leaf) else Static(leaf)

    return jax.tree.map(hidden, tree, is_leaf=is_nnx_state)


def hide_argument(value: Any) -> Any:
    """A hashable argument with no arrays is passed on as it is, and not rebuilt from its leaves."""
    if is_size(value):
        return Static(value)
    leaves = jax.tree.leaves(value, is_leaf=is_nnx_state)
    is_static = not any(
        is_array(leaf) or is_nnx_state(leaf) or _is_mutable(leaf) for leaf in leaves
    )
    return Static(value) if leaves and is_static and not _is_mutable(value) else hide(value)


def is_size(argument: Any) -> bool:
    """A NumPy integer, as from `np.prod(shape)`, stands where a Python one would."""
    return isinstance(argument, np.integer | np.bool_)


def reveal(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.value if isinstance(x, Static) else x, tree, is_leaf=_is_opaque)


def hides_any(tree: Any) -> bool:
    return any(isinstance(leaf, Static) for leaf in jax.tree.leaves(tree, is_leaf=_is_opaque))


def accept_changes(tree: Any) -> None:
    """What tracing did to a mutable object, such as counting calls, is no reason to trace again."""
    for leaf in jax.tree.leaves(tree, is_leaf=_is_opaque):
        if isinstance(leaf, Static) and _is_mutable(leaf.value):
            _history(_Same(leaf.value)).contents = _contents(leaf.value, DEPTH)


def _is_opaque(node: Any) -> bool:
    return isinstance(node, Static) or is_nnx_state(node)


class _Same:
    """Compares by identity, and keeps its object alive so that the identity is not reused."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self.value is other.value


@dataclass
class _History:
    contents: Any = None
    version: object = None

    def version_now(self, value: Any) -> object:
        contents = _contents(value, DEPTH)
        if contents != self.contents:
            self.contents, self.version = contents, object()
        return self.version


@functools.lru_cache(maxsize=256)
def _history(_: _Same) -> _History:
    return _History()


def _is_mutable(value: Any) -> bool:
    if inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value):
        return False
    try:
        hash(value)
    except TypeError:
        return True
    return type(value).__hash__ is object.__hash__ and hasattr(value, "__dict__")


def _contents(value: Any, depth: int) -> Any:
    if isinstance(value, int | float | complex | str | bytes | None):
        return type(value), repr(value)
    if depth == 0 or is_array(value):
        return _Same(value)
    if isinstance(value, dict):
        return [(key, _contents(item, depth - 1)) for key, item in value.items()]
    if isinstance(value, list | tuple | set):
        return [_contents(item, depth - 1) for item in value]
    if _is_mutable(value):
        slots = {name: getattr(value, name, None) for name in getattr(value, "__slots__", ())}
        return _Same(value), _contents(getattr(value, "__dict__", slots), depth)
    return _Same(value)
