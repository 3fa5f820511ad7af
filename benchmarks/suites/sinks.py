"""Operations that XLA:CPU runs slowly in common models, each beside a twin that shows the gain.

The twins were checked on finite inputs only.
"""

import functools
import itertools
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jax import lax

from benchmarks.workloads import Workload, normal, pair, training, weight

ORDER = ("NHWC", "HWIO", "NHWC")


def windows(x, window, stride=1):
    """One strided slice of the image for each entry of the window."""
    rows, columns = (n - window + 1 for n in x.shape[1:3])
    taps = itertools.product(range(window), repeat=2)
    return [
        lax.slice(
            x, (0, i, j, 0), (len(x), i + rows, j + columns, x.shape[3]), (1, stride, stride, 1)
        )
        for i, j in taps
    ]


def padded(x, low, high, fill=0.0):
    return jnp.pad(x, [(0, 0), (low, high), (low, high), (0, 0)], constant_values=fill)


def with_gradient(fn, backward):
    twin = jax.custom_vjp(fn)
    twin.defvjp(lambda *args: (fn(*args), args), lambda args, g: backward(*args, g))
    return twin


def transposed_convolution_train(batch=16, size=14, inputs=64, outputs=32) -> Workload:
    """XLA swaps the operands of this kernel's gradient, and then runs it as a plain loop."""

    def plain(kernel, x):
        return lax.conv_transpose(x, kernel, (2, 2), "SAME")

    def backward(kernel, x, g):
        patches = jnp.concatenate(windows(padded(g, 0, 1), 3, 2)[::-1], -1).reshape(-1, 9 * outputs)
        turned = (x.reshape(-1, inputs).T @ patches).reshape(inputs, 3, 3, outputs)
        return turned.transpose(1, 2, 0, 3), *jax.linear_transpose(partial(plain, kernel), x)(g)

    args = weight(3, 3, inputs, outputs), normal(batch, size, size, inputs)
    return pair(plain, with_gradient(plain, backward), args, True)


def small_image(train: bool, batch=8, size=2, channels=256) -> Workload:
    """A window that is larger than its image, as late in a ResNet on CIFAR. The same swap."""

    def plain(kernel, x):
        return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=ORDER)

    def fused(kernel, x):
        patches = jnp.concatenate(windows(padded(x, 1, 1), 3), -1)
        return (patches.reshape(-1, 9 * channels) @ kernel.reshape(-1, channels)).reshape(x.shape)

    return pair(
        plain, fused, (weight(3, 3, channels, channels), normal(batch, size, size, channels)), train
    )


