"""The "threefry" rule: the rounds of JAX's random bits are written out, and give the same bits.

On a CPU, JAX makes them a loop, each step of which passes over whole arrays.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Var
from jax.extend.random import threefry2x32_p, threefry_prng_impl
from jaxfuse._base import compat
from jaxfuse._base.compat import Shape, aval
from jaxfuse._base.options import Options
from jaxfuse._base.platforms import CPU, Work, copying
from jaxfuse._choose.planner import Planner
from jaxfuse._graph.builder import entries
from jaxfuse._graph.graph import Graph
from jaxfuse._graph.load import Loader
from jaxfuse._graph.match import Form, Match, Stated
from jaxfuse._graph.storing import stored

OPERATIONS = ["random_bits"]
# The constants of Threefry-2x32, by Salmon, Moraes, Dror and Shaw.
ROTATIONS, PARITY = ((13, 15, 26, 6), (17, 29, 16, 24)), 0x1BD11BDA


def match(graph: Graph, eqn: JaxprEqn, planner: Planner) -> Match | None:
    settings, (keys,), (bits,) = dict(eqn.params), eqn.invars, eqn.outvars
    width, sizes = settings.pop("bit_width"), settings.pop("shape")
    is_one_stream = settings.pop("num_streams", 1) == 1 and not any(settings.values())
    if not is_one_stream or aval(keys).dtype != jax.random.key_dtype("threefry2x32"):
        return None
    # Each word then depends on its place alone, so the words may be drawn in any shape.
    with eqn.ctx.manager:
        is_by_place = jax.threefry_partitionable.value
    # The compiler may shard the bits as their readers are, and other rows would cross the shards.
    is_whole = graph.mesh is None and not any(graph.spec(bits) or ())
    drawn = _in_rows(math.prod(sizes)) if is_by_place and is_whole else sizes
    words = entries(keys) * math.prod(drawn)
    # Along a short last axis, the rounds are computed for one word at a time.
    hashed = words * (CPU.lanes if math.prod(drawn[-1:]) < CPU.lanes else 1)
    form = Work(hashed_words=hashed, waits=1) + copying(words)
    stated = Stated(Work(looped_words=entries(bits), waits=1), form)
    return Match(Form(_bits, keys, width=width, drawn=drawn, sizes=sizes), stated=stated)


def _in_rows(count: int) -> Shape:
    """Threads share out whole rows. One long row of an odd length would get no vectors at all."""
    row = CPU.lanes * CPU.tile
    return (count,) if count < row * CPU.tile else (-(-count // row), row)


def _bits(keys: jax.Array, *, width: int, drawn: Shape, sizes: Shape) -> jax.Array:
    """JAX's own function lays out the counters, whatever its settings. Only the hash is ours."""
    draw: Callable[..., Any] = lambda key: threefry_prng_impl.random_bits(key, width, drawn)  # noqa: E731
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
    # XLA would otherwise repeat the rounds for each reader, in that one's shape.
    bits = stored(values[jaxpr.outvars[0]])
    if drawn == sizes:
        return bits
    return bits.reshape(*keys.shape, -1)[..., : math.prod(sizes)].reshape(*keys.shape, *sizes)


def _hashed(first: Any, second: Any, a: Any, b: Any) -> tuple[jax.Array, jax.Array]:
    keys = first, second, first ^ second ^ np.uint32(PARITY)
    a, b = a + keys[0], b + keys[1]
    for block in range(5):
        for bits in ROTATIONS[block % 2]:
            a = a + b
            b = a ^ (b << np.uint32(bits) | b >> np.uint32(32 - bits))
        a, b = a + keys[(block + 1) % 3], b + (keys[(block + 2) % 3] + np.uint32(block + 1))
    return a, b
