"""The "convolution" rule: in a loop or a branch, a convolution takes the one order that is fast.

XLA:CPU runs any other order there in a plain loop. Every gradient of a convolution has another.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn
from jaxfuse._graph.graph import Graph, Refusal
from jaxfuse._graph.splice import can_splice
from jaxfuse._rules.cpu.convolutions import paths
from jaxfuse._rules.cpu.convolutions.geometry import Convolution
from jaxfuse._rules.matching import Match

OPERATIONS = ["conv_general_dilated"]


def match(graph: Graph, eqn: JaxprEqn) -> Match | None:
    if not gains_by_order(eqn) or eqn.params["out_sharding"]:
        return None
    conv = Convolution.of(eqn)
    is_guarded = conv.meets_padding and paths.was_nested(graph, eqn)
    if is_guarded and not can_splice(graph, eqn.invars):
        raise Refusal("An infinity could meet its padding, and devices cannot check that alone.")
    if graph.is_nested or is_guarded:
        return Match(_in_order, *eqn.invars, is_guarded=is_guarded, **eqn.params)
    return None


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
