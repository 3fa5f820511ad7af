"""A small program for each rule that is no plain merge, and the settings to try it in."""

import functools

import jax
import jax.numpy as jnp
import jaxfuse
import numpy as np
from checks import assert_same, random
from jax import lax

INDICES = np.array([0, 2, -1, 7, 1, 1, 3, 0, -9, 2])


def last_token(x, w, b):
    return jnp.tanh((x @ w + b)[:, -1])


def chain(x, a, b):
    return x @ (a @ b)


def low_rank(x, w, a, b):
    return x @ (w + a @ b)


def messages(x, table, w):
    return x[:, :1] * jnp.tanh(jnp.concatenate([table[INDICES], table[-INDICES]], 1) @ w).sum(0)


def depthwise(x, kernel):
    order = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(x, kernel, (2, 1), "SAME", None, (1, 2), order, x.shape[3])


def attention(x, scale):
    weights = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", x, x * scale))
    return jnp.einsum("bhqk,bkhd->bqhd", weights, jnp.sin(x))


def narrow(x, w, scale):
    return x @ (w.astype(x.dtype) * scale)


def scanned(step, h, xs=None, **options):
    ys = lax.scan(step, h, xs, **options)[1]
    return ys.swapaxes(0, 1)


def with_head(h, w, head):
    return scanned(lambda h, _: (h := jnp.tanh(h @ w), jax.nn.log_softmax(h @ head)), h, length=5)


def joined_input(xs, w, reverse=False):
    def step(h, x):
        return (jnp.tanh(jnp.concatenate([x, h], 1) @ w),) * 2

    return scanned(step, xs[:, 0], xs.swapaxes(0, 1), reverse=reverse)


def fixed_keys(q, keys):
    return scanned(lambda q, _: (jnp.tanh(jnp.einsum("bhd,khd->bhk", q, keys)),) * 2, q, length=3)


def channels_first(x, kernel):
    return scanned(lambda x, _: (jnp.tanh(lax.conv(x, kernel, (1,), "SAME")),) * 2, x, length=3)


def layers(x, up, down):
    return lax.scan(lambda x, p: (jnp.tanh(x @ p[0]) @ p[1], None), x, (up, down), reverse=True)[0]


def indexed_layers(x, up, down):
    return lax.fori_loop(1, 3, lambda i, x: jnp.tanh(x @ up[i]) @ down[i], x)


def both_ways(xs, a, b):
    return joined_input(xs, a) * joined_input(xs, b, reverse=True)


def upsampled(x, kernel):
    return lax.conv_transpose(x, kernel, (4,), "SAME")


def small_image(x, kernel):
    return lax.conv(x, kernel, (1, 1), "SAME")


def pooled(x, scale):
    return lax.reduce_window(x * scale, -jnp.inf, lax.max, (1, 3, 2, 1), (1, 2, 2, 1), "SAME")


def dropped_out(x):
    return jnp.where(jax.random.bernoulli(jax.random.key(3), 0.8, x.shape), x, 0)


def over_two_axes(x, y):
    return jnp.einsum("stb,stn->bn", x.transpose(1, 2, 0) + 1, y)


def complex_product(x, real, imaginary):
    return jnp.abs(lax.complex(x, jnp.sin(x)) @ lax.complex(real, imaginary))


def sampler(x, data):
    def step(_, state):
        x = jnp.tanh(state[0] @ data) @ data.T / len(data.T)
        return x, jax.nn.log_sigmoid(x @ data).sum(1, keepdims=True)

    return jnp.add(*lax.fori_loop(0, 16, step, (x, x[:, :1])))


def distances(x, y):
    return jnp.exp(-jnp.sum((x[:, None] - y) ** 2, -1))


def similarities(x, y):
    return jnp.sum(x[:, None] * y, -1)


def repeated_heads(q, keys):
    return jnp.einsum("bhd,khd->bhk", q, jnp.repeat(keys, 3, 1))


def embedded(x, table):
    return jnp.sin(x) + jax.nn.one_hot((4 * x[:, 0]).astype(int), len(table)) @ table


def separable(x, a, b):
    return x @ jnp.kron(a, b)


