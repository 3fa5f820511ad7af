"""The twin of a `jax.jit`: a real one with the same options, so it has every feature."""

import functools
import operator
import weakref
from collections.abc import Callable
from typing import Any

import jax
from jaxfuse._base import failure
from jaxfuse._base.jitted import jit, options_of_jit, static_among
from jaxfuse._base.options import Options, disabled
from jaxfuse._transform.arguments import naming
from jaxfuse._transform.jits import sharing
from jaxfuse._transform.watching.seen import with_calls_seen

Function = Callable[..., Any]
# `functools.wraps` copies this to any wrapper, so `explain` finds it through `jax.jit`.
OPTIONS_ATTRIBUTE = "_jaxfuse_options"


class _Merging:
    """What a twin compiles in place of a function.

    JAX's caches go by this object, and a script may jit one function again and again. So there
    is one for as long as the function lives, which only the twins keep alive.
    """

    __slots__ = ("__weakref__", "_fn", "_options", "_static", "_traces")

    def __init__(self, fn: Function, options: Options, static: dict[str, Any]) -> None:
        self._fn: Callable[[], Any] = weakref.ref(fn)
        self._options, self._static = options, static
        # JAX's own traces of `fn`, which this has been traced from.
        self._traces: list[Callable[[], Any]] = []

    @property
    def is_current(self) -> bool:
        """`clear_cache` on any `jit` of the function drops JAX's traces of it."""
        return all(trace() is not None for trace in self._traces)

    @property
    def __wrapped__(self) -> Function:
        return self._fn()

    def __getattr__(self, name: str) -> Any:
        if name == OPTIONS_ATTRIBUTE and not self._options.watch:
            return self._options
        if name in ("__name__", "__qualname__"):
            fn = self._fn()
            while isinstance(fn, functools.partial) and not hasattr(fn, name):
                fn = fn.func
            return getattr(fn, name)
        raise AttributeError(name)

    def __repr__(self) -> str:
        return repr(self._fn())

    def __reduce__(self) -> tuple[Any, ...]:
        if self._options.watch:
            # `enable` does not reach another process.
            return operator.getitem, ([self._fn()], 0)
        return object.__new__, (_Merging,), (self._fn(), self._options, self._static)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        fn, self._options, self._static = state
        self._fn, self._traces = lambda: fn, []

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        fn, options, call = self._fn(), self._options, None
        if not (jax.config.jax_disable_jit or disabled()):
            with failure.survivable(options), options.ledger.adding("importing"):
                from jaxfuse._base.compat import situation
                from jaxfuse._transform.carrying import transformations

                # JAX calls this outside a trace only to find the operation that made a NaN.
                call = None if situation() == "eager" else transformations.call
        if call is None:
            return fn(*args, **kwargs)
        named = naming.by_name(fn, args, kwargs)
        paths, bucketed = naming.leaf_paths(named), naming.bucketed_sizes(named, options)
        if _shares_the_plain_trace() and not jax.config.values["jax_check_tracer_leaks"]:
            # JAX keeps this trace. Made here, it needs half the stack for each nested `jit`.
            traced = jit(fn, **self._static).trace(*args, **kwargs)
            self._traces.append(weakref.ref(traced.jaxpr))
        else:
            self._traces.append(lambda: None)
        as_written = functools.partial(self._as_written, fn, args, kwargs)
        with options.ledger.adding("rewriting"):
            return call(as_written, options, paths, bucketed, naming.name_of(fn))

    def _as_written(self, fn: Function, args: Any, kwargs: Any) -> Any:
        """Call `fn` in a `jit`, so that JAX's errors name the function and its arguments."""
        if _shares_the_plain_trace():
            return jit(fn, **self._static)(*args, **kwargs)
        with jax.explain_cache_misses(False):
            return jit(_explaining(fn), **self._static)(*args, **kwargs)


def _shares_the_plain_trace() -> bool:
    """Whether to share a trace with `eval_shape` and the like, so that Python runs no more often.

    JAX would explain that trace too, beside the twin's own.
    """
    return not jax.config.values["jax_explain_cache_misses"]


def _explaining(fn: Function) -> Function:
    @functools.wraps(fn, updated=())
    def once(*args: Any, **kwargs: Any) -> Any:
        with jax.explain_cache_misses(True):
            return fn(*args, **kwargs)

    return once


def twin_of(jitted: Any, options: Options, replace: Callable[[Any], Any] = lambda fn: fn) -> Any:
    """`replace` may put another function in place of the one that `jitted` has."""
    fn, jit_options = options_of_jit(jitted)
    fn = replace(undecorated(fn))
    static = static_among(jit_options)
    try:
        merging = _Merging(fn, options, static)
    except TypeError:
        # JAX cannot remember such a function either, and says so when it is called.
        return jitted
    known = sharing.shared_by(fn, options)
    if known is not None:
        key = options, *static.values()
        if not known.get(key, merging).is_current:
            known.clear()
        merging = known.setdefault(key, merging)
    twin = with_calls_seen(jit(merging, **jit_options), options, known)
    own = vars(twin) | {"__wrapped__": fn}
    vars(twin).update(vars(jitted))
    for name in "_fun", "_jit_info", "__wrapped__", "_cache_size", "clear_cache":
        vars(twin).pop(name, None)
        vars(twin).update({name: own[name]} if name in own else {})
    # The twin's own `clear_cache` would make a cycle of references.
    clear = own.get("clear_cache") or jit(merging, **jit_options).clear_cache
    vars(twin)["clear_cache"] = functools.partial(_clear_caches, fn, jitted.clear_cache, clear)
    return twin


def _clear_caches(fn: Function, *clears: Callable[[], None]) -> None:
    """A twin also depends on JAX's trace of the user's own function."""
    for clear in (jit(fn).clear_cache, *clears):
        clear()


def undecorated(fn: Function) -> Function:
    """The user's function, if `fn` is what a twin compiles in its place."""
    return fn.__wrapped__ if isinstance(fn, _Merging) else fn
