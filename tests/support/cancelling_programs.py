"""Random programs whose terms cancel, or come near the limit of their type.

A term is built to come out near a given level, so that every value is finite as written. No
rounding error is fed back or amplified, so that the programs are well conditioned.

To add a kind of term, write a method of `Program` that takes a level and a depth and returns a
`Term`, and name it in LEAVES or BRANCHES.
"""

import contextlib
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

LEAVES = ["dot"] * 6 + ["given", "given", "conv"]
BRANCHES = ["chain"] * 4 + ["loop", "loop", "negated", "halved", "called"]
# Leaves room below float16's 65,504 for the scatter of the entries around their level.
NEAR_LIMIT = 44_000


@dataclass(frozen=True)
class Scope:
    inputs: list
    # The reference run, in float64 throughout.
    exact: bool
    # Inside a loop: its inputs for this step, and a carried matrix with entries near 1.
    slices: dict = field(default_factory=dict)
    state: Any = None


class Term(NamedTuple):
    text: str
    # Gives the value, and the size of the largest rounding on the way to it, as written.
    run: Callable[[Scope], tuple[Any, Any]]


class Program:
    def __init__(self, seed, dtype):
        self.rng, self.dtype, self.inputs = np.random.default_rng(seed), dtype, []
        self.rows, self.columns = self.pick([16, 64, 128]), self.pick([32, 128])
        self.inner = self.pick([2, 4, 4, 16])
        self.accumulator = self.pick([dtype] * 3 + ["float16", "bfloat16"] * (dtype == "float32"))
        # Asked for by `precision=`, which a CPU has for float16 only, or else by casts.
        self.by_precision = self.pick([True, True, False]) and self.accumulator == "float16"
        is_tight = "float16" in (dtype, self.accumulator)
        self.high = self.pick([36, NEAR_LIMIT, NEAR_LIMIT] if is_tight else [1, 36, 3000])
        # A float32 sum may go where its float16 accumulator cannot.
        self.limit = NEAR_LIMIT if dtype == "float16" else math.inf
        self.steps, self.sliced, self.operands = None, [], {}
        self.root = self.pick([self.chain, self.loop])(self.pick([0, 0, self.high]), 2)

    def __str__(self):
        sizes = f"{self.rows}x{self.inner}x{self.columns}"
        return f"{self.root.text} in {self.dtype}, with {sizes} dots summed in {self.accumulator}"

    def run(self, inputs):
        return self.root.run(Scope(inputs, exact=False))[0]

    def reference(self):
        """The result in float64, and the error that rounding as written may cause by itself."""
        with jax.enable_x64(True):
            inputs = [x.astype(np.float64) for x in self.inputs]
            value, rounding = jax.jit(lambda xs: self.root.run(Scope(xs, exact=True)))(inputs)
            return np.asarray(value), float(rounding)

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def term(self, level, depth):
        if abs(level) > NEAR_LIMIT:
            return self.given(level, depth)
        kinds = BRANCHES if depth > 0 and self.rng.random() < 0.25 else LEAVES
        return getattr(self, self.pick(kinds))(level, depth)

    def array(self, shape, level, scatter=0.04, each_step=False):
        """A new input, as a function of the scope."""
        index = len(self.inputs)
        shape = (self.steps, *shape) if each_step else shape
        noise = self.rng.uniform(-1, 1, shape) * (scatter * abs(level) if level else 0.25)
        self.inputs.append((level + noise).astype(jnp.dtype(self.dtype)))
        if each_step:
            self.sliced.append(index)
        return lambda scope: scope.slices[str(index)] if each_step else scope.inputs[index]

    def rounding(self, value, dtype=None):
        # Only the reference needs it, and elsewhere it would be one more user of every term.
        if value.dtype != np.float64:
            return 0.0
        return float(jnp.finfo(dtype or self.dtype).eps) * jnp.abs(value).max()

    def factors(self, level):
        """Two matrices whose product is near `level`. In a loop, the left one changes each step."""
        source = self.pick(["new", "new", "shared", "state"])
        if source == "state" and self.steps:
            left = operator.attrgetter("state")
        elif source == "shared" and self.steps in self.operands:
            left = self.operands[self.steps]
        else:
            left = self.array((self.rows, self.inner), 1, each_step=bool(self.steps))
            self.operands[self.steps] = left
        each_step = bool(self.steps) and self.pick([True, True, False])
        # What does not change from step to step must not scatter, or it would add up.
        scatter = 0.04 if each_step or not self.steps else 0
        return left, self.array((self.inner, self.columns), level / self.inner, scatter, each_step)

    def given(self, level, depth):
        get = self.array((self.rows, self.columns), level, 0 if self.steps else 0.04)
        return Term(f"given[{level:g}]", lambda scope: (get(scope), 0.0))

    def dot(self, level, depth):
        left, right = self.factors(level)

        def run(scope):
            a, b = left(scope), right(scope)
            if scope.exact or self.accumulator == self.dtype:
                value = a @ b
            elif self.by_precision:
                value = jnp.dot(a, b, precision="F16_F16_F16")
            else:
                value = (a.astype(self.accumulator) @ b.astype(self.accumulator)).astype(a.dtype)
            return value, self.rounding(value, self.accumulator)

        return Term(f"dot[{level:g}]", run)

    def conv(self, level, depth):
        left, right = self.factors(level)

        def run(scope):
            operands, layout = (left(scope)[None], right(scope)[None]), ("NWC", "WIO", "NWC")
            value = lax.conv_general_dilated(*operands, (1,), "SAME", dimension_numbers=layout)[0]
            return value, self.rounding(value)

        return Term(f"conv[{level:g}]", run)

    def mapped(self, name, fn, term):
        def run(scope):
            value, rounding = term.run(scope)
            return fn(value), rounding

        return Term(f"{name}({term.text})", run)

    def negated(self, level, depth):
        return self.mapped("-", jnp.negative, self.term(-level, depth - 1))

    def halved(self, level, depth):
        if 2 * abs(level) > NEAR_LIMIT:
            return self.dot(level, depth)
        return self.mapped("half", lambda x: 0.5 * x, self.term(2 * level, 0))

    def called(self, level, depth):
        term = self.chain(level, depth)
        return Term(f"jit{term.text}", lambda scope: jax.jit(lambda: term.run(scope))())

    def added(self, first, level, depth, kind=None):
        """`first` plus a new term near `level`, spelled with either sign and on either side."""
        sign = self.pick(["+", "+", "-", "-", "before"])
        new = (kind or self.term)(-level if sign == "-" else level, depth)
        a, b, sign = (new, first, "+") if sign == "before" else (first, new, sign)

        def run(scope):
            (x, x_rounding), (y, y_rounding) = a.run(scope), b.run(scope)
            value = x + y if sign == "+" else x - y
            return value, jnp.maximum(self.rounding(value), jnp.maximum(x_rounding, y_rounding))

        return Term(f"({a.text} {sign} {b.text})", run)

    def walk(self, total, start, end, count, depth):
        """Add `count` or more terms to `total`, to take it from the level `start` to `end`."""
        moves = [-self.high, self.high] * 2 + [0]
        for _ in range(count - 1):
            move = self.pick([move for move in moves if abs(start + move) <= self.limit] or [0])
            total, start = self.added(total, move, depth), start + move
        while True:
            move = float(np.clip(end - start, -self.limit, self.limit))
            total, start = self.added(total, move, depth), start + move
            if math.isclose(start, end, abs_tol=1e-6):
                return total

    def chain(self, level, depth):
        start = self.pick([-self.high, self.high, 0])
        return self.walk(
            self.term(start, depth - 1), start, level, self.pick([1, 2, 3, 5]), depth - 1
        )

    @contextlib.contextmanager
    def in_loop(self, steps):
        self.steps, self.sliced, self.operands = steps, [], {}
        high = self.high
        # A step's scatter adds up, and the total must stay finite.
        self.high = min(high, self.limit / 8 / math.sqrt(steps))
        yield self.sliced
        self.steps, self.operands, self.high = None, {}, high

    def loop(self, level, depth):
        """A running total. It stays level, or drifts there from the other side."""
        if self.steps:
            return self.chain(level, depth)
        steps, start = self.pick([3, 40, 1000, 3000]), self.pick([level, level, 0, -level])
        is_scan, reverse = self.pick([True, True, False]), self.pick([False, False, True])
        # A narrow total that drifts for long stops moving, and then any result would pass.
        steps = steps if start == level or self.dtype == "float32" else min(steps, 40)
        initial = self.given(start, 0)
        with self.in_loop(steps) as sliced:
            fed = self.array((self.rows, self.inner), 1, each_step=True)
            carried = Term("total", lambda scope: (scope.slices["total"], 0.0))
            drift = (level - start) / steps
            if self.pick([True, False]):
                body = self.added(carried, drift, 1, self.pick([self.chain, self.chain, self.dot]))
            else:
                body = self.walk(carried, 0, drift, self.pick([1, 2, 3]), depth - 1)

        def run(scope):
            def step(carry, slices):
                total, state, worst = carry
                inner = replace(scope, slices={**slices, "total": total})
                state = (state + fed(inner)) / 2
                total, rounding = body.run(replace(inner, state=state))
                return total, state, jnp.maximum(worst, rounding)

            total, xs = initial.run(scope)[0], {str(i): scope.inputs[i] for i in sliced}
            carry = total, jnp.ones((self.rows, self.inner), total.dtype), jnp.zeros(())
            if is_scan:
                carry, _ = lax.scan(lambda c, x: (step(c, x), None), carry, xs, reverse=reverse)
            else:
                carry = lax.fori_loop(
                    0, steps, lambda i, c: step(c, {k: x[i] for k, x in xs.items()}), carry
                )
            return carry[0], carry[2] * math.sqrt(steps)

        name = "scan" if is_scan else "fori"
        return Term(f"{name}[{steps} steps from {start:g}]{body.text}", run)
