"""The "power" rule: `x ** -1.5` and its like are a square root and a few products.

XLA:CPU calls the C library for each entry, unless the exponent is one of a few whole numbers.
"""

import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal
from jaxfuse._base.compat import Atom, aval, name_of
from jaxfuse._base.platforms import Work
from jaxfuse._choose.planner import Planner
from jaxfuse._graph.builder import entries, shape
from jaxfuse._graph.graph import Graph
from jaxfuse._graph.match import Form, Match, Stated

OPERATIONS = ["pow"]
# Each product adds a rounding.
LARGEST_EXPONENT = 7
_FAST_IN_XLA = (-1, 0, 1, 2, 3)
_STEPS: dict[str, Any] = {"sub": operator.sub, "add": operator.add}
_STEPS |= dict.fromkeys(["convert_element_type", "broadcast_in_dim", "pvary"], float)


def match(graph: Graph, eqn: JaxprEqn, planner: Planner) -> Match | None:
    (x, y), count = eqn.invars, entries(eqn.outvars[0])
    if aval(x).dtype.name not in ("float32", "float64") or shape(x) != shape(eqn.outvars[0]):
        return None
    halves = _in_halves(graph, y)
    if halves is None or halves / 2 in _FAST_IN_XLA:
        return None
    stated = Stated(Work(sines=count), Work(fused_products=2 * count, launches=1))
    return Match(Form(_power, x, halves=halves), stated=stated)


def _in_halves(graph: Graph, value: Atom, depth: int = 8) -> int | None:
    """Twice a small constant, if that is whole. Each derivative takes 1 from the exponent."""
    found = None
    if isinstance(value, Literal) and not shape(value):
        found = 2 * float(value.val)
    elif depth and (eqn := graph.producer(value, *_STEPS)):
        own = [_in_halves(graph, x, depth - 1) for x in eqn.invars if entries(x) == 1]
        if len(own) == len(eqn.invars) and None not in own and aval(value).dtype.kind == "f":
            found = _STEPS[name_of(eqn)](*own)
    return next(
        (n for n in range(-2 * LARGEST_EXPONENT, 2 * LARGEST_EXPONENT + 1) if n == found), None
    )


def _power(x: jax.Array, *, halves: int) -> jax.Array:
    whole, has_a_half = divmod(abs(halves), 2)
    size = jnp.abs(x) if has_a_half else x
    # Inverted first, so that no product leaves the range before the result does.
    base = 1 / size if halves < 0 else size
    if not has_a_half:
        return lax.integer_pow(base, whole)
    if halves == -1:
        # A subnormal number has a finite result, which `rsqrt` would not give: it reads a zero.
        bits = lax.bitcast_convert_type(size, f"int{8 * x.dtype.itemsize}")
        limits = np.finfo(x.dtype)
        is_subnormal, scale = bits < 1 << limits.nmant, 2 ** ((limits.nmant - limits.minexp) / 2)
        result = lax.rsqrt(jnp.where(is_subnormal, bits.astype(x.dtype), size))
        result = jnp.where(is_subnormal, result * scale, result)
    else:
        result = lax.sqrt(base) * lax.integer_pow(base, whole)
    return jnp.where((x <= -np.finfo(x.dtype).tiny) & (x != -np.inf), np.nan, result)


def example_gravity(rows: Any = (256, 4), columns: Any = (300, 5)) -> Any:
    return lambda x: ((x * x) ** -1.5, x**2.5, x**-3.0, abs(x) ** -0.5), [(rows, columns)]
