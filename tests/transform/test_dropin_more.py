"""Ways of calling and transforming that the acceptance cases leave out."""

import dataclasses
import functools
import gc
import pickle
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import jaxfuse
import models
import numpy as np
import pytest
from counting import count_dots, count_lowered, dots_in
from dropin import assert_same, check, fuse, gated, gated_args, qkv, qkv_args, total
from flax.core import FrozenDict
from jax import lax
from jax.experimental import checkify, jet
from jax.extend.core import Primitive
from jax.interpreters import mlir
from optional_nnx import nnx


@jaxfuse.combine_parallel
def at_module_level(x, gate, up):
    return gated(x, gate, up)


def test_a_program_with_no_merge_lowers_to_the_same_text():
    fn, args = models.training(models.llama_block("float32"))
    fused = jaxfuse.combine_parallel(fn, policy=lambda group: False)
    after, before = (jax.jit(f).lower(*args).as_text() for f in (fused, fn))
    assert after == before


def test_the_trace_shows_the_program_as_written():
    assert str(fuse(jax.jit(qkv)).trace(*qkv_args()).jaxpr).count("dot_general") == 3


@pytest.mark.parametrize("wrap", [fuse, lambda f: fuse(jax.jit(f)), lambda f: jax.jit(fuse(f))])
def test_a_dropped_function_frees_what_its_rules_and_inner_jits_hold(wrap):
    def run(x, gate, up):
        inner = jax.custom_vjp(jax.jit(lambda x: gated(x, gate, up)))
        inner.defvjp(lambda x: (x, None), lambda _, g: (g @ gate,))
        wrap(lambda x: inner(x) + 1)(x)
        return weakref.ref(gate)

    alive = run(*gated_args())
    gc.collect(), gc.collect()
    assert alive() is None


def test_a_jit_that_was_cleared_is_traced_again_when_it_is_decorated_again():
    scales, x = [1], jnp.eye(2)
    jitted = jax.jit(lambda x: scales[0] * x @ x)
    for scales[0] in 1, 2:
        jitted.clear_cache()
        assert fuse(jitted)(x)[0, 0] == scales[0]


def test_an_output_that_the_caller_drops_is_not_computed():
    assert (
        "x5xf32" not in jax.jit(lambda *args: fuse(qkv)(*args)[::2][0]).lower(*qkv_args()).as_text()
    )


def test_an_unknown_primitive_passes_through():
    double = Primitive("double")
    double.def_abstract_eval(lambda x: x)
    mlir.register_lowering(double, mlir.lower_fun(lambda x: 2 * x, multiple_results=False))

    def fn(x, gate, up):
        return double.bind(x @ gate) * double.bind(x @ up)

    assert_same(fuse(fn)(*gated_args()), jax.jit(fn)(*gated_args()))
    assert count_dots(fuse(fn), *gated_args()) == 1


def test_a_changed_attribute_is_seen_and_a_counter_counts():
    class Block:
        def __init__(self, gate, up):
            self.weights, self.traces = {"gate": gate, "up": up}, 0

        @fuse
        def __call__(self, x):
            self.traces += 1
            return gated(x, **self.weights)

    x, gate, up = gated_args()
    block = Block(gate, up)
    assert_same([block(x), block(x)], [gated(x, gate, up)] * 2)
    assert block.traces == 2
    block.weights["up"] = -up
    assert_same(block(x), gated(x, gate, -up))


def test_an_unhashable_config_is_static_too():
    @dataclasses.dataclass
    class Config:
        scale: float

    fused, config = fuse(lambda config, *args: config.scale * gated(*args)), Config(1.0)
    for config.scale in 1.0, 2.0:
        assert_same(fused(config, *gated_args()), config.scale * gated(*gated_args()))


