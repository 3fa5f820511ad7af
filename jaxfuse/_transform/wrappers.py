"""Give each kind of function a twin of the same kind that merges.

The rewriter is imported on first use, so that a JAX that breaks it leaves the function as written.
"""

import copy
import dataclasses
import functools
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any

import jax
from jaxfuse._base import failure
from jaxfuse._base.jitted import function_of, is_jitted, options_of_jit
from jaxfuse._base.options import Options, asks_for_determinism
from jaxfuse._transform.arguments import unbound
from jaxfuse._transform.twins import OPTIONS_ATTRIBUTE, Function, twin_of, with_calls_seen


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


def _twin(fn: Function, options: Options) -> Function:
    jitted = fn if is_jitted(fn) else _is_nnx_jit(fn) and getattr(fn, "jitted_fn", None)
    asked = jitted and options_of_jit(jitted)[1]["compiler_options"]
    if asked and asks_for_determinism(asked):
        options = dataclasses.replace(options, is_deterministic=True)
    if is_jitted(fn):
        twin = twin_of(fn, options)
    elif _is_nnx_jit(fn):
        twin = _for_nnx_jit(fn, options)
    elif _is_equinox_jit(fn):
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
    caller = _Caller(fn, options)

    @functools.wraps(original, updated=() if own else functools.WRAPPER_UPDATES)
    def merging(*args: Any, **kwargs: Any) -> Any:
        if jax.config.jax_disable_jit:
            return original(*args, **kwargs)
        return caller.call(own + args, kwargs)

    return merging


@dataclasses.dataclass
class _Caller:
    """Made on first use, and again after `cloudpickle`."""

    fn: Function
    options: Options

    @functools.cached_property
    def call(self) -> Callable[[Any, Any], Any]:
        with failure.survivable(self.options):
            from jaxfuse._transform import plain

            return plain.Caller(self.fn, self.options).call
        return lambda args, kwargs: self.fn(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Caller, (self.fn, self.options)


def _is_nnx_jit(fn: Any) -> bool:
    return type(fn).__module__.startswith("flax.nnx") and is_jitted(getattr(fn, "jitted_fn", None))


def _is_equinox_jit(fn: Any) -> bool:
    return (
        type(fn).__module__.startswith("equinox")
        and hasattr(fn, "_static_fun")
        and hasattr(fn, "lower")
    )


def _is_any_jit(fn: Any) -> bool:
    return is_jitted(fn) or _is_nnx_jit(fn) or _is_equinox_jit(fn)


def plain_source(fn: Function) -> Function:
    """What a decorated method or module was before, so that its state can be seen."""
    inner = getattr(fn, "__wrapped__", None)
    ours = inspect.isfunction(fn) and fn.__code__.co_filename == __file__
    return inner if ours and inner is not None else fn
