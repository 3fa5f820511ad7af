"""What the twins of one function share, so that decorating it again compiles nothing again.

As in JAX's own caches, that lasts as long as the function does. So none of it may hold the
function: only the twins do.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any

from jaxfuse._base.options import Options

# The key is an `id`, since an equal function, such as a method bound again, may outlive a trace.
_by_function: dict[int, tuple[weakref.ref[Any], dict[Hashable, Any]]] = {}


def shared_by(fn: Callable[..., Any], options: Options) -> dict[Hashable, Any] | None:
    """None for a function that JAX cannot remember either.

    A decorator's policy function shares nothing, since it may hold `fn`, or change its mind.
    """
    if callable(options.policy) and not options.watch:
        return None
    with contextlib.suppress(TypeError):
        life = weakref.ref(fn, functools.partial(_by_function.pop, id(fn)))
        return _by_function.setdefault(id(fn), (life, {}))[1]
    return None


def earlier_options(fn: Callable[..., Any], options: Options) -> Options:
    """Equal ones, if `fn` has had such, which come with its traces. After a failure, not."""
    if options.watch or (shared := shared_by(fn, options)) is None:
        return options
    if shared.get(options, options).failures:
        shared.clear()
    return shared.setdefault(options, options)
