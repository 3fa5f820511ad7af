"""Call a function that has no `jit` of its own, compiling it once for each set of statics."""

import contextlib
import contextvars
import functools
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jaxfuse._base.jitted import INLINE
from jaxfuse._transform import contents, numbers, results, statics
from jaxfuse._transform.weak_cache import WeakCache

Function = Callable[..., Any]


class _WrongRoute(TypeError):
    """This way of compiling does not suit the arguments. Only tracing raises it, so nothing ran."""


@dataclass
class _Compiled:
    function: Function
    # One for each trace that has numbers among its inputs.
    arithmetic: list[numbers.Arithmetic] = field(default_factory=list)


@dataclass
class _Attempt:
    """One way to make one call. A trace reads it from `_attempt`, and so does not hold it."""

    call: statics.Call
    static: Sequence[int]
    fed: Sequence[int]
    versions: list[statics.Version]
    is_last: bool
    arithmetic: numbers.Arithmetic | None = None
    changed_objects: bool = False

    @property
    def numbers(self) -> list[Any]:
        return [self.call.leaves[index] for index in self.fed]


_attempt: contextvars.ContextVar[_Attempt] = contextvars.ContextVar("jaxfuse_attempt")
_array_types: set[type] = {np.ndarray, np.float16, np.float32, np.float64}


