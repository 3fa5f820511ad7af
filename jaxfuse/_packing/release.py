"""Delete each weight once it is packed, and bring all back if packing then fails."""

import sys
from collections import Counter
from collections.abc import Mapping, MutableMapping
from typing import Any

import jax
import jax.core
from jaxfuse._packing import move, ties
from jaxfuse._packing.layout import Pack
from jaxfuse._transform.arguments.statics import is_concrete


class Release:
    """Two arrays may share their memory, and deleting one then deletes the other."""

    def __init__(self, params: Any, leaves: Mapping[str, Any]) -> None:
        self._params, self._leaves = params, leaves
        self._buffers = {path: ties.buffers(leaf) for path, leaf in leaves.items()}
        self._needed = Counter(buffer for own in self._buffers.values() for buffer in own)
        self._waiting: list[str] = []
        self._done: list[tuple[Pack, list[Any]]] = []
        self._new: dict[int, Any] = {}

    def __enter__(self) -> "Release":
        return self

    def after(self, pack: Pack, stored: list[Any]) -> None:
        """`stored` holds the leaves of `pack` now."""
        if pack.is_unchanged or isinstance(stored[0], jax.core.Tracer):
            return
        self._done.append((pack, stored))
        self._needed.update(buffer for array in stored for buffer in ties.buffers(array))
        for part in pack.parts:
            self._needed.subtract(self._buffers[part.leaf.path])
            self._waiting.append(part.leaf.path)
        paths, self._waiting = self._waiting, []
        for path in paths:
            if any(self._needed[buffer] for buffer in self._buffers[path]):
                self._waiting.append(path)
            elif self._buffers[path]:
                self._leaves[path].delete()

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if error is None or not any(map(_is_deleted, self._leaves.values())):
            return
        try:
            vars(error)["params"] = self.recover()
        except BaseException as second:
            vars(second)["recover"] = vars(error)["recover"] = self.recover
            second.add_note("The released weights are not lost: error.recover() gives params back.")
            raise
        error.add_note("jaxfuse has unpacked the released weights again: see error.params.")

    def recover(self) -> Any:
        """The user's tree. A deleted array cannot be revived, so a new one takes its place."""
        while self._done:
            pack, stored = self._done[-1]
            old = [self._leaves[part.leaf.path] for part in pack.parts]
            if any(_is_deleted(leaf) and id(leaf) not in self._new for leaf in old):
                leaves = jax.block_until_ready(move.cut(pack, stored))
                self._new |= {id(a): b for a, b in zip(old, leaves) if _is_deleted(a)}
            self._done.pop()
            if all(stored is not other for _, other in self._done):
                for array in stored:
                    array.delete()
        return _refilled(self._params, self._new)


def _is_deleted(leaf: Any) -> bool:
    return is_concrete(leaf) and leaf.is_deleted()


def _refilled(tree: Any, new: Mapping[int, Any]) -> Any:
    """Put `new` leaves for the old ones of those `id`s, in place where a node can be changed."""
    nnx = sys.modules.get("flax.nnx")
    if isinstance(tree, MutableMapping | list):
        for key in range(len(tree)) if isinstance(tree, list) else list(tree):
            tree[key] = _refilled(tree[key], new)
        return tree
    children, node = jax.tree.flatten(tree, lambda x: x is not tree)
    if children and children[0] is tree:
        return new.get(id(tree), tree)
    rebuilt = node.unflatten([_refilled(child, new) for child in children])
    if nnx is not None and isinstance(tree, nnx.Variable):
        tree.update_from_state(rebuilt)
        return tree
    return rebuilt
