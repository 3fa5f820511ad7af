"""One or two examples for each line of the table of rules, as functions of their sizes.

Each size is a pair: a real one, at which the rule fires under the default settings, and a small
one, at which it fires when it is rigged. One number stands for both. An example returns a function
and its inputs. It takes its types from those inputs, so that it also runs in float64.
"""

import dataclasses
import functools
import importlib
import inspect
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxfuse._base.compat import xla_cpu
from jaxfuse._base.rules import TABLE, Rule

from neighbours.inputs import KEY, Input, as_inputs, ids

EXAMPLES = {}


@dataclasses.dataclass(frozen=True, eq=False)
class Example:
    rule: Rule
    make: Callable
    real: dict[str, int]
    small: dict[str, int]

    def at(self, sizes):
        fn, inputs = self.make(**sizes)
        return fn, as_inputs(inputs)


def example(*names, **sizes):
    """`names` are a rule's, its file's, or both: whatever picks one line of the table."""
    (rule,) = (line for line in TABLE if {line.name, line.module}.issuperset(names))
    pairs = {name: x if isinstance(x, tuple) else (x, x) for name, x in sizes.items()}
    real, small = ({name: pair[which] for name, pair in pairs.items()} for which in (0, 1))

    def register(make):
        assert make.__name__ not in EXAMPLES, f"Two examples are called {make.__name__}."
        EXAMPLES[make.__name__] = Example(rule, make, real, small)
        return make

    return register


def add_those_in(module, name):
    """A rule's own file may have its examples. Their sizes are the defaults of their arguments."""
    for make in (x for own, x in vars(module).items() if own.startswith("example_")):
        sizes = inspect.signature(make).parameters.values()
        example(name, **{size.name: size.default for size in sizes})(make)


# XLA has no safe way to do this before JAX 0.12.
IDLE = () if xla_cpu.MAKES_LARGE_LOOPS_ONE_KERNEL else ("kernel",)
LINES = [line for line in TABLE if line.name not in IDLE]
for line in LINES:
    add_those_in(importlib.import_module(f"jaxfuse._rules.{line.module}"), line.module)


def gradient(fn, argnums=0):
    return jax.value_and_grad(lambda *args: jnp.sum(jnp.sin(fn(*args))), argnums)


def scanned(step, h, xs=None, **options):
    """With the batch first, in `xs` and in the result."""
    steps = None if xs is None else xs.swapaxes(0, 1)
    return lax.scan(step, h, steps, **options)[1].swapaxes(0, 1)


def joined_input(xs, w, reverse=False):
    def step(h, x):
        return (jnp.tanh(jnp.concatenate([x, h], 1) @ w),) * 2

    return scanned(step, xs[:, 0], xs, reverse=reverse)


def gated_cell(xs, w):
    def step(h, x):
        return (jax.nn.sigmoid(x @ w + h) * jnp.tanh(h + 1),) * 2

    return scanned(step, xs[:, 0], xs)


def layers(x, up, down):
    return lax.scan(lambda x, p: (jnp.tanh(x @ p[0]) @ p[1], None), x, (up, down), reverse=True)[0]


def attend(x, scale):
    weights = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", x, x * scale))
    return jnp.einsum("bhqk,bkhd->bqhd", weights, jnp.sin(x))


def depthwise(x, kernel):
    order = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(x, kernel, (2, 1), "SAME", None, (1, 2), order, x.shape[3])


def dequantised(x, w, scale):
    return x @ (w.astype(x.dtype) * scale)


def chained(x, a, b):
    return x @ (a @ b)


@example("scatter", batch=(128, 10), size=(32, 4))
def filled_triangles(batch, size):
    rows, columns = np.array(np.tril_indices(size), np.int32)

    def filled(x, places):
        lower = jnp.zeros((batch, size, size), x.dtype).at[:, rows, columns].set(x)
        return lower, lower.at[:, columns, rows].add(x), x.at[:, places].set(x[:, ::-1])

    return filled, [(batch, len(rows)), ids(len(rows), below=len(rows))]