class Caller:
    """`merge` makes a merging twin of a `jax.jit` or an `nnx.jit`."""

    def __init__(self, fn: Function, merge: Callable[[Any], Function]) -> None:
        self._fn, self._merge = fn, merge
        # What a partial holds can change, as arguments can.
        self._held = [fn] if isinstance(fn, functools.partial) else []
        self._for_arrays: Function | None = None
        self._compiled: WeakCache[_Compiled] = WeakCache()
        self._feedback = numbers.Feedback()
        self._changes_objects = False
        # These go by hashes, since a tree's structure may hold the user's objects.
        self._not_for_arrays: set[int] = set()
        self._failed: set[int] = set()
        self._number_results: dict[int, set[int]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Caller, (self._fn, self._merge)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        leaves, tree = jax.tree_util.default_registry.flatten((args, kwargs))
        if self._held or (self._not_for_arrays and hash(tree) in self._not_for_arrays):
            return self._call_with_statics(statics.Call(args, kwargs))
        if not _array_types.issuperset(map(type, leaves)):
            _learn_types(leaves)
            if not _array_types.issuperset(map(type, leaves)):
                return self._call_with_statics(statics.Call(args, kwargs))
        if self._for_arrays is None:
            self._for_arrays = self._compile(self._trace_arrays, has_state=False)
        try:
            result = self._for_arrays(*args, **kwargs)
        except TypeError as error:
            # Looking at every call for NNX state, or for NumPy arrays of strings, would be slow.
            if not isinstance(error, _WrongRoute) and all(map(statics.is_array, leaves)):
                raise
            self._not_for_arrays.add(hash(tree))
        else:
            return self._joined(result, (), ()) if type(result) is results.Split else result
        return self._call_with_statics(statics.Call(args, kwargs))

    def _compile(self, trace: Callable[[Any, Any], Any], has_state: bool) -> Function:
        @functools.wraps(self._fn)
        def traceable(*args: Any, **kwargs: Any) -> Any:
            return trace(args, kwargs)

        jit = sys.modules["flax.nnx"].jit if has_state else jax.jit
        return self._merge(jit(traceable, inline=INLINE))

    def _call_with_statics(self, call: statics.Call) -> Any:
        fed = self._feedback.fed_back(call)
        if not fed and not call.sizes:
            return self._try(call, call.static, (), is_last=True)
        routes = [([i for i in call.static if i not in x], x) for x in numbers.choices(fed)]
        routes.append((call.static, ()))
        if call.sizes:
            routes += [(sorted([*static, *call.sizes]), x) for static, x in routes]
        flags = tuple(x for x in call.leaves if type(x) in (bool, str))
        failed = []
        for static, chosen in routes:
            is_last = (static, chosen) == routes[-1]
            route = hash((call.tree, flags, tuple(static), chosen))
            if route in self._failed and not is_last:
                continue
            try:
                result = self._try(call, static, chosen, is_last)
            except _WrongRoute as error:
                failed += [] if error.args else [route]
                continue
            # Only now is it clear that the routes were at fault, and not the function.
            self._failed.update(failed)
            return result

    def _try(
        self, call: statics.Call, static: Sequence[int], fed: Sequence[int], is_last: bool
    ) -> Any:
        values = [*(call.leaves[index] for index in static), *self._held]
        attempt = _Attempt(call, static, fed, list(map(statics.Version, values)), is_last)
        key, watched = self._identify(attempt)
        compiled = self._compiled.get(key)
        if compiled is None:
            compiled = _Compiled(self._compile(self._trace, call.has_state))
            self._compiled.put(key, compiled, watched)
        given = attempt.numbers
        if any(arithmetic.run(given) is None for arithmetic in compiled.arithmetic):
            raise _WrongRoute("for these values only")
        # The device does not use a number that is too large for it, or `run` would have said so.
        too_large = {i: type(x)() for i, x in zip(fed, given) if not numbers.fits(x)}
        args, kwargs = call.hide(static, too_large)
        token = _attempt.set(attempt)
        try:
            result = compiled.function(*args, **kwargs)
        finally:
            _attempt.reset(token)
            if attempt.arithmetic is not None:
                compiled.arithmetic.append(attempt.arithmetic)
            if attempt.changed_objects:
                self._changes_objects = True
                attempt.versions = list(map(statics.Version, values))
                key, watched = self._identify(attempt)
                self._compiled.put(key, compiled, watched)
        return self._joined(result, call.leaves, given) if type(result) is results.Split else result

    def _identify(self, attempt: _Attempt) -> tuple[Hashable, list[Any]]:
        """Two functions that bump one counter would otherwise make each other trace forever."""
        found = [version.identify(self._changes_objects) for version in attempt.versions]
        key = attempt.call.has_state, tuple(attempt.fed), *(key for key, _ in found)
        return key, [x for _, watched in found for x in watched]

    def _joined(self, split: results.Split, leaves: Sequence[Any], given: Sequence[Any]) -> Any:
        result, own = results.join(split, leaves, given)
        self._feedback.note(own, leaves)
        return result

    def _trace_arrays(self, args: Any, kwargs: Any) -> Any:
        if any(map(statics.is_nnx_state, statics.flatten((args, kwargs))[0])):
            raise _WrongRoute
        return results.split(self._checked(self._fn(*args, **kwargs), ()), {})

    def _trace(self, args: Any, kwargs: Any) -> Any:
        attempt = _attempt.get()
        given = {index: attempt.call.leaves[index] for index in attempt.static}
        known = list(contents.tracers_in(version.value for version in attempt.versions))

        def run(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
            args, kwargs = attempt.call.reveal(args, kwargs)
            return self._checked(self._fn(*args, **kwargs), known)

        try:
            # Python code that needs a value from a tracer may fail in any way.
            with contextlib.suppress(*() if attempt.is_last else (Exception,)):
                if attempt.fed:
                    result = self._trace_numbers(attempt, run, args, kwargs)
                else:
                    result = run(args, kwargs)
                    leaves, tree = statics.flatten(result)
                    self._number_results[hash(tree)] = {
                        i for i, x in enumerate(leaves) if numbers.is_number(x) or type(x) is bool
                    }
                if (
                    attempt.arithmetic is None
                    or attempt.arithmetic.run(attempt.numbers) is not None
                ):
                    return results.split(result, given, attempt.arithmetic)
            raise _WrongRoute
        finally:
            for version in attempt.versions:
                attempt.changed_objects |= version.accept_changes()

    def _trace_numbers(self, attempt: _Attempt, run: Function, args: Any, kwargs: Any) -> Any:
        from jaxfuse._base import compat

        inputs, structure = statics.flatten((args, kwargs))
        # Holes are no leaves.
        places = [index - sum(i < index for i in attempt.static) for index in attempt.fed]
        found = []

        def of_numbers(*values: Any) -> list[Any]:
            replaced = dict(zip(places, values))
            own = structure.unflatten([replaced.get(i, x) for i, x in enumerate(inputs)])
            # NNX state can be changed only in the trace that made it, so this one gets a copy.
            own = jax.tree.map(lambda x: x, own) if attempt.call.has_state else own
            found.extend(statics.flatten(run(*own)))
            return [x if statics.is_array(x) else 0 for x in found[0]]

        jaxpr, consts, _ = compat.trace(of_numbers, *(inputs[place] for place in places))
        leaves, tree = found
        wanted = self._number_results.get(hash(tree))
        arithmetic = numbers.Arithmetic(jaxpr, len(places), wanted)
        lost = (i for i in wanted or () if i not in arithmetic.outputs)
        text = [str(tree), *(x for x in leaves if isinstance(x, str))]
        if any(statics.is_array(leaves[i]) for i in lost) or any(map(_shows_a_tracer, text)):
            raise _WrongRoute
        attempt.arithmetic = arithmetic
        if attempt.call.has_state:
            return run(args, kwargs)
        outputs = compat.evaluate(jaxpr, *consts, *(inputs[place] for place in places))
        return tree.unflatten(y if statics.is_array(x) else x for x, y in zip(leaves, outputs))

    def _checked(self, result: Any, known: Sequence[Any]) -> Any:
        results.refuse_tracers(getattr(self._fn, "__name__", "The function"), result, known)
        return result


def _learn_types(leaves: Sequence[Any]) -> None:
    for kind, leaf in {type(leaf): leaf for leaf in leaves}.items():
        if kind not in _array_types and isinstance(leaf, jax.Array):
            _array_types.add(kind)
            contents.JAX_ARRAY_TYPES.add(kind)


def _shows_a_tracer(text: str) -> bool:
    return any(mark in text for mark in ("Tracer<", "Tracer(", "Traced<"))
