"""Decorating a function again compiles nothing again, and keeps nothing alive."""

import functools
import gc
import weakref

import equinox
import jax
import jax.numpy as jnp
import jaxfuse
import pytest
from checks import assert_same, random
from counting import count_dots

X, HEADS = random((512, 256), [(256, 2)] * 12)


def predict(x, heads, scale=1):
    return jnp.stack([scale * (x @ w) for w in heads])


class Model:
    def __call__(self, x, heads):
        return predict(x, heads)


FUNCTIONS = {
    "plain": lambda: predict,
    "a jit": lambda: jax.jit(predict),
    "a jit with options": lambda: jax.jit(predict, static_argnames="scale"),
    "Equinox's jit": lambda: equinox.filter_jit(predict),
    "a partial": lambda fn=functools.partial(predict, scale=1): fn,  # noqa: B008
    "an object": lambda fn=Model(): fn,  # noqa: B008
}


@pytest.mark.parametrize("policy", ["auto", "always"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_it_compiles_once(caplog, name, policy):
    with jax.log_compiles():
        results = [
            jaxfuse.combine_parallel(FUNCTIONS[name](), policy=policy)(X, HEADS) for _ in range(3)
        ]
    assert sum("Finished XLA compilation" in line for line in caplog.messages) == 1
    assert_same(results, [predict(X, HEADS)] * 3)


@pytest.mark.parametrize("cleared", ["the jit", "its twin", "everything"])
def test_a_cleared_trace_is_not_used_again(cleared):
    scales = [1]
    jitted = jax.jit(lambda x, heads: predict(x, heads, scales[0]))
    for scales[0] in 1, 2:
        fused = jaxfuse.combine_parallel(jitted)
        assert_same([fused(X, HEADS), jitted(X, HEADS)], [predict(X, HEADS, scales[0])] * 2)
        {"the jit": jitted.clear_cache, "its twin": fused.clear_cache}.get(
            cleared, jax.clear_caches
        )()


def test_a_method_that_is_jitted_again_is_traced_again():
    class Scaled:
        def apply(self, x, heads):
            return predict(x, heads, self.scale)

    model = Scaled()
    for model.scale in 1, 2:
        fused = jaxfuse.combine_parallel(jax.jit(model.apply))
        assert_same(fused(X, HEADS), predict(X, HEADS, model.scale))


def test_an_object_whose_class_gets_another_call():
    model = type("Model", (), {})()
    for scale in 1, 2:
        type(model).__call__ = lambda _, x, heads, scale=scale: predict(x, heads, scale)
        assert_same(jaxfuse.combine_parallel(model)(X, HEADS), predict(X, HEADS, scale))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_other_options_get_another_program(name):
    fused = (jaxfuse.combine_parallel(FUNCTIONS[name](), rules=x) for x in ("shared", "sum"))
    assert [count_dots(fn, X, HEADS) for fn in fused] == [1, 12]


@pytest.mark.parametrize("jit", [lambda fn: fn, jax.jit])
def test_a_closure_lives_exactly_as_long_as_its_twin(jit):
    heads = [jnp.array(w) for w in HEADS]
    fused = jaxfuse.combine_parallel(jit((lambda own: lambda x: predict(x, own))(heads)))
    left = weakref.ref(heads[0])
    del heads
    gc.collect()
    assert_same(fused(X), predict(X, HEADS))
    del fused
    gc.collect()
    assert left() is None
