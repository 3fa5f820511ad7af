"""Weights as they are published: bfloat16, float16 and int8.

XLA:CPU widens every narrow weight of a program before it runs any dot, so a step writes and
reads a float32 copy of the whole model. Each twin takes the same arguments and avoids that.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.workloads import Workload, normal, weight


def wide_result(x, w):
    return jnp.dot(x, w, preferred_element_type=jnp.float32).astype(x.dtype)


def when_needed(product):
    """Keep the widening beside its dot. XLA does not move work out of a `cond`.

    A crude device, to show the gain: its second branch runs only on a NaN.
    """

    def confined(x, w):
        first = x.ravel()[0]
        return lax.cond(first == first, product, lambda x, w: product(x, w) + first, x, w)

    return confined


def gated_layers(product, layers, x):
    for gate, up, down in layers:
        x = x + product(jax.nn.silu(product(x, gate)) * product(x, up), down)
        x = x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True))
    return x


def gated_weights(store, depth: int, width: int, hidden: int):
    shapes = [(width, hidden), (width, hidden), (hidden, width)]
    return [[store(weight(*shape)) for shape in shapes] for _ in range(depth)]


def floats(stored, computed, rows: int, depth=12, width=576, hidden=1536) -> Workload:
    layers = gated_weights(lambda w: w.astype(stored), depth, width, hidden)
    twin = when_needed(wide_result)
    args = (layers, normal(rows, width).astype(computed))
    return Workload(partial(gated_layers, jnp.dot), args, partial(gated_layers, twin))


def int8(rows: int, depth=12, width=576, hidden=1536) -> Workload:
    def quantise(w):
        scale = jnp.abs(w).max(0) / 127
        return jnp.round(w / scale).astype(jnp.int8), scale

    def product(x, w):
        return x @ (w[0].astype(x.dtype) * w[1])

    args = (gated_weights(quantise, depth, width, hidden), normal(rows, width))
    twin = partial(gated_layers, when_needed(product))
    return Workload(partial(gated_layers, product), args, twin)


NARROW: dict[str, Callable[[], Workload]] = {
    "bf16_decode_b1": partial(floats, jnp.bfloat16, jnp.bfloat16, 1),
    "bf16_decode_b16": partial(floats, jnp.bfloat16, jnp.bfloat16, 16),
    "bf16_weights_b1": partial(floats, jnp.bfloat16, jnp.float32, 1),
    "f16_decode_b4": partial(floats, jnp.float16, jnp.float16, 4),
    "int8_decode_b1": partial(int8, 1),
}
