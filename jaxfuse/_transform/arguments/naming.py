"""Name a call's arguments as its author would."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jaxfuse._base.buckets import BucketedAxis
from jaxfuse._base.options import Options


def name_of(fn: Any) -> str:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return str(getattr(fn, "__name__", type(fn).__name__))


def unbound(fn: Callable[..., Any]) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """A method's or a module's own state is an argument like any other: it can change."""
    if inspect.ismethod(fn):
        return fn.__func__, (fn.__self__,)
    if inspect.isfunction(type(fn).__call__) and not hasattr(fn, "__wrapped__"):
        return type(fn).__call__, (fn,)
    return fn, ()


def by_name(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """Arguments that `fn` gathers with `**` go by their own names."""
    try:
        bound = inspect.signature(fn).bind(*args, **kwargs)
    except (TypeError, ValueError):
        # Calling `fn` will raise the better error, if there is one.
        return {"args": args, **kwargs}
    kinds = bound.signature.parameters
    named = {k: v for k, v in bound.arguments.items() if kinds[k].kind != kinds[k].VAR_KEYWORD}
    return named | dict(kwargs)


def leaf_paths(named: Mapping[str, Any]) -> dict[int, str]:
    """The path of each leaf, by the leaf's `id`."""
    return {
        id(leaf): name + jax.tree_util.keystr(path)
        for name, value in named.items()
        for path, leaf in jax.tree.leaves_with_path(value)
    }


def check_bucket_names(fn: Callable[..., Any], options: Options) -> None:
    if not options.buckets:
        return
    parameters = inspect.signature(fn).parameters
    if not any(p.kind == p.VAR_KEYWORD for p in parameters.values()):
        for axis in options.buckets:
            if axis.argument not in parameters:
                valid = ", ".join(map(repr, parameters))
                raise ValueError(f"buckets names {axis.argument!r}, but the arguments are {valid}.")


def bucketed_sizes(named: Mapping[str, Any], options: Options) -> list[tuple[BucketedAxis, Any]]:
    """The size of each bucketed axis. In a tree, the first array gives it."""
    sizes = []
    for axis in options.buckets:
        arrays = [x for x in jax.tree.leaves(named.get(axis.argument)) if hasattr(x, "shape")]
        if not arrays:
            raise ValueError(f"buckets names {axis.argument!r}, but no array was passed for it.")
        shape = arrays[0].shape
        if not -len(shape) <= axis.axis < len(shape):
            raise ValueError(
                f"buckets names axis {axis.axis} of {axis.argument!r}, which has shape {shape}. "
                f"Its axes are {list(range(len(shape)))}."
            )
        sizes.append((axis, shape[axis.axis]))
    return sizes