# The rule, the function, and its arguments' shapes. The first argument and the result are a batch.
CASES = {
    "select": ("select", last_token, [(4, 6, 5), (5, 7), (7,)]),
    "chain": ("regroup", chain, [(4, 32), (32, 32), (32, 32)]),
    "low rank": ("regroup", low_rank, [(4, 48), (48, 48), (48, 2), (2, 48)]),
    "gather": ("gather", messages, [(4, 3), (4, 3), (6, 5)]),
    "depthwise": ("depthwise", depthwise, [(4, 7, 6, 3), (3, 2, 1, 6)]),
    "tiny": ("tiny", jnp.matmul, [(4, 5, 3), (3, 2)]),
    "swap": ("swap", attention, [(4, 16, 2, 2), (2,)]),
    "pieces": ("pieces", attention, [(4, 16, 2, 2), (2,)]),
    "narrow": ("narrow", narrow, [(4, 9), (9, 20), (20,)]),
    "tail": ("hoist", with_head, [(4, 3), (3, 3), (3, 9)]),
    "halves": ("hoist", joined_input, [(4, 5, 3), (6, 3)]),
    "blocks": ("blocks", joined_input, [(2, 101, 3), (6, 3)]),
    "blocks backwards": (
        "blocks",
        functools.partial(joined_input, reverse=True),
        [(2, 101, 3), (6, 3)],
    ),
    "turn": ("turn", fixed_keys, [(4, 2, 9), (9, 2, 9)]),
    "convolution": ("convolution", channels_first, [(4, 3, 6), (3, 3, 2)]),
    "unroll": ("unroll", channels_first, [(4, 3, 6), (3, 3, 2)]),
    "slices": ("slices", layers, [(4, 9), (3, 9, 20), (3, 20, 9)]),
    "indexed slices": ("slices", indexed_layers, [(4, 9), (3, 9, 20), (3, 20, 9)]),
    "overlapping sums": ("windows", upsampled, [(4, 6, 16), (8, 16, 1)]),
    "small image": ("windows", small_image, [(4, 6, 2, 2), (5, 6, 3, 3)]),
    "pooling": ("pooling", pooled, [(4, 7, 6, 3), (3,)]),
    "threefry": ("threefry", dropped_out, [(4, 5)]),
    "flatten": ("flatten", over_two_axes, [(4, 3, 5), (3, 5, 6)]),
    "complex": ("complex", complex_product, [(4, 5), (5, 6), (5, 6)]),
    "last": ("last", sampler, [(4, 3), (3, 9)]),
    "short": ("short", distances, [(4, 3), (9, 3)]),
    "product and sum": ("contract", similarities, [(8, 20), (9, 20)]),
    "repeat": ("contract", repeated_heads, [(4, 6, 5), (9, 2, 5)]),
    "one hot": ("contract", embedded, [(4, 5), (9, 5)]),
    "kronecker": ("contract", separable, [(4, 20), (4, 3), (5, 6)]),
    "loops": ("loops", both_ways, [(4, 5, 3), (6, 3), (6, 3)]),
}


def gradient(fn, argnums=0):
    return jax.value_and_grad(lambda *args: jnp.sum(jnp.sin(fn(*args))), argnums)


def case(name):
    rule, fn, shapes = CASES[name]
    args = random(*shapes)
    if rule == "narrow":
        args[1] = (8 * args[1]).astype(jnp.int8)
    return rule, fn, args


def rewritten(rule, fn, **options):
    return jaxfuse.combine_parallel(fn, rules=[rule, *["hoist"] * (rule == "blocks")], **options)


def rules_used(fused, *args):
    return {group.rule for group in jaxfuse.explain(fused, *args).groups if group.merged}


def mapped(fn):
    return lambda x, *rest: jax.vmap(lambda x: fn(x, *rest))(jnp.stack([x, -x]))


def in_a_loop(fn):
    return lambda x, *rest: lax.map(lambda x: fn(x, *rest), jnp.stack([x, -x]))


SETTINGS = {
    "plain": lambda fn: fn,
    "grad": gradient,
    "vmap": mapped,
    "checkpoint": lambda fn: gradient(jax.checkpoint(fn)),
    "loop": in_a_loop,
}


def check(rule, fn, *args):
    fused = rewritten(rule, fn)
    assert_same(jax.jit(fused)(*args), jax.jit(fn)(*args))
    assert rule in rules_used(fused, *args)
