"""The "convolution" rule: in a loop or a branch, a convolution takes the one order that is fast.

XLA:CPU runs any other order there in a plain loop. Every gradient of a convolution has another.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn
from jaxfuse._base import compat
from jaxfuse._base.compat import name_of
from jaxfuse._graph.bodies import bodies_of
from jaxfuse._graph.builder import shape
from jaxfuse._graph.graph import Graph, Refusal
from jaxfuse._graph.splice import can_splice
from jaxfuse._rules.cpu.convolutions import paths
from jaxfuse._rules.cpu.convolutions.geometry import Convolution
from jaxfuse._rules.matching import Match, Repair

OPERATIONS = ["conv_general_dilated"]


def match(graph: Graph, eqn: JaxprEqn) -> Match | None:
    if not paths.is_out_of_order(eqn) or eqn.params["out_sharding"]:
        return None
    conv = Convolution.of(eqn)
    is_guarded = conv.meets_padding and paths.was_nested(graph, eqn)
    is_guarded &= bool(jnp.issubdtype(conv.dtype, jnp.inexact))
    # One that has left its loop would otherwise get a kernel that multiplies its padding.
    is_needed = is_guarded and not graph.is_nested
    if not (is_needed or (graph.is_nested and paths.has_a_kernel(conv))):
        return None
    if is_guarded and not can_splice(graph, eqn.invars):
        raise Refusal("An infinity could meet its padding, and devices cannot check that alone.")
    kind = Repair if is_needed else Match
    return kind(_in_order, *eqn.invars, is_guarded=is_guarded, **eqn.params)


def must_stay_in(graph: Graph, loop: JaxprEqn) -> bool:
    """Whether a loop has a convolution that would need a guard outside it, and can have none."""

    def needs_guard(eqn: JaxprEqn) -> bool:
        is_stuck = name_of(eqn) in OPERATIONS and paths.is_out_of_order(eqn)
        return is_stuck and any(map(any, eqn.params["padding"]))

    arrays = [x for x in (*loop.invars, *loop.outvars) if shape(x)]
    bodies = (body.jaxpr for body in bodies_of(loop))
    is_at_risk = not (graph.is_nested or can_splice(graph, arrays))
    return is_at_risk and any(compat.contains(body, needs_guard) for body in bodies)


def gains_by_order(eqn: JaxprEqn) -> bool:
    """Whether only the order of its axes keeps it from a kernel."""
    return paths.is_out_of_order(eqn) and paths.has_a_kernel(Convolution.of(eqn))


def _in_order(*operands: jax.Array, is_guarded: bool, **params: Any) -> jax.Array:
    written, fast = params["dimension_numbers"], paths.channels_last(operands[0].ndim)
    moved = map(jnp.moveaxis, operands, written, fast)
    result = lax.conv_general_dilated_p.bind(*moved, **params | {"dimension_numbers": fast})
    result = jnp.moveaxis(result, fast.out_spec, written.out_spec)
    again = functools.partial(lax.conv_general_dilated_p.bind, *operands, **params)
    return paths.if_finite(result, lambda: result, again) if is_guarded else result
