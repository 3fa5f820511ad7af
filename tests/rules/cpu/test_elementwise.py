"""Remainders are exact, and powers and scatters keep their special cases."""

import jax
import jax.numpy as jnp
import jaxfuse
import numpy as np
import pytest
from jax import lax
from rewriting import rules_used


def both(rule, fn, *args):
    assert rule in rules_used(fn, *args)
    return [np.asarray(jax.jit(f)(*args)) for f in (jaxfuse.combine_parallel(fn), fn)]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "period", [12.7, -0.3, 2 * np.pi, 1.9999999, 1e-20, 1e-36, 3e38, 0, np.inf]
)
@pytest.mark.parametrize("bits", [3, 24.9, 40])
@np.errstate(all="ignore")
def test_a_remainder_has_the_c_librarys_bits(dtype, period, bits):
    rng, y = np.random.default_rng(0), dtype(period)
    near = (np.round(2 * 2 ** rng.uniform(-1, bits, 20_000)) / 2 * y).astype(dtype)
    x = [near, np.nextafter(near, 0), np.nextafter(near, 2 * near), near * rng.random(near.size)]
    x = np.concatenate([*x, [0, np.finfo(dtype).smallest_subnormal]]).astype(dtype)
    x = np.stack([x, -x])
    with jax.enable_x64(dtype == np.float64):
        for fn in lax.rem, jnp.mod, lambda x, _: x % y:
            ours, plain = both("remainder", fn, x, y)
            assert ours.tobytes() == plain.tobytes()


def test_a_remainder_with_arithmetic_around_it_and_missing_values():
    def fn(x, box):
        wrapped = (x + box / 2) % box
        return wrapped - box / 2 + wrapped % 1 + (2 * x) % 3

    x = np.random.default_rng(0).normal(0, 20, (20_000, 3)).astype(np.float32)
    for value in 1, np.nan, np.inf:
        x[5, 1] = value
        np.testing.assert_array_equal(*both("remainder", fn, x, np.float32([3, 4.1, 12.7])))


@pytest.mark.parametrize("exponent", [-6.5, -3.0, -2.0, -1.5, -0.5, 0.5, 1.5, 2.5, 4.0, 5.0])
def test_a_power_over_the_whole_range(exponent):
    x = np.concatenate([np.logspace(-37, 38.5, 20_000), [0, np.inf, np.nan]]).astype(np.float32)
    ours, plain = both("power", lambda x: x**exponent, np.stack([x, -x]))
    np.testing.assert_allclose(ours, plain, 1e-6, 2e-38)
    is_zero = (plain == 0) & (ours == 0)
    np.testing.assert_array_equal(np.signbit(ours[is_zero]), np.signbit(plain[is_zero]))


def test_the_inverse_root_of_a_subnormal_number_is_finite():
    assert np.isfinite(both("power", lambda x: x**-0.5, np.full(9999, 1e-40, np.float32))[0]).all()


def test_a_powers_gradient_is_rewritten_too():
    fn, x = jax.grad(lambda x: (x**-1.5).sum()), np.linspace(0.1, 9, 9999, dtype=np.float32)
    np.testing.assert_allclose(*both("power", fn, x), 1e-6)
    assert "power" not in jax.jit(jaxfuse.combine_parallel(fn)).lower(x).as_text()


@pytest.mark.parametrize("mode", ["drop", "clip"])
@pytest.mark.parametrize("how", ["set", "add"])
@pytest.mark.parametrize("places", ["distinct", "repeated", "outside"])
def test_a_scatter_of_columns(mode, how, places):
    rng = np.random.default_rng(0)
    index = rng.permutation(900)[:700] if places == "distinct" else rng.integers(0, 900, 700)
    index = 2 * index - 1200 if places == "outside" else index
    table, x = (rng.normal(size=(8, 9, n)).astype(np.float32) for n in (1024, 700))

    def fn(table, index, x):
        return getattr(table.at[..., index], how)(x, mode=mode)

    np.testing.assert_array_equal(*both("scatter", fn, table, index, x))


@pytest.mark.parametrize("mode", ["drop", "clip"])
@pytest.mark.parametrize("is_sorted", [True, False])
def test_sums_of_runs(mode, is_sorted):
    rng = np.random.default_rng(0)
    index, x = rng.integers(-150, 150, 50_000), rng.integers(-9, 9, (50_000, 3), np.int32)
    index = np.sort(index) if is_sorted else index

    def fn(index, x):
        return jnp.ones((100, 3), x.dtype).at[index].add(x, mode=mode)

    np.testing.assert_array_equal(*both("scatter", fn, index, x))


def test_neighbours_that_cancel_still_do():
    rng = np.random.default_rng(0)
    index = np.sort(rng.integers(0, 4, 50_001)).repeat(2)
    x = (np.tile([1, -1], 50_001) * 1000.1 + rng.normal(0, 0.01, index.size)).astype(np.float32)
    for scale in 1, 1e32:
        found = both("scatter", lambda x, i: jax.ops.segment_sum(x, i, 4), x * scale, index)
        np.testing.assert_allclose(*found, rtol=0, atol=1e-3 * scale)


def test_a_scatter_that_applies_a_function_is_left_alone():
    def fn(x, index):
        return x.at[:, index].apply(jnp.sin)

    assert not rules_used(fn, np.ones((256, 1024), np.float32), np.arange(512))


def test_a_remainder_that_a_callback_reads():
    seen = []

    def fn(x):
        jax.debug.callback(seen.append, y := x % 1.5)
        return 2 * y

    np.testing.assert_array_equal(*both("remainder", fn, np.arange(50_000, dtype=np.float32)))
    np.testing.assert_array_equal(*seen)
