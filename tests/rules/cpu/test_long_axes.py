"""Running reductions, wide windows and long filters, at lengths that fit no block."""

import jax
import jax.numpy as jnp
import jaxfuse
import numpy as np
import pytest
from jax import lax
from rewriting import rules_used
from seeds import seeds


def both(rule, fn, *args):
    assert rule in rules_used(fn, *args)
    return [np.asarray(jax.jit(f)(*args)) for f in (jaxfuse.combine_parallel(fn), fn)]


@pytest.mark.parametrize(
    ("ours", "exact"), [(lax.cumsum, np.add), (lax.cumlogsumexp, np.logaddexp)]
)
@pytest.mark.parametrize("spread", [0, 1])
def test_a_running_sum_of_many_terms_is_as_accurate(ours, exact, spread):
    x = (0.1 + spread * np.random.default_rng(0).random(100_003)).astype(np.float32)
    want = exact.accumulate(x.astype(np.float64))
    errors = [abs(got / want - 1).max() for got in both("running", ours, x)]
    assert errors[0] < 8 * errors[1]


@pytest.mark.parametrize("fn", [lax.cummax, lax.cummin, lax.cumsum, lax.cumlogsumexp])
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.usefixtures("every_rewrite_wins")
def test_running_reductions_of_infinities_and_nans(fn, reverse):
    values, odds = [0, -30, 2, -np.inf, np.inf, np.nan], [0.3, 0.3, 0.29, 0.1, 0.005, 0.005]
    x = np.random.default_rng(0).choice(values, (5, 131, 7), p=odds).astype(np.float32)
    x[0, :40] = x[1, -40:] = -np.inf
    np.testing.assert_allclose(*both("running", lambda x: fn(x, 1, reverse), x), 1e-5)


@pytest.mark.parametrize("seed", seeds(quick=12))
@pytest.mark.usefixtures("every_rewrite_wins")
def test_any_wide_window(seed):
    rng = np.random.default_rng(seed)
    window = (1, int(rng.choice([4, 15, 16, 17, 64, 131])), int(rng.integers(4, 9)))
    strides, padding = rng.integers(1, 4, 3).tolist(), rng.integers(0, 5, (3, 2)).tolist()
    start, combine = [(-np.inf, lax.max), (np.inf, lax.min), (0.0, lax.add)][seed % 3]
    x = rng.integers(-999, 999, (3, 150, 19)).astype(np.float32)
    x[0, 70, 3] = [np.nan, np.inf][seed % 2]

    def pool(x):
        return lax.reduce_window(x, start, combine, window, strides, padding)

    np.testing.assert_array_equal(*both("pooling", pool, x))


@pytest.mark.parametrize(
    ("length", "taps", "mode"),
    [(30_011, 17, "same"), (5003, 1201, "full"), (4000, 4000, "full"), (400_001, 130, "valid")],
)
def test_a_filter_of_any_length(length, taps, mode):
    rng = np.random.default_rng(0)
    x, kernel = (rng.integers(-9, 9, n).astype(np.float32) for n in (length, taps))

    def fn(x, kernel):
        return jnp.convolve(x, kernel, mode)

    for x[length // 2] in 1, np.nan:
        np.testing.assert_array_equal(*both("filter", fn, x, kernel))


def test_filters_in_groups_and_their_gradient():
    def loss(x, kernels):
        y = lax.conv_general_dilated(x, kernels, (1,), [(99, -7)], feature_group_count=3)
        return jnp.sum(y**2)

    rng = np.random.default_rng(0)
    args = [rng.integers(-1, 2, shape).astype(np.float32) for shape in [(2, 3, 5000), (6, 1, 100)]]
    np.testing.assert_array_equal(*both("filter", jax.grad(loss), *args))


@pytest.mark.parametrize(
    ("fn", "shape"),
    [
        (jax.vmap(lambda x: jnp.convolve(x, x[:300])), (750, 4000)),
        (jax.vmap(lambda x: jnp.convolve(x, x[:300])), (400, 4000)),
        (
            lambda x: lax.reduce_window(x, -np.inf, lax.max, (1023, 1023), (1, 1), "SAME"),
            (2000, 2000),
        ),
    ],
)
def test_what_a_branch_holds_keeps_the_bound_on_memory(fn, shape):
    x = jax.ShapeDtypeStruct(shape, np.float32)
    ours, plain = (
        jax.jit(f).lower(x).compile().memory_analysis().temp_size_in_bytes
        for f in (jaxfuse.combine_parallel(fn), fn)
    )
    assert ours <= plain + 64 * 2**20


def test_a_window_of_no_axes():
    assert not rules_used(lambda x: lax.reduce_window(x, 0.0, lax.add, (), (), ()), np.float32(2))


def test_an_infinite_tap_of_two_never_meets_the_padding():
    args = np.ones(80_000, np.float32), np.float32([np.inf, 1])
    np.testing.assert_array_equal(*both("depthwise", jnp.convolve, *args))
