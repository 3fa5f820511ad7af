"""Decide whether a `jit`'s calls are seen. What that takes is imported only then."""

from collections.abc import Hashable
from typing import Any

from jaxfuse._base.jitted import options_of_jit, static_among
from jaxfuse._base.options import Options


def with_calls_seen(jitted: Any, options: Options, known: dict[Hashable, Any] | None = None) -> Any:
    """`jitted`, or a watched copy. `known` has what earlier `jit`s of the function have seen."""
    if not options.sees_calls:
        return jitted
    from jaxfuse._base.compat import calls
    from jaxfuse._transform.watching.watched import Watched

    if calls.is_intercepted(jitted):
        return jitted
    key = options, calls.key_of_options(jitted), *static_among(options_of_jit(jitted)[1]).values()
    known = {} if known is None else known
    return (known.get(key) or known.setdefault(key, Watched(jitted, options))).copy()
