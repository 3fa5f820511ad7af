"""The inputs of a program, and the kinds of data that fill them."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np


@dataclasses.dataclass(frozen=True)
class Input:
    shape: tuple[int, ...]
    dtype: str = "float32"
    # For ids: the number of classes.
    classes: int | None = None

    @property
    def type(self):
        dtype = jax.random.key(0).dtype if self.dtype == "key" else self.dtype
        return jax.ShapeDtypeStruct(self.shape, dtype)

    def replace(self, **changes):
        return dataclasses.replace(self, **changes)


KEY = Input((), "key")


def ids(*shape, below):
    return Input(shape, "int32", below)


def as_inputs(given):
    """A tuple stands for floats of that shape. A list stays a list."""
    if isinstance(given, list):
        return list(map(as_inputs, given))
    return Input(given) if isinstance(given, tuple) else given


def is_float(dtype):
    return jnp.issubdtype(dtype, jnp.inexact)


def _skewed(rng, x, _):
    """Nine rows in ten are the same, and all are positive, so that no rounding averages out."""
    is_common = rng.random(x.shape[:1] + (1,) * (x.ndim - 1)) < 0.9
    x = np.where(is_common, x[:1] if x.ndim else x, x)
    return np.where(x.real < 0, -x, x)


def _wide(rng, x, limits):
    """Each entry has a magnitude of its own."""
    return x * float(limits.max) ** rng.uniform(-0.1, 0.1, x.shape)


def _wide_by_slice(rng, x, limits):
    """Each row, each column and so on has a magnitude of its own."""
    for axis, size in enumerate(x.shape):
        powers = rng.uniform(-0.15, 0.15, size).reshape(-1, *[1] * (x.ndim - axis - 1))
        x = x * float(limits.max) ** (powers / math.sqrt(x.ndim))
    return x


def _extreme(rng, x, limits):
    """A whole array is huge or tiny. One entry of a tiny one is ordinary, and hides the rest."""
    power = rng.choice([-0.65, -0.5, 0.3])
    is_hiding = _few(rng, x.shape, 1) & (power < 0)
    return np.where(is_hiding, 1, x * float(limits.max) ** power)


def _zeros(rng, x, _):
    """In half of the entries, and in some whole rows."""
    rows = rng.random((*x.shape[:-1], 1)[: x.ndim]) < 0.2
    return np.where(rows | (rng.random(x.shape) < 0.5), 0, x)


def _with_some(*values):
    def spoilt(rng, x, _):
        return np.where(_few(rng, x.shape, rng.integers(3)), rng.choice(values, x.shape), x)

    return spoilt


def _few(rng, shape, count):
    chosen = np.zeros(math.prod(shape), bool)
    chosen[rng.integers(chosen.size, size=count)] = True
    return chosen.reshape(shape)


DATA = {
    "ordinary": lambda rng, x, _: x,
    "skewed": _skewed,
    "wide": _wide,
    "wide by slice": _wide_by_slice,
    "extreme": _extreme,
    "zeros": _zeros,
    "infinities": _with_some(np.inf, -np.inf),
    "NaNs": _with_some(np.nan),
}


def filled(inputs, kind="ordinary", seed=0):
    """Arrays for a tree of inputs."""
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda each: _array(rng, each, kind), inputs)


def _array(rng, given, kind):
    shape = given.shape
    if given.dtype == "key":
        return jax.random.wrap_key_data(rng.integers(2**32, size=(*shape, 2), dtype=np.uint32))
    if given.classes:
        beyond = 2 * (kind == "wide")
        x = rng.integers(-beyond, given.classes + beyond, shape)
        is_common = rng.random(shape) < 0.9 * (kind == "skewed")
        return np.where(is_common, rng.integers(given.classes), x).astype(given.dtype)
    if not is_float(given.dtype):
        most = 100 if kind == "wide" else 3
        return np.asarray(rng.integers(-most, most + 1, shape)).astype(given.dtype)
    # Small enough that tanh does not saturate and hide a mistake.
    scale = min(0.5, max(shape[-2:], default=1) ** -0.5)
    x = np.asarray(scale * rng.standard_normal(shape))
    if jnp.issubdtype(given.dtype, jnp.complexfloating):
        x = np.asarray(x * np.exp(1j * rng.uniform(0, np.pi, shape)))
        # XLA's own kernels disagree on whether a product with a complex infinity is a NaN.
        kind = "NaNs" if kind == "infinities" else kind
    with np.errstate(all="ignore"):
        return np.asarray(DATA[kind](rng, x, jnp.finfo(given.dtype))).astype(given.dtype)
