"""Random programs for `benchmarks.audit`: a kind of work, at random sizes, in a random loop."""

import math
import random
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Case = dict[str, Any]
Shapes = list[tuple[int, ...]]
# A function of inputs and weights, the shapes of each, and its multiplications.
Work = tuple[Callable[[list[Any], list[Any]], Any], Shapes, Shapes, float]

TYPES = ["float32"] * 4 + ["bfloat16", "float16"]
LOOPS = ["none"] * 3 + ["recurrent", "mapped", "trained", "layers"]
MOST_MULTIPLICATIONS, MOST_ENTRIES = 6e8, 1.2e7
# Over all steps of a loop.
MOST_LOOP_MULTIPLICATIONS, MOST_STACKED_ENTRIES = 2e8, 2**25
# XLA runs some convolutions this much more slowly than a dot.
SLOW = 30


class Sizes(random.Random):
    def size(self, low: int, high: int) -> int:
        exact = math.exp(self.uniform(math.log(low), math.log(high)))
        return round(exact) if exact < 24 else 8 * round(exact / 8)

    def count(self) -> int:
        return self.choice([2, 3, 3, 4, 6, 8, 12, 24])

    def product(self, k: int, n: int) -> tuple[Callable[..., Any], tuple[int, int]]:
        """A dot, and the shape of its weight, which may be stored output first."""
        return (lambda x, w: x @ w.T, (n, k)) if self.random() < 0.3 else (jnp.matmul, (k, n))


def _each(product: Callable[..., Any], xs: list[Any], ws: list[Any]) -> list[Any]:
    """Something cheap follows each result, as it does in a model."""
    count = max(len(xs), len(ws))
    return [jnp.abs(product(xs[i % len(xs)], ws[i % len(ws)])) for i in range(count)]


def _summed(product: Callable[..., Any], xs: list[Any], ws: list[Any]) -> Any:
    return jnp.abs(sum(map(product, xs, ws)))


def _conv(x: Any, w: Any, groups: int = 1) -> Any:
    order = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, order, groups)


def dots(kind: str, rng: Sizes) -> Work:
    count, m, k, n = rng.count(), rng.size(1, 4096), rng.size(16, 2048), rng.size(1, 2048)
    work = count * m * k * n
    if kind == "gradients":
        return partial(_each, lambda x, g: x.T @ g), [(m, k)], [(m, n)] * count, work
    m, k, n = {"inputs": (n, k, max(m, 16)), "sum": (m, n, k)}.get(kind, (m, k, n))
    product, weight = rng.product(k, n)
    xs, ws = (1 if kind == alone else count for alone in ("weights", "inputs"))
    return partial(_summed if kind == "sum" else _each, product), [(m, k)] * xs, [weight] * ws, work


def convolutions(kind: str, rng: Sizes) -> Work:
    count, batch, window = min(rng.count(), 6), rng.choice([1, 2, 4, 8, 16]), rng.choice([1, 3])
    side, k, n = round(rng.size(7, 48) * math.sqrt(2 / batch)), rng.size(8, 256), rng.size(4, 128)
    images, work = (batch, side, side), count * batch * (side * window) ** 2 * k * n
    if kind == "conv_sum":
        kernels = [(window, window, n, k)] * count
        return partial(_summed, _conv), [(*images, n)] * count, kernels, work
    if kind == "conv":
        return partial(_each, _conv), [(*images, k)], [(window, window, k, n)] * count, work

    def gradient(x: Any, g: Any) -> Any:
        kernel = jax.ShapeDtypeStruct((window, window, k, n), x.dtype)
        return jax.linear_transpose(partial(_conv, x), kernel)(g)[0]

    return partial(_each, gradient), [(*images, k)], [(*images, n)] * count, work


def layers(rng: Sizes) -> Work:
    """One after another, as in decoding."""
    count, m, k, n = rng.count(), rng.size(1, 256), rng.size(128, 2048), rng.size(128, 2048)
    is_turned = rng.random() < 0.5

    def run(xs: list[Any], ws: list[Any]) -> Any:
        (x,) = xs
        for w in ws:
            x = jnp.tanh(x @ (w.T if is_turned else w))
        return x

    weights = [(k, n) if i % 2 == is_turned else (n, k) for i in range(count)]
    return run, [(m, k)], weights, count * m * k * n


