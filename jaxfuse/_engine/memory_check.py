"""Ask the compiler whether a rewritten program keeps the bound on temporary memory."""

import functools
from typing import Any

from jaxfuse._base import compat
from jaxfuse._base.compat import Jaxpr
from jaxfuse._base.jitted import jit
from jaxfuse._base.options import Options
from jaxfuse._engine import trial
from jaxfuse._engine.rewrite import Setting

PROMISED_BYTES, PROMISED_SHARE = 64 * 2**20, 0.25
# Memory is laid out before the machine code is made, so that code need not be good, or tuned.
_QUICKLY = {"xla_backend_optimization_level": 0, "xla_gpu_autotune_level": 0}


def excess(source: Jaxpr, rewritten: Jaxpr, options: Options, setting: Setting) -> int:
    """By how many bytes `rewritten` passes the bound, or 0."""
    after = _temporary_bytes(rewritten, setting)
    if not over_the_bound(0, after, options):
        return 0
    return over_the_bound(_temporary_bytes(source, setting), after, options)


def over_the_bound(before: int, after: int, options: Options) -> int:
    allowed = options.memory_share * max(PROMISED_BYTES, PROMISED_SHARE * before)
    return max(0, int(after - before - allowed))


def _temporary_bytes(jaxpr: Jaxpr, setting: Setting) -> int:
    with trial.unnoticed():
        fn = jit(functools.partial(compat.evaluate, jaxpr))
        compiled: Any = fn.lower(*trial.stand_ins_for(jaxpr, setting)).compile(_QUICKLY)
    return compiled.memory_analysis().temp_size_in_bytes
