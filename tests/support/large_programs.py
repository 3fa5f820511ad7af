"""Random programs at sizes where memory matters. They are compiled, and never run.

Every step maps a matrix of shape (rows, width) to another, so that steps nest and chain freely.
To add a kind of step, write a method of `Program` that declares its inputs and returns
`fn(inputs, x)`, and name it in LEAVES, LOOPS or WRAPPERS. The last two are given a body.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

LEAVES = ["heads", "sum", "towers", "siamese", "kernel", "pooled", "head", "lookup", "conv"]
LOOPS = ["map", "map", "rnn", "rnn", "indexed", "indexed", "gram", "repeat"]
WRAPPERS = ["grad", "grad", "grad", "remat", "cond"]
# Of nested loops together.
MOST_STEPS = 50_000


class Program:
    def __init__(self, seed):
        self.rng, self.inputs, self.steps = np.random.default_rng(seed), [], 1
        self.rows, self.width = (
            self.pick([1, 1, 1, 4, 4, 32, 2048]),
            self.pick([16, 16, 64, 64, 512, 2048]),
        )
        self.dtype = self.pick(["float32"] * 3 + ["bfloat16", "float16"])
        self.stored = self.pick([self.dtype] * 3 + ["bfloat16", "int8"])
        self.x = self.array(self.rows, self.width)
        self.text, self.root = self.sequence(depth=2)

    def __str__(self):
        return f"{self.text} on {self.dtype}[{self.rows}, {self.width}], {self.stored} weights"

    def run(self, inputs):
        return self.root(inputs, self.x(inputs))

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def array(self, *shape, dtype=None):
        """A new input, as a function of all inputs."""
        index = len(self.inputs)
        self.inputs.append(jax.ShapeDtypeStruct(shape, dtype or self.dtype))
        return lambda inputs: inputs[index].astype(self.dtype)

    def weight(self, rows, columns):
        """Stored either way round, and perhaps in a narrower type."""
        if self.rng.random() < 0.3:
            turned = self.array(columns, rows, dtype=self.stored)
            return lambda inputs: turned(inputs).T
        return self.array(rows, columns, dtype=self.stored)

    def wide(self):
        return self.pick([self.width, 4 * self.width, 8192, 49_152])

    def several(self):
        return range(self.pick([2, 3, 6]))

    def folded(self, y):
        """Back to the width of a step."""
        return y.reshape(len(y), -1, self.width).max(1)

    def sequence(self, depth):
        # Mostly short, since the step that needs most memory hides what the others add.
        texts, fns = zip(*(self.step(depth) for _ in range(self.pick([1, 1, 1, 2]))))

        def run(inputs, x):
            for fn in fns:
                x = fn(inputs, x)
            return x

        return ", ".join(texts), run

    def step(self, depth):
        if self.rng.random() < (0, 0.3, 0.8)[depth]:
            return self.loop(depth) if self.rng.random() < 0.7 else self.wrapper(depth)
        kind = self.pick(LEAVES)
        layers = [getattr(self, kind)() for _ in range(self.pick([1, 1, 1, 4]))]

        def run(inputs, x):
            for layer in layers:
                x = jnp.tanh(layer(inputs, x))
            return x

        return f"{len(layers)} {kind}", run

    def loop(self, depth):
        kind, outside = self.pick(LOOPS), self.steps
        length = max(2, min(self.pick([12, 500, 4000, 4000, 50_000]), MOST_STEPS // outside))
        self.steps *= length
        text, body = self.sequence(depth - 1)
        self.steps = outside
        return f"{kind}[{length}]({text})", getattr(self, kind)(body, length)

    def wrapper(self, depth):
        kind, (text, body) = self.pick(WRAPPERS), self.sequence(depth - 1)
        return f"{kind}({text})", getattr(self, kind)(body)

    def heads(self):
        wide = self.wide()
        ups, down = (
            [self.weight(self.width, wide) for _ in self.several()],
            self.weight(wide, self.width),
        )
        return lambda inputs, x: math.prod(jnp.tanh(x @ w(inputs)) for w in ups) @ down(inputs)

    def sum(self):
        wide = self.wide()
        pairs = [(self.array(1, wide), self.weight(wide, self.width)) for _ in self.several()]
        return lambda inputs, x: sum(jnp.sin(x[:, :1] * a(inputs)) @ w(inputs) for a, w in pairs)

    def towers(self):
        wide = self.wide()
        weights = [self.weight(self.width, wide) for _ in self.several()]
        return lambda inputs, x: math.prod(
            self.folded(jnp.sin(x + i) @ w(inputs)) for i, w in enumerate(weights)
        )

    def siamese(self):
        w, shifts = self.weight(self.width, self.wide()), self.several()
        return lambda inputs, x: math.prod(self.folded(jnp.sin(x + i) @ w(inputs)) for i in shifts)

    def kernel(self):
        """A large operand from a small input."""
        count = self.pick([4096, 50_000])
        points, w = self.array(count, 3), self.weight(count, self.width)
        return lambda inputs, x: (
            jnp.exp(-((points(inputs) - x[:, None, :3]) ** 2).sum(-1)) @ w(inputs)
        )

    def pooled(self):
        """A large result that is needed only for a moment."""
        w = self.weight(self.width, self.wide())
        return lambda inputs, x: self.folded(x @ w(inputs))

    def head(self):
        """A tied output layer."""
        table = self.array(self.pick([8192, 49_152]), self.width, dtype=self.stored)
        return lambda inputs, x: x * jax.nn.logsumexp(x @ table(inputs).T, 1, keepdims=True)

    def lookup(self):
        wide = self.wide()
        table, w = self.array(1000, wide, dtype=self.stored), self.weight(wide, self.width)
        return lambda inputs, x: x + table(inputs)[x.argmax(1)] @ w(inputs)

    def conv(self):
        wide, layout = self.pick([self.width, 4 * self.width]), ("NWC", "WIO", "NWC")
        kernels = [self.array(3, self.width, wide) for _ in self.several()]

        def convolved(x, kernel):
            return lax.conv_general_dilated(x[None], kernel, (1,), "SAME", dimension_numbers=layout)

        return lambda inputs, x: math.prod(self.folded(convolved(x, k(inputs))[0]) for k in kernels)

    def map(self, body, length):
        xs = self.array(length, self.rows, self.width)
        return lambda inputs, x: x + lax.map(lambda row: body(inputs, row), xs(inputs)).max(0)

    def rnn(self, body, length):
        xs, u = self.array(length, self.rows, self.width), self.weight(self.width, self.width)
        reverse = self.pick([False, True])

        def run(inputs, x):
            def step(h, row):
                return jnp.tanh(body(inputs, row) + h @ u(inputs)), None

            return lax.scan(step, x, xs(inputs), reverse=reverse)[0]

        return run

    def indexed(self, body, length):
        wide = self.pick([self.width, 4096])
        xs, w = self.array(length, self.rows, wide), self.weight(wide, self.width)
        return lambda inputs, x: lax.fori_loop(
            0, length, lambda i, h: body(inputs, h + xs(inputs)[i] @ w(inputs)), x
        )

    def gram(self, body, length):
        """A sum of dots over the steps."""
        xs = self.array(length, self.rows, self.width)

        def run(inputs, x):
            def step(carry, row):
                h = body(inputs, carry[0] + row)
                return (h, carry[1] + h.T @ jnp.sin(h)), None

            zeros = jnp.zeros((self.width, self.width), self.dtype)
            return jnp.matmul(*lax.scan(step, (x, zeros), xs(inputs))[0])

        return run

    def repeat(self, body, length):
        """Only the weights are the same at every step."""
        return lambda inputs, x: lax.fori_loop(0, length, lambda _, h: body(inputs, h), x)

    def grad(self, body):
        def run(inputs, x):
            def loss(inputs, x):
                return jnp.sin(body(inputs, x)).sum()

            grads, dx = jax.grad(loss, (0, 1), allow_int=True)(inputs, x)
            return dx + sum((g * g).sum().astype(x.dtype) for g in grads if g.dtype == x.dtype)

        return run

    def remat(self, body):
        return jax.checkpoint(body)

    def cond(self, body):
        return lambda inputs, x: lax.cond(x[0, 0] > 0, lambda x: body(inputs, x), jnp.sin, x)
