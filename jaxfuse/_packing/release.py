"""Delete each weight once it is packed, and bring all back if packing then fails."""

import sys
from collections import Counter
from collections.abc import Mapping
from typing import Any

import jax
import jax.core
from jaxfuse._packing import move, ties
from jaxfuse._packing.layout import Pack


class Release:
    """Two arrays may share their memory, and deleting one then deletes the other."""

    def __init__(self, params: Any, leaves: Mapping[str, Any]) -> None:
        self._params, self._leaves = params, leaves
        self._buffers = {path: ties.buffers(leaf) for path, leaf in leaves.items()}
        self._needed = Counter(buffer for own in self._buffers.values() for buffer in own)
        self._waiting: list[str] = []
        self._done: list[tuple[Pack, list[Any]]] = []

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
        # A deleted array cannot be revived, so a new one takes its place.
        new: dict[int, Any] = {}
        while self._done:
            pack, stored = self._done.pop()
            old = [self._leaves[part.leaf.path] for part in pack.parts]
            if any(_is_deleted(leaf) and id(leaf) not in new for leaf in old):
                leaves = jax.block_until_ready(move.cut(pack, stored))
                new |= {id(a): b for a, b in zip(old, leaves) if _is_deleted(a)}
            if all(stored is not other for _, other in self._done):
                for array in stored:
                    array.delete()
        whole = jax.tree.map(lambda leaf: new.get(id(leaf), leaf), self._params)
        vars(error)["params"] = whole
        place = "params has them again" if _refill(self._params, whole) else "use error.params"
        error.add_note(f"jaxfuse has unpacked the weights that it had released: {place}.")


def _is_deleted(leaf: Any) -> bool:
    return (
        isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer) and leaf.is_deleted()
    )


def _refill(params: Any, whole: Any) -> bool:
    """Whether the user's own tree could be changed."""
    nnx = sys.modules.get("flax.nnx")
    if isinstance(params, dict):
        params.update(whole)
    elif isinstance(params, list):
        params[:] = whole
    elif nnx is not None and isinstance(params, nnx.Module):
        nnx.update(params, nnx.state(whole))
    else:
        return False
    return True
