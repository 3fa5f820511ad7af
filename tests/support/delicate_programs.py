"""Random programs that are right only as written: by their brackets, casts, padding or types.

To add a kind, write a method of `Program` that returns a function of the inputs, and name it in
KINDS. The function also runs with `exact` set, in float64, where it returns the size of each
result's last terms too.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

KINDS = ["chain", "chain", "low_rank", "stored", "cropped", "wide", "factors", "factors"]
LAYOUTS = [("NCHW", "OIHW", "NCHW"), ("NHWC", "HWIO", "NHWC")]


class Program:
    def __init__(self, seed):
        self.rng, self.inputs, self.words = np.random.default_rng(seed), [], []
        self.kind = KINDS[seed % len(KINDS)]
        self.fn = getattr(self, self.kind)()

    def __str__(self):
        return f"{self.kind} of {[x.shape for x in self.inputs]}, with {self.words}"

    def run(self, inputs):
        return self.fn(*inputs, exact=False)[0]

    def reference(self):
        with jax.enable_x64(True):
            wide = [x.astype(np.float64) if x.dtype == np.float32 else x for x in self.inputs]
            return tuple(map(np.asarray, self.fn(*map(jnp.asarray, wide), exact=True)))

    def pick(self, choices):
        self.words.append(choice := choices[self.rng.integers(len(choices))])
        return choice

    def give(self, *arrays):
        self.inputs += [x.astype(np.float32) if x.dtype == np.float64 else x for x in arrays]

    def some(self, count):
        """All, a part or just one."""
        chosen = self.rng.random(count) < self.pick([1, 1, 0.5, 0])
        chosen[self.rng.integers(count)] = True
        return chosen

    def matrix(self, rows, columns):
        x = self.rng.normal(size=(rows, columns))
        kind = self.pick(["normal", "normal", "positive", "whole", "zeros", "scaled", "alike"])
        if kind == "zeros":
            x[self.rng.random(rows) < 0.3] = 0
        if kind == "scaled":
            x *= 10.0 ** self.rng.integers(-3, 3, columns)
        changed = {"positive": abs(x), "whole": np.round(4 * x), "alike": x[:1] + x / 30}
        return changed.get(kind, x)

    def chain(self):
        """`(a @ b) @ v`, where rows of `a` take differences that remove an offset of `b`."""
        n, k = self.pick([96, 128, 160]), self.pick([96, 128])
        a, b, v = self.matrix(n, k), self.matrix(k, n), self.matrix(n, self.pick([1, 1, 2, 4, 9]))
        trouble = self.pick(["none", "offset", "offset", "offset", "range"])
        if trouble == "offset":
            places, rows = self.rng.integers(k - 1, size=n), self.some(n)
            a[rows] = np.diff(np.eye(k), axis=0)[places[rows]]
            b = b + self.pick([3, 30, 1e3, 1e5]) * self.some(n)
        if trouble == "range":
            scale = 10.0 ** self.pick([-25, -12, 12, 25])
            a, b = a * scale, b / scale
            v = v * np.where(self.some(v.shape[1]), 10.0 ** self.pick([-20, -8, 8, 20]), 1)
        self.give(a, b, v)
        way = self.pick(["as it is", "transposed", "gradient", "mapped"])

        def fn(a, b, v, exact):
            if way == "transposed":
                result = (v.T @ (b.T @ a.T)).T
            elif way == "gradient":
                result = jax.vjp(lambda u: (a @ b).T @ u, jnp.zeros_like(v))[1](v)[0]
            elif way == "mapped":
                result = jax.vmap(lambda v: (a @ b) @ v, 1, 1)(v)
            else:
                result = (a @ b) @ v
            return result, exact and jnp.sqrt((a @ b) ** 2 @ v**2)

        return fn

    def low_rank(self):
        """`x @ (w + s * (a @ b))`, where the update takes back a part of `w`."""
        n, rank, scale = self.pick([96, 192]), self.pick([4, 8, 16]), self.pick([None, -1.0, 0.25])
        size = self.pick([0, 1, 8, 64])
        a, b = (np.round(size * self.rng.normal(size=s)) for s in [(n, rank), (rank, n)])
        a, b = (abs(a), abs(b)) if self.pick([False, True]) else (a, b)
        w = np.round(16 * self.matrix(n, n)) / 64 - (scale or 1) * (a @ b) * self.some(n)
        self.give(self.matrix(self.pick([1, 3, 8, 16]), n), w, a, b)

        def fn(x, w, a, b, exact):
            merged = w + (a @ b if scale is None else scale * (a @ b))
            return x @ merged, exact and jnp.sqrt(x**2 @ merged**2)

        return fn

    def factors(self):
        """A product of three or four factors, which may stay in range only in the written order."""
        way = self.pick(["kronecker", "squares", "weighted", "diagonal"])
        a, b, c = self.matrix(12, 12), self.matrix(12, 12), self.matrix(12, 12)
        scale = 10.0 ** self.pick([0, 0, -25, -12, 12, 25])
        uneven = np.where(self.some(12)[:, None], scale, 1)
        self.give(a * uneven, b / uneven, c * 10.0 ** self.pick([0, -20, 15]))

        def product(a, b, c):
            outer = jnp.einsum("bi,bj->bij", a, b)
            if way == "kronecker":
                return (jnp.kron(a, b) @ c.ravel()).reshape(12, 12)
            if way == "diagonal":
                return jax.vmap(lambda d: (a.T @ jnp.diag(d)) @ c)(b.T).reshape(12, -1)
            return jnp.sum(outer * (outer if way == "squares" else c[:, :1, None]), 0)

        def fn(a, b, c, exact):
            return product(a, b, c), exact and jnp.sqrt(product(a**2, b**2, c**2))

        return fn

    def stored(self):
        """A narrow weight with casts on the way to its dot, less what it was before them."""
        stored = self.pick(["float16", "float16", "bfloat16", "int8", "int16"])
        casts = [self.pick(["bfloat16", "bfloat16", "float16", "float32"]) for _ in range(2)]
        n, is_turned = self.pick([128, 192, 256]), self.pick([False, True])
        subtracts = self.pick([True, True, False])
        w = self.rng.normal(size=(n, n)) * {"int8": 30, "int16": 3000}.get(stored, 1)
        w = w.astype(jnp.dtype(stored))
        self.give(self.rng.normal(size=(self.pick([1, 1, 1, 4]), n)), w, w)

        def fn(x, w, original, exact):
            for dtype in casts:
                w = w.astype(dtype)
            w = w.astype(x.dtype) - original.astype(x.dtype) if subtracts else w.astype(x.dtype)
            w = w.T if is_turned else w
            return x @ w, exact and jnp.sqrt(x**2 @ w**2)

        return fn

    def cropped(self):
        """A convolution whose padding may be negative, in a loop or a branch."""
        window, stride = self.pick([1, 1, 2, 3]), (1, self.pick([1, 1, 2]))
        padding = [(self.pick([-4, -3, -1, 0, 2]), self.pick([-1, 0, 1, 2, 3])) for _ in "hw"]
        groups, layout = self.pick([1, 1, 1, 8]), self.pick([LAYOUTS[0], *LAYOUTS])
        place, dilation = self.pick(["short", "long", "branch"]), (1, self.pick([1, 1, 1, 2]))
        sizes = {"N": 1, "C": 8, "H": 12, "W": 9, "O": 8, "I": 8 // groups}
        shapes = (
            [sizes[c] for c in layout[0]],
            [sizes[c] if c in "OI" else window for c in layout[1]],
        )
        self.give(*(self.rng.normal(size=shape) for shape in shapes))

        def fn(x, kernel, exact):
            rest = {"dimension_numbers": layout, "feature_group_count": groups}
            if exact:
                pads = {c: (*pad, gap - 1) for c, pad, gap in zip("HW", padding, dilation)}
                x = lax.pad(x, 0.0, [pads.get(c, (0, 0, 0)) for c in layout[0]])
                y = lax.conv_general_dilated(x, kernel, stride, "VALID", **rest)
                return y.reshape(len(y[0]), -1), jnp.full((), 8.0 * window)

            def convolved(x):
                return lax.conv_general_dilated(x, kernel, stride, padding, dilation, **rest)

            def step(x, _):
                return x + 0 * (y := convolved(x)).sum(), y

            if place == "branch":
                y = lax.cond(x.sum() < 1e9, convolved, lambda x: convolved(-x), x)
            else:
                y = lax.scan(step, x, length=2 if place == "short" else 70)[1][-1]
            return y.reshape(len(y[0]), -1), None

        return fn

    def wide(self):
        """An offset that only float64 can take off again, inside `enable_x64`."""
        form = self.pick(["depthwise", "heads", "chain", "tiny", "loop", "select"])
        shape = {"depthwise": (3, 3, 1, 8), "tiny": (8, 3)}.get(form, (8, 8))
        self.give(self.rng.normal(size=(4, 6, 6, 8)), self.rng.normal(size=shape))

        def linear(x, w):
            if form == "depthwise":
                return lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, LAYOUTS[1], 8)
            if form == "heads":
                return jnp.stack([x @ column[:, None] for column in w.T])
            if form == "chain":
                rows = x.reshape(-1, 8)
                return (rows @ jnp.tile(w, 12)) @ jnp.tile(w[:, :1], (12, 1))
            if form == "loop":
                return lax.scan(lambda h, x: (h / 2 + x @ w, h @ w), x[0], x)[1]
            return (x @ w)[:, :1] if form == "select" else x @ w

        def fn(x, w, exact):
            dtype = x.dtype
            with jax.enable_x64(True):
                x, w = x.astype(jnp.float64), w.astype(jnp.float64)
                y = (linear(x + 1e6, w) - linear(jnp.full_like(x, 1e6), w)).astype(dtype)
            return y.reshape(len(y), -1), jnp.ones(())

        return fn