def depthwise(rng: Sizes) -> Work:
    batch, side, k, window = rng.size(1, 8), rng.size(7, 56), rng.size(8, 256), rng.choice([3, 5])
    work = SLOW * batch * (side * window) ** 2 * k
    shapes = [(batch, side, side, k)], [(window, window, 1, k)]
    return partial(_each, partial(_conv, groups=k)), *shapes, work


def scanned(rng: Sizes) -> Work:
    depth, m, k, n = rng.size(2, 4), rng.size(1, 32), rng.size(512, 1536), rng.size(512, 2048)

    def run(xs: list[Any], ws: list[Any]) -> Any:
        return lax.scan(lambda x, w: (jnp.tanh(x @ w[0]) @ w[1], None), xs[0], ws)[0]

    return run, [(m, k)], [(depth, k, n), (depth, n, k)], 2 * depth * m * k * n


def small_systems(rng: Sizes) -> Work:
    """Each on its own, for one step or in a loop of its own."""
    count, steps, k = rng.count(), rng.choice([1, 100]), rng.size(4, 32)

    def evolved(x: Any, w: Any) -> Any:
        return x @ w if steps == 1 else lax.fori_loop(0, steps, lambda _, x: jnp.cos(x @ w), x)

    shapes = [(rng.size(1, 8), k)] * count, [(k, k)] * count
    return partial(_each, evolved), *shapes, SLOW * count * steps * k * k


def attention(least_keys: int, rng: Sizes) -> Work:
    """Queries for inputs; keys and values for weights, so that a loop keeps them."""
    heads, depth, keys = rng.size(2, 16), rng.size(8, 64), rng.size(least_keys, 2048)
    queries = rng.choice([1, keys, keys])

    def run(xs: list[Any], ws: list[Any]) -> Any:
        weights = jax.nn.softmax(jnp.einsum("qhd,khd->hqk", xs[0], ws[0]))
        return jnp.einsum("hqk,khd->qhd", weights, ws[1])

    work = 2 * heads * queries * keys * depth
    return run, [(queries, heads, depth)], [(keys, heads, depth)] * 2, work


def points(rng: Sizes) -> Work:
    m, k, n = rng.size(2**12, 2**19), rng.size(2, 12), rng.size(1, 12)
    return partial(_each, jnp.matmul), [(m, k)], [(k, n)], 8 * m * k * n


def low_rank(rng: Sizes) -> Work:
    m, k, rank = rng.size(1, 256), rng.size(64, 1024), rng.size(2, 256)
    weights = [(k, k), (k, rank), (rank, k)]
    return lambda xs, ws: xs[0] @ (ws[0] + ws[1] @ ws[2]), [(m, k)], weights, k * k * (m + rank)


def lookups(rng: Sizes) -> Work:
    nodes, k, n = rng.size(16, 2048), rng.size(8, 256), rng.size(8, 256)
    ends = np.random.default_rng(0).integers(nodes, size=(2, nodes * rng.size(1, 16)))

    def run(xs: list[Any], ws: list[Any]) -> Any:
        return jnp.abs(jnp.concatenate([xs[0][end] for end in ends], 1) @ ws[0])

    return run, [(nodes, k)], [(2 * k, n)], ends.size * k * n


