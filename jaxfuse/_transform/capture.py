"""Trace a call to any function, decorated or not, without running it or changing its arguments."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend.core import Var
from jax.interpreters import partial_eval as pe
from jaxfuse._base import compat
from jaxfuse._base.jitted import is_jitted, jit, options_of_jit
from jaxfuse._base.options import Options
from jaxfuse._engine.program import Program
from jaxfuse._engine.rewrite import Setting
from jaxfuse._transform import arguments, setting, statics, wrappers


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
    fn, own = arguments.unbound(wrappers.plain_source(original))
    # One that has been pickled no longer shows its options.
    if is_jitted(fn) and vars(fn) and (found := options_of_jit(fn))[1]["compiler_options"]:
        # Inside a trace, JAX refuses or ignores them.
        fn = jit(found[0], **found[1] | {"compiler_options": None})
    args = (*own, *args)
    arrays = list(filter(statics.is_array, jax.tree.leaves((args, dict(kwargs)))))
    paths: list[str | None] = []
    bucketed = []

    def pure(*values: Any) -> Any:
        traced = (y for x, y in zip(arrays, values) if statics.is_traced(x))
        own_args, own_kwargs = statics.with_arrays(args, kwargs, traced)
        named = arguments.by_name(fn, own_args, own_kwargs)
        paths[:] = map(arguments.leaf_paths(named).get, map(id, values))
        bucketed[:] = arguments.bucketed_sizes(named, options)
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
