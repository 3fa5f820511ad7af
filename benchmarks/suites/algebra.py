"""Contractions as people write them, each beside a twin that does less work for the same result."""

import itertools
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.workloads import Workload, normal, pair, weight

_rng = np.random.default_rng(1)


def indices(limit: int, *shape: int) -> jax.Array:
    return jnp.asarray(_rng.integers(0, limit, shape), jnp.int32)


def cosines(train: bool, count=512, width=128) -> Workload:
    """A similarity of two vectors under two vmaps: a product, then a sum."""

    def plain(xs, ys):
        def one(x, y):
            return jnp.sum(x * y) * lax.rsqrt(jnp.sum(x * x) * jnp.sum(y * y))

        return jax.vmap(lambda x: jax.vmap(partial(one, x))(ys))(xs)

    def fused(xs, ys):
        return xs @ ys.T * lax.rsqrt(jnp.sum(xs * xs, 1)[:, None] * jnp.sum(ys * ys, 1))

    return pair(plain, fused, (normal(count, width), normal(count, width)), train)


def distances(width=3, count=1536) -> Workload:
    """Squared distances. The twin writes the few coordinates out, which is exact."""

    def plain(xs, ys):
        return jnp.sum((xs[:, None] - ys) ** 2, -1)

    def fused(xs, ys):
        return sum((x[:, None] - y) ** 2 for x, y in zip(xs.T, ys.T))

    return Workload(plain, (normal(count, width), normal(count, width)), fused)


def pairwise_train(points=1200, features=8) -> Workload:
    """A kernel matrix. The differences have a short last axis, and are stored for the gradient."""

    def plain(scales, x):
        x = x * scales
        return jnp.exp(-jnp.square(x[:, None] - x).sum(-1))

    def fused(scales, x):
        return jnp.exp(-sum(jnp.square(c[:, None] - c) for c in (x * scales).T))

    return pair(plain, fused, (0.3 + normal(features, scale=0.01), normal(points, features)), True)


def shallow_einsum(left=64, right=96, pixels=256) -> Workload:
    """A kernel between two sets of images: a sum of three terms, with the batch axis last."""

    def fused(a, b):
        return sum(a[:, None, :, c] * b[None, :, :, c] for c in range(3))

    args = normal(left, pixels, 3), normal(right, pixels, 3)
    return Workload(partial(jnp.einsum, "ipc,jpc->ijp"), args, fused)


def complex_product(size=384) -> Workload:
    """Four real products. `agree` compares real parts only, so the result is given as a pair."""

    def plain(a, b):
        product = a @ b
        return product.real, product.imag

    def fused(a, b):
        return a.real @ b.real - a.imag @ b.imag, a.real @ b.imag + a.imag @ b.real

    args = tuple(lax.complex(normal(size, size), normal(size, size)) for _ in range(2))
    return Workload(plain, args, fused)


