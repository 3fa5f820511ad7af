"""Random programs for property tests: a list of steps, each of which adds values to a pool."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st
from jax import lax

# Few sizes, so that dots often share an operand or a shape.
SIZES = (1, 2, 3, 4)


@jax.custom_jvp
def halve_gradient(x):
    return x


halve_gradient.defjvp(lambda xs, dxs: (halve_gradient(*xs), dxs[0] / 2))

UNARY = [
    jnp.tanh,
    jax.nn.relu,
    jax.nn.gelu,
    jax.nn.log_softmax,
    jax.nn.leaky_relu,
    lax.stop_gradient,
    halve_gradient,
    jnp.transpose,
    jnp.negative,
    lambda x: 0.5 * x,
    lambda x: x - x.mean(0, keepdims=True),
    lambda x: x.reshape(x.shape[::-1]),
    lambda x: x[:, :1],
    lambda x: jnp.clip(x, -0.3, 0.3),
    lambda x: x.astype(jnp.float32).astype(x.dtype),
]
LEAVES = [
    "heads",
    "heads",
    "inputs",
    "sum",
    "towers",
    "dot",
    "unary",
    "binary",
    "join",
    "conv",
    "narrow",
    "batched",
    *("selected", "chain", "lookup", "depthwise", "stored", "attention", "decoder", "twins"),
    *("layers", "rollout", "windows", "pooled", "dropout", "sampler"),
    "scattered",
    *("formula", "distances", "complex", "two_axes", "factorised", "ensemble"),
]
BODIES = ["scan", "rnn", "fori", "cond", "jit", "remat", "vmap", "grad"]


@dataclass(frozen=True)
class Step:
    kind: str
    # Every other choice is drawn from this seed, given the values that exist by then.
    seed: int
    body: tuple = ()


def steps(depth=1, most=4):
    seeds = st.integers(0, 2**16)
    leaf = st.builds(Step, st.sampled_from(LEAVES), seeds)
    if depth:
        leaf |= st.builds(Step, st.sampled_from(BODIES), seeds, steps(depth - 1, 2))
    return st.lists(leaf, min_size=1, max_size=most).map(tuple)


def arguments(dtype=np.float64):
    """An input, and a bank of weights of each shape. Under `(-m, n)` is one in a narrow type."""
    rng = np.random.default_rng(0)
    shapes = [(m, n) for m in SIZES for n in SIZES]
    bank = {shape: [rng.normal(0, 0.6, shape).astype(dtype) for _ in range(4)] for shape in shapes}
    bank |= {(-m, 4): [bank[m, 4][0].astype([jnp.bfloat16, np.float16][m % 2])] for m in SIZES}
    return rng.normal(0, 1, (3, 4)).astype(dtype), bank


def run(program, x, bank):
    """The last few values that the program makes. The others are dead, or feed these."""
    pool = [x]
    for step in program:
        pool += _Step(step, pool, bank).results()
    return pool[-5:]


def total(values):
    return sum(jnp.sin(value).sum() for value in values)


class _Step:
    def __init__(self, step, pool, bank):
        self.step, self.pool, self.bank = step, pool, bank
        self.rng = np.random.default_rng(step.seed)
        self.count = self.pick([2, 2, 3, 4])

    def results(self):
        values = getattr(self, self.step.kind)(self.pick(self.pool[-4:]))
        return [value for value in values if all(size in SIZES for size in value.shape)]

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def matrix(self, *shape):
        """Usually a weight; sometimes a transposed one, or an earlier result."""
        computed = [value for value in self.pool if value.shape == shape]
        if computed and self.rng.random() < 0.25:
            return self.pick(computed)
        if self.rng.random() < 0.25:
            return self.pick(self.bank[shape[::-1]]).T
        return self.pick(self.bank[shape])

    def product(self, a, b):
        return jnp.matmul(a, b) if self.rng.random() < 0.8 else jnp.matmul(b.T, a.T).T

    def epilogue(self, values):
        for _ in range(self.pick([0, 1, 2, 3])):
            if self.rng.random() < 0.35:
                shapes = [[self.pick([1, size]) for size in v.shape] for v in values]
                values = [v + self.matrix(*shape) for v, shape in zip(values, shapes)]
            else:
                fn = self.pick(UNARY)
                values = [fn(v) if self.rng.random() < 0.95 else v for v in values]
        if len({v.shape for v in values}) == 1 and self.rng.random() < 0.3:
            axis = self.pick([0, 1, 2])
            return [jnp.moveaxis(jnp.cumsum(jnp.stack(values, axis), axis), axis, 0).sum(0)]
        return values

    def widths(self):
        same = self.pick([None, *SIZES])
        return [same or self.pick(SIZES) for _ in range(self.count)]

    def heads(self, x):
        return self.epilogue([self.product(x, self.matrix(x.shape[1], n)) for n in self.widths()])

    def inputs(self, w):
        return self.epilogue([self.product(self.matrix(m, len(w)), w) for m in self.widths()])

    def towers(self, x):
        n = self.pick(SIZES)
        pairs = [(self.matrix(*x.shape), self.matrix(x.shape[1], n)) for _ in range(self.count)]
        return self.epilogue([self.product(*pair) for pair in pairs])

    def sum(self, x):
        results = [x]
        for k in self.widths():
            term = self.product(self.matrix(len(x), k), self.matrix(k, x.shape[1]))
            term = self.pick([term, term, 0.5 * term, -term])
            results.append(self.pick([results[-1] + term, results[-1] - term, term - results[-1]]))
        return results[-self.pick([1, 1, 2]) :]

    def dot(self, x):
        vector = self.matrix(1, x.shape[1])[0]
        return [self.product(x, self.matrix(x.shape[1], self.pick(SIZES))), (x @ vector)[:, None]]

    def batched(self, x):
        """Operands of rank 3, with their axes in any order."""
        n, results = self.pick(SIZES), []
        for _ in range(self.count):
            axes = "".join(self.rng.permutation(list("bkn")))
            w = jnp.stack([self.matrix(x.shape[1], n) for _ in range(len(x))])
            w = jnp.tanh(jnp.einsum(f"bkn->{axes}", w))
            out = self.pick(["bn", "nb", "cn"])
            results.append(jnp.einsum(f"{'c' if out == 'cn' else 'b'}k,{axes}->{out}", x, w))
        return self.epilogue(results)

    def narrow(self, x):
        """Exact in any type, so that mixed types need no loose tolerance."""
        results = []
        for n in self.widths():
            dtype, wide = self.pick(
                [
                    ("int8", "int32"),
                    ("int8", "int8"),
                    ("bfloat16", "float32"),
                    ("float16", "float16"),
                ]
            )
            a, b = (
                jnp.sign(v).astype(dtype)
                for v in (self.matrix(*x.shape), self.matrix(x.shape[1], n))
            )
            results.append(jnp.dot(a, b, preferred_element_type=wide).astype(x.dtype) / 4)
        return results

    def conv(self, x):
        def kernel(n):
            return jnp.stack([self.matrix(x.shape[1], n) for _ in range(self.pick([1, 2, 2]))])

        layout = ("NWC", "WIO", "NWC")
        convolved = [
            lax.conv_general_dilated(x[None], kernel(n), (1,), "SAME", dimension_numbers=layout)
            for n in self.widths()
        ]
        return self.epilogue([y[0] for y in convolved])

    def selected(self, x):
        y = jnp.tanh(self.product(x, self.matrix(x.shape[1], 4)) + self.matrix(1, 4))
        y = self.product(y, self.matrix(4, 4))
        index = (3 * self.bank[1, 1][self.count - 1][0, 0]).astype(int)
        return [self.pick([y[-1:], y[:, 1:3], y[index][None], jnp.split(y, [1], 1)[0]])]

    def chain(self, x):
        a, b = (jnp.tile(self.matrix(4, 4), (2, 2)) for _ in "ab")
        v = jnp.tile(self.matrix(4, 1), (2, 1))
        low_rank = b + 0.5 * (a[:, :1] @ b[:1])
        y = a @ b @ v if self.pick([True, False]) else v.T @ low_rank
        return [jnp.tanh(y.reshape(2, 4))]

    def lookup(self, x):
        indices = self.rng.integers(-1, len(x) + 2, (2, 8))
        rows = [x[indices[0]], jnp.take(x, indices[1], 0, mode="clip")][: self.pick([1, 2])]
        w = jnp.concatenate([self.matrix(x.shape[1], 4) for _ in rows])
        return [jnp.tanh(jnp.concatenate(rows, 1) @ w).reshape(2, 4, 4).prod(0)]

    def depthwise(self, x):
        channels, copies = x.shape[1], self.pick([1, 2])
        kernel = jnp.tile(self.matrix(self.pick([1, 2, 3]), channels), copies)[:, None]
        stride, holes, gaps = ((self.pick([1, 1, 2]),) for _ in range(3))
        padding, order = [(self.pick([0, 2]), 4)], ("NWC", "WIO", "NWC")
        y = lax.conv_general_dilated(x[None], kernel, stride, padding, holes, gaps, order, channels)
        return [y[0, :4, -channels:]]

    def stored(self, x):
        w = lax.stop_gradient(self.bank[-x.shape[1], 4][0]).astype(x.dtype)
        return [self.product(x, self.pick([w, w * self.matrix(1, 4)]))]

    def attention(self, x):
        """Exact in float32, which is the one type that "swap" is for."""
        q, k, v = (jnp.tile(jnp.sign(self.matrix(4, 2))[:, None], (4, 2, 1)) for _ in "qkv")
        dtype = self.pick([x.dtype, jnp.float32])
        scores = jnp.einsum("qhd,khd->hqk", q.astype(dtype), k.astype(dtype))
        mixed = jnp.einsum("hqk,khd->qhd", scores * scores, v.astype(dtype)).astype(x.dtype)
        return [jnp.tanh(mixed.reshape(4, 4, 4) / 32).sum(0)]

    def windows(self, x):
        groups, window = self.pick([1, 1, 2]), self.pick([2, 5, 7])
        image = jnp.sin(x * jnp.arange(1.0, 13)[:, None, None]).reshape(2, 6, -1)[..., :1]
        image = image * jnp.concatenate([self.matrix(1, 3) for _ in range(4)], 1)
        kernel = jnp.cos(self.matrix(3, 4).reshape(-1, 1) * jnp.arange(window * 12.0 / groups))
        kernel = kernel.T.reshape(window, 12 // groups, 12) / 4
        stride, holes = ((self.pick([1, 2]),) for _ in "sh")
        order = "NWC", "WIO", "NWC"
        y = lax.conv_general_dilated(image, kernel, stride, [(3, 4)], holes, None, order, groups)
        return [jnp.tanh(y.sum(1)).reshape(2, 3, 4).prod(1)]

    def pooled(self, x):
        window, strides = (self.pick([2, 3]), 2), (self.pick([1, 2]), 1)
        worst, better = self.pick([(-np.inf, lax.max), (np.inf, lax.min)])
        # No two entries are equal, so that rounding picks no other winner.
        x = x + np.arange(x.size).reshape(x.shape) / 97
        return [lax.reduce_window(x, worst, better, window, strides, "SAME")]

    def scattered(self, x):
        rows, places = jnp.tile(x, (8, 1)), np.arange(x.shape[1])[::-1]
        return [rows.at[:, places].add(rows)[: len(x)]]

    def dropout(self, x):
        key = jax.random.key(self.step.seed)
        return [x * jax.random.bernoulli(key, 0.8, x.shape) + jax.random.normal(key, x.shape)]

    def sampler(self, x):
        w, xs = self.matrix(*x.shape[1:] * 2), jnp.stack([self.matrix(*x.shape) for _ in range(3)])

        def step(state, x):
            h = jnp.tanh(state[0] @ w + x)
            return (h, jnp.exp(self.pick([h, state[0], x]) @ w).sum(0, keepdims=True)), None

        return list(lax.scan(step, (x, x[:1]), xs, **self.loop_options())[0])

    def formula(self, x):
        n, ids = x.shape[1], self.rng.integers(-1, 5, len(x))
        a, b, square = self.matrix(4, n), self.matrix(n, 4), self.matrix(4, 4)
        outer = jnp.einsum("bi,bj->bij", x, self.matrix(len(x), 4))
        spellings = [
            lambda: jnp.sum(x[:, None] * a, -1),
            lambda: jax.nn.one_hot(ids, 4, dtype=x.dtype) @ square,
            lambda: jax.nn.one_hot(ids, 4, dtype=x.dtype).T @ x,
            lambda: square @ jnp.diag(b[0]),
            lambda: jnp.diag(jnp.cos(square - a @ b))[None],
            lambda: jnp.trace(a @ b) * x,
            lambda: (jnp.kron(square, a) @ b.T.ravel()).reshape(4, 4),
            lambda: jnp.sum(outer**2, 0),
            lambda: jnp.repeat(a[:2], 2, 0) @ b,
        ]
        return [self.pick(spellings)() for _ in range(3)]

    def distances(self, x):
        points = jnp.concatenate([self.matrix(4, 3) for _ in range(2)])
        near = jnp.exp(-jnp.sum((self.matrix(4, 3)[:, None] - points) ** 2, -1))
        return [near[:, :4] - near[:, 4:]]

    def complex(self, x):
        """Exact in complex64."""
        a, b, c, d = (jnp.sign(self.matrix(3, 3)).astype("float32") for _ in range(4))
        return [(lax.complex(a, b) @ lax.complex(c, d)).imag.astype(x.dtype) / 4]

    def two_axes(self, x):
        a, b = (jnp.stack([self.matrix(3, 4), self.matrix(3, 4)]) for _ in "ab")
        return [jnp.einsum("sti,stj->ij", jnp.sin(a), jnp.sin(b))]

    def factorised(self, x):
        a = jnp.tanh(self.matrix(3, 3)) / 4 + jnp.eye(3)
        solve = functools.partial(jnp.linalg.solve, b=self.matrix(3, 4))
        return [self.pick([solve, jnp.linalg.inv, jnp.linalg.cholesky])(a @ a.T)]

    def ensemble(self, x):
        """Sixteen members, each of which moves its own few entries about."""
        moves = [
            lambda y: y[::-1].T.reshape(y.shape),
            lambda y: jnp.pad(y[1:], [(0, 1), (0, 0)]) + jnp.cumsum(y, 1) / 4,
            lambda y: y.at[1].set(y.max(0)) + y[jnp.argmax(y[:, 0])],
            lambda y: jnp.stack([y[0] * y[1], y[2], y.sum(0) / 4]),
            lambda y: y @ y.T @ y / 8 + y[jnp.array([2, 0, 1])],
            lambda y: lax.fori_loop(0, 2, lambda i, y: y.at[i].add(jnp.roll(y[i + 1], 1)), y),
        ]
        is_cut = self.rng.random() < 0.5
        members = jnp.linspace(-1, 1, 16)[:, None, None] * self.matrix(3, 4) + self.matrix(3, 4)
        for _ in range(self.count):
            members = jnp.sin(jax.vmap(self.pick(moves))(members))
            if is_cut:
                # These go across the members.
                start = jnp.argmax(members[:, 0, 0]), 0, 0
                part = lax.dynamic_slice(members, start, (2, 3, 4))
                members = lax.dynamic_update_slice(members, 2 * part[::-1], start)
                members += members.reshape(12, 16).T.reshape(16, 3, 4)
        return [members.mean(0)]

    def unary(self, x):
        return [self.pick(UNARY)(x)]

    def binary(self, x):
        return [self.pick([jnp.add, jnp.multiply, jnp.subtract])(x, self.matrix(*x.shape))]

    def join(self, x):
        parts = [value for value in self.pool[-3:] if len(value) == len(x)] or [x]
        return [jnp.cumsum(jnp.concatenate(parts, 1), 1)[:, -2:]]

    def inner(self, x):
        """The step's body, as a function that keeps its argument's shape."""
        return jnp.tanh(x + total(run(self.step.body, x, self.bank)) / 8)

    def loop_options(self):
        return {"reverse": self.pick([False, True]), "unroll": self.pick([1, 1, 2])}

    def scan(self, x):
        length = self.pick([0, 1, 2, 3, 3])
        xs = jnp.stack([self.matrix(*x.shape) for _ in range(3)])[:length]

        def step(h, x):
            return self.inner(h) + self.inner(x), self.inner(h * x)

        last, ys = lax.scan(step, x, xs, **self.loop_options())
        return [last, jnp.cumsum(ys, 0).sum(0)]

    def rnn(self, x):
        n = x.shape[1]
        xs = jnp.stack([self.matrix(*x.shape) for _ in range(3)])
        ws = jnp.stack([self.matrix(n, n) for _ in range(3)])
        a, b, c = (self.matrix(n, n) for _ in range(3))
        prepare, sign = self.pick([jnp.sin, jnp.asarray]), self.pick([1, -1])

        def step(carry, inputs):
            (h, summed), (x, w) = carry, inputs
            h = jnp.tanh(prepare(x) @ a + h @ b + x @ w + xs[0] @ w) * (h @ c)
            return (self.inner(h), summed + h.T @ x if sign > 0 else summed - x.T @ h + 1), None

        return list(lax.scan(step, (x, a), (xs, ws), **self.loop_options())[0])

    def decoder(self, x):
        """A joined input, fixed keys, a convolution, and a head that nothing recurs on."""
        n = x.shape[1]
        xs = jnp.sin(x * jnp.arange(self.pick([6, 7, 9]))[:, None, None])
        w, head = jnp.concatenate([self.matrix(n, n) for _ in "xh"]), self.matrix(n, 4)
        keys = jnp.stack([self.matrix(*x.shape) for _ in range(3)])
        kernel = jnp.stack([self.matrix(n, n) for _ in range(2)], 2)

        def step(h, x):
            h = jnp.tanh(jnp.concatenate([x, h], 1) @ w)
            h = h * jnp.einsum("hd,khd->hk", h, keys).mean(1, keepdims=True)
            # Exact in float32, which XLA has kernels for.
            signs = (jnp.sign(v).astype("float32") for v in (h.T[None], kernel))
            h = h + lax.conv(*signs, (1,), "SAME")[0].T.astype(x.dtype) / 8
            return h, jax.nn.log_softmax(h @ head)

        last, ys = lax.scan(step, x, xs, reverse=self.pick([False, True]))
        return [last, ys[0] - ys[3] + ys.mean(0)]

    def layers(self, x):
        """Weights that are stacked for a scan, or indexed in a loop."""
        rows, n = self.matrix(1, x.shape[1]), x.shape[1]
        ups, downs = (jnp.stack([self.matrix(*s) for _ in range(3)]) for s in ((n, 4), (4, n)))

        def layer(h, up, down):
            return h + self.product(jnp.tanh(self.product(h, up)), down)

        if self.pick([True, False]):
            return [lax.fori_loop(0, 3, lambda i, h: layer(h, ups[i], downs[i]), rows)]
        options = self.loop_options()
        return [lax.scan(lambda h, p: (layer(h, *p), None), rows, (ups, downs), **options)[0]]

    def rollout(self, x):
        kernel = jnp.stack([self.matrix(*x.shape[1:] * 2) for _ in range(2)], 2)

        def step(h, _):
            return (jnp.tanh(lax.conv(h, kernel, (1,), "SAME")),) * 2

        ys = lax.scan(step, x.T[None], length=self.pick([2, 3]), **self.loop_options())[1]
        return [jnp.cumsum(ys, 0).sum((0, 1))]

    def twins(self, x):
        xs = jnp.stack([self.matrix(*x.shape) for _ in range(3)])

        def one_way(w):
            def step(h, x):
                return (jax.nn.sigmoid(h @ w) * x,) * 2

            return jnp.cumsum(lax.scan(step, x, xs, reverse=self.pick([False, True]))[1], 0).sum(0)

        return [one_way(self.matrix(*x.shape[1:] * 2)) for _ in range(2)]

    def fori(self, x):
        xs, w = jnp.stack([self.matrix(*x.shape) for _ in range(3)]), self.matrix(*x.shape[1:] * 2)
        return [lax.fori_loop(self.pick([0, 1]), 3, lambda i, h: self.inner(h + xs[i] @ w), x)]

    def cond(self, x):
        return [
            lax.cond(
                self.bank[1, 1][self.count - 1][0, 0] > 0, self.inner, lambda x: self.inner(-x), x
            )
        ]

    def jit(self, x):
        fn = jax.jit(lambda x, bank: run(self.step.body, x, bank))
        return [*fn(x, self.bank), *fn(self.matrix(*x.shape), self.bank)]

    def remat(self, x):
        policy = self.pick([None, jax.checkpoint_policies.dots_saveable])
        return [jax.checkpoint(self.inner, policy=policy, prevent_cse=self.pick([True, False]))(x)]

    def vmap(self, x):
        return list(jax.vmap(self.inner)(jnp.stack([x, self.matrix(*x.shape)])))

    def grad(self, x):
        dx, dbank = jax.grad(lambda x, bank: total(run(self.step.body, x, bank)), (0, 1))(
            x, self.bank
        )
        return [jnp.tanh(d) for d in (dx, *dbank[x.shape[1], self.pick(SIZES)])]
