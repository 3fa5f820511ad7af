"""The "threefry" rule: the rounds of JAX's random bits are written out, and give the same bits.

On a CPU, JAX makes them a loop, each step of which passes over whole arrays.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Var
from jax.extend.random import threefry2x32_p, threefry_prng_impl
from jaxfuse._base import compat
from jaxfuse._base.compat import aval, name_of
from jaxfuse._base.options import Options
from jaxfuse._graph.builder import entries
from jaxfuse._graph.graph import Graph
from jaxfuse._graph.load import Loader
from jaxfuse._graph.primitives import ELEMENTWISE
from jaxfuse._graph.storing import stored
from jaxfuse._rules.matching import Match

OPERATIONS = ["random_bits"]
# With fewer, what it saves would not pay for compiling it.
LEAST_ENTRIES = 2**12
# Those of Threefry-2x32, by Salmon, Moraes, Dror and Shaw.
ROTATIONS, PARITY = ((13, 15, 26, 6), (17, 29, 16, 24)), 0x1BD11BDA


def match(graph: Graph, eqn: JaxprEqn) -> Match | None:
    settings = dict(eqn.params)
    width, sizes = settings.pop("bit_width"), settings.pop("shape")
    is_plain = settings.pop("num_streams", 1) == 1 and not any(settings.values())
    is_threefry = aval(eqn.invars[0]).dtype == jax.random.key_dtype("threefry2x32")
    if is_plain and is_threefry and entries(eqn.outvars[0]) >= LEAST_ENTRIES:
        return Match(_bits, *eqn.invars, width=width, sizes=sizes, stores=_is_reread(graph, eqn))
    return None


def _is_reread(graph: Graph, eqn: JaxprEqn) -> bool:
    """Whether XLA may fuse the rounds into several readers, as into a backward pass."""
    while len(users := set(graph.users.get(eqn.outvars[0], ()))) == 1:
        (user,) = users
        if user is None or name_of(user) == "dot_general":
            return False
        is_pointwise = name_of(user) in {*ELEMENTWISE, "bitcast_convert_type"}
        if not is_pointwise or entries(user.outvars[0]) != entries(eqn.outvars[0]):
            break
        eqn = user
    return True


def _bits(keys: jax.Array, *, width: int, sizes: tuple[int, ...], stores: bool) -> jax.Array:
    """JAX's own function lays out the counters, whatever its settings. Only the hash is ours."""
    draw: Callable[..., Any] = lambda key: threefry_prng_impl.random_bits(key, width, sizes)  # noqa: E731
    for _ in keys.shape:
        draw = jax.vmap(draw)
    data = jax.random.key_data(keys)
    graph = Loader(Options()).as_written(compat.trace_closed(draw, [jax.typeof(data)]))
    jaxpr = graph.to_jaxpr()
    values: dict[Any, Any] = {jaxpr.invars[0]: data}
    for eqn in jaxpr.eqns:
        operands = [values[x] if isinstance(x, Var) else x.val for x in eqn.invars]
        is_hash = eqn.primitive is threefry2x32_p
        results = _hashed(*operands) if is_hash else eqn.primitive.bind(*operands, **eqn.params)
        values.update(zip(eqn.outvars, results if eqn.primitive.multiple_results else [results]))
    bits = values[jaxpr.outvars[0]]
    return stored(bits) if stores else bits


def _hashed(first: Any, second: Any, a: Any, b: Any) -> tuple[jax.Array, jax.Array]:
    keys = first, second, first ^ second ^ np.uint32(PARITY)
    a, b = a + keys[0], b + keys[1]
    for block in range(5):
        for bits in ROTATIONS[block % 2]:
            a = a + b
            b = a ^ (b << np.uint32(bits) | b >> np.uint32(32 - bits))
        a, b = a + keys[(block + 1) % 3], b + (keys[(block + 2) % 3] + np.uint32(block + 1))
    return a, b
