"""A `jax.jit` whose calls are seen: under `enable`, and under "measure"."""

import contextlib
from collections.abc import Hashable
from typing import Any

import jax
from jaxfuse._base import compat
from jaxfuse._base.compat import calls
from jaxfuse._base.jitted import options_of_jit
from jaxfuse._base.options import Options, disabled
from jaxfuse._base.recent import RecentByContext
from jaxfuse._base.steps import Step
from jaxfuse._transform import arguments
from jaxfuse._transform.first_calls import Call, FirstCalls, listen_for_compilations


class Watched:
    """The steps of one `jit`, by their arguments' types."""

    def __init__(self, jitted: Any, options: Options) -> None:
        self._jitted, self._options = jitted, options
        fn, own = options_of_jit(jitted)
        self._name = arguments.name_of(fn)
        self._static_places, self._static_names = own["static_argnums"], own["static_argnames"]
        self._steps = RecentByContext()
        # Of its steps with dots, whatever their shapes. Only `--calls` has them all counted.
        self._calls = 0
        if options.watch:
            listen_for_compilations()

    def copy(self) -> Any:
        copy = calls.intercepted(self._jitted, self._answer)
        vars(copy)["clear_cache"] = self.clear_cache
        return copy

    def clear_cache(self) -> None:
        self._steps = RecentByContext()
        self._jitted.clear_cache()
        calls.intercepted(self._jitted, self._answer).clear_cache()

    def _answer(self, args: Any, kwargs: Any) -> calls.Answer:
        config, watch = jax.config, self._options.watch
        is_debugged = config.jax_disable_jit or config.jax_debug_nans or config.jax_debug_infs
        if is_debugged or disabled() or compat.situation() != "eager":
            return calls.passed_on(self._jitted, args, kwargs)
        if (found := self._read(args, kwargs)) is None:
            return calls.passed_on(self._jitted, args, kwargs)
        steps, (key, call) = self._steps.within(compat.context()), found
        if (first := steps.get(key)) is None:
            first = steps[key] = FirstCalls(self._jitted, self._options, Step(self._name), call)
            if watch:
                watch.steps.append(first.step)
                watch.runs_on(jax.default_backend(), is_timed=watch.compares)
        if watch is None:
            return first.answer(call, may_hand_over=True)
        if watch.most_calls is not None and self._calls >= watch.most_calls:
            watch.end()
        answer = first.answer(call, may_hand_over=watch.most_calls is None)
        self._calls += first.has_dots
        first.step.calls += 1
        return calls.counting(answer, first.step)

    def _read(self, args: Any, kwargs: Any) -> tuple[Hashable, Call] | None:
        """None for an argument that JAX cannot take. It has the words for that."""
        places = [place + len(args) * (place < 0) for place in self._static_places]
        named = {**dict(enumerate(args)), **kwargs}
        static = [(x, named.pop(x)) for x in (*places, *self._static_names) if x in named]
        with contextlib.suppress(Exception):
            hash(tuple(static))
            leaves, tree = jax.tree.flatten(list(named.values()))
            # Not weak types, which often change once, after the first call.
            types = ((x.shape, x.dtype) for x in map(jax.typeof, leaves))
            return (*static, *named, tree, *types), Call(args, kwargs, leaves)
        return None
