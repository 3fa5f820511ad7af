"""How XLA:CPU runs a convolution, as its source says.

Its kernels, from Eigen and YNNPACK, multiply padding as zeros. Its naive loop skips it, and so
keeps finite what an infinite weight would only meet there.
"""

import math
from typing import Any

from jax import lax
from jax.extend.core import JaxprEqn
from jaxfuse._base import compat
from jaxfuse._base.compat import aval, name_of
from jaxfuse._base.platforms import CPU
from jaxfuse._graph.bodies import bodies_of
from jaxfuse._graph.builder import shape
from jaxfuse._graph.graph import Graph
from jaxfuse._graph.splice import can_splice
from jaxfuse._rules.cpu.convolutions.geometry import Convolution


def channels_last(rank: int) -> lax.ConvDimensionNumbers:
    """The one order that the kernels take. Its kernel has the window first."""
    image = (0, rank - 1, *range(1, rank - 1))
    return lax.ConvDimensionNumbers(image, (rank - 1, rank - 2, *range(rank - 2)), image)


def is_out_of_order(eqn: JaxprEqn) -> bool:
    """XLA sorts the axes itself, but only outside of loops and branches."""
    return eqn.params["dimension_numbers"] != channels_last(aval(eqn.outvars[0]).ndim)


def has_a_kernel(conv: Convolution) -> bool:
    """Whether one of XLA's kernels takes this convolution, if its channels are last."""
    if conv.has_groups_of_rows or _is_exchanged(conv):
        return False
    if conv.dtype == "float64":
        is_wide = conv.groups * max(conv.channels, conv.filters) > CPU.library_channels
        fits = all(a.spacing == 1 and max(a.window, a.result) <= a.image for a in conv.axes)
        return len(conv.axes) == 2 and is_wide and fits
    return 1 <= len(conv.axes) <= 3 and conv.dtype in ("float32", "float16", "bfloat16")


def _is_exchanged(conv: Convolution) -> bool:
    """XLA lets the smaller operand slide over the larger, in reverse, which no kernel can."""

    def image(axis: Any) -> int:
        is_outer_product = axis.image == axis.stride == 1 and axis.result == axis.window
        return axis.window if is_outer_product and axis.low == axis.window - 1 else axis.image

    return conv.groups == 1 and conv.count("window") > math.prod(map(image, conv.axes))


def was_nested(graph: Graph, eqn: JaxprEqn) -> bool:
    """Whether it is in a loop or a branch, or a rule may have moved it out of a loop."""
    return graph.is_nested or (name_of(eqn) in graph.left_loops and eqn not in graph.as_written)


def may_skip_padding(graph: Graph, eqn: JaxprEqn) -> bool:
    """Whether XLA may have left out the products with padding, where it was written."""
    conv, is_stuck = Convolution.of(eqn), was_nested(graph, eqn) and is_out_of_order(eqn)
    # By trial, it also does so for a kernel of only one or two entries.
    is_tiny = math.prod(shape(eqn.invars[1])) <= 2
    return is_stuck or is_tiny or conv.has_holes or not has_a_kernel(conv)


def must_stay_in(graph: Graph, loop: JaxprEqn) -> bool:
    """Whether a loop has a convolution that would need a guard outside it, and can have none."""

    def needs_guard(eqn: JaxprEqn) -> bool:
        is_stuck = name_of(eqn) == "conv_general_dilated" and is_out_of_order(eqn)
        return is_stuck and any(map(any, eqn.params["padding"]))

    arrays = [x for x in (*loop.invars, *loop.outvars) if shape(x)]
    bodies = (body.jaxpr for body in bodies_of(loop))
    is_at_risk = not (graph.is_nested or can_splice(graph, arrays))
    return is_at_risk and any(compat.contains(body, needs_guard) for body in bodies)
