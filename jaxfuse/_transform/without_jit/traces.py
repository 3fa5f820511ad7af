"""One trace of a function that has no `jit` of its own, and the ways to run it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.core
from jaxfuse._base import compat, failure
from jaxfuse._base.jitted import INLINE, jit
from jaxfuse._base.options import Options
from jaxfuse._engine.program import Program
from jaxfuse._transform.arguments import naming, statics
from jaxfuse._transform.carrying import executables
from jaxfuse._transform.carrying.transformations import call_program
from jaxfuse._transform.without_jit.outline import Outline

Function = Callable[..., Any]


class Trace:
    """A traced call. With `holds_still`, constants are compiled in, as `jax.jit` does."""

    def __init__(
        self, fn: Function, options: Options, args: Any, kwargs: Any, holds_still: bool
    ) -> None:
        self._name, self._options = naming.name_of(fn), options
        leaves = jax.tree.leaves((args, kwargs))
        self._places = [i for i, leaf in enumerate(leaves) if statics.is_traced(leaf)]
        found = []

        @functools.wraps(fn, updated=())
        def traceable(*given: Any, **by_name: Any) -> list[Any]:
            arrays = jax.tree.leaves((given, by_name))
            own_args, own_kwargs = statics.with_arrays(args, kwargs, arrays)
            named = naming.by_name(fn, own_args, own_kwargs)
            paths = list(map(naming.leaf_paths(named).get, map(id, arrays)))
            bucketed = naming.bucketed_sizes(named, options)
            result = fn(*own_args, **own_kwargs)
            found.extend([paths, bucketed, Outline(self._name, result)])
            return list(filter(statics.is_array, jax.tree.leaves(result)))

        by_name = {name: statics.only_arrays(x) for name, x in kwargs.items()}
        with failure.users_code():
            traced = jax.make_jaxpr(traceable)(*map(statics.only_arrays, args), **by_name)
        paths, self._bucketed, self._outline = found
        self.source, self._constants = compat.constants_as_inputs(traced.jaxpr), traced.consts
        self._holds_still = holds_still or not _are_on_the_same_devices([*self._constants, *leaves])
        self._paths = [None] * len(self._constants) + paths
        has_tracers = any(isinstance(x, jax.core.Tracer) for x in self._constants)
        self.is_reusable = self._outline.is_reusable and not has_tracers

    def run(self, leaves: list[Any], situation: str, is_worth_a_jit: bool) -> Any:
        """Under an eager `grad` or `vmap`, a `jit` of its own is quick but compiles once more."""
        arrays = leaves if len(leaves) == len(self._places) else [leaves[i] for i in self._places]
        if situation == "eager":
            return self._outline.around(self._compiled(*arrays))
        return self._outline.around((self._jitted if is_worth_a_jit else self._staged)(*arrays))

    @functools.cached_property
    def _compiled(self) -> Function:
        with failure.survivable(self._options):
            program = Program(self.source, self._paths, self._bucketed)
            return executables.compiled(
                program, self._options, self._name, self._constants, self._holds_still
            )
        return self._jitted

    @functools.cached_property
    def _jitted(self) -> Function:
        """JAX keeps what its transformations make of a `jit`, with this trace's own rules."""
        return jit(self._stage(executables.apart(self._options)), inline=INLINE)

    @property
    def _staged(self) -> Function:
        return self._stage(self._options)

    def _stage(self, options: Options) -> Function:
        source, constants, rest = self.source, self._constants, (self._paths, self._bucketed)
        return lambda *arrays: call_program(source, [*constants, *arrays], options, *rest)


def _are_on_the_same_devices(arrays: Sequence[Any]) -> bool:
    """`jit` asks that of its arguments, but not of its constants."""
    concrete = filter(statics.is_concrete, arrays)
    return len({frozenset(x.devices()) for x in concrete if x.committed}) <= 1
