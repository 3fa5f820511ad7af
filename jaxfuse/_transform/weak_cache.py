"""A cache that keeps nothing for objects that are gone."""

import weakref
from collections.abc import Hashable, Iterable
from typing import Any, Generic, TypeVar

V = TypeVar("V")
SIZE = 2048


class WeakCache(Generic[V]):
    """An entry goes when any object that it watches dies, before that one's `id` can be reused."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, tuple[V, list[Any]]] = {}

    def get(self, key: Hashable) -> V | None:
        entry = self._entries.get(key)
        return None if entry is None else entry[0]

    def put(self, key: Hashable, value: V, watched: Iterable[Any]) -> None:
        cache = weakref.ref(self)

        def forget(_: Any) -> None:
            if (alive := cache()) is not None:
                alive._entries.pop(key, None)

        # What takes no weak reference is kept, so that its `id` stays its own.
        guards = [weakref.ref(x, forget) if type(x).__weakrefoffset__ else x for x in watched]
        self._entries[key] = value, guards
        if len(self._entries) > SIZE:
            self._entries.pop(next(iter(self._entries.copy())), None)
