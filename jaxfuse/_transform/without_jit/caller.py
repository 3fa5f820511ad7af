"""Call a function that has no `jit` of its own.

The rule: a trace is used again only for arrays of the same types beside equal readable values. Any
other call traces the function anew, and an equal program is not compiled again.
"""

import contextlib
import functools
import sys
import warnings
import weakref
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jaxfuse._base import compat, failure
from jaxfuse._base.jitted import INLINE, jit, options_of_jit
from jaxfuse._base.options import Options
from jaxfuse._transform.arguments import naming, readable_values, statics
from jaxfuse._transform.carrying import executables, fingerprints
from jaxfuse._transform.jits import twins
from jaxfuse._transform.watching.seen import with_calls_seen
from jaxfuse._transform.without_jit.outline import Outline, Parted
from jaxfuse._transform.without_jit.traces import Function, Trace

_flatten = jax.tree_util.default_registry.flatten
# Learned as they are seen: JAX does not export the classes, and `isinstance` is slow for them.
_typed_by_jax: set[type] = set()
_array_types: set[type] = {np.ndarray, np.float16, np.float32, np.float64}
_PLAINEST = int, float, bool, str
MANY_TRACES = 100
_ADVICE = (
    f"jaxfuse has traced {{}} {MANY_TRACES} times, since its arguments hold a Python number that "
    "changes, or an object that could. To trace it once, put jax.jit inside or outside the "
    "decorator, or pass only arrays and unchanging values, as with a step count in an array."
)


class _HasState(TypeError):
    """Only tracing raises it, so nothing has run."""


class Caller:
    """With an `original`, `fn` is what Flax NNX has made of that, and takes its state split up."""

    def __init__(self, fn: Function, options: Options, original: Function | None = None) -> None:
        self._fn, self._options, self._splits_state = fn, options, original is None
        self._partial = next((x for x in (fn, original) if isinstance(x, functools.partial)), None)
        self._traces = 0
        # For arrays alone, a `jit` follows the same rule, and more quickly.
        self._suits_a_jit = self._partial is None

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        leaves, tree = _flatten((args, kwargs))
        situation = compat.situation()
        # Under an outer `jit`, that one decides when to trace again.
        if situation == "staged":
            return self._call(args, kwargs, None)
        if self._suits_a_jit and (
            _array_types.issuperset(map(type, leaves)) or _are_arrays(leaves)
        ):
            try:
                result = self._jitted(*args, **kwargs)
            except TypeError as error:
                # Looking for NNX state, or NumPy arrays of strings, at every call would be slow.
                if not isinstance(error, _HasState) and all(map(statics.is_traced, leaves)):
                    raise
                self._suits_a_jit = False
            else:
                return result.whole() if type(result) is Parted else result
        key = self._key(leaves, tree)
        if (trace := executables.kept_for(self._options).get(key)) is not None:
            return trace.run(leaves, situation, is_worth_a_jit=True)
        with _explaining_leaks():
            return self._call(args, kwargs, key)

    def _call(self, args: Any, kwargs: Any, key: Hashable | None) -> Any:
        """Trace anew, and keep the trace if there is a `key`."""
        if self._splits_state and _has_nnx_state((args, kwargs)):
            return self._with_state(*args, **kwargs)
        trace, (leaves, tree) = None, _flatten((args, kwargs))
        with failure.survivable(self._options):
            trace = Trace(self._fn, self._options, args, kwargs, holds_still=key is not None)
        if trace is None:
            return self._fn(*args, **kwargs)
        is_first, situation = False, compat.situation()
        self._traces += situation != "staged"
        if self._traces == MANY_TRACES and situation != "staged":
            warnings.warn(_ADVICE.format(naming.name_of(self._fn)), RuntimeWarning, stacklevel=4)
        # A function that has changed its arguments would do so again.
        if key is not None and trace.is_reusable and key == self._key(leaves, tree):
            # While only readable values change, a `jit` for each would compile equal programs.
            kept = executables.kept_for(self._options)
            types = self, tree, tuple(var.aval for var in trace.source.invars)
            is_first, kept[key], kept[types] = types not in kept, trace, True
        return trace.run(leaves, situation, is_worth_a_jit=is_first)

    @functools.cached_property
    def _jitted(self) -> Function:
        caller = weakref.proxy(self)

        @functools.wraps(self._fn, updated=())
        def traceable(*args: Any, **kwargs: Any) -> Any:
            if caller._splits_state and _has_nnx_state((args, kwargs)):
                raise _HasState
            result = caller._call(args, kwargs, None)
            outline = Outline(naming.name_of(caller._fn), result)
            caller._suits_a_jit &= outline.is_reusable
            return outline.parted(result)

        jitted = jit(traceable, inline=INLINE)
        return with_calls_seen(jitted, executables.apart(self._options))

    def _key(self, leaves: Sequence[Any], tree: Any) -> Hashable | None:
        parts = [
            x.aval
            if type(x) in _typed_by_jax
            else (x.shape, x.dtype)
            if type(x) is np.ndarray and x.dtype.kind in "biufc"
            else _key_of_leaf(x)
            for x in leaves
        ]
        if self._partial is not None:
            parts += _held_by(self._partial)
        return (self, tree, *parts) if all(parts) else None

    @functools.cached_property
    def _with_state(self) -> Function:
        """NNX's wrapper splits and merges the state, and we take the place of its `jax.jit`."""
        wrapper = sys.modules["flax.nnx"].jit(self._fn)
        pure = twins.undecorated(options_of_jit(wrapper.jitted_fn)[0])
        caller = Caller(pure, self._options, self._fn)
        wrapper.jitted_fn = lambda *args, **kwargs: caller.call(args, kwargs)
        return wrapper


@contextlib.contextmanager
def _explaining_leaks() -> Iterator[None]:
    try:
        yield
    except jax.errors.UnexpectedTracerError as error:
        error.add_note(
            "With no jit of its own, a decorated function is traced again whenever an argument "
            "could have changed, and an earlier trace seems to have stored an array. Return it "
            "instead, or fill a cache inside `with jax.ensure_compile_time_eval():`."
        )
        raise


def _are_arrays(leaves: Sequence[Any]) -> bool:
    for leaf in leaves:
        if type(leaf) not in _array_types:
            if type(leaf) in _PLAINEST or not isinstance(leaf, jax.Array):
                return False
            _array_types.add(type(leaf))
    return True


def _key_of_leaf(leaf: Any) -> Hashable | None:
    if type(leaf) in _PLAINEST or not statics.is_traced(leaf):
        return readable_values.key_of(leaf)
    if hasattr(leaf, "aval"):
        _typed_by_jax.add(type(leaf))
    return jax.typeof(leaf)


def _held_by(partial: Any) -> list[Hashable | None]:
    """What a partial holds can change, as arguments can. Its JAX arrays are constants."""
    leaves, tree = _flatten((naming.unbound(partial.func)[1], partial.args, partial.keywords))
    keys = (
        fingerprints.of_value(x) if isinstance(x, jax.Array) else readable_values.key_of(x)
        for x in leaves
    )
    return [(tree,), *keys]


def _has_nnx_state(tree: Any) -> bool:
    if (nnx := sys.modules.get("flax.nnx")) is None:
        return False

    def is_state(node: Any) -> bool:
        return isinstance(node, nnx.Variable | nnx.Pytree)

    return any(map(is_state, jax.tree.leaves(tree, is_state)))
