"""Decorate every `jax.jit`, from the moment that something imports JAX."""

import dataclasses
import functools
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

from jaxfuse._base.options import Options


class Everywhere:
    """JAX reads its variables on import, and the script has yet to set them. So it waits."""

    def __init__(self, options: Options) -> None:
        self._options: Options | None = options
        self._undo: Callable[[], None] = lambda: None
        if "jax" in sys.modules:
            self._start()
        else:
            sys.meta_path.insert(0, hook := _AfterImport("jax", self._start))
            self._undo = functools.partial(sys.meta_path.remove, hook)

    def stop(self) -> None:
        """Stop decorating, also where `from jax import jit` has kept our `jit`."""
        if self._options:
            self._options = None
            self._undo()

    def _start(self) -> None:
        import jax

        self._undo = functools.partial(setattr, jax, "jit", jax.jit)
        jax.jit = _decorating(jax.jit, lambda: self._options)


def _decorating(jit: Any, options: Callable[[], Options | None]) -> Any:
    from jaxfuse._transform.arguments import naming
    from jaxfuse._transform.decorating import wrappers
    from jaxfuse._transform.jits import twins

    @functools.wraps(jit)
    def decorating_jit(*args: Any, **kwargs: Any) -> Any:
        jitted = jit(*args, **kwargs)
        if not args:
            return lambda fn: decorated(jitted(fn), fn)
        return decorated(jitted, args[0])

    def decorated(jitted: Any, fn: Any) -> Any:
        own = None if hasattr(fn, twins.OPTIONS_ATTRIBUTE) else options()
        if own is None:
            return jitted
        try:
            naming.check_bucket_names(fn, own)
        except ValueError:
            own = dataclasses.replace(own, buckets=())
        return wrappers.combined(jitted, own)

    # `pickle` looks for a function in the module that the function names.
    decorating_jit.__module__ = "jax"
    return decorating_jit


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
