"""What the command remembers of a step: none of the script's arrays or objects."""

from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn, Literal
from jax.extend.core.primitives import jit_p
from jaxfuse._base import compat
from jaxfuse._base.compat import Jaxpr, name_of
from jaxfuse._base.options import Options
from jaxfuse._base.report import Report
from jaxfuse._engine import trial
from jaxfuse._engine.optimise import report_on
from jaxfuse._engine.program import Outcome, Program
from jaxfuse._engine.rewrite import Setting
from jaxfuse._graph.mapping import with_each_eqn


class Step(NamedTuple):
    """A function with dots that was compiled for one set of shapes."""

    name: str
    report: Report
    options: Options
    setting: Setting
    # If it is to be timed: the program, or else why it cannot be.
    program: Program | None
    obstacle: str | None


def noted(
    name: str, program: Program, options: Options, setting: Setting, outcome: Outcome, times: bool
) -> Step:
    obstacle = trial.obstacle(program, options, setting) if times else None
    kept = Program(_detached(program.source), program.paths) if times and not obstacle else None
    return Step(name, report_on(program, outcome), options, setting, kept, obstacle)


def _detached(jaxpr: Jaxpr) -> Jaxpr:
    """Without the rules of derivatives, which refer to their models, and without constants."""

    def detached(eqn: JaxprEqn) -> JaxprEqn:
        params = eqn.params | ({"policy": None} if name_of(eqn) == "remat2" else {})
        operands = [
            Literal(_made_up(x.val), x.aval) if isinstance(x, Literal) else x for x in eqn.invars
        ]
        if name_of(eqn) in ("custom_jvp_call", "custom_vjp_call"):
            eqn = eqn.replace(primitive=jit_p)
            params = compat.jit_params(params["call_jaxpr"])
        return eqn.replace(invars=operands, params=params)

    return with_each_eqn(jaxpr, detached, _made_up)


def _made_up(constant: Any) -> Any:
    if not np.shape(constant):
        return constant
    if isinstance(constant.dtype, np.dtype):
        return np.broadcast_to(trial.noise((), constant.dtype), constant.shape)
    return constant.copy()
