"""Carry the results that are not arrays around a trace."""

import gc
import types
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.core
from jaxfuse._base import compat
from jaxfuse._transform.arguments import readable_values, statics


@jax.tree_util.register_static
class Outline:
    """All of a result but its arrays. Make it while the trace is open."""

    def __init__(self, name: str, result: Any) -> None:
        pairs, self._tree = jax.tree.flatten_with_path(result)
        self._others = {i: x for i, (_, x) in enumerate(pairs) if not statics.is_array(x)}
        # Whether later calls may be given the same objects: nobody can change them in between.
        self.is_reusable = True
        for index, leaf in self._others.items():
            if readable_values.key_of(leaf) is None:
                self.is_reusable = False
                _refuse_tracers(name, *pairs[index])
            self.is_reusable &= readable_values.is_frozen(leaf)

    def around(self, arrays: list[Any]) -> Any:
        for index, leaf in self._others.items():
            arrays.insert(index, leaf)
        return self._tree.unflatten(arrays)

    def parted(self, result: Any) -> Any:
        """A form of it that a `jit` can return."""
        arrays = list(filter(statics.is_array, jax.tree.leaves(result)))
        return Parted(self, arrays) if self._others else result


class Parted(NamedTuple):
    outline: Outline
    arrays: list[Any]

    def whole(self) -> Any:
        return self.outline.around(self.arrays)


def _refuse_tracers(name: str, path: Sequence[Any], leaf: Any) -> None:
    """A tracer that `jit` cannot reach would be dead on return."""
    if any(map(compat.is_of_this_trace, _tracers_in(leaf))):
        raise TypeError(
            f"{name} returned a value of type {type(leaf)} at "
            f"result{jax.tree_util.keystr(tuple(path))}, which holds a traced array but is not a "
            "valid JAX type. Return a tuple or a dict, or register the class as a pytree."
        )


def _tracers_in(value: Any) -> Iterator[Any]:
    pending, seen = [value], {}
    while pending:
        item = pending.pop()
        if id(item) in seen or isinstance(item, type | types.ModuleType | types.FrameType):
            continue
        seen[id(item)] = item
        if isinstance(item, jax.core.Tracer):
            yield item
        elif isinstance(item, types.FunctionType):
            pending += item.__closure__, item.__defaults__, item.__kwdefaults__
        else:
            pending += gc.get_referents(item)
