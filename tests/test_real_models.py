"""Pretrained models, downloaded from the Hugging Face Hub, give the same answers."""

import functools

import jax
import jax.numpy as jnp
import jaxfuse
import numpy as np
import pytest
from counting import count_dots

from benchmarks.models import llama, minilm

pytestmark = [pytest.mark.downloads, pytest.mark.xdist_group("real models")]


@pytest.fixture(scope="module")
def smollm():
    return llama.load()


def test_smollm_has_fewer_dots(smollm):
    config, params, _ = smollm
    forward, tokens = functools.partial(llama.forward, config), jnp.zeros((1, 8), int)
    assert count_dots(forward, params, tokens) == 271
    assert count_dots(jaxfuse.combine_parallel(forward, policy="always"), params, tokens) <= 181


def test_smollm_generates_the_same_tokens_merged_and_packed(smollm):
    config, params, tokenizer = smollm
    extend, cache = functools.partial(llama.extend, config), llama.empty_cache(config, 1, 64)
    prompt = llama.chat_prompt(tokenizer, "What is the capital of France?")
    plan = jaxfuse.prepack(extend, params, jnp.zeros((1, 1), int), cache, jnp.int32(0))
    packed = plan.pack(params)
    assert len(packed) == len(jax.tree.leaves(params)) - 3 * config.layers
    merged = jaxfuse.combine_parallel(extend, policy="always")
    versions = (extend, params), (merged, params), (plan.apply, packed)
    want, *others = (
        llama.generate(jax.jit(step), weights, cache, prompt, 12) for step, weights in versions
    )
    assert "Paris" in tokenizer.decode(np.asarray(want[0]).tolist())
    for tokens in others:
        np.testing.assert_array_equal(tokens, want)


def test_smollm_fine_tunes_with_the_same_loss(smollm):
    config, params, tokenizer = smollm
    step = functools.partial(llama.finetune_step, config)
    tokens = jnp.array([llama.chat_prompt(tokenizer, "Name a colour.")])
    fused = jaxfuse.combine_parallel(step, policy="always", rules=("shared", "sum"))
    (loss, new), (want_loss, want) = jax.jit(fused)(params, tokens), jax.jit(step)(params, tokens)
    np.testing.assert_allclose(loss, want_loss, rtol=1e-4)
    jax.tree.map(
        functools.partial(np.testing.assert_allclose, atol=1e-5),
        new["layers"][0],
        want["layers"][0],
    )
    report = jaxfuse.explain(fused, params, tokens)
    assert report.dots_after <= report.dots_before - 9 * config.layers


def test_minilm_gives_the_same_embeddings_packed():
    config, params, tokenizer = minilm.load()
    embed = functools.partial(minilm.embed, config)
    inputs = minilm.tokenize(tokenizer, ["The boat stayed in the harbour.", "Knead the dough."])
    plan = jaxfuse.prepack(embed, params, *inputs)
    packed = plan.pack(params)
    np.testing.assert_allclose(
        plan.apply(packed, *inputs), jax.jit(embed)(params, *inputs), atol=1e-5
    )
    assert (
        count_dots(plan.apply, packed, *inputs)
        == count_dots(embed, params, *inputs) - 2 * config.layers
    )
