"""Sorts, `top_k` and `argmax` give XLA's own results, to the bit."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import jaxfuse
import numpy as np
import pytest
from jax import lax
from jaxfuse._rules.cpu.sorting import keys, ordering
from rewriting import rules_used
from seeds import seeds


def awkward(dtype, *shape, seed=0):
    """Any bits at all, with many ties, zeros of both signs, subnormal numbers and NaNs."""
    rng, dtype = np.random.default_rng(seed), jnp.dtype(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    if dtype.kind == "c":
        real = awkward(np.finfo(dtype).dtype, *shape, 2, seed=seed)
        return real.view(dtype)[..., 0]
    unsigned = np.dtype(f"uint{8 * dtype.itemsize}")
    ones = int(np.iinfo(unsigned).max)
    common = [0, 1, 2, ones // 2, ones // 2 - 1, ones // 2 + 1, ones // 2 + 2, ones, ones - 1]
    if jnp.issubdtype(dtype, jnp.floating):
        common += np.array([np.inf, -np.inf, np.nan, 1, -1]).astype(dtype).view(unsigned).tolist()
    bits = rng.integers(0, ones, shape, unsigned, endpoint=True)
    # Each row has its own share of those, so that some rows have no NaN.
    is_common = rng.random(shape) < rng.choice([0, 0.01, 0.9], (*shape[:-1], 1))
    x = np.where(is_common, rng.choice(np.array(common, unsigned), shape), bits).view(dtype)
    has_no_nans = rng.random((*shape[:-1], 1)) < 0.5
    return np.where(has_no_nans & (x != x), np.zeros((), dtype), x)


def assert_same_bits(fn, *args, rule="sort"):
    assert rule in rules_used(fn, *args)
    ours, plain = (jax.tree.leaves(jax.jit(f)(*args)) for f in (jaxfuse.combine_parallel(fn), fn))
    for got, want in zip(ours, plain, strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        np.testing.assert_array_equal(*(np.frombuffer(x.tobytes(), np.uint8) for x in (got, want)))


@pytest.fixture(params=keys.TYPES)
def dtype(request):
    with jax.enable_x64(request.param.endswith("64")), np.errstate(invalid="ignore"):
        yield request.param


def test_whole_sorts_in_every_type(dtype):
    def fn(x):
        by_columns = jnp.sort(x[:5], 0), jnp.argsort(x, 0)
        return jnp.sort(x), jnp.argsort(x, descending=True), lax.sort((x, x[::-1])), by_columns

    assert_same_bits(fn, awkward(dtype, 30, 1500))


def test_the_ends_of_a_sort_in_every_type(dtype):
    def fn(x):
        ends = jnp.argsort(x)[:, :3], jnp.argsort(x)[:, -2:], jnp.sort(x, descending=True)[:, 1:4]
        return ends, jnp.argsort(x[:, :300], descending=True)[:, :5]

    assert_same_bits(fn, awkward(dtype, 30, 3001))


def test_top_k_in_every_type(dtype):
    def fn(x):
        return lax.top_k(x, 5), lax.top_k(x.T, 1, axis=0), lax.top_k(x[:, :90], 60)

    assert_same_bits(fn, awkward(dtype, 30, 9001))


@pytest.mark.parametrize(
    "dtype", [*keys.FLOATS, "int32", "uint32", "int64", "uint64"], indirect=True
)
def test_argmax_in_every_type(dtype):
    def fn(x):
        return [
            f(y, a) for f in (jnp.argmax, jnp.argmin) for y, a in [(x, 1), (x, 0), (x[:, :99], 1)]
        ]

    assert_same_bits(fn, awkward(dtype, 40, 9001), rule="argmax")


@pytest.mark.parametrize("length", [2, 9, 16, 17, 100, 700])
@pytest.mark.parametrize("data", ["awkward", "rounded", "positive"])
def test_medians_and_quantiles(length, data):
    def fn(x):
        picked = (
            lax.sort(x + 0 * x[:1], is_stable=False)[:, length // 3],
            jnp.sort(-x)[:, length // 2],
        )
        return jnp.median(x, 1), jnp.quantile(x.T, np.array([0.1, 0.9]), 0, keepdims=True), picked

    shape = 40_000 // length, length
    x = np.random.default_rng(0).normal(size=shape).round().astype(np.float32)
    x = {"awkward": awkward("float32", *shape), "rounded": x, "positive": abs(x)}[data]
    assert_same_bits(fn, x)


def test_a_median_of_stacked_images_never_stacks_them():
    def fn(x):
        shifts = [x[i : i + 126, j : j + 126] for i, j in np.ndindex(3, 3)]
        return jnp.median(jnp.stack(shifts, -1), -1)

    assert_same_bits(fn, x := awkward("float32", 128, 128))
    assert "126x126x9xf32" not in jax.jit(jaxfuse.combine_parallel(fn)).lower(x).as_text()


@pytest.mark.parametrize("dtype", ["complex64", "float32", "int8"])
def test_several_keys(dtype):
    x, y = awkward(dtype, 5000), awkward("int32", 5000, seed=1) % 3
    assert_same_bits(lambda x, y: (jnp.lexsort((x, y)), lax.sort((y, x, -y), num_keys=2)), x, y)


def test_what_is_built_on_sorts():
    def fn(key, x):
        sets = jnp.unique(x, True, True, True, size=900), jnp.setdiff1d(x, x[:99], size=900)
        return jax.random.permutation(key, x), jax.random.choice(key, 5000, (9,), False), sets

    assert_same_bits(fn, jax.random.key(0), awkward("float32", 8, 700).ravel())


def test_an_unstable_sort_keeps_xlas_order_of_ties():
    fn, x = partial(jnp.argsort, stable=False), awkward("float32", 5000)
    assert not rules_used(fn, x)


def test_a_rank_that_depends_on_the_sort():
    def fn(x):
        ranked = jnp.sort(x)
        return lax.dynamic_index_in_dim(ranked, ranked[0, 3].astype(int) % 9, 1)

    assert_same_bits(fn, np.random.default_rng(0).normal(0, 9, (500, 9)).astype(np.float32))


@pytest.mark.parametrize("count", range(2, 17))
def test_the_network_sorts_all_zeros_and_ones(count):
    columns = list(np.array(list(itertools.product([0, 1], repeat=count)), np.int8).T)
    for i, j in ordering.exchanges(count):
        columns[i], columns[j] = columns[i] & columns[j], columns[i] | columns[j]
    assert (np.diff(columns, axis=0) >= 0).all()


@pytest.mark.parametrize("seed", seeds(quick=12))
@pytest.mark.usefixtures("every_rewrite_wins")
def test_any_axis_and_any_span(seed):
    rng = np.random.default_rng(seed)
    shape, axis = rng.integers(1, 5, 3), int(rng.integers(3))
    shape[axis] = length = int(rng.choice([2, 7, 33, 513, 1200]))
    start = int(rng.choice([0, 1, length // 2, length - 1]))
    span = start, min(length, start + int(rng.integers(1, 4)))

    def fn(x, y):
        results = *lax.sort((x, y), axis), lax.sort(y, axis), jnp.argsort(x, axis, descending=True)
        return [lax.slice_in_dim(each, *span, axis=axis) for each in results]

    types = rng.choice(["float32", "float16", "int16", "uint32"], 2)
    assert_same_bits(fn, *(awkward(name, *shape, seed=seed) for name in types))


@pytest.mark.parametrize("has_64_bits", [False, True])
def test_unique_sorts_no_places(has_64_bits):
    fn, x = partial(jnp.unique, size=99), awkward("int32", 5000)
    with jax.enable_x64(has_64_bits):
        assert_same_bits(fn, x)
        assert "ui64" not in jax.jit(jaxfuse.combine_parallel(fn)).lower(x).as_text()
