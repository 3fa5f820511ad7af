"""Programs on which a plausible rewrite loses. The aim is only to be no slower than jax.jit."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.suites.narrow import gated_layers, gated_weights
from benchmarks.workloads import Workload, ensemble, normal, weight


def tiny_rnn(width=8, steps=10_000) -> Workload:
    def run(p, xs):
        return lax.scan(lambda h, x: (jnp.tanh(x @ p[0] + h @ p[1]), None), xs[0], xs)[0]

    return Workload(run, (normal(2, width, width, scale=0.05), normal(steps, 1, width)))


def tiny_system(width=8, steps=10_000) -> Workload:
    def run(p, x):
        return lax.fori_loop(0, steps, lambda _, x: p[0] @ x + p[1] @ jnp.sin(x) + 1, x)

    return Workload(run, ([normal(width, width, scale=0.05) for _ in "ab"], normal(width)))


def vector_heads(rows=1024, width=256, count=3) -> Workload:
    heads = [normal(width) for _ in range(count)]
    return Workload(lambda heads, x: [x @ head for head in heads], (heads, normal(rows, width)))


def int8_map(rows=256, width=128) -> Workload:
    args = (jnp.ones((width, 64), jnp.int8), jnp.ones((rows, width), jnp.int8))
    return Workload(lambda w, xs: lax.map(lambda x: x @ w, xs), args)


def tied_head(dtype, rows=1, width=576, vocabulary=16384) -> Workload:
    args = (normal(vocabulary, width).astype(dtype), normal(rows, width).astype(dtype))
    return Workload(lambda table, x: x @ table.T, args)


def few_rows(dtype, rows=8, depth=6, width=512, hidden=1536) -> Workload:
    """For `prepack`, at a size that its manual recommends."""
    layers = gated_weights(lambda w: w.astype(dtype), depth, width, hidden)
    return Workload(partial(gated_layers, jnp.dot), (layers, normal(rows, width).astype(dtype)))


def kernel_rows(count=6000, outputs=16) -> Workload:
    """A loop that is written to save memory."""

    def run(w, centres, queries):
        return lax.map(lambda q: jnp.exp(-jnp.sum((centres - q) ** 2, -1)) @ w, queries)

    return Workload(run, (weight(count, outputs), normal(count, 3), normal(count // 2, 3)))


def batched_tiny(count=20_000) -> Workload:
    return Workload(jax.vmap(jnp.dot), (normal(count, 3, 3), normal(count, 3, 3)))


TRAPS: dict[str, Callable[[], Workload]] = {
    "tiny_rnn": tiny_rnn,
    "tiny_system": tiny_system,
    "vector_heads": vector_heads,
    "int8_map": int8_map,
    "tied_head_bf16": partial(tied_head, jnp.bfloat16),
    "few_rows_f32": partial(few_rows, jnp.float32),
    "few_rows_bf16": partial(few_rows, jnp.bfloat16),
    "small_ensemble": partial(ensemble, False, members=16, batch=32, width=64),
    "kernel_rows": kernel_rows,
    "batched_tiny": batched_tiny,
}
