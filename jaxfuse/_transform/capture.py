"""Trace a call to any function, decorated or not, without running it or changing its arguments."""

import contextlib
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


def capture(
    original: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Captured:
    """The program's last inputs are the arrays among the arguments, in order."""
    options = wrappers.options_of(original)
    fn, own = wrappers.unbound(wrappers.plain_source(original))
    call = statics.Call((*own, *args), kwargs)
    arrays, tree = jax.tree.flatten(call.hide(call.static))
    paths: list[str | None] = []
    bucketed = []

    def pure(*values: Any, with_sizes: bool = False) -> Any:
        if with_sizes:
            values = tuple(x if statics.is_size(x) else y for x, y in zip(arrays, values))
        args, kwargs = call.reveal(*tree.unflatten(values))
        named = arguments.by_name(fn, args, kwargs)
        paths[:] = map(arguments.leaf_paths(named).get, map(id, values))
        bucketed[:] = arguments.bucketed_sizes(named, options)
        # The arguments again, since a Flax NNX step leaves its results in them.
        everything = jax.tree.leaves((fn(*args, **kwargs), args, kwargs))
        return [x for x in everything if statics.is_array(x) and not isinstance(x, jax.Ref)]

    with primitive.as_written():
        traced = None
        # As in a call, NumPy integers inside trees are data unless the function needs their values.
        with contextlib.suppress(*(Exception,) if call.sizes else ()):
            traced = compat.trace(pure, *arrays)
        source, consts, _ = traced or compat.trace(
            functools.partial(pure, with_sizes=True), *arrays
        )
    inputs = set(source.invars)
    computed = [isinstance(x, Var) and x not in inputs for x in source.outvars]
    source, _ = pe.dce_jaxpr(source, computed, instantiate=True)
    program = Program(source, [None] * len(consts) + paths, bucketed)
    first = len(consts) + sum(map(statics.is_array, jax.tree.leaves(own)))
    return Captured(program, options, [*consts, *arrays], first)
