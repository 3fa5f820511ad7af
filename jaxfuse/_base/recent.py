"""Where a decorated function keeps its traces and compiled programs."""

import weakref
from collections.abc import Hashable
from typing import Any

# Each may hold a whole program, and a step count makes a new one at every call.
MOST_ENTRIES = 256


class Recent(dict[Hashable, Any]):
    """The oldest entry gives way to a new one."""

    def __init__(self, most: int) -> None:
        self._most = most

    def __setitem__(self, key: Hashable, value: Any) -> None:
        self.pop(key, None)
        super().__setitem__(key, value)
        if len(self) > self._most:
            self.pop(next(iter(self.copy())), None)


class RecentByContext:
    """A context's entries go when it does. A copy, as by `pickle`, starts empty."""

    def __init__(self, most: int = MOST_ENTRIES) -> None:
        self._most = most
        self._by_context: weakref.WeakKeyDictionary[Any, Recent] = weakref.WeakKeyDictionary()

    def within(self, context: Any) -> Recent:
        found = self._by_context.get(context)
        return self._by_context.setdefault(context, Recent(self._most)) if found is None else found

    def __reduce__(self) -> tuple[Any, ...]:
        return RecentByContext, (self._most,)
