"""Trace a call to any function, decorated or not, without running it or changing its arguments."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Var
from jax.interpreters import partial_eval as pe
from jaxfuse._base import compat
from jaxfuse._base.jitted import static_among
from jaxfuse._base.options import Options
from jaxfuse._engine.program import Program
from jaxfuse._engine.rewrite import Setting
from jaxfuse._transform.arguments import naming, statics
from jaxfuse._transform.arguments.call import Call
from jaxfuse._transform.carrying import setting
from jaxfuse._transform.decorating import wrappers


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


def as_its_jit_takes_them(
    fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Sequence[Any], Mapping[str, Any]]:
    """A `jax.jit` traces any number that is not static, so that is an input of its program."""
    if wrappers.is_equinox_jit(fn) or (options := wrappers.options_of_its_jit(fn)) is None:
        return args, kwargs
    call = Call(args, kwargs, static_among(options))
    is_number = [isinstance(x, int | float | complex | np.generic) for x in call.arrays]
    arrays = (jnp.asarray(x) if own else x for x, own in zip(call.arrays, is_number))
    return call.holding(arrays) if any(is_number) else (args, kwargs)


def capture(
    original: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Captured:
    """The program's last inputs are the arrays among the arguments, in order."""
    options = wrappers.options_of(original)
    fn, own = naming.unbound(wrappers.plain_source(original))
    fn = wrappers.without_compiler_options(fn)
    args = (*own, *args)
    arrays = list(filter(statics.is_array, jax.tree.leaves((args, dict(kwargs)))))
    paths: list[str | None] = []
    bucketed = []

    def pure(*values: Any) -> Any:
        traced = (y for x, y in zip(arrays, values) if statics.is_traced(x))
        own_args, own_kwargs = statics.with_arrays(args, kwargs, traced)
        named = naming.by_name(fn, own_args, own_kwargs)
        paths[:] = map(naming.leaf_paths(named).get, map(id, values))
        bucketed[:] = naming.bucketed_sizes(named, options)
        # The arguments again, since a Flax NNX step leaves its results in them.
        everything = jax.tree.leaves((fn(*own_args, **own_kwargs), own_args, own_kwargs))
        return [x for x in everything if statics.is_array(x) and not isinstance(x, jax.Ref)]

    source, consts, _ = compat.trace(pure, *arrays)
    inputs = set(source.invars)
    computed = [isinstance(x, Var) and x not in inputs for x in source.outvars]
    source, _ = pe.dce_jaxpr(source, computed, instantiate=True)
    program = Program(source, [None] * len(consts) + paths, bucketed)
    first = len(consts) + sum(map(statics.is_array, jax.tree.leaves(own)))
    return Captured(program, options, [*consts, *arrays], first)
