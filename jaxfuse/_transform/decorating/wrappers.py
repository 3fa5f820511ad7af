"""Give each kind of function a twin of the same kind that merges.

The rewriter is imported on first use, so that a JAX that breaks it leaves the function as written.
"""

import copy
import dataclasses
import functools
import inspect
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

import jax
from jaxfuse._base import determinism, failure
from jaxfuse._base.jitted import function_of, is_jitted, jit, options_of_jit
from jaxfuse._base.options import Options
from jaxfuse._transform.arguments.naming import unbound
from jaxfuse._transform.jits import sharing
from jaxfuse._transform.jits.twins import OPTIONS_ATTRIBUTE, Function, twin_of
from jaxfuse._transform.watching.seen import with_calls_seen


def options_of(fn: Any) -> Options:
    if not callable(fn):
        raise TypeError(f"The first argument must be a function, not a {type(fn).__name__}.")
    while isinstance(fn, functools.partial) and not hasattr(fn, OPTIONS_ATTRIBUTE):
        fn = fn.func
    if is_jitted(fn) and not hasattr(fn, OPTIONS_ATTRIBUTE):
        fn = function_of(fn)
    return getattr(fn, OPTIONS_ATTRIBUTE, Options())


def combined(fn: Function, options: Options) -> Function:
    with failure.survivable(options):
        return _twin(fn, options)
    return fn


def options_of_its_jit(fn: Any) -> dict[str, Any] | None:
    """The options of the `jax.jit` that `fn` is or wraps. One that has been pickled shows none."""
    jitted = fn.jitted_fn if _is_nnx_jit(fn) else fn._cached if is_equinox_jit(fn) else fn
    return options_of_jit(jitted)[1] if is_jitted(jitted) and vars(jitted) else None


def without_compiler_options(fn: Any) -> Any:
    """Inside a trace, JAX refuses or ignores them."""
    if not (options := options_of_its_jit(fn)) or not options["compiler_options"]:
        return fn
    if is_jitted(fn):
        return jit(options_of_jit(fn)[0], **options | {"compiler_options": None})
    copied, name = copy.copy(fn), "jitted_fn" if _is_nnx_jit(fn) else "_cached"
    object.__setattr__(copied, name, without_compiler_options(getattr(fn, name)))
    return copied


def _twin(fn: Any, options: Options) -> Function:
    asked = (options_of_its_jit(fn) or {}).get("compiler_options")
    if asked and determinism.is_asked_for(asked):
        options = dataclasses.replace(options, is_deterministic=True)
    inner = options_of_jit(fn)[0] if is_jitted(fn) else fn.__wrapped__ if is_equinox_jit(fn) else fn
    options = sharing.earlier_options(inner, options)
    if is_jitted(fn):
        twin = twin_of(fn, options)
    elif _is_nnx_jit(fn):
        twin = _for_nnx_jit(fn, options)
    elif is_equinox_jit(fn):
        twin = _for_equinox_jit(fn, options)
    elif isinstance(fn, functools.partial) and _is_any_jit(fn.func):
        twin = functools.partial(combined(fn.func, options), *fn.args, **fn.keywords)
    elif inspect.ismethod(fn) and _is_any_jit(fn.__func__):
        return types.MethodType(combined(fn.__func__, options), fn.__self__)
    else:
        twin = _for_plain(fn, options)
    # The options of `enable` are not the function's own, so no wrapper is to inherit them.
    if not options.watch:
        vars(twin)[OPTIONS_ATTRIBUTE] = options
    return twin


def _for_nnx_jit(wrapper: Any, options: Options) -> Any:
    """NNX's wrapper splits and merges state around a `jax.jit`. Only that `jit` changes."""
    twin = copy.copy(wrapper)

    def retagged(inner: Any) -> Any:
        return dataclasses.replace(inner, ctxtag=twin) if hasattr(inner, "ctxtag") else inner

    twin.jitted_fn = twin_of(wrapper.jitted_fn, options, retagged)
    return twin


def _for_equinox_jit(wrapper: Any, options: Options) -> Any:
    """Equinox's wrapper takes its function as an argument. Only that function changes."""
    twin = copy.copy(wrapper)
    fn, own = unbound(wrapper.__wrapped__)
    inner = jax.tree_util.Partial(combined(fn, options), *own)
    template = sys.modules["equinox"].filter_jit(inner)
    for name in "_dynamic_fun", "_static_fun":
        object.__setattr__(twin, name, getattr(template, name))
    object.__setattr__(twin, "_cached", with_calls_seen(wrapper._cached, options))
    return twin


def _for_plain(original: Function, options: Options) -> Function:
    fn, own = unbound(original)
    if (shared := sharing.shared_by(original, options)) is None:
        return _wrapped(original, own, _Caller(fn, options))
    # An object's class may get another `__call__`.
    key = _Caller, options, own and fn
    caller, earlier = shared.get(key) or (_Caller(fn, options, is_weak=not own), lambda: None)
    # The same twin for as long as that lives, since the caches of a `jit` around it go by it.
    twin = (None if own else earlier()) or _wrapped(original, own, caller)
    shared[key] = caller, weakref.ref(twin)
    return twin


def _wrapped(original: Function, own: tuple[Any, ...], caller: "_Caller") -> Function:
    @functools.wraps(original, updated=() if own else functools.WRAPPER_UPDATES)
    def merging(*args: Any, **kwargs: Any) -> Any:
        if jax.config.jax_disable_jit:
            return original(*args, **kwargs)
        return caller.call(own + args, kwargs)

    return merging


class _Caller:
    """Made on first use, and again after `cloudpickle`. If `fn` shares it, it must be weak."""

    def __init__(self, fn: Function, options: Options, is_weak: bool = False) -> None:
        self._fn: Function = weakref.proxy(fn) if is_weak else fn
        self._original = weakref.ref(fn) if is_weak else lambda: fn
        self._options = options

    @functools.cached_property
    def call(self) -> Callable[[Any, Any], Any]:
        fn = self._fn
        with failure.survivable(self._options):
            from jaxfuse._transform.without_jit import caller

            return caller.Caller(fn, self._options).call
        return lambda args, kwargs: fn(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Caller, (self._original(), self._options)


def _is_nnx_jit(fn: Any) -> bool:
    return type(fn).__module__.startswith("flax.nnx") and is_jitted(getattr(fn, "jitted_fn", None))


def is_equinox_jit(fn: Any) -> bool:
    return (
        type(fn).__module__.startswith("equinox")
        and hasattr(fn, "_static_fun")
        and hasattr(fn, "lower")
    )


def _is_any_jit(fn: Any) -> bool:
    return is_jitted(fn) or _is_nnx_jit(fn) or is_equinox_jit(fn)


def plain_source(fn: Function) -> Function:
    """What a decorated method or module was before, so that its state can be seen."""
    inner = getattr(fn, "__wrapped__", None)
    ours = inspect.isfunction(fn) and fn.__code__.co_filename == __file__
    return inner if ours and inner is not None else fn
