"""Loops as users write them, each beside the same work arranged by hand."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.workloads import Workload, normal, pair, weight


def output_head(train: bool, batch: int, steps=64, width=256, vocabulary=8000) -> Workload:
    """A recurrent language model that computes its logits at each step."""

    def advance(p, h, x):
        return jnp.tanh(x + h @ p["recurrent"])

    def plain(p, xs):
        def step(h, x):
            h = advance(p, h, x)
            return h, jax.nn.log_softmax(h @ p["head"])[:, 0]

        return lax.scan(step, xs[0], xs)[1]

    def fused(p, xs):
        hs = lax.scan(lambda h, x: (advance(p, h, x),) * 2, xs[0], xs)[1]
        return jax.nn.log_softmax(hs @ p["head"])[..., 0]

    params = {"recurrent": weight(width, width), "head": weight(width, vocabulary)}
    return pair(plain, fused, (params, normal(steps, batch, width)), train)


def scanned_layers(rows: int, depth=12, width=576, hidden=1536) -> Workload:
    """Weights stacked for a scan over layers. XLA copies each layer's slice on every call."""

    def block(x, p):
        return x + (jax.nn.silu(x @ p["gate"]) * (x @ p["up"])) @ p["down"], None

    def unstack(stacked):
        return [{name: w[i] for name, w in stacked.items()} for i in range(depth)]

    def unrolled(layers, x):
        for p in layers:
            x, _ = block(x, p)
        return x

    shapes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    stacked = {name: normal(depth, *s, scale=0.5 * s[0] ** -0.5) for name, s in shapes.items()}
    args = (stacked, normal(rows, width))
    return Workload(lambda p, x: lax.scan(block, x, p)[0], args, unrolled, unstack)


def joined_input(train: bool, batch=4, steps=64, inputs=1024, width=128) -> Workload:
    """An LSTM with one dot on concat(x, h). The input's half of it need not be in the loop."""
    start = (jnp.zeros((batch, width)),) * 2

    def update(c, gates):
        i, f, g, o = jnp.split(gates, 4, -1)
        c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return (c, h), h

    def plain(w, xs):
        return lax.scan(lambda s, x: update(s[0], jnp.concatenate([x, s[1]], 1) @ w), start, xs)[1]

    def fused(w, xs):
        w_x, w_h = jnp.split(w, [inputs])
        return lax.scan(lambda s, from_x: update(s[0], from_x + s[1] @ w_h), start, xs @ w_x)[1]

    args = (weight(inputs + width, 4 * width), normal(steps, batch, inputs))
    return pair(plain, fused, args, train)


def cross_attention(steps=32, length=1500, heads=6, size=64) -> Workload:
    """A decoder that attends to fixed keys and values, which XLA transposes again at each step."""

    def decode(layout, memory, query):
        keys, values = memory

        def step(q, _):
            scores = jax.nn.softmax(jnp.einsum(f"hd,{layout}->hk", q, keys) / size**0.5)
            return (q + jnp.einsum(f"hk,{layout}->hd", scores, values),) * 2

        return lax.scan(step, query, length=steps)[1]

    def fused(memory, query):
        return decode("hkd", lax.optimization_barrier([m.swapaxes(0, 1) for m in memory]), query)

    memory = [normal(length, heads, size) for _ in "kv"]
    return Workload(partial(decode, "khd"), (memory, normal(heads, size)), fused)


def channels_first(channels=128, length=256, steps=4) -> Workload:
    """In a loop, XLA:CPU has a fast convolution for one order of axes only."""

    def plain(kernel, x):
        return lax.fori_loop(0, steps, lambda _, x: jnp.tanh(lax.conv(x, kernel, (1,), "SAME")), x)

    def fused(kernel, x):
        kernel, order = kernel.transpose(2, 1, 0), ("NWC", "WIO", "NWC")

        def step(_, x):
            return jnp.tanh(lax.conv_general_dilated(x, kernel, (1,), "SAME", None, None, order))

        return lax.fori_loop(0, steps, step, x.swapaxes(1, 2)).swapaxes(1, 2)

    kernel = normal(channels, channels, 3, scale=(3 * channels) ** -0.5)
    return Workload(plain, (kernel, normal(1, channels, length)), fused)


def rollout_train(channels=32, size=16, batch=4, steps=4) -> Workload:
    """For the same reason, the gradient of any convolution is slow in a loop."""

    def forward(unroll, kernel, x):
        def step(x, _):
            order = ("NHWC", "HWIO", "NHWC")
            y = lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=order)
            return jnp.tanh(y), None

        return lax.scan(step, x, length=steps, unroll=unroll)[0]

    args = (weight(3, 3, channels, channels), normal(batch, size, size, channels))
    return pair(partial(forward, 1), partial(forward, True), args, True)


LOOPS: dict[str, Callable[[], Workload]] = {
    "output_head_infer_b1": partial(output_head, False, 1),
    "output_head_infer_b8": partial(output_head, False, 8),
    "output_head_train_b1": partial(output_head, True, 1),
    "scanned_layers_b1": partial(scanned_layers, 1),
    "scanned_layers_b8": partial(scanned_layers, 8),
    "joined_input_train": partial(joined_input, True),
    "cross_attention": cross_attention,
    "channels_first": channels_first,
    "rollout_train": rollout_train,
}