def test_a_decorated_nnx_module_keeps_its_state():
    class Counted(nnx.Module):
        def __init__(self, gate, up):
            self.gate, self.up, self.calls = (
                nnx.Param(gate),
                nnx.Param(up),
                nnx.Variable(jnp.zeros(())),
            )

        def __call__(self, x):
            self.calls[...] += 1
            return gated(x, self.gate[...], self.up[...])

    x, *weights = gated_args()
    model = Counted(*weights)
    for fused in fuse(model), fuse(model.__call__):
        assert_same(fused(x), gated(x, *weights))
        assert jaxfuse.explain(fused, x).dots_after == 1
    assert model.calls[...] == 2


def test_a_partial_of_a_jitted_function_still_donates():
    x, gate, up = gated_args()
    x = x + 0
    fuse(functools.partial(jax.jit(gated, donate_argnums=0), up=up))(x, gate)
    assert x.is_deleted()


@pytest.mark.parametrize("jit", [lambda fn: nnx.jit(fn), eqx.filter_jit], ids=["nnx", "equinox"])
def test_library_jits_keep_lower(jit):
    text = fuse(jit(qkv)).lower(*qkv_args()).as_text()
    assert text.count("stablehlo.dot_general") == 1


def test_compiler_options_reach_the_compiler():
    with pytest.raises(Exception, match="no_such_option"):
        fuse(jax.jit(qkv, compiler_options={"no_such_option": 1}))(*qkv_args())


def test_a_decorated_function_pickles_by_name():
    assert pickle.loads(pickle.dumps(at_module_level)) is at_module_level


def test_a_tracing_error_still_names_the_argument():
    with pytest.raises(jax.errors.TracerBoolConversionError, match="argument rate"):
        fuse(lambda x, rate: x if rate > 0 else -x)(jnp.ones(2), jnp.ones(()))


def test_an_inner_function_keeps_its_own_options():
    left_alone = jaxfuse.combine_parallel(gated, rules=())
    assert count_dots(fuse(lambda x, a, b: gated(left_alone(x, a, b), a, b)), *gated_args()) == 3


def test_checkify_sees_a_nan_inside_and_keeps_custom_derivatives():
    def fn(x, gate, up):
        return jnp.log(jax.nn.relu(x @ gate) - 9) * lax.stop_gradient(x @ up)

    error, _ = checkify.checkify(fuse(fn), checkify.float_checks)(*gated_args())
    assert "log" in error.get()

    def through(fn):
        return jax.grad(lambda *args: total(checkify.checkify(fn)(*args)[1]), (1, 2))

    def frozen(x, gate, up):
        return (x @ gate) * lax.stop_gradient(x @ up)

    assert_same(through(fuse(frozen))(*gated_args()), through(frozen)(*gated_args()))
    assert count_dots(checkify.checkify(fuse(frozen)), *gated_args()) == 1


def test_an_interpreter_that_does_not_know_us_gets_the_program_as_written():
    args = gated_args()
    series = [[a, a] for a in args]
    assert_same(jet.jet(fuse(gated), args, series), jet.jet(gated, args, series))


def test_a_checkpoint_policy_around_it_sees_the_dots():
    def step(fn):
        return jax.grad(
            lambda *args: total(
                jax.checkpoint(fn, policy=jax.checkpoint_policies.dots_saveable)(*args)
            ),
            (1, 2),
        )

    assert_same(step(fuse(gated))(*gated_args()), step(gated)(*gated_args()))
    assert count_dots(step(fuse(gated)), *gated_args()) == 2


def test_gradients_pass_through_refs():
    def fn(x, gate, up):
        ref = jax.new_ref(x)
        ref[...] += gated(x, gate, up)
        return total(ref[...])

    assert_same(jax.grad(fuse(fn), 1)(*gated_args()), jax.grad(fn, 1)(*gated_args()))


def test_a_counter_in_the_callers_ref_survives_grad():
    counter = jax.new_ref(jnp.zeros(()))

    def fn(*args):
        counter[...] += 1
        return total(gated(*args))

    assert_same(jax.grad(fuse(fn), 1)(*gated_args()), jax.grad(fn, 1)(*gated_args()))
    assert counter[...] == 2
    assert count_dots(jax.grad(fuse(fn), (1, 2)), *gated_args()) == 2


