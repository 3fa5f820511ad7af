"""Rewrite a program at the moment that it is lowered."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jax.interpreters import mlir
from jaxfuse._base import compat, failure
from jaxfuse._base.compat import Jaxpr
from jaxfuse._base.options import Options
from jaxfuse._engine.optimise import optimise
from jaxfuse._engine.program import Outcome, Program
from jaxfuse._engine.rewrite import Setting
from jaxfuse._transform import setting

_suspended = contextvars.ContextVar("jaxfuse_suspended", default=False)
_inside = contextvars.ContextVar("jaxfuse_inside", default=False)


@contextlib.contextmanager
def _switched_on(flag: contextvars.ContextVar[bool]) -> Iterator[None]:
    token = flag.set(True)
    try:
        yield
    finally:
        flag.reset(token)


def as_written() -> contextlib.AbstractContextManager[None]:
    """Within this, whatever is lowered is not rewritten."""
    return _switched_on(_suspended)


def inside_a_program() -> contextlib.AbstractContextManager[None]:
    """Within this, whatever is lowered is part of a program that has had its rewrite."""
    return _switched_on(_inside)


def is_outermost() -> bool:
    return not (_inside.get() or _suspended.get())


def lower(
    context: Any,
    args: Sequence[Any],
    program: Program,
    options: Options,
    tell: Callable[[Setting, Outcome], None] | None = None,
) -> Any:
    """`tell` is given the outcome, with its reasons."""
    with inside_a_program():
        with failure.survivable(options):
            jaxpr = program.source
            if not _suspended.get():
                known = setting.from_lowering(program, options, context, args)
                outcome = optimise(program, options, known, explaining=bool(tell))
                jaxpr = outcome.jaxpr
                if tell:
                    tell(known, outcome)
            with compat.undone_on_failure(context):
                if program.has_state:
                    return _by_tracing(context, jaxpr, args)
                return compat.lower_in_place(context, jaxpr, args)
        return _by_tracing(context, program.source, args)


def _by_tracing(context: Any, jaxpr: Jaxpr, args: Sequence[Any]) -> Any:
    """Slower, but it needs little of JAX, and is the one public way to turn refs into values."""
    return mlir.lower_fun(functools.partial(compat.evaluate, jaxpr))(context, *args)