def grouped(groups: int, train: bool, batch=4, size=16, channels=128) -> Workload:
    """Groups that are too wide for "depthwise". The twin has one convolution for each."""

    def plain(kernel, x):
        return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, ORDER, groups)

    def fused(kernel, x):
        parts = zip(jnp.split(x, groups, 3), jnp.split(kernel, groups, 3))
        return jnp.concatenate(
            [lax.conv_general_dilated(*p, (1, 1), "SAME", None, None, ORDER) for p in parts], 3
        )

    args = weight(3, 3, channels // groups, channels), normal(batch, size, size, channels)
    return pair(plain, fused, args, train)


def per_example_convolution_train(batch=128, size=34, window=8, outputs=16) -> Workload:
    """Under vmap, a kernel's gradient is a convolution with one group for each example."""

    def plain(kernel, x):
        return lax.conv_general_dilated(x[None], kernel, (2, 2), "VALID", dimension_numbers=ORDER)

    def backward(kernel, x, g):
        for axis in (1, 0):
            x = jnp.concatenate(
                [lax.slice_in_dim(x, t, t + size - window + 1, 2, axis) for t in range(window)], -1
            )
        return (g.reshape(-1, outputs).T @ x.reshape(-1, window**2)).T.reshape(kernel.shape), None

    twins = (jax.vmap(training(fn), (None, 0)) for fn in (plain, with_gradient(plain, backward)))
    return Workload(
        next(twins), (weight(window, window, 1, outputs), normal(batch, size, size, 1)), next(twins)
    )


def synthesis(frames=64, channels=128, window=256, hop=64) -> Workload:
    """An audio decoder's transposed convolution with a long stride: a dot, then overlap and add."""

    def plain(kernel, x):
        return lax.conv_transpose(x, kernel, (hop,), "VALID")

    def fused(kernel, x):
        count = window // hop
        parts = jnp.einsum("btc,kco->btko", x, kernel[::-1]).reshape(len(x), frames, count, hop)
        shifted = (
            jnp.pad(parts[:, :, k], [(0, 0), (k, count - 1 - k), (0, 0)]) for k in range(count)
        )
        return sum(shifted).reshape(len(x), -1, 1)

    return Workload(plain, (weight(window, channels, 1), normal(1, frames, channels)), fused)


def one_channel(shape: tuple[int, ...], window: tuple[int, ...]) -> Workload:
    """A filter on a plain array. The twin is shifted products, as for a depthwise convolution."""

    def fused(kernel, x):
        x, kernel = jnp.pad(x, [(n // 2, n // 2) for n in window]), jnp.flip(kernel)
        return sum(lax.dynamic_slice(x, tap, shape) * kernel[tap] for tap in np.ndindex(window))

    def plain(kernel, x):
        return jax.scipy.signal.convolve(x, kernel, "same", "direct")

    return Workload(plain, (normal(*window), normal(*shape)), fused)


def max_pool_train(window: int, batch=16, size=32, channels=32) -> Workload:
    """XLA makes the gradient a reduction over index arrays, and a scatter. Ties go the same way."""
    reach = -(-window // 2)

    def plain(x):
        return nn.max_pool(x, (window, window), (2, 2), "SAME")

    def taps(x):
        return windows(padded(x, 0, window - 2, -np.inf), window, 2)

    def backward(x, g):
        (best, *others), winner, total = taps(x), jnp.zeros(g.shape, jnp.int32), 0
        for t, tap in enumerate(others, 1):
            best, winner = jnp.where(best >= tap, best, tap), jnp.where(best >= tap, winner, t)
        for i, j in itertools.product(
            range(reach), repeat=2
        ):  # the windows that cover a 2 by 2 block
            edges = [(0, 0, 0), (i, -i, 0), (j, -j, 0), (0, 0, 0)]
            own, part = (
                lax.pad(v, v.dtype.type(-1), edges)[:, :, None, :, None] for v in (winner, g)
            )
            rows, columns = 2 * i + np.arange(2)[:, None, None, None], 2 * j + np.arange(2)[:, None]
            total += jnp.where(
                own == np.where(np.maximum(rows, columns) < window, rows * window + columns, -2),
                part,
                0,
            )
        return (total.reshape(x.shape),)

    fused = with_gradient(lambda x: functools.reduce(lax.max, taps(x)), backward)
    return pair(plain, fused, (normal(batch, size, size, channels),), True)


def leapfrog(steps=32, rows=5000, width=50, chains=4) -> Workload:
    """The loop carries a log-density that it never reads, so only the last step needs it."""

    def advance(x, y, state):
        def density(w):
            return jax.nn.log_sigmoid(y * (x @ w)).sum()

        position, momentum, _ = state
        value, gradient = jax.vmap(jax.value_and_grad(density))(position + 0.005 * momentum)
        return position + 0.005 * momentum, momentum + 0.005 * gradient, value

    def plain(state, x, y):
        return lax.fori_loop(0, steps, lambda _, s: advance(x, y, s), state)

    def fused(state, x, y):
        return advance(
            x, y, lax.fori_loop(1, steps, lambda _, s: (*advance(x, y, s)[:2], s[2]), state)
        )

    state = normal(chains, width, scale=0.1), normal(chains, width), jnp.zeros(chains)
    return Workload(plain, (state, normal(rows, width), jnp.sign(normal(rows))), fused)


def dropout(rows=512, width=1024) -> Workload:
    """On a CPU, Threefry's rounds loop over whole arrays. Written out, they give the same bits."""

    def plain(x, key):
        return jnp.where(jax.random.bernoulli(key, 0.9, x.shape), x / 0.9, 0)

    def fused(x, key):
        keys = *key, key[0] ^ key[1] ^ np.uint32(0x1BD11BDA)
        a, b = keys[0], lax.iota(np.uint32, x.size).reshape(x.shape) + keys[1]
        for i in range(5):
            for r in ((13, 15, 26, 6), (17, 29, 16, 24))[i % 2]:
                a = a + b
                b = a ^ (b << r | b >> 32 - r)
            a, b = a + keys[(i + 1) % 3], b + keys[(i + 2) % 3] + (i + 1)
        uniform = lax.bitcast_convert_type((a ^ b) >> 9 | np.uint32(0x3F800000), np.float32) - 1
        return jnp.where(uniform < 0.9, x / 0.9, 0)

    return Workload(plain, (normal(rows, width), jax.random.PRNGKey(0)), fused)


def token_head_train(batch=4, length=128, width=256, vocabulary=4096) -> Workload:
    """A weight's gradient that sums over two axes: XLA transposes the logits' gradient first."""

    def fused(w, x):
        return (x.reshape(-1, width) @ w).reshape(batch, length, -1)

    return pair(
        lambda w, x: x @ w, fused, (weight(width, vocabulary), normal(batch, length, width)), True
    )


SINKS: dict[str, Callable[[], Workload]] = {
    "transposed_convolution_train": transposed_convolution_train,
    "small_image_infer": partial(small_image, False),
    "small_image_train": partial(small_image, True),
    "grouped_infer": partial(grouped, 8, False),
    "grouped_train": partial(grouped, 8, True),
    "per_example_convolution_train": per_example_convolution_train,
    "synthesis": synthesis,
    "filter_5x5": partial(one_channel, (512, 512), (5, 5)),
    "max_pool_2_train": partial(max_pool_train, 2),
    "max_pool_3_train": partial(max_pool_train, 3),
    "leapfrog": leapfrog,
    "dropout": dropout,
    "token_head_train": token_head_train,
}
