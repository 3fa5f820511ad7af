"""Carry leaves that are not arrays around `jit`, so that its caches never hold them.

The rule: a trace is good for as long as all that can be reached from those leaves is as that
tracing left it.
"""

import sys
import types
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jaxfuse._transform.contents import JAX_ARRAY_TYPES, Snapshot, is_hashable
from jaxfuse._transform.weak_cache import WeakCache


def is_array(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind not in "OSUMm"
    return isinstance(leaf, jax.Array | jax.Ref | jax.ShapeDtypeStruct)


def is_size(leaf: Any) -> bool:
    """A NumPy integer, as from `np.prod(shape)`, stands where a Python one would."""
    return isinstance(leaf, np.integer | np.bool_)


def is_nnx_state(node: Any) -> bool:
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(node, (nnx.Variable, nnx.Pytree))


def flatten(tree: Any) -> tuple[list[Any], Any]:
    """Flax NNX state stays whole, since a copy would lose its updates."""
    nnx = sys.modules.get("flax.nnx")
    if nnx is None:
        return jax.tree.flatten(tree)
    kinds = nnx.Variable, nnx.Pytree
    return jax.tree.flatten(tree, lambda x: type(x) not in JAX_ARRAY_TYPES and isinstance(x, kinds))


class Static:
    """Equal to another only if a trace made with one is good for both."""

    def __init__(self, value: Any) -> None:
        self.value, self._snapshot = value, Snapshot(value)

    def __hash__(self) -> int:
        return hash(self._snapshot.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self._snapshot.key == other._snapshot.key


@jax.tree_util.register_static
@dataclass(frozen=True)
class Hole:
    """Stands for the call's leaf at `index`."""

    index: int


class Call:
    """One call's arguments, and which of their leaves are static."""

    def __init__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.args, self.kwargs = tuple(args), dict(kwargs)
        self.leaves, self.tree = flatten((self.args, self.kwargs))
        self.has_state = False
        self.static: list[int] = []
        # NumPy integers inside trees, which may be data as well as sizes.
        self.sizes: list[int] = []
        for index, leaf in enumerate(self.leaves):
            if type(leaf) in JAX_ARRAY_TYPES:
                continue
            if is_size(leaf):
                alone = any(leaf is argument for argument in (*args, *kwargs.values()))
                (self.static if alone else self.sizes).append(index)
            elif is_array(leaf):
                continue
            elif is_nnx_state(leaf):
                self.has_state = True
            else:
                self.static.append(index)

    def hide(self, static: Collection[int], replaced: Mapping[int, Any] | None = None) -> Any:
        """The arguments, with a hole for each leaf in `static`."""
        leaves = list(self.leaves)
        for index in static:
            leaves[index] = Hole(index)
        for index, value in (replaced or {}).items():
            leaves[index] = value
        return self.tree.unflatten(leaves)

    def reveal(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """A hashable argument with no arrays is passed on as it is, not rebuilt from its leaves."""
        whole, start = {}, 0
        for argument in (*self.args, *(self.kwargs[name] for name in sorted(self.kwargs))):
            count = len(flatten(argument)[0])
            if count:
                whole[start] = argument
            start += count

        def revealed(argument: Any) -> Any:
            leaves, tree = jax.tree.flatten(argument, is_leaf=_is_opaque)
            if leaves and all(isinstance(leaf, Hole) for leaf in leaves):
                given = whole[leaves[0].index]
                if is_hashable(given):
                    return given
            return tree.unflatten(self.leaves[x.index] if type(x) is Hole else x for x in leaves)

        return tuple(map(revealed, args)), {k: revealed(v) for k, v in kwargs.items()}


def _is_opaque(node: Any) -> bool:
    return isinstance(node, Hole) or is_nnx_state(node)


# By an object's `id`: what tracing left in it, and the name that it has kept through all tracing.
_left_by_tracing: WeakCache[tuple[Hashable, object]] = WeakCache()


class Version:
    """The state of one static leaf."""

    def __init__(self, value: Any) -> None:
        self.value, self.snapshot = value, Snapshot(value)
        self._owner = value.__self__ if isinstance(value, types.MethodType) else value
        self._place = id(self._owner), self._owner is value
        left = _left_by_tracing.get(self._place)
        self._name = left[1] if left is not None and left[0] == self.snapshot.key else None

    def identify(self, forgiving: bool) -> tuple[Hashable, list[Any]]:
        """A key, and what it needs alive. With `forgiving`, changes by tracing do not count."""
        name = self._name if forgiving else None
        if name is None:
            return self.snapshot.key, self.snapshot.watched
        return name, [self._owner] if type(self._owner).__weakrefoffset__ else []

    def accept_changes(self) -> bool:
        """Call this after tracing. Returns whether anything changed."""
        now = Snapshot(self.value)
        if now.key == self.snapshot.key:
            return False
        _left_by_tracing.put(self._place, (now.key, self._name or object()), now.watched)
        return True
