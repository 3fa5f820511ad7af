"""Each rule fires with nothing rigged: under the default settings, and when it is named alone."""

import functools

import jax
import jax.numpy as jnp
import jaxfuse
import numpy as np
import pytest
import rule_cases as cases
from checks import assert_same, random
from jax import lax
from jaxfuse._base.rules import TABLE


def heads(x, weights, biases):
    return [jax.nn.softmax(x @ w + b) for w, b in zip(weights, biases)]


def adapters(xs, weights):
    return jnp.tanh(sum(map(jnp.matmul, xs, weights)))


def cell(weight, xs, reverse=False):
    def step(h, x):
        h = jax.nn.sigmoid(x @ weight + h) * jnp.tanh(h + 1)
        return h, h

    return lax.scan(step, xs[0], xs, reverse=reverse)[1]


def decays(h, weights):
    ends = (lax.scan(lambda h, _, w=w: (jnp.tanh(h @ w), None), h, length=64)[0] for w in weights)
    return list(ends)


def edges(table, weight):
    return table[np.arange(4096) * 7 % len(table)] @ weight


def packed(fn, weights, x):
    plan = jaxfuse.prepack(fn, weights, x)
    return plan.apply, (plan.pack(weights), x)


def stacked_layers(weights, x):
    return cases.layers(x, *weights)


# The function, and its arguments' shapes.
CASES = {
    "shared": (heads, [(1024, 256), [(256, 2)] * 12, [(2,)] * 12]),
    "epilogue": (heads, [(1024, 256), [(256, 2)] * 12, [(2,)] * 12]),
    "sum": (adapters, [[(256, 4)] * 6, [(4, 512)] * 6]),
    "stack": (lambda xs, ws: list(map(jnp.matmul, xs, ws)), [[(4, 8)] * 24, [(8, 8)] * 24]),
    "hoist": (cell, [(256, 256), (64, 2, 256)]),
    "blocks": (cell, [(256, 256), (20_000, 2, 256)]),
    "recompute": (cases.gradient(cell), [(64, 64), (64, 32, 64)]),
    "loops": (decays, [(20,), [(20, 20)] * 4]),
    "unstack": (stacked_layers, [[(3, 256, 256)] * 2, (4, 256)]),
    "select": (cases.last_token, [(4, 64, 128), (128, 256), (256,)]),
    "regroup": (cases.chain, [(4, 384), (384, 384), (384, 384)]),
    "gather": (edges, [(64, 128), (128, 128)]),
    "depthwise": (cases.depthwise, [(2, 16, 16, 8), (3, 3, 1, 8)]),
    "layout": (lambda x, w: x @ w.T, [(8, 512), (512, 512)]),
    "turn": (cases.fixed_keys, [(2, 4, 128), (128, 4, 128)]),
    "swap": (cases.attention, [(2, 256, 4, 16), (16,)]),
    "tiny": (jnp.matmul, [(2**15, 3), (3, 3)]),
    "pieces": (cases.attention, [(1, 1280, 8, 8), (8,)]),
    "convolution": (
        lambda x, k: lax.fori_loop(0, 100, lambda _, x: jnp.sin(lax.conv(x, k, (1,), "SAME")), x),
        [(2, 4, 32), (4, 4, 3)],
    ),
    "unroll": (cases.channels_first, [(2, 4, 32), (4, 4, 3)]),
    "slices": (cases.layers, [(4, 1024), (2, 1024, 1024), (2, 1024, 1024)]),
    "windows": (cases.small_image, [(4, 32, 2, 2), (32, 32, 3, 3)]),
    "pooling": (cases.gradient(cases.pooled), [(4, 16, 16, 8), (8,)]),
    "threefry": (cases.dropped_out, [(64, 128)]),
    "flatten": (cases.over_two_axes, [(64, 8, 32), (8, 32, 16)]),
    "complex": (cases.complex_product, [(96, 128), (128, 96), (128, 96)]),
    "last": (cases.sampler, [(4, 16), (16, 2048)]),
    "short": (cases.distances, [(256, 3), (128, 3)]),
    "contract": (cases.similarities, [(64, 64), (64, 64)]),
    "narrow": (lambda x, w: x @ w.astype(jnp.float16).astype(x.dtype), [(1, 512), (512, 512)]),
}


@functools.cache
def case(rule):
    fn, shapes = CASES[rule]
    args = jax.tree.map(lambda x: x / 8, random(*shapes))
    if rule == "narrow":
        args[1] = args[1].astype(jnp.float16)
    return fn, args, jax.jit(fn)(*args)


@pytest.mark.parametrize("is_alone", [False, True], ids=["defaults", "alone"])
@pytest.mark.parametrize("rule", {rule.name: rule for rule in TABLE}.values(), ids=lambda r: r.name)
def test_it_happens_and_keeps_the_values(rule, is_alone):
    fn, args, expected = case(rule.name)
    options = {"rules": [rule.name, *rule.builds_on[:1]]} if is_alone else {}
    fused = jaxfuse.combine_parallel(fn, **options)
    if rule.name == "unstack":
        fused, args = packed(fused, *args)
    assert rule.name in cases.rules_used(fused, *args)
    assert_same(fused(*args), expected)


def test_a_constant_that_is_turned_alone_is_turned_before_its_loop():
    fn, args, _ = case("turn")
    text = jax.jit(jaxfuse.combine_parallel(fn, rules="turn")).lower(*args).as_text()
    assert text.index("-> tensor<4x128x128xf32>") < text.index("stablehlo.while")


@pytest.mark.parametrize(("rule", "other"), [("blocks", "hoist"), ("epilogue", "shared")])
def test_a_rule_that_only_builds_on_others_says_so(rule, other):
    with pytest.warns(UserWarning, match=f"Add .*{other}"):
        jaxfuse.combine_parallel(heads, rules=rule)
