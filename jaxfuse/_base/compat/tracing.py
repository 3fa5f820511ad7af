"""The trace that is under way, and the settings that a trace depends on."""

from typing import Any, Literal

from jax import api_util
from jax.extend import core, linear_util


class _Context:
    pass


def _nothing() -> None:
    pass


_context_for = linear_util.cache(lambda _: _Context())
_NOTHING = linear_util.wrap_init(_nothing, debug_info=api_util.debug_info("jit", _nothing, (), {}))


def context() -> Any:
    """One object for each state of JAX's settings. It dies in `jax.clear_caches()`."""
    return _context_for(_NOTHING)


def situation() -> Literal["eager", "transformed", "staged"]:
    """Whether operations now run at once, go through `grad` or the like first, or are recorded."""
    trace = core.find_top_trace(())
    if type(trace).__name__ == "EvalTrace":
        return "eager"
    while trace is not None and type(trace).__name__ != "DynamicJaxprTrace":
        trace = getattr(trace, "parent_trace", None)
    return "transformed" if trace is None else "staged"


def is_of_this_trace(tracer: Any) -> bool:
    return tracer._trace is core.find_top_trace(())