def first_rows(rng: Sizes) -> Work:
    m, k, n = rng.size(2, 256), rng.size(16, 1024), rng.size(16, 2048)
    kept = max(1, m // rng.size(2, 16))
    return lambda xs, ws: jnp.abs(xs[0] @ ws[0])[:kept], [(m, k)], [(k, n)], m * k * n


def recurrence(rng: Sizes) -> Work:
    """A gated cell, in one direction or both, and perhaps its gradient."""
    steps, m, k, gates = rng.size(8, 8192), rng.size(1, 64), rng.size(4, 512), rng.choice([1, 2, 3])
    directions, trains = rng.choice([1, 2]), rng.random() < 0.5

    def run(xs: list[Any], ws: list[Any]) -> Any:
        def cell(own: list[Any], h: Any, x: Any) -> Any:
            opened = (jnp.tanh(x @ w + h @ u + 1) for w, u in zip(own[::2], own[1::2]))
            return (math.prod(opened),) * 2

        cells = (partial(cell, ws[i::directions]) for i in range(directions))
        return sum(lax.scan(f, xs[0][0], xs[0], reverse=i > 0)[1] for i, f in enumerate(cells))

    count = 2 * gates * directions
    fn = jax.grad(lambda xs, ws: jnp.mean(run(xs, ws) ** 2), 1) if trains else run
    return fn, [(steps, m, k)], [(k, k)] * count, (1 + 2 * trains) * steps * count * m * k * k


def pooling(rng: Sizes) -> Work:
    batch, side, k = rng.size(1, 32), rng.size(7, 112), rng.size(1, 256)
    window, stride, is_last = rng.choice([2, 2, 3, 5]), rng.choice([1, 2, 2]), rng.random() < 0.7

    def spread(spatial: int, channels: int = 1, rows: int = 1) -> tuple[int, ...]:
        return (rows, spatial, spatial, channels) if is_last else (rows, channels, spatial, spatial)

    def run(xs: list[Any], ws: list[Any]) -> Any:
        x, worst = jax.nn.relu(xs[0] * ws[0]), np.array(-np.inf, xs[0].dtype)
        return lax.reduce_window(x, worst, lax.max, spread(window), spread(stride), "SAME")

    return run, [spread(side, k, batch)], [spread(1, k)], SLOW * batch * k * (side * window) ** 2


def tokens(rng: Sizes) -> Work:
    """The gradient of a layer on a batch of sequences, perhaps with dropout."""
    batch, length, k, n = rng.size(2, 32), rng.size(8, 512), rng.size(16, 1024), rng.size(8, 1024)
    drops = rng.random() < 0.5

    def loss(xs: list[Any], ws: list[Any]) -> Any:
        y = jnp.tanh(xs[0] @ ws[0])
        key = jax.random.key((xs[0][0, 0, 0] > 0).astype(int))
        return jnp.mean((y * jax.random.bernoulli(key, 0.9, y.shape) if drops else y) ** 2)

    return jax.grad(loss, 1), [(batch, length, k)], [(k, n)], 2 * batch * length * k * n


def sampler(rng: Sizes) -> Work:
    steps, m, k, n = rng.size(2, 64), rng.size(1, 16), rng.size(2, 128), rng.size(256, 8192)

    def run(xs: list[Any], ws: list[Any]) -> Any:
        density = jax.vmap(jax.value_and_grad(lambda x: jax.nn.log_sigmoid(x @ ws[0]).mean()))

        def step(_: Any, state: Any) -> Any:
            value, slope = density(state[0])
            return state[0] + slope / 8, value

        return lax.fori_loop(0, steps, step, (xs[0], xs[0][:, 0]))

    return run, [(m, k)], [(k, n)], 2 * steps * m * (k + SLOW) * n


def formulas(rng: Sizes) -> Work:
    m, k, n, few = rng.size(8, 1024), rng.size(8, 512), rng.size(8, 1024), rng.size(2, 16)
    ids, root = np.random.default_rng(0).integers(n, size=m), math.isqrt(k)

    def complex_product(x: Any, w: Any) -> Any:
        dtype = x.dtype
        x, w = (lax.complex(v, v * v) for v in (x.astype("float32"), w.astype("float32")))
        return jnp.abs(x @ w).astype(dtype)

    fn, x, w = rng.choice(
        [
            (lambda x, w: jnp.sum(x[:, None] * w, -1), (m, k), (n, k)),
            (lambda x, w: jnp.sum((x[:, None] - w) ** 2, -1), (m, few), (n, few)),
            (lambda x, w: jax.nn.one_hot(ids, n, dtype=w.dtype) @ w + x, (m, k), (n, k)),
            (
                lambda x, w: jax.nn.log_softmax(x + w) * jax.nn.one_hot(ids, n, dtype=w.dtype),
                (m, n),
                (n,),
            ),
            (lambda x, w: jnp.diag(x @ w), (m, k), (k, m)),
            (lambda x, w: x @ jnp.diag(w), (m, n), (n,)),
            (lambda x, w: x @ jnp.kron(w, w), (few, root * root), (root, root)),
            (lambda x, w: jnp.sum(jnp.einsum("bi,bj->bij", x, w) ** 2, 0), (few, m), (few, n)),
            (
                lambda x, w: jnp.einsum("qhd,khd->hqk", x, jnp.repeat(w, 4, 1)),
                (few, 8, k),
                (n, 2, k),
            ),
            (lambda x, w: jnp.tensordot(x, w, 1), (few,), (few, m, n)),
            (lambda x, w: jnp.einsum("bij,bj->bi", x, w), (m * k, few, few), (m * k, few)),
            (lambda x, w: jnp.einsum("ipc,jpc->ijp", x, w), (root, n, few), (root, n, few)),
            (complex_product, (m, k), (k, n)),
        ]
    )
    is_summed = w == (n,) and rng.random() < 0.5
    return (
        partial(_each, lambda *a: fn(*a).sum(-1) if is_summed else fn(*a)),
        [x],
        [w],
        4 * m * k * n,
    )


KINDS: dict[str, Callable[[Sizes], Work]] = {
    **{kind: partial(dots, kind) for kind in ("weights", "inputs", "gradients", "sum", "stack")},
    **{kind: partial(convolutions, kind) for kind in ("conv", "conv_sum", "conv_gradients")},
    **{kind.__name__: kind for kind in (layers, scanned, small_systems, depthwise, points)},
    "attention": partial(attention, 32),
    "long_attention": partial(attention, 1024),
    **{kind.__name__: kind for kind in (low_rank, lookups, first_rows, recurrence)},
    **{kind.__name__: kind for kind in (pooling, tokens, sampler, formulas)},
    "more_formulas": formulas,
}


def draw(seed: int, kinds: list[str]) -> tuple[Case, Callable[..., Any], tuple[Shapes, Shapes]]:
    """What it is, its function of weights and inputs, and their shapes."""
    rng = Sizes(seed)
    kind, dtype, loop = rng.choice(kinds), rng.choice(TYPES), rng.choice(LOOPS)
    while True:
        fn, xs, ws, work = KINDS[kind](rng)
        if work < MOST_MULTIPLICATIONS and _entries(xs + ws) < MOST_ENTRIES:
            break
    work *= SLOW if kind.startswith("conv") else 1
    steps = min(rng.choice([4, 16, 64, 256]), int(MOST_LOOP_MULTIPLICATIONS / work))
    steps = min(steps, MOST_STACKED_ENTRIES // _entries({"layers": ws}.get(loop, xs)))
    loop = loop if steps > 1 and kind != "recurrence" else "none"
    case = {"seed": seed, "kind": kind, "dtype": dtype, "loop": loop}

    def step(ws: list[Any], xs: list[Any], level: Any = 0) -> Any:
        """One number that needs every entry of every result."""
        return sum(jnp.mean(y * y) for y in jax.tree.leaves(fn([x + level for x in xs], ws)))

    def recurrent(ws: list[Any], xs: list[Any]) -> Any:
        zero = jnp.zeros((), dtype)
        return lax.scan(lambda level, _: (step(ws, xs, level), None), zero, length=steps)[0]

    def over_layers(ws: list[Any], xs: list[Any]) -> Any:
        return lax.scan(lambda level, ws: (step(ws, xs, level), None), jnp.zeros((), dtype), ws)[0]

    forms = {
        "none": (lambda ws, xs: fn(xs, ws), ws, xs),
        "recurrent": (recurrent, ws, xs),
        "trained": (jax.grad(recurrent), ws, xs),
        "mapped": (lambda ws, xs: lax.map(partial(step, ws), xs), ws, [(steps, *x) for x in xs]),
        "layers": (over_layers, [(steps, *w) for w in ws], xs),
    }
    return case, forms[loop][0], forms[loop][1:]


def _entries(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes))
