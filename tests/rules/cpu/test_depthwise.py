"""Convolutions with few channels in each group, at sizes that are rigged to be rewritten."""

import jax
import jax.numpy as jnp
import jaxfuse
import numpy as np
import pytest
from checks import random
from jax import lax
from neighbours.examples import depthwise, gradient
from rewriting import check, rules_used

pytestmark = pytest.mark.usefixtures("every_rewrite_wins")


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("seed", range(3))
def test_depthwise_in_any_geometry_with_both_gradients(rank, seed):
    rng, axes = np.random.default_rng([rank, seed]), "XYZ"[:rank]
    order = tuple("".join(rng.permutation([*own, *axes])) for own in ("NC", "OI", "NC"))
    strides, holes, gaps = (tuple(rng.integers(1, 3, rank).tolist()) for _ in range(3))
    padding = [(int(rng.integers(-1, 3)), int(rng.integers(1, 3))) for _ in axes]
    image, window = {"N": 2, "C": 3}, {"O": 3 * int(rng.integers(1, 3)), "I": 1}

    def fn(x, kernel):
        return lax.conv_general_dilated(x, kernel, strides, padding, holes, gaps, order, 3)

    args = random(
        *(tuple(s.get(a, n) for a in o) for s, n, o in zip((image, window), (5, 2), order))
    )
    check("depthwise", gradient(fn, (0, 1)), *args)
    assert jaxfuse.explain(gradient(fn, (0, 1)), *args).dots_after == 0


def test_padding_does_not_turn_an_infinite_weight_into_nan():
    x, kernel = jnp.ones((1, 5, 5, 2)), jnp.ones((3, 3, 1, 2)).at[0, 0].set(jnp.inf)
    got = jaxfuse.combine_parallel(depthwise)(x, kernel)
    assert not jnp.isnan(got).any() and jnp.isfinite(got[0, 0]).all() and jnp.isinf(got).any()
    assert rules_used(depthwise, x, kernel) == {"depthwise"}


def test_a_large_window_is_not_written_out():
    args = random((1, 40, 40, 2), (31, 31, 1, 2))
    check("windows", depthwise, *args)
    lowered = jax.jit(jaxfuse.combine_parallel(depthwise)).lower(*args)
    assert lowered.as_text().count("stablehlo.multiply") < 50
