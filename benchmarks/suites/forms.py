"""Contractions that have a cheaper form than the one in which people write them."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.workloads import Workload, normal, pair, weight


def last_logits(tokens=64, width=256, vocabulary=8192) -> Workload:
    """A prompt's logits at every position, of which one is kept."""

    def hidden(p, x):
        return x + jax.nn.gelu(x @ p["up"]) @ p["down"]

    def plain(p, x, last):
        return (hidden(p, x) @ p["head"] + p["bias"])[:, last]

    def fused(p, x, last):
        return hidden(p, x)[:, last] @ p["head"] + p["bias"]

    params = {"up": weight(width, 4 * width), "down": weight(4 * width, width)}
    params |= {"head": weight(width, vocabulary), "bias": normal(vocabulary)}
    return Workload(plain, (params, normal(1, tokens, width), jnp.int32(tokens - 3)), fused)


def chain(width=384) -> Workload:
    """Two square matrices and a vector, multiplied from the left."""
    args = ((weight(width, width), weight(width, width)), normal(width))
    return Workload(lambda p, v: p[0] @ p[1] @ v, args, lambda p, v: p[0] @ (p[1] @ v))


def adapter(train: bool, tokens=16, width=768, rank=8) -> Workload:
    """A low-rank update that is multiplied out and added to its weight."""

    def plain(p, w, x):
        return x @ (w + p[0] @ p[1])

    def fused(p, w, x):
        return x @ w + (x @ p[0]) @ p[1]

    args = ((weight(width, rank), weight(rank, width)), weight(width, width), normal(tokens, width))
    return pair(plain, fused, args, train)


def messages(train: bool, nodes=500, edges=8000, width=128) -> Workload:
    """A graph network's edge update. Each node is multiplied once for every edge that it has."""

    def plain(w, h, senders, receivers):
        return jnp.tanh(jnp.concatenate([h[senders], h[receivers]], 1) @ w)

    def fused(w, h, senders, receivers):
        return jnp.tanh((h @ w[:width])[senders] + (h @ w[width:])[receivers])

    ends = jax.random.randint(jax.random.key(0), (2, edges), 0, nodes)
    return pair(plain, fused, (weight(2 * width, width), normal(nodes, width), *ends), train)


def depthwise(train: bool, batch=4, size=32, channels=64) -> Workload:
    """One small convolution for each channel, as in MobileNet, ConvNeXt and Mamba."""

    def plain(kernel, x):
        order = ("NHWC", "HWIO", "NHWC")
        return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, order, channels)

    def fused(kernel, x):
        x = jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])
        taps = [(i, j) for i in range(3) for j in range(3)]
        return sum(x[:, i : i + size, j : j + size] * kernel[i, j, 0] for i, j in taps)

    args = (weight(3, 3, 1, channels), normal(batch, size, size, channels))
    return pair(plain, fused, args, train)


def tiny_matrix(count=100_000) -> Workload:
    """Many points, turned by one 3 by 3 matrix."""

    def fused(matrix, points):
        return sum(points[:, k, None] * matrix[k] for k in range(3))

    return Workload(lambda matrix, points: points @ matrix, (normal(3, 3), normal(count, 3)), fused)


FORMS: dict[str, Callable[[], Workload]] = {
    "last_logits": last_logits,
    "chain": chain,
    "adapter_train": partial(adapter, True),
    "messages_infer": partial(messages, False),
    "depthwise_infer": partial(depthwise, False),
    "depthwise_train": partial(depthwise, True),
    "tiny_matrix": tiny_matrix,
}
