"""Programs on which a rule can lose: each is left as written, or gets a form that suits it."""

import jax
import jax.numpy as jnp
import jaxfuse
import numpy as np
import pytest
from checks import assert_same, random
from dropin import COLLECTIVE
from jax import lax
from jaxfuse._graph import forms
from rewriting import rules_used

from benchmarks.suites.losses import LOSSES

LEFT = ["text_cnn_max_over_time", "audio_pooling_channels_first", "decoder_to_rgb"]


@pytest.mark.parametrize("name", LOSSES)
def test_the_values_are_kept(name):
    work = LOSSES[name]()
    fused = jaxfuse.combine_parallel(work.step)
    got, want = fused(*work.args), np.asarray(jax.jit(work.step)(*work.args))
    np.testing.assert_allclose(got, want, atol=1e-5 * np.abs(want[np.isfinite(want)]).max())
    assert bool(rules_used(fused, *work.args)) == (name not in LEFT) or name == "masked_pooling"


@pytest.mark.parametrize("sizes", [(4099, 3), (65537,), (3, 5, 2741)])
@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32"])
def test_random_bits_are_the_same_in_rows_of_another_length(sizes, dtype):
    def fn(keys):
        return jax.vmap(lambda key: jax.random.bits(key, sizes, dtype))(keys)

    fused, keys = jaxfuse.combine_parallel(fn), jax.random.split(jax.random.key(0), 2)
    assert rules_used(fused, keys) == {"threefry"}
    np.testing.assert_array_equal(fused(keys), fn(keys))


def test_many_keys_with_a_few_words_each_are_left_as_written():
    keys = jax.random.split(jax.random.key(0), 8192)
    assert not rules_used(jax.vmap(lambda key: jax.random.normal(key, (3,))), keys)


@pytest.mark.parametrize("spoilt", [0, 1, 2])
@pytest.mark.parametrize(("value", "trips"), [(np.nan, False), (np.inf, True)])
def test_a_missing_value_does_not_trip_the_guard_for_brackets(spoilt, value, trips, monkeypatch):
    def fn(a, b, v):
        return (a @ b) @ v

    args = [np.array(x) for x in random((512, 512), (512, 512), (512, 4))]
    args[spoilt][3, 3] = value
    fused = jaxfuse.combine_parallel(fn)
    assert "regroup" in rules_used(fused, *args)
    assert_same(jnp.isnan(fused(*args)), jnp.isnan(fn(*args)))

    def verdict(guard, *operands, **settings):
        made = guard.function(*operands, **settings)
        return jnp.where(guard.holds(*made, *operands, **settings), 0, jnp.ones_like(made[0]))

    monkeypatch.setattr(forms._Guarded, "__call__", verdict)
    assert jaxfuse.combine_parallel(lambda *args: fn(*args))(*args).all() == trips


def sharded(sizes, *spec):
    mesh = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Auto,))
    return jax.device_put(*random(sizes), jax.NamedSharding(mesh, jax.P(*spec)))


def test_dropout_of_a_sharded_batch_needs_no_communication():
    def fn(x, key):
        return jnp.where(jax.random.bernoulli(key, 0.5, x.shape), x, 0)

    args, fused = (sharded((1000, 300), "d"), jax.random.key(0)), jaxfuse.combine_parallel(fn)
    assert not COLLECTIVE.findall(jax.jit(fused).lower(*args).compile().as_text())
    assert "threefry" in rules_used(fused, *args)
    np.testing.assert_array_equal(fused(*args), jax.jit(fn)(*args))


def test_sharded_convolutions_are_merged_beside_a_loop():
    def fn(x, kernels, h):
        h = lax.scan(lambda y, _: (jnp.tanh(y @ h), None), h, length=4)[0]
        return [lax.conv(x, kernel, (1, 1), "SAME") for kernel in kernels], h

    args = sharded((8, 32, 32, 32), "d"), *random([(4, 32, 3, 3)] * 2, (8, 8))
    fused = jaxfuse.combine_parallel(jax.jit(fn))
    assert "shared" in rules_used(fused, *args)
    assert_same(fused(*args), fn(*args))
