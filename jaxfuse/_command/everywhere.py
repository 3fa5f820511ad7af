"""Make `enable`'s changes to JAX from the moment that something imports it, and undo them."""

import contextlib
import dataclasses
import functools
import gc
import importlib.util
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from jaxfuse._base.options import Options
from jaxfuse._base.steps import Watch


class Everywhere:
    """JAX reads its variables on import, and the script has yet to set them. So it waits."""

    def __init__(self, options: Options, watch: Watch, cache: Path | None) -> None:
        self._options: Options | None = options
        self._undo = contextlib.ExitStack()
        start = functools.partial(self._start, options, watch, cache)
        if "jax" in sys.modules:
            start()
        else:
            sys.meta_path.insert(0, hook := _AfterImport("jax", start))
            self._undo.callback(sys.meta_path.remove, hook)

    def stop(self) -> None:
        """Stop decorating, also where `from jax import jit` has kept our `jit`."""
        self._options = None
        self._undo.close()

    def _start(self, options: Options, watch: Watch, cache: Path | None) -> None:
        import jax

        with watch.ledger.adding("importing"):
            from jaxfuse._base import failure

            self._undo = undo = contextlib.ExitStack()
            undo.callback(setattr, jax, "jit", jax.jit)
            jax.jit = _decorating(jax.jit, lambda: self._options)
            with failure.survivable(options, "code that has no jit runs as written"):
                from jaxfuse._command import loops, samplers

                loops.take_over(options, undo)
                samplers.take_over(options, watch, undo)
            if cache:
                with failure.survivable(options, "compiled programs are not kept"):
                    from jaxfuse._command.cache.keeper import Keeper

                    undo.callback(Keeper(cache, options, watch).stop)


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


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Importing JAX makes no garbage. The time spent looking for it pays for our own import."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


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
            with _collector_paused():
                execute(module)
                sys.meta_path.remove(self)
                self.then()

        spec.loader.exec_module = execute_then
        return spec
