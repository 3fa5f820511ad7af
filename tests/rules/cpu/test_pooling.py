"""Ties, NaNs and infinities go where XLA sends them."""

import jax
import jax.numpy as jnp
import jaxfuse
import numpy as np
import pytest
from jax import lax
from jaxfuse._base.compat import xla_cpu
from rewriting import rules_used
from seeds import seeds


@pytest.mark.parametrize("seed", seeds(quick=18))
def test_any_window_on_ties_and_nans(seed):
    rng, rank = np.random.default_rng(seed), 1 + seed % 3
    sizes = rng.integers(-2, 3, rank) + round(2700 ** (1 / rank))
    place, dtype = int(rng.choice([1, 2])), ["float32", "float32", "bfloat16"][seed // 3 % 3]

    def spread(spatial, other):
        return (*[other] * place, *spatial, *[other] * (3 - place))

    window = rng.integers(2, 4, rank).tolist()
    padding = spread([tuple(rng.integers(0, 3, 2).tolist()) for _ in sizes], (0, 0))
    settings = spread(window, 1), spread(rng.integers(1, 5, rank).tolist(), 1), padding
    worst, better = [(-np.inf, lax.max), (np.inf, lax.min)][seed % 2]

    def pool(x):
        return lax.reduce_window(x, np.array(worst, x.dtype), better, *settings)

    def step(x, cotangent):
        result, back = jax.vjp(pool, x)
        return result, *back(cotangent)

    def draw(shape):
        odds = [0.3, 0.3, 0.3, 0.03, 0.04, 0.03]
        return jnp.asarray(rng.choice([-1, 0, 2, np.inf, -np.inf, np.nan], shape, p=odds), dtype)

    x = draw(spread(sizes.tolist(), 2))
    args = x, draw(jax.eval_shape(pool, x).shape)
    assert rules_used(step, *args) == {"pooling"}
    for got, want in zip(jaxfuse.combine_parallel(step)(*args), jax.jit(step)(*args)):
        np.testing.assert_array_equal(np.float32(got), np.float32(want))


def test_a_large_window_is_left_alone():
    def fn(x):
        return lax.reduce_window(x, -np.inf, lax.max, (16, 16), (16, 16), "VALID")

    assert not rules_used(fn, jnp.ones((128, 128)))


@pytest.mark.parametrize("activation", [jax.nn.relu, jax.nn.gelu])
def test_xla_keeps_the_pooling_that_alone_reads_a_convolution(activation):
    def layer(x, kernel, bias):
        numbers = "NHWC", "HWIO", "NHWC"
        y = lax.conv_general_dilated(x, kernel, (1, 1), "VALID", dimension_numbers=numbers)
        y = activation(y + bias)
        return lax.reduce_window(y, -np.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID"), y

    args = jnp.ones((128, 13, 13, 32)), jnp.ones((3, 3, 32, 64)), jnp.ones(64)
    assert "pooling" not in rules_used(lambda *args: layer(*args)[0], *args)
    assert ("pooling" in rules_used(layer, *args)) != xla_cpu.POOLING_MAY_DROP_NANS
