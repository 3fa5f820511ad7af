"""The "unroll" rule: a very short scan with a convolution is written out, step by step.

Outside a loop, XLA:CPU runs a convolution fast in any order of axes, and several side by side. Nor
does it copy what each step stores for the backward pass.
"""

from collections.abc import Iterator

from jax.extend.core import JaxprEqn
from jaxfuse._base.platforms import CPU, Work
from jaxfuse._choose.planner import Planner
from jaxfuse._graph.builder import shape
from jaxfuse._graph.loop import Loop, has_movable_steps
from jaxfuse._graph.match import Match
from jaxfuse._graph.splice import can_splice
from jaxfuse._rules.cpu.convolutions import paths, work
from jaxfuse._rules.cpu.convolutions.geometry import Convolution
from jaxfuse._rules.loops.unrolling import unrolled

# In a longer loop, "convolution" and "hoist" gain as much, and leave far less to compile.
MOST_EQUATIONS = 64


def match(loop: Loop, planner: Planner) -> Iterator[Match]:
    is_short = isinstance(loop.steps, int) and loop.steps * len(loop.body.eqns) <= MOST_EQUATIONS
    if loop.outer.is_nested or not (is_short and has_movable_steps(loop.eqn)):
        return
    found = loop.body.of_kind(["conv_general_dilated"])
    if not (can_splice(loop.outer, [*loop.xs.values()], (0,)) and all(map(_is_static, found))):
        return
    large = {eqn: conv for eqn in found if _gains_from_a_kernel(conv := Convolution.of(eqn))}
    slow = [work.out_of_order(conv) for eqn, conv in large.items() if paths.is_out_of_order(eqn)]
    stores_residuals = loop.carries and loop.ys and not all(map(_is_pointwise, large))
    if slow or stores_residuals:
        yield unrolled(loop, avoids=sum(slow, Work()) * loop.steps)


def _gains_from_a_kernel(conv: Convolution) -> bool:
    """A small one, or one of few channels, is faster in the fused loop that XLA makes of it."""
    return CPU.seconds(work.out_of_order(conv)) > CPU.margin * CPU.seconds(work.reordered(conv))


def _is_static(eqn: JaxprEqn) -> bool:
    return all(isinstance(size, int) for x in eqn.invars for size in shape(x))


def _is_pointwise(eqn: JaxprEqn) -> bool:
    """Whether its window is one point, or it is the gradient of such a kernel. XLA makes a dot."""
    pairs = zip((eqn.invars[1], *eqn.outvars), eqn.params["dimension_numbers"][1:])
    return any(all(shape(x)[axis] == 1 for axis in axes[2:]) for x, axes in pairs)
