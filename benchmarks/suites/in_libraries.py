"""Contractions that libraries spell out, on which "contract" should fire."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn

from benchmarks.suites.field import KEY, cross_entropy, labels
from benchmarks.suites.libraries import random_like
from benchmarks.workloads import Workload, normal


def mistral_long_cache() -> Workload:
    """One step of decoding, with 2,048 places in the cache."""
    from transformers import FlaxMistralForCausalLM, MistralConfig

    sizes = {"max_position_embeddings": 2048, "sliding_window": 2048}
    model = FlaxMistralForCausalLM(
        MistralConfig(16_000, 512, 1536, 4, 8, 2, **sizes), _do_init=False
    )

    def step(params, cache, token):
        given = {"params": params, "past_key_values": cache, "position_ids": 0 * token}
        return model(token, jnp.ones((4, 2048), "int32"), **given).logits

    cache = jax.jit(model.init_cache, static_argnums=(0, 1))(4, 2048)
    return Workload(step, (random_like(model.params_shape_tree), cache, labels(4, 1, below=9000)))


def grouped_attention() -> Workload:
    """JAX itself does not repeat the keys."""
    args = normal(4, 1, 32, 64), normal(4, 2048, 4, 64), normal(4, 2048, 4, 64)
    return Workload(jax.nn.dot_product_attention, args)


def optax_clipping_train() -> Workload:
    model = nn.Sequential([nn.Dense(256), nn.relu, nn.Dense(256), nn.relu, nn.Dense(10)])

    def step(params, x, y):
        each = jax.grad(lambda p, x, y: cross_entropy(model.apply(p, x), y))
        grads = jax.tree.leaves(jax.vmap(each, (None, 0, 0))(params, x, y))
        return optax.per_example_global_norm_clip(grads, 1.0)[0]

    x = normal(64, 784)
    return Workload(step, (jax.jit(model.init)(KEY, x), x, labels(64, below=10)))


def tinygp_variance() -> Workload:
    """The diagonal of the predictive covariance."""
    from tinygp import GaussianProcess, kernels

    def variance(x, y, new):
        process = GaussianProcess(kernels.ExpSquared(), x, diag=0.5)
        return process.predict(y, new, return_var=True)[1]

    return Workload(variance, (normal(500, 4), normal(500), normal(2000, 4)))


IN_LIBRARIES: dict[str, Callable[[], Workload]] = {
    fn.__name__: fn
    for fn in (mistral_long_cache, grouped_attention, optax_clipping_train, tinygp_variance)
}
