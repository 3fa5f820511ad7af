"""Trace a call to any function, decorated or not, without running it or changing its arguments."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend.core import Var
from jax.interpreters import partial_eval as pe
from jaxfuse._base import compat
from jaxfuse._base.options import Options
from jaxfuse._engine.program import Program
from jaxfuse._engine.rewrite import Setting
from jaxfuse._transform import arguments, primitive, setting, statics, wrappers


@dataclass(frozen=True)
class Captured:
    program: Program
    options: Options
    operands: Sequence[Any]
    # Constants, and the arrays of a method's own object, come before those of the arguments.
    first_argument: int

    @property
    def setting(self) -> Setting:
        return setting.from_arguments(self.program, self.options, self.operands)


def options_of(fn: Any) -> Options:
    if not callable(fn):
        raise TypeError(f"The first argument must be a function, not a {type(fn).__name__}.")
    while isinstance(fn, functools.partial) and not hasattr(fn, wrappers.OPTIONS_ATTRIBUTE):
        fn = fn.func
    return getattr(fn, wrappers.OPTIONS_ATTRIBUTE, Options())


def capture(
    original: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Captured:
    """The program's last inputs are the arrays among the arguments, in order."""
    options = options_of(original)
    fn, own = wrappers.unbound(wrappers.plain_source(original))
    hidden = {name: statics.hide_argument(value) for name, value in kwargs.items()}
    arrays, tree = jax.tree.flatten((tuple(map(statics.hide_argument, (*own, *args))), hidden))
    paths: list[str | None] = []
    bucketed = []

    def pure(*values: Any) -> Any:
        args, kwargs = statics.reveal(tree.unflatten(values))
        named = arguments.by_name(fn, args, kwargs)
        paths.extend(map(arguments.leaf_paths(named).get, map(id, values)))
        bucketed.extend(arguments.bucketed_sizes(named, options))
        # The arguments again, since a Flax NNX step leaves its results in them.
        everything = jax.tree.leaves((fn(*args, **kwargs), args, kwargs))
        return [x for x in everything if statics.is_array(x) and not isinstance(x, jax.Ref)]

    with primitive.as_written():
        source, consts, _ = compat.trace(pure, *arrays)
    inputs = set(source.invars)
    computed = [isinstance(x, Var) and x not in inputs for x in source.outvars]
    source, _ = pe.dce_jaxpr(source, computed, instantiate=True)
    program = Program(source, [None] * len(consts) + paths, bucketed)
    first = len(consts) + sum(map(statics.is_array, jax.tree.leaves(own)))
    return Captured(program, options, [*consts, *arrays], first)
