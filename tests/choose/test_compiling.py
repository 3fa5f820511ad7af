"""Compiling is a cost. Its budget goes to the rewrites that save most, in the forms that fit."""

from collections import Counter

import jax
import jax.numpy as jnp
import jaxfuse
import numpy as np
import pytest
from checks import assert_same, random
from jax import lax
from jaxfuse._choose import compiling
from jaxfuse._choose.offer import Offer
from neighbours.examples import EXAMPLES
from neighbours.inputs import filled
from neighbours.variations import TRANSFORMATIONS, Program


def shapes(*sizes):
    return jax.ShapeDtypeStruct(sizes, jnp.float32)


def depthwise(x, kernel):
    order = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, order, x.shape[3])


def layers(x, kernels):
    for kernel in kernels:
        x = jnp.tanh(depthwise(x, kernel / 7))
    return x


def lowered(fn, *args, **options):
    return jax.jit(jaxfuse.combine_parallel(fn, **options)).lower(*args).as_text()


def outcomes(fn, *args, **options):
    groups = jaxfuse.explain(jaxfuse.combine_parallel(fn, **options), *args).groups
    return Counter((group.rule, group.merged) for group in groups)


def test_a_few_layers_are_written_out_and_many_become_loops():
    x, kernel = random((2, 9, 9, 16), (7, 7, 1, 16))
    assert "while" not in lowered(layers, x, [kernel] * 2)
    many = lowered(layers, x, [kernel] * 100)
    assert "convolution" not in many and many.count("stablehlo.while") > 80
    assert_same(jaxfuse.combine_parallel(layers)(x, [kernel] * 100), layers(x, [kernel] * 100))


def test_the_budget_goes_to_what_saves_most_though_that_comes_last():
    def fn(small, large, kernels):
        return layers(small, kernels), layers(large, kernels[:5])

    args = shapes(1, 7, 7, 8), shapes(8, 64, 64, 8), [shapes(7, 7, 1, 8)] * 600
    groups = jaxfuse.explain(fn, *args).groups
    assert [g.merged for g in groups if g.members[0].result[0] == 8] == [True] * 5
    left = [group for group in groups if not group.merged]
    assert len(left) > 100 and "take to compile" in left[0].reason


def heads_gradient(heads, x):
    return jax.grad(lambda heads: sum(jnp.tanh(x @ w + b).sum() for w, b in heads))(heads)


@pytest.mark.parametrize(("count", "is_merged"), [(20, True), (500, False)])
def test_each_piece_of_a_split_is_a_kernel_to_compile(count, is_merged):
    args = [(shapes(64, 2), shapes(2))] * count, shapes(256, 64)
    assert bool(outcomes(heads_gradient, *args)["shared", True]) == is_merged
    assert outcomes(heads_gradient, *args, policy="always")["shared", True]


def test_a_split_that_is_joined_again_costs_nothing():
    def fn(x, heads):
        return jnp.stack([x @ w for w in heads], 1)

    assert jaxfuse.explain(fn, shapes(256, 64), [shapes(64, 2)] * 500).dots_after == 1


@pytest.mark.parametrize("name", ["separable", "small_image", "upsampling", "many_convolutions"])
def test_a_form_that_states_its_size_is_about_that_large(name, monkeypatch):
    ratios, carry_out = [], Offer.carry_out

    def noting(offer):
        if offer.match.stated and offer.match.stated.operations:
            ratios.append(compiling.size_of(offer.added).repeated / offer.match.stated.operations)
        carry_out(offer)

    monkeypatch.setattr(Offer, "carry_out", noting)
    fn, inputs = TRANSFORMATIONS["grad"](Program(*EXAMPLES[name].at(EXAMPLES[name].real)))
    jaxfuse.explain(fn, *filled(inputs))
    assert ratios and np.max(ratios) < 2.5 and np.min(ratios) > 0.2
