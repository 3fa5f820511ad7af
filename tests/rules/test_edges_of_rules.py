"""Ordinary programs at the edges of rules, under the default settings."""

import warnings

import jax
import jax.numpy as jnp
import jaxfuse
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def fused(fn):
    return jax.jit(jaxfuse.combine_parallel(fn))


def complaints(fn, *args):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        got = fused(fn)(*args)
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(jax.jit(fn)(*args))):
        np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-3)
    return [str(each.message) for each in caught if "jaxfuse failed" in str(each.message)]


NOT_SQUARE = {
    "widened shortcut": (lambda x: x @ jnp.eye(256, 512), [(512, 256)]),
    "trace": (jnp.trace, [(256, 512)]),
}


@pytest.mark.filterwarnings("ignore:jaxfuse failed")
@pytest.mark.parametrize("name", NOT_SQUARE)
def test_an_identity_that_is_not_square_gives_the_right_values(name):
    fn, shapes = NOT_SQUARE[name]
    args = [normal(*shape) for shape in shapes]
    np.testing.assert_allclose(fused(fn)(*args), jax.jit(fn)(*args), rtol=1e-3, atol=1e-2)


def test_a_contrastive_loss_with_more_columns_than_rows():
    def loss(logits):
        labels = jax.nn.one_hot(jnp.arange(256), 512)
        return -(labels * jax.nn.log_softmax(logits)).sum(-1).mean()

    assert not complaints(loss, normal(256, 512))


def test_sums_by_one_hot_round_like_the_dot():
    """The centres of clusters, where one cluster has most points."""
    rng = np.random.default_rng(0)
    x = 100 + rng.random((200_000, 16), np.float32)
    ids = np.where(rng.random(len(x)) < 0.9, 0, rng.integers(0, 256, len(x))).astype(np.int32)
    exact = np.stack([np.bincount(ids, column, 256) for column in x.T], 1)

    def sums(x, ids):
        return jax.nn.one_hot(ids, 256).T @ x

    theirs, ours = (np.abs(fn(x, ids) - exact).max() for fn in (jax.jit(sums), fused(sums)))
    assert ours <= 30 * theirs


def test_a_product_in_another_order_does_not_underflow():
    """Each factor's largest entry passes the guard. The small ones make the result."""
    a, b = np.full(512, 1e12, np.float32), np.full(512, 1e-25, np.float32)
    v = np.full((512, 8), 1e-20, np.float32)
    b[0], v[0] = 1, np.eye(8)[0]

    def logs(a, b, v):
        return jnp.log(jnp.outer(a, b) @ v)

    assert np.isfinite(jax.jit(logs)(a, b, v)).all()
    assert np.isfinite(fused(logs)(a, b, v)).all()


def test_an_unread_carry_of_a_while_loop_under_vmap():
    w = 0.1 * normal(64, 64)

    def solve(x, steps):
        def step(carry):
            x = jnp.tanh(carry[0] @ w)
            return x, carry[1] + 1, jnp.exp(jnp.sin(x @ w)).sum()

        return lax.while_loop(lambda carry: carry[1] < steps, step, (x, 0, jnp.float32(-1)))

    assert not complaints(jax.vmap(solve), normal(4, 64, 64), np.array([0, 1, 3, 5], np.int32))


def test_a_key_for_each_device_in_shard_map():
    def noise(key):
        return jax.random.normal(jax.random.fold_in(key, lax.axis_index("data")), (128, 128))

    mesh = jax.make_mesh((1,), ("data",))
    mapped = jax.shard_map(
        noise, mesh=mesh, in_specs=PartitionSpec(), out_specs=PartitionSpec("data")
    )
    assert not complaints(mapped, jax.random.key(0))


def test_contract_with_a_float8_cache_of_keys():
    """`jnp.promote_types` refuses float8, though a dot takes it."""

    def scores(queries, keys):
        numbers = ((2,), (2,)), ((0,), (0,))
        return lax.dot_general(queries, jnp.repeat(keys, 8, 0), numbers, None, jnp.float32)

    args = jnp.ones((16, 1, 64), jnp.bfloat16), jnp.ones((2, 512, 64), jnp.float8_e4m3fn)
    np.testing.assert_allclose(jaxfuse.combine_parallel(jax.jit(scores))(*args), scores(*args))


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_bytes_wrap_around_before_a_maximum(dtype, every_rewrite_wins):
    """Before JAX 0.12, XLA's kernel for 4,096 entries or more saturates them."""

    def largest(x, weights, biases):
        return jnp.stack([(x @ w + b).max(-1) for w, b in zip(weights, biases)], 1)

    shapes = (1024, 256), (12, 256, 2), (12, 2)
    x, weights, biases = ((50 * normal(*shape)).astype(int).astype(dtype) for shape in shapes)
    args = x, list(weights), list(biases)
    assert jaxfuse.explain(largest, *args).dots_after == 1
    np.testing.assert_array_equal(fused(largest)(*args), jax.jit(largest)(*args))
