"""Rewrite the loops that a script runs with no `jit` around them.

JAX traces such a loop as usual, and then asks its primitive to run it. Only that last step is
ours, so Python bounds, `grad`, `vmap` and `jax.disable_jit` are JAX's business as before.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.extend.core.primitives import scan_p, while_p
from jaxfuse._base import compat, failure
from jaxfuse._base.jitted import jit
from jaxfuse._base.options import Options, disabled
from jaxfuse._base.steps import Step
from jaxfuse._transform.decorating import wrappers

_BODIES = {scan_p: "jaxpr", while_p: "body_jaxpr"}
# Under these, JAX runs a loop in its own way, to show or to check each operation.
_SWITCHES = "jax_disable_jit", "jax_debug_nans", "jax_debug_infs", "eager_constant_folding"


class _Loop:
    def __init__(self, run: Callable[..., Any]) -> None:
        self.run = run
        self._bodies: weakref.WeakSet[Any] = weakref.WeakSet()
        self._steps: list[Step] = []

    def counting(self, body: Any, steps: list[Step], *args: Any) -> Any:
        """Run it, and note for the verdict whether JAX would have compiled it again."""
        for step in self._steps if body not in self._bodies else ():
            step.shared += 1
        self._bodies.add(body)
        known, results = len(steps), self.run(*args)
        self._steps = self._steps or steps[known : known + 1]
        return results


def take_over(options: Options, undo: contextlib.ExitStack) -> None:
    for primitive in _BODIES:
        undo.callback(primitive.def_impl, primitive.impl)
        primitive.def_impl(functools.partial(_run, primitive, primitive.impl, options))


def _run(
    primitive: Primitive, jaxs: Callable[..., Any], options: Options, /, *args: Any, **params: Any
) -> Any:
    run = functools.partial(jaxs, **params)
    if not (disabled() or any(getattr(jax.config, name, False) for name in _SWITCHES)):
        with failure.survivable(options):
            run = _step_for(primitive, params, options)
    return run(*args)


def _step_for(primitive: Primitive, params: dict[str, Any], options: Options) -> Any:
    """A body that is a new closure at each call gets one step, where JAX compiles each anew."""
    with options.ledger.adding("importing"):
        from jaxfuse._transform.carrying import executables, fingerprints

    kept, body = executables.kept_for(options), params[_BODIES[primitive]]
    key = primitive, fingerprints.of_parameters(params)
    if (loop := kept.get(key)) is None:

        def bind(*args: Any) -> Any:
            return primitive.bind(*args, **params)

        name = f"{primitive.name} of {compat.opened(body).debug_info.func_name}"
        bind.__name__ = bind.__qualname__ = name
        loop = _Loop(wrappers.combined(jit(bind), executables.apart(options)))
    kept[key] = loop
    if options.watch and options.watch.compares:
        return functools.partial(loop.counting, body, options.watch.steps)
    return loop.run
