"""The same random bits, whatever the key, the width and JAX's settings."""

import jax
import jax.numpy as jnp
import jaxfuse
import numpy as np
import pytest
from rewriting import rules_used


def check(fn, *args):
    np.testing.assert_array_equal(jax.jit(jaxfuse.combine_parallel(fn))(*args), jax.jit(fn)(*args))
    return rules_used(fn, *args)


@pytest.mark.parametrize("is_partitionable", [True, False])
@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32", "uint64"])
def test_every_width(dtype, is_partitionable):
    with jax.threefry_partitionable(is_partitionable), jax.enable_x64(dtype == "uint64"):
        assert check(lambda key: jax.random.bits(key, (67, 71), dtype), jax.random.key(5))


def test_a_batch_of_old_keys():
    draw = jax.vmap(jax.vmap(lambda key: jax.random.bernoulli(key, 0.3, (999,))))
    assert check(draw, jax.random.split(jax.random.PRNGKey(1), (2, 3))) == {"threefry"}


def test_a_setting_inside_the_function():
    def draw(key):
        with jax.threefry_partitionable(False):
            return jax.random.bits(key, (5001,))

    assert check(draw, jax.random.key(2)) == {"threefry"}


def test_other_generators_are_left_alone():
    assert not check(lambda key: jax.random.bits(key, (5000,)), jax.random.key(5, impl="rbg"))


def test_the_backward_pass_does_not_draw_again():
    def loss(w, x, key):
        return jnp.sum(jnp.where(jax.random.bernoulli(key, 0.9, (64, 128)), x @ w, 0) @ w.T @ x.T)

    args = jnp.ones((32, 128)), jnp.ones((64, 32)), jax.random.key(0)
    fused = jaxfuse.combine_parallel(jax.value_and_grad(loss))
    text = jax.jit(fused).lower(*args).compile().as_text()
    assert text.count(" shift-left(") == 20 and " while(" not in text
