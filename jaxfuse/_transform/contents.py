"""Look inside Python objects: what they hold now, and whether any of it is a tracer."""

import dataclasses
import enum
import functools
import gc
import types
import zlib
from array import array
from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import jax
import jax.core
import numpy as np

# Reading a larger NumPy array at every call would cost more than the call, so it is sampled.
READ_IN_FULL = 4 * 2**20
SAMPLES = 4096

_ATOMS = frozenset({int, bool, str, bytes, type(None)})
_CONTAINERS = dict, types.MappingProxyType, list, tuple, set, frozenset, deque
_CODE = type, types.ModuleType, types.FunctionType, enum.Enum
# Their objects hold caches and the state of the whole process, which change by themselves.
_CLOSED_PACKAGES = frozenset(
    {"jax", "jaxlib", "numpy", "pathlib", "logging", "threading", "queue", "_io", "tqdm"}
    | {"asyncio", "concurrent", "multiprocessing", "weakref"}
)

# Learned as they are seen: JAX does not export the classes, and `isinstance` is slow for them.
JAX_ARRAY_TYPES: set[type] = set()


class Snapshot:
    """All that can be reached from a value, as a flat `key` that keeps none of the user's objects.

    The key names some objects by `id`, so it is good only while all of `watched` are alive.
    """

    def __init__(self, value: Any) -> None:
        self.watched: list[Any] = []
        self._parts: list[Hashable] = []
        self._by_value: list[Any] = []
        self._has_arrays = False
        seen: dict[int, tuple[int, Any]] = {}
        pending = [value]
        while pending:
            item = pending.pop()
            kind = type(item)
            if kind in _ATOMS:
                self._parts += kind, item
            elif kind is float or kind is complex:
                # 0.0 equals -0.0, and a NaN equals nothing.
                self._parts += kind, repr(item)
            elif kind is tuple:
                self._parts += kind, len(item)
                pending += item
            elif id(item) in seen:
                self._parts += "again", seen[id(item)][0]
            else:
                seen[id(item)] = len(seen), item
                held = self._open(item)
                self._parts.append(len(held))
                pending += held
        self.key: Hashable = tuple(self._parts)
        if self._has_arrays:
            # A trace holds the arrays, so it must go when their owner does.
            self.watched += self._by_value

    def _identify(self, item: Any) -> None:
        self._parts.append(id(item))
        self.watched.append(item)

    def _open(self, item: Any) -> list[Any]:
        """Record what `item` is, and return what it holds."""
        kind = type(item)
        if kind is list or kind is dict:
            self._parts.append(kind)
            return _items(item)
        if kind in JAX_ARRAY_TYPES or isinstance(item, jax.Array | jax.Ref | jax.core.Tracer):
            self._has_arrays = True
            self._identify(item)
            return []
        if isinstance(item, _CODE):
            self._identify(item)
            return []
        self._identify(kind)
        if isinstance(item, np.ndarray | np.generic):
            return self._open_numpy(item)
        if isinstance(item, types.MethodType):
            return [item.__func__, item.__self__]
        if isinstance(item, types.BuiltinMethodType):
            return [item.__qualname__, item.__module__, item.__self__]
        if isinstance(item, functools.partial):
            return [item.func, item.args, item.keywords, vars(item)]
        if isinstance(item, bytearray | array):
            return [bytes(item)]
        if isinstance(item, _CONTAINERS):
            return _items(item) + _attributes(item)
        by_value = _hashes_by_value(item)
        if _is_closed(kind) or not (hasattr(item, "__dict__") or hasattr(kind, "__slots__")):
            if by_value:
                self._parts.append(item)
            else:
                self._identify(item)
            return []
        if not by_value:
            self._parts.append(id(item))
            # One that cannot be watched is safe too: whatever takes its `id` must hold the same.
            self.watched += [item] if kind.__weakrefoffset__ else []
            return _attributes(item)
        self._by_value += [item] if kind.__weakrefoffset__ else []
        if dataclasses.is_dataclass(item):
            # Equal Flax modules differ in their private bookkeeping.
            return _attributes(item, private={field.name for field in dataclasses.fields(item)})
        if not _is_pure_python(kind):
            self._parts.append(item)
        return _attributes(item)

    def _open_numpy(self, item: Any) -> list[Any]:
        self._parts += item.dtype, item.shape
        if item.dtype.hasobject:
            return [item.tolist()]
        self._has_arrays |= item.ndim > 0
        if item.nbytes > READ_IN_FULL:
            self._identify(item)
            item = item.flat[:: item.size // SAMPLES | 1]
        data = item.tobytes()
        self._parts.append(data if len(data) <= 256 else zlib.crc32(data))
        return []


def _items(container: Any) -> list[Any]:
    if isinstance(container, dict | types.MappingProxyType):
        return [*container.keys(), *container.values()]
    return list(container)


def _attributes(item: Any, private: set[str] | None = None) -> list[Any]:
    """Names, then values. If `private` is given, other names with an underscore are left out."""
    found = dict(getattr(item, "__dict__", ()))
    for base in type(item).__mro__:
        for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
            if isinstance(slot, types.MemberDescriptorType):
                try:
                    found[name] = slot.__get__(item)
                except AttributeError:
                    continue
    if private is not None:
        found = {k: v for k, v in found.items() if k in private or not k.startswith("_")}
    return _items(found)


def is_hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def _hashes_by_value(item: Any) -> bool:
    return type(item).__eq__ is not object.__eq__ and is_hashable(item)


def _is_pure_python(kind: type) -> bool:
    """Whether its attributes are all that an object holds, unlike a subclass of `str`, say."""
    return not any(
        isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
        for base in kind.__mro__[:-1]
    )


def _is_closed(kind: type) -> bool:
    return str(kind.__module__).partition(".")[0] in _CLOSED_PACKAGES


def tracers_in(values: Iterable[Any]) -> Iterator[Any]:
    """Unlike a snapshot, this looks into closures and generators too."""
    pending, seen = list(values), {}
    while pending:
        item = pending.pop()
        if type(item) in _ATOMS or id(item) in seen:
            continue
        seen[id(item)] = item
        if isinstance(item, jax.core.Tracer):
            yield item
        elif isinstance(item, types.FunctionType):
            pending += item.__closure__, item.__defaults__, item.__kwdefaults__
        elif isinstance(item, np.ndarray):
            pending += [item.tolist()] if item.dtype.hasobject else []
        elif isinstance(item, (*_CODE, types.FrameType)):
            continue
        elif isinstance(item, functools.partial) or not _is_closed(type(item)):
            pending += gc.get_referents(item)
        else:
            pending.append(getattr(item, "__wrapped__", None))
