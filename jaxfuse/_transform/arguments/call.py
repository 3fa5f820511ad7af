"""The arguments of one call of a `jit`, parted as that `jit` parts them."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax


class Call:
    """`static` has the `static_argnums` and the `static_argnames` of the `jit`."""

    def __init__(self, args: Sequence[Any], kwargs: Mapping[str, Any], static: Any) -> None:
        self.args, self.kwargs = args, kwargs
        places = [place + len(args) * (place < 0) for place in static["static_argnums"]]
        traced: dict[Any, Any] = dict(enumerate(args)) | dict(sorted(kwargs.items()))
        names = (*places, *static["static_argnames"])
        self._static = {name: traced.pop(name) for name in names if name in traced}
        self._names = tuple(traced)
        # The arrays are in the order of the compiled program's inputs.
        self.arrays, self._tree = jax.tree.flatten(list(traced.values()))

    @property
    def key(self) -> Hashable:
        """The call's key leaves out weak types, which often change once, after the first call."""
        types = ((x.shape, x.dtype) for x in map(jax.typeof, self.arrays))
        return *self._static.items(), self._names, self._tree, *types

    def holding(self, arrays: Iterable[Any]) -> tuple[list[Any], dict[str, Any]]:
        """The same arguments, with other arrays."""
        named = self._static | dict(zip(self._names, self._tree.unflatten(arrays)))
        return [named[i] for i in range(len(self.args))], {x: named[x] for x in self.kwargs}
