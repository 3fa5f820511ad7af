"""Rewrite the loops that a script runs with no `jit` around them.

JAX traces such a loop as usual, and then asks its primitive to run it. Only that last step is
ours, so Python bounds, `grad`, `vmap` and `jax.disable_jit` are JAX's business as before.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.extend.core.primitives import scan_p, while_p
from jaxfuse._base import compat, failure
from jaxfuse._base.jitted import jit
from jaxfuse._base.options import Options, disabled
from jaxfuse._transform.carrying import fingerprints
from jaxfuse._transform.decorating import wrappers

_BODIES = {scan_p: "jaxpr", while_p: "body_jaxpr"}
# Under these, JAX runs a loop in its own way, to show or to check each operation.
_SWITCHES = "jax_disable_jit", "jax_debug_nans", "jax_debug_infs", "eager_constant_folding"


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
    from jaxfuse._transform.carrying import executables

    kept, body = executables.kept_for(options), params[_BODIES[primitive]]
    key = primitive, fingerprints.of_parameters(params)
    if (step := kept.get(key)) is None:

        def loop(*args: Any) -> Any:
            return primitive.bind(*args, **params)

        name = f"{primitive.name} of {compat.opened(body).debug_info.func_name}"
        loop.__name__ = loop.__qualname__ = name
        step = wrappers.combined(jit(loop), executables.apart(options))
    kept[key] = step
    return step
