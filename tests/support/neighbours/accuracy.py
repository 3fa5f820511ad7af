"""Whether a rewritten program rounds like `jax.jit`, entry by entry, measured against float64.

At one entry `jax.jit` may be exact by luck. So its rounding there is sampled, on inputs that are
moved a little. What a move in the inputs' last digit does to the true result is rounding too.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from neighbours.inputs import is_float

# Times the rounding of `jax.jit`, which is still "the same order".
FACTOR = 30
# A move is large enough to round every later value afresh.
MOST_SAMPLES, MOVES = 64, (2**-10, 2**-7)
# Samples miss a rare event, such as a tie that is broken or a function that just saturates. So
# this share of the entries is held only to the largest rounding of any entry.
RARE = 0.02


class Versions(NamedTuple):
    ours: Callable
    plain: Callable
    # It takes the arguments that `widen` makes, and computes in float64.
    exact: Callable
    widen: Callable


@np.errstate(all="ignore")
def assert_as_accurate(versions, args):
    ours, plain = (jax.tree.leaves(fn(*args)) for fn in (versions.ours, versions.plain))
    doubted = []
    for place, (got, want) in enumerate(zip(ours, plain, strict=True)):
        if not is_float(want.dtype):
            np.testing.assert_array_equal(got, want)
        elif not np.array_equal(wide(got), wide(want), equal_nan=True):
            doubted.append(place)
    if not doubted:
        return

    def results(fn, args):
        leaves = jax.tree.leaves(fn(*args))
        return [wide(leaves[place]).ravel() for place in doubted]

    def exactly(change, args=args):
        return results(versions.exact, _each_float(change, versions.widen(args)))

    def sample(seed):
        moved = _each_float(_mover(seed, MOVES[seed % 2]), args)
        errors = map(np.subtract, results(versions.plain, moved), exactly(lambda x: x, moved))
        return [np.fmax(abs(a), abs(b - c)) for a, b, c in zip(errors, exactly(nudge(seed)), exact)]

    def nudge(seed):
        return _mover(seed, _eps_of([*jax.tree.leaves(args), *plain]))

    exact = exactly(lambda x: x)
    found = [_Result(ours[place], plain[place], x) for place, x in zip(doubted, exact)]
    _assert_as_finite(found, args, exactly)
    for seed in itertools.takewhile(lambda _: any(map(_Result.strays, found)), range(MOST_SAMPLES)):
        for result, rounding in zip(found, sample(seed)):
            result.rounding = np.fmax(result.rounding, rounding)
    for result in found:
        result.assert_within_rounding()


class _Result:
    def __init__(self, got, want, exact):
        self.got, self.want, self.exact = wide(got).ravel(), wide(want).ravel(), exact
        is_compared, limits = np.isfinite(self.want) & np.isfinite(exact), jnp.finfo(want.dtype)
        self.error = np.where(is_compared, abs(self.got - exact), 0)
        least = float(limits.eps) * abs(exact) + float(limits.tiny)
        self.rounding = np.where(is_compared, np.fmax(abs(self.want - exact), least), 0)

    def strays(self):
        is_over = self.error > FACTOR * self.rounding
        is_rare = is_over.sum() <= RARE * is_over.size + 1
        return not is_rare or self.error.max() > FACTOR * self.rounding.max()

    def assert_within_rounding(self):
        if self.strays():
            worst = np.nanmax(self.error / self.rounding)
            self.assert_none(self.error > FACTOR * self.rounding, f"{worst:.3g} times the rounding")

    def assert_none(self, is_wrong, fault):
        first = is_wrong.argmax()
        assert not is_wrong.any(), (
            f"{fault}, in {is_wrong.sum()} of {is_wrong.size} entries. One is {self.got[first]},"
            f" where jax.jit gives {self.want[first]} and float64 gives {self.exact[first]}."
        )


def _assert_as_finite(found, args, exactly):
    for x in found:
        x.assert_none(np.isfinite(x.want) & ~np.isfinite(x.got), "not finite")
        is_infinite = np.isinf(x.want) & (x.want == x.exact) & np.isrealobj(x.want)
        x.assert_none(is_infinite & (x.got != x.want), "an infinity is lost")
    lost = [np.isnan(x.want) & np.isnan(x.exact) & ~np.isnan(x.got) for x in found]
    has_nans = any(np.isnan(x).any() for x in jax.tree.leaves(args) if is_float(x.dtype))
    if has_nans and any(map(np.any, lost)):
        # A NaN may go if it came only from a product with a zero. Then any value in its place
        # would give the same result.
        ends = (exactly(lambda x, n=n: np.where(np.isnan(x), n, x)) for n in (-9, 9))
        for x, is_lost, low, high in zip(found, lost, *ends):
            x.assert_none(is_lost & (abs(low - high) > 0), "a NaN is lost")


def _eps_of(arrays):
    """Of the type that the program computes in. A narrow one counts only if all are narrow."""
    known = {float(jnp.finfo(x.dtype).eps) for x in arrays if is_float(x.dtype)}
    return max((eps for eps in known if eps < 1e-6), default=min(known))


def _mover(seed, share):
    rng = np.random.default_rng(seed)

    def move(x):
        step = max(share, float(jnp.finfo(x.dtype).eps))
        return wide(x) * (1 + 2 * step * rng.uniform(-1, 1, x.shape))

    return move


def _each_float(change, args):
    return jax.tree.map(
        lambda x: np.asarray(change(x)).astype(x.dtype) if is_float(x.dtype) else x, args
    )


def wide(x):
    return np.asarray(x).astype(complex if jnp.iscomplexobj(x) else float)
