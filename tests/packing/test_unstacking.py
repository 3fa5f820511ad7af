"""`prepack` stores scanned layers apart, and `apply` reads each where it lies."""

import jax
import jax.numpy as jnp
import jaxfuse
import numpy as np
import programs
import pytest
import rigged
import safetensors.flax
from checks import assert_same, random
from counting import count_ops
from hypothesis import given
from hypothesis import strategies as st
from jax import lax
from jaxfuse._base.options import RULES
from jaxfuse._packing import choose
from properties import assert_close, quick, result
from test_packing import bits, gated, gated_params, held

LAYERS, WIDTH = 3, 256


def layers(params, x, **options):
    return lax.scan(lambda x, p: (jnp.tanh(gated(p, x) / WIDTH), None), x, params, **options)[0]


def with_cache(params, x):
    def layer(x, own):
        p, cache = own
        return jnp.tanh(gated(p, x) / WIDTH) + cache[0], cache.at[1].set(x)

    return lax.scan(layer, x, (params, jnp.arange(LAYERS * 2.0 * x.size).reshape(-1, 2, *x.shape)))


def decoding(params, x):
    return lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, layers(params, s[1])), (0, x))[1]


def packing(fn, **options):
    params = gated_params(WIDTH, 2 * WIDTH, lead=(LAYERS,), **options)
    (x,) = random((4, WIDTH), **options)
    plan = jaxfuse.prepack(fn, params, x)
    return plan, params, plan.pack(params), x


@pytest.mark.parametrize(
    ("fn", "loops"),
    [(layers, 0), (lambda p, x: layers(p, x, reverse=True), 0), (with_cache, 0), (decoding, 1)],
)
def test_each_layer_is_an_array_and_the_scan_is_gone(fn, loops):
    plan, params, packed, x = packing(fn)
    assert {array.ndim for array in packed.values()} == {2} and held(packed) == held(params)
    assert_same(plan.apply(packed, x), jax.jit(fn)(params, x))
    lowered = jax.jit(plan.apply).lower(packed, x)
    assert count_ops(plan.apply, packed, x)["while"] == loops
    assert lowered.compile().memory_analysis().temp_size_in_bytes < held(params) / LAYERS / 3


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_it_comes_back_bit_for_bit_from_files(tmp_path, dtype):
    plan, params, packed, _ = packing(layers, dtype=dtype)
    plan.save(tmp_path / "plan.json")
    safetensors.flax.save_file(packed, tmp_path / "weights")
    loaded = jaxfuse.load_plan(tmp_path / "plan.json", layers)
    assert len(packed) > len(params)
    assert bits(loaded.unpack(safetensors.flax.load_file(tmp_path / "weights"))) == bits(params)
    assert bits(loaded.pack(jax.tree.map(np.asarray, params))) == bits(packed)


def test_gradients_and_vmap_go_through_it():
    plan, params, packed, x = packing(layers)
    grads = jax.grad(lambda p: plan.apply(p, x).sum())(packed)
    assert_same(plan.unpack(grads), jax.grad(lambda p: layers(p, x).sum())(params))
    assert_same(jax.vmap(plan.apply, (None, 0))(packed, x[:, None])[:, 0], layers(params, x))


def test_narrow_layers_that_are_stored_apart_are_widened_one_at_a_time():
    def fn(stacked, x):
        return lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, stacked)[0]

    stacked, x = (y.astype(jnp.float16) / 32 for y in random((16, 768, 768), (4, 768)))
    plan = jaxfuse.prepack(fn, stacked, x)
    packed = plan.pack(stacked)
    made = {group.rule for group in jaxfuse.explain(plan.apply, packed, x).groups if group.merged}
    assert made == {"unstack", "narrow"}
    np.testing.assert_allclose(plan.apply(packed, x), fn(stacked, x), atol=1e-3)


def test_a_missing_layer_is_named():
    plan, _, packed, x = packing(layers)
    del packed[last := list(packed)[-1]]
    with pytest.raises(ValueError, match=last.split("@")[0].replace("+", ".")):
        plan.apply(packed, x)


def test_layers_stay_stacked_where_the_scan_cannot_be_unrolled():
    def printing(params, x):
        return lax.scan(lambda x, p: (gated(p, x), jax.debug.print("layer")), x, params)[0]

    assert {array.ndim for array in packing(printing)[2].values()} == {3}


@quick
@given(programs.steps(0), st.booleans())
def test_random_layers(program, reverse):
    def fn(banks, x):
        def layer(x, bank):
            y = x @ bank[4, 4][0] + programs.total(programs.run(program, x, bank))
            return jnp.tanh(y), y

        return lax.scan(layer, x, banks, reverse=reverse)

    with jax.enable_x64(True), rigged.every_rewrite_wins(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(choose, "LEAST_UNSTACKED", 1)
        x, bank = programs.arguments()
        banks = jax.tree.map(lambda w: np.stack([w, -w]), bank)
        # Rigged, "stack" would stack the layers again.
        plan = jaxfuse.prepack(jaxfuse.combine_parallel(fn, rules={*RULES} - {"stack"}), banks, x)
        assert any("unstacked" in weight.action for weight in jaxfuse.explain(plan).weights)
        assert_close(result(plan.apply, plan.pack(banks), x), result(fn, banks, x))
