"""Read a `jax.jit`. Unlike `compat`, this can be imported whatever JAX has renamed."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import jax

# This may add to the key of JAX's caches. Within a first trace, that would make it trace twice.
with contextlib.suppress(Exception):
    import jax.extend

# JAX's own, whoever has replaced it: the command does, and so may Equinox.
jit: Any = inspect.unwrap(jax.jit)
# Inline a `jit` while tracing. Since JAX 0.11, True means while lowering, which hides shardings.
INLINE: Any = getattr(getattr(jax, "Inline", None), "JAX_EARLY", True)


def is_jitted(fn: Any) -> bool:
    return type(fn) is _JITTED


def options_of_jit(jitted: Any) -> tuple[Callable[..., Any], dict[str, Any]]:
    """The function and the keyword arguments that `jax.jit` was given."""
    from jax.experimental.layout import Format

    info = jitted._jit_info

    def placement(side: str) -> Any:
        shardings, layouts = (getattr(info, f"{side}_{k}_leaves") for k in ("shardings", "layouts"))
        leaves = [
            s if layout is None else Format(layout, s) for s, layout in zip(shardings, layouts)
        ]
        return getattr(info, f"{side}_shardings_treedef").unflatten(leaves)

    names = "static_argnums static_argnames donate_argnums donate_argnames keep_unused inline"
    options = {name: getattr(info, name) for name in names.split()}
    options |= {name: value for name in ("device", "backend") if (value := getattr(info, name))}
    if info.fun_signature is None:
        del options["donate_argnames"]
    options["compiler_options"] = dict(info.compiler_options_kvs) or None
    return jitted._fun, options | {f"{side}_shardings": placement(side) for side in ("in", "out")}


def static_among(options: dict[str, Any]) -> dict[str, Any]:
    """The options of a `jit` that say which arguments are static."""
    return {name: options[name] for name in ("static_argnums", "static_argnames")}


def function_of(jitted: Any) -> Any:
    """A `jax.jit` loses its attributes when it is pickled, but its function does not."""
    return jitted.__getstate__().get("fun")


_JITTED = type(jit(lambda: None))
