"""Decorate every `jax.jit`, from the moment that something imports JAX."""

import contextlib
import contextvars
import dataclasses
import functools
import importlib.util
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from jaxfuse._base.options import Options

_is_inner = contextvars.ContextVar("jaxfuse_is_inner", default=False)


class Step(NamedTuple):
    """A function with dots that was compiled for one set of shapes."""

    name: str
    program: Any
    options: Options
    setting: Any


def decorate_every_jit(options: Options, steps: list[Step]) -> None:
    """`steps` grows as they are compiled."""

    def patch(jax: Any) -> None:
        jax.jit = _decorating(jax.jit, options, steps)

    if "jax" in sys.modules:
        patch(sys.modules["jax"])
    else:
        sys.meta_path.insert(0, _AfterImport("jax", patch))


def _decorating(jit: Callable[..., Any], options: Options, steps: list[Step]) -> Any:
    @contextlib.contextmanager
    def noting(name: str, program: Any, setting: Any) -> Iterator[None]:
        if not _is_inner.get():
            steps.append(Step(name, program, options, setting))
        token = _is_inner.set(True)
        try:
            yield
        finally:
            _is_inner.reset(token)

    @functools.wraps(jit)
    def decorating_jit(*args: Any, **kwargs: Any) -> Any:
        jitted = jit(*args, **kwargs)
        if sys._getframe(1).f_globals.get("__name__", "").startswith("jaxfuse."):
            return jitted
        if not args:
            return lambda fn: decorated(jitted(fn), fn)
        return decorated(jitted, args[0])

    def decorated(jitted: Any, fn: Any) -> Any:
        from jaxfuse._transform import wrappers

        if hasattr(fn, wrappers.OPTIONS_ATTRIBUTE):
            return jitted
        watch = functools.partial(noting, _name_of(fn))
        return wrappers.combined(jitted, dataclasses.replace(options, watch=watch))

    return decorating_jit


def _name_of(fn: Any) -> str:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return getattr(fn, "__name__", type(fn).__name__)


@dataclasses.dataclass
class _AfterImport:
    name: str
    then: Callable[[Any], None]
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
            self.then(module)

        spec.loader.exec_module = execute_then
        return spec