@example("scatter", edges=(60_000, 70), nodes=(300, 3), width=3)
def sums_of_runs(edges, nodes, width):
    return lambda x, i: jax.ops.segment_sum(x, i, nodes), [(edges, width), ids(edges, below=nodes)]


@example("sort", "cpu.sorting.sorts", count=(20_000, 40))
def shuffled_and_unique(count):
    def fn(key, x):
        return jax.random.permutation(key, x), jnp.unique(x, size=count // 2 + 1)

    return fn, [KEY, (count,)]


# Merges.


@example("shared", rows=(1024, 4), depth=(256, 5), width=2, count=(12, 3))
def heads(rows, depth, width, count):
    return lambda x, ws: jnp.hstack([x @ w for w in ws]), [(rows, depth), [(depth, width)] * count]


@example("shared", batch=4, side=(32, 5), channels=(64, 3), filters=2, count=(8, 3))
def branches(batch, side, channels, filters, count):
    def fn(x, kernels):
        order = "NHWC", "HWIO", "NHWC"
        convolve = functools.partial(lax.conv_general_dilated, dimension_numbers=order)
        return jnp.stack([convolve(x, kernel, (1, 1), "SAME") for kernel in kernels], 1)

    return fn, [(batch, side, side, channels), [(3, 3, channels, filters)] * count]


@example("epilogue", rows=(1024, 4), depth=(256, 5), width=2, count=(12, 3))
def classifiers(rows, depth, width, count):
    def fn(x, weights, biases):
        return jnp.stack([jax.nn.softmax(x @ w + b) for w, b in zip(weights, biases)], 1)

    return fn, [(rows, depth), [(depth, width)] * count, [(width,)] * count]


@example("sum", rows=(256, 4), rank=(4, 2), width=(512, 5), count=(6, 3))
def adapters(rows, rank, width, count):
    def fn(xs, weights):
        return functools.reduce(operator.add, map(jnp.matmul, xs, weights))

    return fn, [[(rows, rank)] * count, [(rank, width)] * count]


@example("stack", rows=4, depth=(8, 5), width=(8, 6), count=(24, 3))
def ensemble(rows, depth, width, count):
    inputs = [[(rows, depth)] * count, [(depth, width)] * count]
    return lambda xs, ws: jnp.stack(list(map(jnp.matmul, xs, ws)), 1), inputs


# Loops.


@example("loops.hoist_steps", batch=2, steps=(64, 5), width=(256, 3))
def cell(batch, steps, width):
    return gated_cell, [(batch, steps, width), (width, width)]


@example("loops.hoist_steps", batch=(2, 4), steps=(64, 5), width=(256, 3))
def joined_cell(batch, steps, width):
    return joined_input, [(batch, steps, width), (2 * width, width)]


@example("loops.hoist_sums", batch=2, steps=(64, 5), depth=(256, 3), width=(256, 4))
def running_total(batch, steps, depth, width):
    def fn(xs, ys):
        def step(total, pair):
            return total + pair[0].T @ pair[1], None

        zeros = jnp.zeros_like(xs[:, 0].T @ ys[:, 0])
        return lax.scan(step, zeros, (xs.swapaxes(0, 1), ys.swapaxes(0, 1)))[0]

    return fn, [(batch, steps, depth), (batch, steps, width)]


@example("loops.hoist_tails", batch=(2, 4), steps=(64, 5), width=(128, 3), classes=(1024, 9))
def output_head(batch, steps, width, classes):
    def fn(h, w, head):
        def step(h, _):
            return (h := jnp.tanh(h @ w)), jax.nn.log_softmax(h @ head)

        return scanned(step, h, length=steps)

    return fn, [(batch, width), (width, width), (width, classes)]


@example("loops.hoist_constants", batch=4, steps=(32, 3), width=(128, 5), rank=(64, 2))
def factored_weight(batch, steps, width, rank):
    def fn(h, a, b):
        return lax.scan(lambda h, _: (jnp.tanh(h @ jnp.sin(a @ b)), None), h, length=steps)[0]

    return fn, [(batch, width), (width, rank), (rank, width)]


def gated_loop(batch, steps, width, gates, reverse):
    def fn(xs, w):
        def step(h, x):
            return (jnp.tanh((x @ w).reshape(-1, gates, width).sum(1) + h),) * 2

        return scanned(step, xs[:, 0], xs, reverse=reverse)

    return fn, [(batch, steps, width), (width, gates * width)]


@example("blocks", batch=2, steps=(5000, 101), width=(64, 3), gates=(32, 2))
def long_loop(**sizes):
    return gated_loop(**sizes, reverse=False)


@example("blocks", batch=2, steps=(5000, 101), width=(64, 3), gates=(32, 2))
def long_loop_backwards(**sizes):
    return gated_loop(**sizes, reverse=True)


@example("loops.recompute", batch=(32, 4), steps=(64, 5), width=(64, 3))
def trained_cell(batch, steps, width):
    return lambda xs, w: gradient(gated_cell)(xs, w)[1], [(batch, steps, width), (width, width)]


@example("loops.recompute_parts", batch=(8, 4), steps=(64, 5), width=(64, 3), count=(4, 2))
def trained_gates(batch, steps, width, count):
    def run(xs, weights):
        def step(h, x):
            return (x + functools.reduce(operator.mul, [h @ w for w in weights]),) * 2

        return scanned(step, xs[:, 0], xs)

    inputs = [(batch, steps, width), [(width, width)] * count]
    return lambda xs, weights: gradient(run, 1)(xs, weights)[1], inputs


@example("loops", batch=(1, 4), steps=(64, 5), width=(20, 3), count=(4, 2))
def decays(batch, steps, width, count):
    def fn(h, weights):
        def end(w):
            return lax.scan(lambda h, _: (jnp.tanh(h @ w), None), h, length=steps)[0]

        return jnp.hstack(list(map(end, weights)))

    return fn, [(batch, width), [(width, width)] * count]


@example("loops", batch=(1, 4), steps=(64, 5), width=(20, 3), count=(4, 2))
def both_ways(batch, steps, width, count):
    def fn(xs, weights):
        return jnp.hstack([joined_input(xs, w, bool(i % 2)) for i, w in enumerate(weights)])

    return fn, [(batch, steps, width), [(2 * width, width)] * count]


@example("last", chains=4, width=(16, 3), points=(2048, 9), steps=(16, 4))
def sampler(chains, width, points, steps):
    def fn(x, data):
        def step(_, state):
            x = jnp.tanh(state[0] @ data) @ data.T
            return x, jax.nn.log_sigmoid(x @ data).sum(1, keepdims=True)

        return jnp.add(*lax.fori_loop(0, steps, step, (x, x[:, :1])))

    return fn, [(chains, width), (width, points)]


@example("last", rows=(64, 4), width=(64, 3), steps=5)
def solver(rows, width, steps):
    def fn(x, w, count):
        def step(_, state):
            x = jnp.tanh(state[0] @ w)
            return x, jnp.exp(jnp.sin(x @ w)).sum(1, keepdims=True)

        return jnp.add(*lax.fori_loop(0, count, step, (x, x[:, :1])))

    return fn, [(rows, width), (width, width), ids(below=steps)]


@example("unstack", batch=4, count=3, width=(256, 192))
def packed_layers(batch, count, width):
    """`prepack` takes the weights first."""
    inputs = [[(count, width, width)] * 2, (batch, width)]
    return lambda weights, x: layers(x, *weights), inputs


# Algebra.


@example("algebra.select", batch=4, tokens=(64, 6), depth=(128, 5), width=(256, 7))
def last_token(batch, tokens, depth, width):
    inputs = [(batch, tokens, depth), (depth, width), (width,)]
    return lambda x, w, b: jnp.tanh((x @ w + b)[:, -1]), inputs


@example("regroup", rows=4, depth=(384, 56), middle=(384, 56), width=(384, 56))
def chain(rows, depth, middle, width):
    return chained, [(rows, depth), (depth, middle), (middle, width)]


@example("regroup", rows=4, depth=(1024, 48), rank=(16, 2), width=(1024, 48))
def low_rank(rows, depth, rank, width):
    inputs = [(rows, depth), (depth, width), (depth, rank), (rank, width)]
    return lambda x, w, a, b: x @ (w + a @ b), inputs


@example("gather", edges=(4096, 20), nodes=(64, 4), depth=(128, 3), width=(128, 5))
def messages(edges, nodes, depth, width):
    def fn(ends, table, w):
        return jnp.concatenate([table[ends], table[-ends]], 1) @ w

    return fn, [ids(edges, below=nodes), (nodes, depth), (2 * depth, width)]


@example("contract", rows=(64, 16), columns=(64, 9), depth=(64, 20))
def similarities(rows, columns, depth):
    return lambda x, y: jnp.sum(x[:, None] * y, -1), [(rows, depth), (columns, depth)]


@example("contract", batch=(2, 4), groups=2, repeats=(4, 3), keys=(256, 9), depth=(32, 5))
def repeated_heads(batch, groups, repeats, keys, depth):
    def fn(q, k):
        return jnp.einsum("bhd,khd->bhk", q, jnp.repeat(k, repeats, 1))

    return fn, [(batch, groups * repeats, depth), (keys, groups, depth)]


@example("contract", rows=(4096, 12), classes=(512, 9), width=(24, 5))
def embedding(rows, classes, width):
    def fn(tokens, table):
        return jax.nn.one_hot(tokens, classes, dtype=table.dtype) @ table

    return fn, [ids(rows, below=classes), (classes, width)]


@example("contract", rows=(8192, 40), classes=(512, 9), width=(16, 5))
def class_sums(rows, classes, width):
    def fn(x, labels):
        return jax.nn.one_hot(labels, classes, dtype=x.dtype).T @ x

    return fn, [(rows, width), ids(rows, below=classes)]


@example("contract", rows=(256, 6), columns=(256, 6))
def trace(rows, columns):
    return jnp.trace, [(rows, columns)]


@example("contract", batch=(64, 4), rows=(256, 6), columns=(256, 6))
def shortcut(batch, rows, columns):
    return lambda x: x @ jnp.eye(rows, columns, dtype=x.dtype), [(batch, rows)]


@example("contract", rows=(256, 6), depth=(64, 5), columns=(256, 6))
def diagonal(rows, depth, columns):
    return lambda a, b: jnp.diag(a @ b), [(rows, depth), (depth, columns)]


@example("contract", batch=4, a=(24, 4), b=(16, 3), c=(12, 5), d=(20, 6))
def kronecker(batch, a, b, c, d):
    return lambda x, u, v: x @ jnp.kron(u, v), [(batch, a * c), (a, b), (c, d)]


# XLA:CPU's slow paths.


@example("short", rows=(256, 16), columns=(128, 9), coordinates=3)
def distances(rows, columns, coordinates):
    inputs = [(rows, coordinates), (columns, coordinates)]
    return lambda x, y: jnp.exp(-jnp.sum((x[:, None] - y) ** 2, -1)), inputs


@example("short", rows=(2**15, 8), depth=(3, 2), width=4)
def batched_vectors(rows, depth, width):
    return lambda m, v: jnp.einsum("bij,bj->bi", m * m, v), [(rows, width, depth), (rows, depth)]


@example("tiny", rows=(2**15, 20), depth=3, width=(3, 2))
def rotation(rows, depth, width):
    return jnp.matmul, [(rows, depth), (depth, width)]


@example("layout", rows=(8, 4), depth=(512, 9), width=(512, 20))
def tied_head(rows, depth, width):
    return lambda x, w: x @ w.T, [(rows, depth), (width, depth)]


@example("turn", batch=(2, 4), count=(4, 2), width=(128, 9), steps=3)
def fixed_keys(batch, count, width, steps):
    def fn(q, keys):
        def step(q, _):
            return (jnp.tanh(jnp.einsum("bhd,khd->bhk", q, keys)),) * 2

        return scanned(step, q, length=steps)

    return fn, [(batch, count, width), (width, count, width)]


@example("swap", batch=(2, 4), tokens=(256, 16), count=(4, 2), depth=(16, 2))
def attention(batch, tokens, count, depth):
    return attend, [(batch, tokens, count, depth), (depth,)]


@example("cpu.pieces", batch=(1, 4), tokens=(1280, 16), count=(8, 2), depth=(8, 2))
def long_attention(batch, tokens, count, depth):
    return attend, [(batch, tokens, count, depth), (depth,)]


@example("flatten", batch=(8, 4), tokens=(128, 3), depth=(256, 5), width=(512, 6))
def over_two_axes(batch, tokens, depth, width):
    inputs = [(batch, tokens, depth), (batch, tokens, width)]
    return lambda x, y: jnp.einsum("btd,btn->dn", x + 1, y), inputs


@example("complex", rows=(96, 4), depth=(128, 5), width=(96, 6))
def complex_product(rows, depth, width):
    inputs = [Input((rows, depth), "complex64"), Input((depth, width), "complex64")]
    return lambda x, y: jnp.hstack([(x @ y).real, (x @ y).imag]), inputs


@example("narrow", rows=(1, 4), depth=(512, 9), width=(512, 20))
def quantised(rows, depth, width):
    return dequantised, [(rows, depth), Input((depth, width), "int8"), (width,)]


@example("narrow", rows=1, depth=(512, 9), width=(512, 20))
def half_precision(rows, depth, width):
    return lambda x, w: x @ w.astype(x.dtype), [(rows, depth), Input((depth, width), "float16")]


@example("slices", batch=4, count=(2, 3), width=(1024, 9), hidden=(1024, 20))
def scanned_layers(batch, count, width, hidden):
    return layers, [(batch, width), (count, width, hidden), (count, hidden, width)]


@example("slices", batch=4, count=3, width=(1024, 9), hidden=(1024, 20))
def indexed_layers(batch, count, width, hidden):
    def fn(x, up, down):
        return lax.fori_loop(1, count, lambda i, x: jnp.tanh(x @ up[i]) @ down[i], x)

    return fn, [(batch, width), (count, width, hidden), (count, hidden, width)]


def convolving_loop(batch, channels, length, window, steps):
    def fn(x, kernel):
        def step(x, _):
            return (jnp.tanh(lax.conv(x, kernel, (1,), "SAME")),) * 2

        return scanned(step, x, length=steps)

    return fn, [(batch, channels, length), (channels, channels, window)]


@example("unroll", batch=4, channels=(32, 3), length=(64, 6), window=(3, 2))
def few_convolutions(**sizes):
    return convolving_loop(**sizes, steps=3)


@example("convolution", batch=4, channels=(32, 3), length=(64, 6), window=2, steps=(100, 3))
def many_convolutions(**sizes):
    return convolving_loop(**sizes)


@example("depthwise", batch=4, side=(16, 7), channels=(8, 3), times=2, window=3)
def separable(batch, side, channels, times, window):
    return depthwise, [(batch, side, side + 1, channels), (window, 2, 1, times * channels)]


@example("windows", batch=4, channels=(32, 6), side=2, filters=(32, 5), window=3)
def small_image(batch, channels, side, filters, window):
    inputs = [(batch, channels, side, side), (filters, channels, window, window)]
    return lambda x, kernel: lax.conv(x, kernel, (1, 1), "SAME"), inputs


@example("windows", batch=4, length=(256, 6), channels=16, window=8, stride=4)
def upsampling(batch, length, channels, window, stride):
    inputs = [(batch, length, channels), (window, channels, 1)]
    return lambda x, kernel: lax.conv_transpose(x, kernel, (stride,), "SAME"), inputs


def pooled(x, window, stride, padding):
    return lax.reduce_window(x, -np.inf, lax.max, (1, window, 3, 1), (1, stride, 2, 1), padding)


@example("cpu.pooling", batch=4, side=(32, 7), channels=(16, 3), window=3, stride=2)
def max_pooling(batch, side, channels, window, stride):
    inputs = [(batch, side, side + 1, channels), (channels,)]
    return lambda x, scale: pooled(x, window, stride, "VALID") * scale, inputs


@example("cpu.pooling", batch=4, side=(32, 7), channels=(16, 3), window=3, stride=2)
def trained_pooling(batch, side, channels, window, stride):
    def fn(x, scale):
        return gradient(lambda x: pooled(x * scale, window, stride, "SAME"))(x)[1]

    return fn, [(batch, side, side + 1, channels), (channels,)]


@example("threefry", rows=(64, 4), columns=(128, 5))
def dropout(rows, columns):
    def fn(x, key):
        return jnp.where(jax.random.bernoulli(key, np.float32(0.8), x.shape), x, 0)

    return fn, [(rows, columns), KEY]


def well_conditioned(a):
    """Whatever the data. Builds of LAPACK differ on NaNs, which `test_small.py` tries."""
    size = a.shape[-1]
    return jnp.nan_to_num(a / (1 + abs(a))) + (size + 1) * jnp.eye(size, dtype=a.dtype)


@example("small", "cpu.small.in_graphs", count=(600, 18), size=(3, 2), columns=2)
def many_solves(count, size, columns):
    def solve(a, b):
        return jnp.linalg.solve(well_conditioned(a), b)

    return solve, [(count, size, size), (count, size, columns)]


@example("small", "cpu.small.in_graphs", count=(500, 4), size=(4, 3))
def many_gaussians(count, size):
    def density(root, x):
        root = well_conditioned(root)
        low = jnp.linalg.cholesky(root @ root.mT.conj())
        z = jax.scipy.linalg.solve_triangular(low, x[..., None], lower=True)[..., 0]
        return (z * z).sum(1) + jnp.log(jnp.diagonal(low, 0, 1, 2)).sum(1)

    return density, [(count, size, size), (count, size)]


@example("small", "cpu.small.in_graphs", count=(800, 17), size=(4, 3))
def many_frames(count, size):
    def frames(a):
        # The last column of a square matrix has no effect, so its gradient would be all rounding.
        return jnp.linalg.qr(well_conditioned(a)[..., :-1])[0]

    return frames, [(count, size, size)]


@example("small", "cpu.small.in_loops", tracks=(40, 2), steps=(30, 3), states=(4, 2))
def filtered_tracks(tracks, steps, states):
    def follow(readings, a):
        a, eye = well_conditioned(a) / (2 * states + 2), jnp.eye(states, dtype=a.dtype)

        def step(state, reading):
            mean, spread = state
            slope = a * jnp.tanh(mean.real).astype(a.dtype)
            spread = slope @ spread @ slope.T.conj() + eye
            gain = jax.scipy.linalg.solve(spread + eye, spread, assume_a="pos")
            mean = a @ mean + gain @ (reading - a @ mean)
            return (mean, spread - gain @ spread), mean

        return lax.scan(step, (readings[0], eye + 0 * readings[0]), readings)[1]

    return jax.vmap(follow, (0, None)), [(tracks, steps, states), (states, states)]


@example("lanes", "cpu.small.in_loops", members=(500, 18), steps=(40, 3), size=3)
def stepped_ensemble(members, steps, size):
    def integrate(y):
        def step(y, _):
            slope = jnp.concatenate([y[1:] - y[:-1], y.mean(keepdims=True).astype(y.dtype)])
            return y + slope / 16 - y[::-1] / 32, None

        return lax.scan(step, y, length=steps)[0]

    return jax.vmap(integrate), [(members, size)]


@example("lanes", "cpu.small.in_graphs", points=(20_000, 18), size=(5, 3))
def mixture_density(points, size):
    def density(x, weights):
        return jax.nn.logsumexp(jax.nn.log_softmax(x, 1) + weights, 1) + 1

    return density, [(points, size), (size,)]
