"""The "unroll" rule: a very short scan with a convolution is written out, step by step.

Outside a loop, XLA:CPU runs a convolution fast in any order of axes, and several side by side. Nor
does it copy what each step stores for the backward pass.
"""

from jax.extend.core import JaxprEqn
from jaxfuse._choose.planner import Planner
from jaxfuse._graph.builder import shape
from jaxfuse._graph.loop import Loop, is_plain_scan
from jaxfuse._graph.splice import can_splice
from jaxfuse._rules.cpu.convolutions.order import gains_by_order
from jaxfuse._rules.loops.unrolling import offer_to_unroll

# More would compile slowly. "convolution" and "hoist" serve a longer loop.
MOST_EQUATIONS = 64


def apply(loop: Loop, planner: Planner) -> None:
    if loop.outer.is_nested or not is_plain_scan(loop.eqn):
        return

    def gains(eqn: JaxprEqn) -> bool:
        stores_residuals = bool(loop.carries and loop.ys)
        return gains_by_order(eqn) or (stores_residuals and not _is_pointwise(eqn))

    is_short = isinstance(loop.steps, int) and loop.steps * len(loop.body.eqns) <= MOST_EQUATIONS
    is_plain = can_splice(loop.outer, list(loop.xs.values()), whole=(0,))
    if is_short and is_plain and any(map(gains, loop.body.of_kind(["conv_general_dilated"]))):
        offer_to_unroll(loop, planner, "unroll")


def _is_pointwise(eqn: JaxprEqn) -> bool:
    """Whether its window is one point, or it is the gradient of such a kernel. XLA makes a dot."""
    pairs = zip((eqn.invars[1], *eqn.outvars), eqn.params["dimension_numbers"][1:])
    return any(all(shape(x)[axis] == 1 for axis in axes[2:]) for x, axes in pairs)
