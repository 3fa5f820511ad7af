"""Ask the compiler whether a rewritten program keeps the bound on temporary memory."""

import functools
from typing import Any

import jax
from jaxfuse._base import compat
from jaxfuse._base.compat import Jaxpr
from jaxfuse._base.options import Options
from jaxfuse._engine import trial
from jaxfuse._engine.program import Program
from jaxfuse._engine.rewrite import Setting

PROMISED_BYTES, PROMISED_SHARE = 64 * 2**20, 0.25
# Memory is laid out before the machine code is made, so that code need not be good.
_QUICKLY = {"xla_backend_optimization_level": 0}


def can_check(program: Program, options: Options, setting: Setting) -> bool:
    """The compiler for a GPU would run kernels, to tune them."""
    is_plain = not program.has_state and not trial.compiling_obstacle(program, options, setting)
    return is_plain and setting.platforms == ("cpu",) and not options.forced


def excess(source: Jaxpr, rewritten: Jaxpr, setting: Setting) -> int:
    """By how many bytes `rewritten` passes the bound, or 0."""
    after = _temporary_bytes(rewritten, setting)
    if after <= PROMISED_BYTES:
        return 0
    before = _temporary_bytes(source, setting)
    return max(0, after - before - max(PROMISED_BYTES, int(PROMISED_SHARE * before)))


def _temporary_bytes(jaxpr: Jaxpr, setting: Setting) -> int:
    with trial.unnoticed():
        fn = jax.jit(functools.partial(compat.evaluate, jaxpr))
        compiled: Any = fn.lower(*trial.stand_ins_for(jaxpr, setting)).compile(_QUICKLY)
    return compiled.memory_analysis().temp_size_in_bytes
