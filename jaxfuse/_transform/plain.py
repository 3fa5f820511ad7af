"""Call a function that has no `jit` of its own.

The rule: a trace is used again only for arrays of the same types beside equal plain values. Any
other call traces the function anew, and an equal program is not compiled again.
"""

import functools
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.core
import numpy as np
from jaxfuse._base import compat, failure
from jaxfuse._base.jitted import INLINE, jit, options_of_jit
from jaxfuse._base.options import Options
from jaxfuse._engine.program import Program
from jaxfuse._transform import arguments, executables, plain_values, statics, twins
from jaxfuse._transform.results import Outline
from jaxfuse._transform.transformations import call_program

Function = Callable[..., Any]
_flatten = jax.tree_util.default_registry.flatten
# Learned as they are seen: JAX does not export the classes, and `isinstance` is slow for them.
_typed_by_jax: set[type] = set()


class Caller:
    """With `splits_state`, it sees to Flax NNX state among the arguments."""

    def __init__(self, fn: Function, options: Options, splits_state: bool = True) -> None:
        self._fn, self._options, self._splits_state = fn, options, splits_state
        self._is_partial = isinstance(fn, functools.partial)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        leaves, tree = _flatten((args, kwargs))
        situation = compat.situation()
        # Under an outer `jit`, that one decides when to trace again.
        key = None if situation == "staged" else self._key(leaves, tree)
        kept = executables.kept_for(self._options)
        if (trace := kept.get(key)) is not None:
            return trace.run(leaves, situation, is_worth_a_jit=True)
        if self._splits_state and _has_nnx_state((args, kwargs)):
            return self._with_state(*args, **kwargs)
        with failure.survivable(self._options):
            trace = _Trace(self._fn, self._options, args, kwargs, holds_still=key is not None)
        if trace is None:
            return self._fn(*args, **kwargs)
        # A function that has changed its arguments would do so again.
        is_kept = key is not None and trace.is_reusable and key == self._key(leaves, tree)
        # While only plain values change, a `jit` for each would compile equal programs.
        types = self, tree, tuple(var.aval for var in trace.source.invars)
        is_first = is_kept and types not in kept
        if is_kept:
            kept[key], kept[types] = trace, True
        return trace.run(leaves, situation, is_worth_a_jit=is_first)

    def _key(self, leaves: Sequence[Any], tree: Any) -> Hashable | None:
        parts = [
            x.aval
            if type(x) in _typed_by_jax
            else (x.shape, x.dtype)
            if type(x) is np.ndarray and x.dtype.kind in "biufc"
            else _key_of_leaf(x)
            for x in leaves
        ]
        if self._is_partial:
            parts += _held_by(self._fn)
        return (self, tree, *parts) if all(parts) else None

    @functools.cached_property
    def _with_state(self) -> Function:
        """NNX's wrapper splits and merges the state, and we take the place of its `jax.jit`."""
        wrapper = sys.modules["flax.nnx"].jit(self._fn)
        pure = twins.undecorated(options_of_jit(wrapper.jitted_fn)[0])
        caller = Caller(pure, self._options, splits_state=False)
        caller._key = self._key
        wrapper.jitted_fn = lambda *args, **kwargs: caller.call(args, kwargs)
        return wrapper


class _Trace:
    """With `holds_still`, its constants are compiled into the program, as `jax.jit` does."""

    def __init__(
        self, fn: Function, options: Options, args: Any, kwargs: Any, holds_still: bool
    ) -> None:
        self._name, self._options, self._holds_still = arguments.name_of(fn), options, holds_still
        leaves = jax.tree.leaves((args, kwargs))
        self._places = [i for i, leaf in enumerate(leaves) if statics.is_traced(leaf)]
        found = []

        @functools.wraps(fn, updated=())
        def traceable(*given: Any, **by_name: Any) -> list[Any]:
            arrays = jax.tree.leaves((given, by_name))
            own_args, own_kwargs = statics.with_arrays(args, kwargs, arrays)
            named = arguments.by_name(fn, own_args, own_kwargs)
            paths = list(map(arguments.leaf_paths(named).get, map(id, arrays)))
            bucketed = arguments.bucketed_sizes(named, options)
            result = fn(*own_args, **own_kwargs)
            found.extend([paths, bucketed, Outline(self._name, result)])
            return list(filter(statics.is_array, jax.tree.leaves(result)))

        by_name = {name: statics.only_arrays(x) for name, x in kwargs.items()}
        with failure.users_code():
            traced = jax.make_jaxpr(traceable)(*map(statics.only_arrays, args), **by_name)
        paths, self._bucketed, self._outline = found
        self.source, self._constants = compat.constants_as_inputs(traced.jaxpr), traced.consts
        self._paths = [None] * len(self._constants) + paths
        has_tracers = any(isinstance(x, jax.core.Tracer) for x in self._constants)
        self.is_reusable = self._outline.is_reusable and not has_tracers
        # Their `id`s are in the key.
        self._held = jax.tree.leaves((fn.args, fn.keywords)) if hasattr(fn, "keywords") else ()

    def run(self, leaves: list[Any], situation: str, is_worth_a_jit: bool) -> Any:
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


def _key_of_leaf(leaf: Any) -> Hashable | None:
    if type(leaf) in (int, float, bool, str) or not statics.is_traced(leaf):
        return plain_values.key_of(leaf)
    if hasattr(leaf, "aval"):
        _typed_by_jax.add(type(leaf))
    return jax.typeof(leaf)


def _held_by(partial: Any) -> list[Hashable | None]:
    """What a partial holds can change, as arguments can. Its JAX arrays are constants."""
    leaves, tree = _flatten((arguments.unbound(partial.func)[1], partial.args, partial.keywords))
    keys = (id(x) if isinstance(x, jax.Array) else plain_values.key_of(x) for x in leaves)
    return [(tree,), *keys]


def _has_nnx_state(tree: Any) -> bool:
    if (nnx := sys.modules.get("flax.nnx")) is None:
        return False

    def is_state(node: Any) -> bool:
        return isinstance(node, nnx.Variable | nnx.Pytree)

    return any(map(is_state, jax.tree.leaves(tree, is_state)))
