"""A `jax.jit` whose calls are seen: under `--compare`, `--calls` and "measure"."""

import contextlib
from collections.abc import Hashable
from typing import Any

import jax
from jaxfuse._base import compat
from jaxfuse._base.compat import calls
from jaxfuse._base.jitted import options_of_jit, static_among
from jaxfuse._base.options import Options, disabled
from jaxfuse._base.recent import RecentByContext
from jaxfuse._base.steps import Step
from jaxfuse._transform.arguments import naming
from jaxfuse._transform.arguments.call import Call
from jaxfuse._transform.watching.first_calls import FirstCalls, listen_for_compilations

# JAX keeps this many compiled steps. One that we forgot sooner would be timed again and again.
MOST_STEPS = 8192


class Watched:
    """The steps of one `jit`, by their arguments' types."""

    def __init__(self, jitted: Any, options: Options) -> None:
        self._jitted, self._options = jitted, options
        fn, own = options_of_jit(jitted)
        self._name = naming.name_of(fn)
        self._static, self._steps = static_among(own), RecentByContext(MOST_STEPS)
        # The calls of steps with dots, whatever their shapes. Only `--calls` counts them all.
        self._calls = 0
        if options.watch:
            listen_for_compilations()

    def copy(self) -> Any:
        copy = calls.intercepted(self._jitted, self._answer)
        vars(copy)["clear_cache"] = self.clear_cache
        return copy

    def clear_cache(self) -> None:
        self._steps = RecentByContext(MOST_STEPS)
        self._jitted.clear_cache()
        calls.intercepted(self._jitted, self._answer).clear_cache()

    def _answer(self, args: Any, kwargs: Any) -> calls.Answer | None:
        config, watch = jax.config, self._options.watch
        is_debugged = config.jax_disable_jit or config.jax_debug_nans or config.jax_debug_infs
        if is_debugged or disabled() or compat.situation() != "eager":
            return None
        if (found := self._call(args, kwargs)) is None:
            return None
        steps, (call, key) = self._steps.within(compat.context()), found
        if (first := steps.get(key)) is None:
            first = steps[key] = FirstCalls(self._jitted, self._options, Step(self._name), call)
            if watch:
                watch.steps.append(first.step)
        if watch is None:
            return first.answer(call, may_hand_over=True)
        if watch.most_calls is not None and self._calls >= watch.most_calls:
            watch.end()
        answer = first.answer(call, may_hand_over=watch.most_calls is None)
        self._calls += first.has_dots
        first.step.calls += 1
        return calls.counting(answer, first.step)

    def _call(self, args: Any, kwargs: Any) -> tuple[Call, Hashable] | None:
        """None for an argument that JAX cannot take. It has the words for that."""
        with contextlib.suppress(Exception):
            call = Call(args, kwargs, self._static)
            hash(key := call.key)
            return call, key
        return None