def test_a_nested_jit_may_close_over_a_key():
    key = jax.random.key(0)
    noise = jax.jit(lambda: jax.random.normal(key, (6,)))
    check(lambda x, gate, up: gated(x + noise(), gate, up), *gated_args(), dots=1)


def test_a_static_argument_arrives_as_it_was_given():
    seen = []
    config = FrozenDict(z=2.0, a=3.0)
    fused = fuse(lambda config, rows, x, *ws: seen.append(config) or gated(x[:rows], *ws))
    assert fused(config, np.int64(2), *gated_args()).shape == (2, 6)
    assert seen[0] is config
    assert jaxfuse.explain(fused, config, np.int64(2), *gated_args()).dots_after == 1


@pytest.mark.parametrize(
    ("dtype", "casts", "dots"),
    [("float32", ["float16", "float32"], 2), ("float16", ["bfloat16"], 1)],
    ids=["rounded on the way", "cast to a wider range"],
)
def test_a_sum_keeps_what_its_casts_do(dtype, casts, dots):
    def fn(x, y):
        return sum(functools.reduce(lax.convert_element_type, casts, v @ v) for v in (x, y))

    args = [jnp.full((1, 1), value, dtype) for value in (200.25, 201.25)]
    fused = jaxfuse.combine_parallel(fn, policy="always", rules="sum")
    assert_same(fused(*args), jax.jit(fn)(*args))
    assert count_dots(fused, *args) == dots


def test_a_print_in_a_differentiated_function_prints_once(capsys):
    def fn(*args):
        jax.debug.print("forward")
        return total(gated(*args))

    jax.jit(jax.grad(fuse(fn)))(*gated_args())
    jax.effects_barrier()
    assert capsys.readouterr().out == "forward\n"


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("name", ["lstm", "multi_task", "inception", "lora"])
def test_every_rule_lowers_for_accelerators(platform, name):
    fn, args = models.training(getattr(models, name)("float32"))
    fused = jaxfuse.combine_parallel(
        fn, policy="always", platform="tpu" if platform == "tpu" else "gpu"
    )
    after, before = (
        jax.jit(f).trace(*args).lower(lowering_platforms=(platform,)) for f in (fused, fn)
    )
    assert dots_in(count_lowered(after)) < dots_in(count_lowered(before))
    assert jax.export.export(jax.jit(fused), platforms=[platform])(*args).platforms == (platform,)


@pytest.mark.parametrize("deep", [True, False], ids=["deep", "wide"])
def test_thousands_of_dots_need_no_recursion(deep):
    def fn(x, weights):
        if not deep:
            return sum(jnp.tanh(x @ w) @ w for w in weights)
        for gate, up in zip(weights[::2], weights[1::2]):
            x = gated(x, gate, up)
        return x

    square = jax.ShapeDtypeStruct((4, 4), jnp.float32)
    fused = jaxfuse.combine_parallel(fn, policy="always", without=["small"])
    report = jaxfuse.explain(fused, square, [square] * 3000)
    assert report.dots_after == (1500 if deep else 2)


def test_an_export_for_several_platforms_decides_for_each():
    x, w = (jnp.ones(shape) for shape in [(4, 512), (4096, 512)])
    fused = jax.jit(jaxfuse.combine_parallel(lambda x, w: x @ w.T))
    exported = jax.export.export(fused, platforms=["cpu", "cuda", "tpu"])(x, w)
    assert_same(exported.call(x, w), x @ w.T)
    for platform in "cpu", "cuda", "tpu":
        alone = fused.trace(x, w).lower(lowering_platforms=(platform,)).as_text()
        assert ("optimization_barrier" in alone) == (platform == "cpu")
    text = exported.mlir_module()
    assert text.count("stablehlo.optimization_barrier") == 1 < text.count("stablehlo.dot_general")
