"""Ask the compiler whether a rewritten program keeps the bound on temporary memory."""

import functools
from typing import Any, NamedTuple

from jaxfuse._base import compat
from jaxfuse._base.compat import Jaxpr
from jaxfuse._base.jitted import jit
from jaxfuse._base.options import Options
from jaxfuse._engine.racing import trial
from jaxfuse._engine.rewrite import Setting

PROMISED_BYTES, PROMISED_SHARE = 64 * 2**20, 0.25
# Memory is laid out before the machine code is made, so that code need not be good, or tuned.
_QUICKLY = {"xla_backend_optimization_level": 0, "xla_gpu_autotune_level": 0}


class Sizes(NamedTuple):
    """A program's memory in bytes, by the compiler's count."""

    temporary: int
    arguments: int
    results: int
    # What the results take over from donated arguments.
    reused: int


def sizes_of(compiled: Any) -> Sizes | None:
    """None on a backend that does not say."""
    if (found := compiled.memory_analysis()) is None:
        return None
    names = "temp", "argument", "output", "alias"
    return Sizes(*(getattr(found, f"{name}_size_in_bytes") for name in names))


def excess(source: Jaxpr, rewritten: Jaxpr, options: Options, setting: Setting) -> int | None:
    """By how many bytes `rewritten` passes the bound, or 0. None if the compiler does not say."""
    if (after := _compiled_sizes(rewritten, setting)) is None:
        return None
    if not over_the_bound(0, after.temporary, options):
        return 0
    before = _compiled_sizes(source, setting)
    return before and over_the_bound(before.temporary, after.temporary, options)


def over_the_bound(before: int, after: int, options: Options) -> int:
    allowed = options.memory_share * max(PROMISED_BYTES, PROMISED_SHARE * before)
    return max(0, int(after - before - allowed))


def _compiled_sizes(jaxpr: Jaxpr, setting: Setting) -> Sizes | None:
    with trial.unnoticed():
        fn = jit(functools.partial(compat.evaluate, jaxpr))
        return sizes_of(fn.lower(*trial.stand_ins_for(jaxpr, setting)).compile(_QUICKLY))
