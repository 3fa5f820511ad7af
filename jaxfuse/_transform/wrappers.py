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
from jaxfuse._base import failure, given
from jaxfuse._base.jitted import function_of, is_jitted, options_of_jit
from jaxfuse._base.options import Options, disabled
from jaxfuse._transform import arguments, plain

Function = Callable[..., Any]
# `functools.wraps` copies this to any wrapper, so `explain` finds it through `jax.jit`.
OPTIONS_ATTRIBUTE = "_jaxfuse_options"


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
    if is_jitted(fn):
        twin = _for_jit(fn, options)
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
    vars(twin)[OPTIONS_ATTRIBUTE] = options
    return twin


def unbound(fn: Function) -> tuple[Function, tuple[Any, ...]]:
    """A method's or a module's own state is an argument like any other: it can change."""
    if inspect.ismethod(fn):
        return fn.__func__, (fn.__self__,)
    if inspect.isfunction(type(fn).__call__) and not hasattr(fn, "__wrapped__"):
        return type(fn).__call__, (fn,)
    return fn, ()


def _for_jit(jitted: Any, options: Options, replace: Callable[[Any], Any] = lambda fn: fn) -> Any:
    """A real `jax.jit` with the same options, so that it has every feature and no overhead."""
    fn, jit_options = options_of_jit(jitted)
    fn = replace(fn)
    static = {name: jit_options[name] for name in ("static_argnums", "static_argnames")}
    as_written = jax.jit(fn, **static)

    @functools.wraps(fn)
    def merging(*args: Any, **kwargs: Any) -> Any:
        if jax.config.jax_disable_jit or disabled():
            return fn(*args, **kwargs)
        named = arguments.by_name(fn, args, kwargs)
        paths, bucketed = arguments.leaf_paths(named), arguments.bucketed_sizes(named, options)
        call = None
        with failure.survivable(options):
            from jaxfuse._transform.transformations import call
        if call is None:
            return fn(*args, **kwargs)
        return call(lambda: as_written(*args, **kwargs), options, paths, bucketed)

    vars(merging)[OPTIONS_ATTRIBUTE] = options
    return jax.jit(merging, **jit_options)


def _for_nnx_jit(wrapper: Any, options: Options) -> Any:
    """NNX's wrapper splits and merges state around a `jax.jit`. Only that `jit` changes."""
    twin = copy.copy(wrapper)

    def retagged(inner: Any) -> Any:
        return dataclasses.replace(inner, ctxtag=twin) if hasattr(inner, "ctxtag") else inner

    twin.jitted_fn = _for_jit(wrapper.jitted_fn, options, retagged)
    return twin


def _for_equinox_jit(wrapper: Any, options: Options) -> Any:
    """Equinox's wrapper takes its function as an argument. Only that function changes."""
    twin = copy.copy(wrapper)
    fn, own = unbound(wrapper.__wrapped__)
    inner = jax.tree_util.Partial(combined(fn, options), *own)
    template = sys.modules["equinox"].filter_jit(inner)
    for name in "_dynamic_fun", "_static_fun":
        object.__setattr__(twin, name, getattr(template, name))
    return twin


def _for_plain(original: Function, options: Options) -> Function:
    fn, own = unbound(original)
    caller = plain.Caller(fn, functools.partial(_for_own_jit, options=options))

    # `cloudpickle` copies all that this refers to, so the caches stay behind `caller`.
    @functools.wraps(original, updated=() if own else functools.WRAPPER_UPDATES)
    def merging(*args: Any, **kwargs: Any) -> Any:
        if jax.config.jax_disable_jit:
            return original(*args, **kwargs)
        if options.policy != "measure":
            return caller.call(own + args, kwargs)
        with given.offering(
            lambda: arguments.leaves_by_path(arguments.by_name(fn, own + args, kwargs))
        ):
            return caller.call(own + args, kwargs)

    return merging


def _for_own_jit(jitted: Any, options: Options) -> Function:
    with failure.survivable(options):
        return _for_jit(jitted, options) if is_jitted(jitted) else _for_nnx_jit(jitted, options)
    return jitted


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
