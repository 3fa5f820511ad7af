"""A gradient that is padded with zeros is worked out on the rows that are read."""

import jax
import jax.numpy as jnp
import jaxfuse
import pytest
from checks import assert_same, random
from rewriting import rules_used


def block(weights, x):
    q, k, v = (jax.nn.standardize(x) @ w for w in weights[:3])
    x = x + jax.nn.softmax(q @ k.mT / 9) @ v
    return x + jax.nn.gelu(x @ weights[3]) @ weights[4]


READERS = {
    "first": lambda y: y[:, 0],
    "last few": lambda y: y[:, -3:],
    "one member": lambda y: y[2],
    "one feature": lambda y: y[..., 5],
    "two windows": lambda y: y[:, 0] * y[:, 7],
    "a window and a mean": lambda y: y[:, 0] + y.mean(1),
    "a corner": lambda y: jnp.sin(y[:, :4])[:2],
    "turned": lambda y: (y @ y.mT)[:, 3],
}


@pytest.mark.parametrize("name", READERS)
@pytest.mark.usefixtures("every_rewrite_wins")
def test_any_reader_of_a_square_block(name):
    def loss(weights, x):
        return jnp.mean(jnp.sin(READERS[name](block(weights, x)) / 9))

    step, (x, *weights) = jax.value_and_grad(loss, (0, 1)), random((8, 8, 8), *[(8, 8)] * 5)
    fused = jaxfuse.combine_parallel(step, rules=["select"])
    assert_same(fused(weights, x), step(weights, x))
    assert rules_used(fused, weights, x) or name in ("two windows", "a window and a mean")


def test_no_dot_of_the_last_layers_sees_the_other_tokens():
    step = jax.grad(lambda weights, x: jnp.mean(block(weights, x)[:, 0] ** 2))
    x, *weights = random((8, 50, 96), *[(96, 96)] * 3, (96, 200), (200, 96))
    weights, fused = [w / 10 for w in weights], jaxfuse.combine_parallel(step)
    assert_same(fused(weights, x), step(weights, x))
    assert "50x200" not in jax.jit(fused).lower(weights, x).as_text()
