"""Decorate every `jax.jit`, from the moment that something imports JAX."""

import dataclasses
import functools
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

from jaxfuse._base.options import Options


def decorate_every_jit(options: Options) -> None:
    """JAX must have been imported."""
    import jax
    from jaxfuse._transform import twins, wrappers

    jit = jax.jit

    @functools.wraps(jit)
    def decorating_jit(*args: Any, **kwargs: Any) -> Any:
        jitted = jit(*args, **kwargs)
        if not args:
            return lambda fn: decorated(jitted(fn), fn)
        return decorated(jitted, args[0])

    def decorated(jitted: Any, fn: Any) -> Any:
        is_decorated = hasattr(fn, twins.OPTIONS_ATTRIBUTE)
        return jitted if is_decorated else wrappers.combined(jitted, options)

    # So that `pickle` finds it.
    decorating_jit.__module__ = "jax"
    jax.jit = decorating_jit


def once_jax_is_imported(then: Callable[[], None]) -> None:
    """JAX reads its variables on import, and the script has yet to set them."""
    if "jax" in sys.modules:
        then()
    else:
        sys.meta_path.insert(0, _AfterImport("jax", then))


@dataclasses.dataclass
class _AfterImport:
    name: str
    then: Callable[[], None]
    is_looking: bool = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self.name or self.is_looking:
            return None
        self.is_looking = True
        spec: Any = importlib.util.find_spec(name)
        self.is_looking = False
        execute = spec.loader.exec_module

        def execute_then(module: Any) -> None:
            execute(module)
            sys.meta_path.remove(self)
            self.then()

        spec.loader.exec_module = execute_then
        return spec
