"""The "convolution" rule: in a loop or a branch, a convolution takes the one order that is fast.

XLA:CPU sorts the axes of a convolution itself only outside of those, and runs any other order in a
plain loop. Every gradient of a convolution has another order.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn
from jaxfuse._base.compat import aval
from jaxfuse._graph.builder import shape
from jaxfuse._graph.contraction import Contraction
from jaxfuse._graph.graph import Graph
from jaxfuse._rules.matching import Match

OPERATIONS = ["conv_general_dilated"]


def match(graph: Graph, eqn: JaxprEqn) -> Match | None:
    if graph.is_nested and is_out_of_order(eqn) and not eqn.params["out_sharding"]:
        return Match(_in_order, *eqn.invars, **eqn.params)
    return None


def is_out_of_order(eqn: JaxprEqn) -> bool:
    """Whether only the order of its axes keeps a convolution from XLA's fast kernel."""
    op = Contraction.of(eqn)
    rank = len(shape(op.result))
    has_kernel = 3 <= rank <= 5 and aval(op.result).dtype in ("float32", "float16", "bfloat16")
    return has_kernel and op.groups == (1, 1) and eqn.params["dimension_numbers"] != _fast(rank)


def _fast(rank: int) -> lax.ConvDimensionNumbers:
    """Channels last, and a kernel with its window first."""
    image = (0, rank - 1, *range(1, rank - 1))
    return lax.ConvDimensionNumbers(image, (rank - 1, rank - 2, *range(rank - 2)), image)


def _in_order(*operands: jax.Array, dimension_numbers: Any, **params: Any) -> jax.Array:
    fast = _fast(operands[0].ndim)
    moved = map(jnp.moveaxis, operands, dimension_numbers, fast)
    result = lax.conv_general_dilated_p.bind(*moved, dimension_numbers=fast, **params)
    return jnp.moveaxis(result, fast.out_spec, dimension_numbers.out_spec)
