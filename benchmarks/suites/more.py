"""Further speed workloads: more recurrent shapes, nested derivatives and pretrained models."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

from benchmarks.models import llama, minilm
from benchmarks.models.checkpoint import Tokenizer
from benchmarks.workloads import Workload, lstm, normal, training, weight

SENTENCES = (
    "The ferry to the island was cancelled because of the storm.",
    "Bad weather kept the island boat in the harbour all day.",
    "Knead the dough for ten minutes, then leave it to rise in a warm place.",
    "Bread needs to be worked well and rested before it goes into the oven.",
    "The central bank raised interest rates for the third time this year.",
    "Borrowing became more expensive again after the latest policy meeting.",
    "One large matrix product is often faster than many small ones.",
    "My neighbour's cat sleeps on the bonnet of our car whenever the engine is still warm.",
)

Layers = list[tuple[jax.Array, jax.Array]]
Field = Callable[[jax.Array], jax.Array]


def gru(train: bool, batch: int, steps: int = 128, width: int = 512) -> Workload:
    """Flax's stock GRUCell: six dots per time step."""
    model = nn.RNN(nn.GRUCell(width), time_major=True)
    xs = normal(steps, batch, width)
    step = training(model.apply) if train else model.apply
    return Workload(step, (model.init(jax.random.key(0), xs[:1]), xs))


def pinn(points: int = 1024, width: int = 64, hidden_layers: int = 4) -> Workload:
    """A physics-informed network for Poisson's equation: each jvp reuses every weight."""

    def solution(layers: Layers, x: jax.Array) -> jax.Array:
        *hidden, (last_w, last_b) = layers
        for w, b in hidden:
            x = jnp.tanh(x @ w + b)
        return (x @ last_w + last_b)[:, 0]

    def derivative(field: Field, axis: int) -> Field:
        return lambda x: jax.jvp(field, (x,), (jnp.zeros_like(x).at[:, axis].set(1),))[1]

    def residual(layers: Layers, x: jax.Array) -> jax.Array:
        u = partial(solution, layers)
        laplacian = sum(derivative(derivative(u, axis), axis)(x) for axis in range(2))
        return laplacian + jnp.sin(jnp.pi * x[:, 0]) * jnp.sin(jnp.pi * x[:, 1])

    sizes = [2, *[width] * hidden_layers, 1]
    layers = [(weight(m, n), normal(n, scale=0.1)) for m, n in pairwise(sizes)]
    return Workload(training(residual), (layers, normal(points, 2)))


def text_tokens(tokenizer: Tokenizer, batch: int, length: int) -> jax.Array:
    """Tokens of real text, repeated to fill the shape."""
    ids = tokenizer.encode(" ".join(SENTENCES)).ids
    return jnp.asarray(np.resize(ids, (batch, length)), jnp.int32)


def smollm_decode(batch: int, cache_length: int = 64) -> Workload:
    """One new token per sequence, halfway through the cache."""
    config, params, tokenizer = llama.load()
    # The cache's contents do not change the work, so noise stands in for a slow prefill.
    empty = llama.empty_cache(config, batch, cache_length)
    cache = jax.tree.map(lambda zeros: normal(*zeros.shape), empty)
    args = (params, text_tokens(tokenizer, batch, 1), cache, jnp.int32(cache_length // 2))
    return Workload(partial(llama.extend, config), args)


def smollm_prompt(length: int = 256) -> Workload:
    """Filling the cache from a prompt."""
    config, params, tokenizer = llama.load()
    cache = llama.empty_cache(config, 1, length)
    args = (params, text_tokens(tokenizer, 1, length), cache, jnp.int32(0))
    return Workload(partial(llama.extend, config), args)


def smollm_finetune(length: int = 64) -> Workload:
    """One SGD step on all of the model's parameters."""
    config, params, tokenizer = llama.load()
    tokens = text_tokens(tokenizer, 1, length)
    return Workload(partial(llama.finetune_step, config), (params, tokens))


def minilm_embed() -> Workload:
    """Embedding a small batch of sentences."""
    config, params, tokenizer = minilm.load()
    ids, mask = minilm.tokenize(tokenizer, SENTENCES)
    return Workload(partial(minilm.embed, config), (params, ids, mask))


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "gru_infer_b1": partial(gru, False, 1),
    "gru_train_b8": partial(gru, True, 8, steps=64),
    "lstm_infer_b64": partial(lstm, False, 64, steps=32),
    "lstm_train_b64": partial(lstm, True, 64, steps=32),
    "pinn_train": pinn,
    **{f"smollm_decode_b{batch}": partial(smollm_decode, batch) for batch in (1, 4, 16)},
    "smollm_prompt": smollm_prompt,
    "smollm_finetune": smollm_finetune,
    "minilm_embed": minilm_embed,
}
