"""The arrays of the call that is under way, for a trial that starts while it is lowered."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Mapping
from typing import Any

ByPath = Callable[[], Mapping[str, Any]]
_given: contextvars.ContextVar[ByPath] = contextvars.ContextVar("jaxfuse_given", default=dict)


@contextlib.contextmanager
def offering(arrays: ByPath) -> Iterator[None]:
    token = _given.set(arrays)
    try:
        yield
    finally:
        _given.reset(token)


def by_path() -> Mapping[str, Any]:
    return _given.get()()