def repeated_heads(queries: int, batch=2, length=2048, heads=16, groups=4, width=64) -> Workload:
    """Grouped-query attention that repeats its keys and values for each head."""

    def plain(cache, q):
        k, v = (jnp.repeat(x, heads // groups, 2) for x in cache)
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / 8
        return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v)

    def fused(cache, q):
        scores = (
            jnp.einsum("bqgrd,bkgd->bgrqk", q.reshape(batch, queries, groups, -1, width), cache[0])
            / 8
        )
        return jnp.einsum("bgrqk,bkgd->bqgrd", jax.nn.softmax(scores), cache[1]).reshape(q.shape)

    cache = [normal(batch, length, groups, width) for _ in range(2)]
    return Workload(plain, (cache, normal(batch, queries, heads, width)), fused)


def one_hot(train: bool, tokens=512, vocabulary=4096, width=128) -> Workload:
    """An embedding as a product. The twin is not poisoned by an infinity in another row."""

    def plain(table, ids):
        return jax.nn.one_hot(ids, vocabulary) @ table

    def fused(table, ids):
        return table.at[ids].get(mode="fill", fill_value=0, wrap_negative_indices=False)

    return pair(plain, fused, (normal(vocabulary, width), indices(vocabulary, tokens)), train)


def diagonal_factor(batch=32, width=256, inputs=16) -> Workload:
    """A ReLU network's local linear map, with a diagonal matrix for each pattern of activations.

    The twin gives no NaN where an infinite weight would meet a zero off the diagonal.
    """

    def local_map(times, ws, patterns):
        product = ws[0]
        for w, pattern in zip(ws[1:], patterns):
            product = times(w, pattern) @ product
        return product

    def mapped(times):
        return jax.vmap(partial(local_map, times), (None, 0))

    ws = [weight(width, inputs), weight(width, width), weight(width, width)]
    args = ws, indices(2, batch, 2, width).astype(jnp.float32)
    return Workload(mapped(lambda w, d: w @ jnp.diag(d)), args, mapped(lambda w, d: w * d))


def weighted_lookup(rows=8192, width=128, bags=2048, each=16) -> Workload:
    """A weighted sum of rows that were looked up. The twin never stores the rows."""

    def plain(table, ids, weights):
        return jnp.einsum("bkd,bk->bd", table[ids], weights)

    def fused(table, ids, weights):
        return sum(table[ids[:, k]] * weights[:, k, None] for k in range(each))

    return Workload(
        plain, (normal(rows, width), indices(rows, bags, each), normal(bags, each)), fused
    )


def variances(seen=256, asked=1536) -> Workload:
    """A Gaussian process's covariance at new points, of which only the diagonal is kept."""

    def kernel(xs, ys):
        return jnp.exp(-((xs[:, None] - ys) ** 2))

    def plain(whitener, old, new):
        v = whitener @ kernel(old, new)
        return jnp.diag(kernel(new, new) - v.T @ v)

    def fused(whitener, old, new):
        v = whitener @ kernel(old, new)
        return jnp.exp(-((new - new) ** 2)) - jnp.sum(v * v, 0)

    return Workload(plain, (weight(seen, seen), normal(seen), normal(asked)), fused)


def trace_of_product(size=768) -> Workload:
    args = weight(size, size) + jnp.eye(size), weight(size, size) + jnp.eye(size)
    return Workload(lambda a, b: jnp.trace(a @ b), args, lambda a, b: jnp.sum(a * b.T))


def kronecker(size=48) -> Workload:
    """A separable covariance factor, multiplied out and applied to a vector."""

    def fused(p, v):
        return (p[0] @ v.reshape(size, size) @ p[1].T).ravel()

    args = (weight(size, size), weight(size, size)), normal(size * size)
    return Workload(lambda p, v: jnp.kron(*p) @ v, args, fused)


def two_einsums(points=1024, states=16, width=32) -> Workload:
    """The first makes a large array, and the second sums it. The twin is one einsum."""

    def plain(u, w, a):
        return jnp.einsum("sp,psij->sij", w, jnp.einsum("cpi,cpj,ps->psij", a, a, u))

    def fused(u, w, a):
        return jnp.einsum("sp,cpi,cpj,ps->sij", w, a, a, u)

    return Workload(
        plain, (normal(points, states), normal(states, points), normal(3, points, width)), fused
    )


def per_example(kind: str, batch=64, widths=(256, 256, 256, 10)) -> Workload:
    """Each example's gradient of an MLP: clipped and summed, or squared and summed.

    A weight's gradient is an outer product, so neither needs it written out.
    """

    def loss(ws, x, nudges):
        inputs = []
        for w, nudge in zip(ws, nudges):
            inputs.append(x)
            x = jnp.tanh(x @ w + nudge)
        return jnp.sum(x**2), inputs

    def plain(ws, xs):
        grads = jax.vmap(jax.grad(lambda ws, x: loss(ws, x, [0] * len(ws))[0]), (None, 0))(ws, xs)
        if kind == "squared":
            return [jnp.sum(g**2, 0) for g in grads]
        factors = jnp.minimum(1, lax.rsqrt(sum(jnp.sum(g**2, (1, 2)) for g in grads)))
        return [jnp.sum(g * factors[:, None, None], 0) for g in grads]

    def fused(ws, xs):
        nudges = [jnp.zeros((batch, w.shape[1])) for w in ws]
        cotangents, inputs = jax.grad(loss, 2, has_aux=True)(ws, xs, nudges)
        sides = list(zip(inputs, cotangents))
        if kind == "squared":
            return [(x**2).T @ c**2 for x, c in sides]
        factors = jnp.minimum(
            1, lax.rsqrt(sum(jnp.sum(x**2, 1) * jnp.sum(c**2, 1) for x, c in sides))
        )
        return [x.T @ (c * factors[:, None]) for x, c in sides]

    ws = [weight(*shape) for shape in itertools.pairwise(widths)]
    return Workload(plain, (ws, normal(batch, widths[0])), fused)


ALGEBRA: dict[str, Callable[[], Workload]] = {
    "cosines_train": partial(cosines, True),
    "distances": distances,
    "pairwise_train": pairwise_train,
    "shallow_einsum": shallow_einsum,
    "complex_product": complex_product,
    "repeated_heads_1": partial(repeated_heads, 1),
    "repeated_heads_32": partial(repeated_heads, 32),
    "one_hot": partial(one_hot, False),
    "one_hot_train": partial(one_hot, True),
    "diagonal_factor": diagonal_factor,
    "weighted_lookup": weighted_lookup,
    "variances": variances,
    "trace_of_product": trace_of_product,
    "kronecker": kronecker,
    "two_einsums": two_einsums,
    "clipped_gradients": partial(per_example, "clipped"),
    "squared_gradients": partial(per_example, "squared"),
}
