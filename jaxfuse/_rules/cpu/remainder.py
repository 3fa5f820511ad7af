"""The "remainder" rule: `%` on floats is exact with no call to the C library for each entry."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn
from jaxfuse._base.compat import aval
from jaxfuse._base.platforms import Work, copying
from jaxfuse._choose.planner import Planner
from jaxfuse._graph.builder import entries
from jaxfuse._graph.graph import Graph
from jaxfuse._graph.match import Form, Guard, Match, Stated

OPERATIONS = ["rem"]
# A quotient of this many bits times half of a float64, or a whole float32, is exact in float64.
QUOTIENT_BITS = 25


def match(graph: Graph, eqn: JaxprEqn, planner: Planner) -> Match | None:
    count = entries(eqn.outvars[0])
    if aval(eqn.outvars[0]).dtype.name not in ("float32", "float64"):
        return None
    guard = Guard(_is_in_range, Work(window_entries=count, launches=2))
    stated = Stated(Work(sines=1.5 * count), copying(2 * count) + Work(waits=1))
    return Match(Form(_remainder, *eqn.invars), guard=guard, stated=stated)


def _is_in_range(x: jax.Array, y: jax.Array) -> jax.Array:
    """No quotient is too long, and no step overflows or is flushed to zero."""
    limits, least, most = np.finfo(x.dtype), jnp.abs(y).min(), jnp.abs(y).max()
    is_ordinary = (least > limits.tiny / limits.eps**2) & (most < limits.max * limits.eps**2)
    return is_ordinary & (jnp.abs(x).max() < least * 2**QUOTIENT_BITS)


def _remainder(x: jax.Array, y: jax.Array) -> jax.Array:
    with jax.enable_x64(True):
        size, period = jnp.abs(x).astype(np.float64), jnp.abs(y).astype(np.float64)
        # The nearest quotient leaves a remainder that is exact, however the division is rounded.
        quotient = lax.round(size * (1 / period), lax.RoundingMethod.TO_NEAREST_EVEN)
        if x.dtype == np.float32:
            left = size - quotient * period
        else:
            bits = lax.bitcast_convert_type(period, np.uint64) >> 27 << 27
            high = lax.bitcast_convert_type(bits, np.float64)
            left = (size - quotient * high) - quotient * (period - high)
        left = jnp.where(left < 0, left + period, left).astype(x.dtype)
    return jnp.where(jnp.abs(x) < jnp.abs(y), x, jnp.copysign(left, x))


def example_wrapped(rows: Any = (256, 4), columns: Any = (300, 5)) -> Any:
    return lambda x, y: (x % 0.003, jnp.fmod(x, y)), [(rows, columns), (columns,)]
