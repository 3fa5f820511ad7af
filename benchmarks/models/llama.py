"""The Llama decoder with a tied output head, as SmolLM2 uses it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from benchmarks.models.checkpoint import Tokenizer, read_checkpoint

DEFAULT = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM_MESSAGE = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"

Params = dict[str, Any]
LayerCache = tuple[jax.Array, jax.Array]  # keys and values: [batch, kv_heads, length, head_width]
Cache = list[LayerCache]
Step = Callable[[Any, jax.Array, Cache, jax.Array], tuple[jax.Array, Cache]]


@dataclass(frozen=True)
class Config:
    vocab: int
    width: int
    hidden: int
    layers: int
    heads: int
    kv_heads: int
    rope_theta: float = 100_000.0
    norm_epsilon: float = 1e-5

    @property
    def head_width(self) -> int:
        return self.width // self.heads


def load(
    source: str | Path = DEFAULT, dtype: DTypeLike = jnp.float32
) -> tuple[Config, Params, Tokenizer]:
    """Loads a pretrained model from a hub name or a local folder."""
    checkpoint = read_checkpoint(source, dtype)
    checkpoint.require(
        model_type="llama", hidden_act="silu", tie_word_embeddings=True, rope_scaling=None
    )
    settings = checkpoint.settings
    config = Config(
        vocab=settings["vocab_size"],
        width=settings["hidden_size"],
        hidden=settings["intermediate_size"],
        layers=settings["num_hidden_layers"],
        heads=settings["num_attention_heads"],
        kv_heads=settings["num_key_value_heads"],
        rope_theta=float(settings["rope_theta"]),
        norm_epsilon=settings["rms_norm_eps"],
    )

    def layer(prefix: str) -> Params:
        return {
            "attention_norm": checkpoint.array(f"{prefix}.input_layernorm.weight"),
            "q": checkpoint.projection(f"{prefix}.self_attn.q_proj.weight"),
            "k": checkpoint.projection(f"{prefix}.self_attn.k_proj.weight"),
            "v": checkpoint.projection(f"{prefix}.self_attn.v_proj.weight"),
            "out": checkpoint.projection(f"{prefix}.self_attn.o_proj.weight"),
            "mlp_norm": checkpoint.array(f"{prefix}.post_attention_layernorm.weight"),
            "gate": checkpoint.projection(f"{prefix}.mlp.gate_proj.weight"),
            "up": checkpoint.projection(f"{prefix}.mlp.up_proj.weight"),
            "down": checkpoint.projection(f"{prefix}.mlp.down_proj.weight"),
        }

    params = {
        "embedding": checkpoint.array("model.embed_tokens.weight"),
        "layers": [layer(f"model.layers.{index}") for index in range(config.layers)],
        "final_norm": checkpoint.array("model.norm.weight"),
    }
    return config, params, checkpoint.tokenizer


class Quantised(NamedTuple):
    """A projection in int8, with a scale for each output."""

    values: jax.Array
    scales: jax.Array


def project(x: jax.Array, w: jax.Array | Quantised) -> jax.Array:
    return x @ (w.values.astype(x.dtype) * w.scales if isinstance(w, Quantised) else w)


def quantised(params: Params) -> Params:
    """The layers' projections in int8. The embedding keeps its type."""

    def in_int8(w: jax.Array) -> jax.Array | Quantised:
        scales = jnp.abs(w).max(0) / 127
        return Quantised(jnp.round(w / scales).astype(jnp.int8), scales) if w.ndim == 2 else w

    return params | {"layers": jax.tree.map(in_int8, params["layers"])}


def random_params(config: Config, seed: int = 0) -> Params:
    """Untrained float32 parameters in the layout of `load`, for tests without a download."""
    rng = np.random.default_rng(seed)
    width, kv_width = config.width, config.kv_heads * config.head_width

    def normal(*shape: int, mean: float = 0.0, scale: float) -> jax.Array:
        return jnp.asarray(rng.normal(mean, scale, shape), jnp.float32)

    def projection(inputs: int, outputs: int) -> jax.Array:
        return normal(inputs, outputs, scale=inputs**-0.5)

    def gain() -> jax.Array:  # not all ones, so that a test notices two of them being swapped
        return normal(width, mean=1.0, scale=0.1)

    def layer() -> Params:
        return {
            "attention_norm": gain(),
            "q": projection(width, width),
            "k": projection(width, kv_width),
            "v": projection(width, kv_width),
            "out": projection(width, width),
            "mlp_norm": gain(),
            "gate": projection(width, config.hidden),
            "up": projection(width, config.hidden),
            "down": projection(config.hidden, width),
        }

    return {
        "embedding": normal(config.vocab, width, scale=width**-0.5),
        "layers": [layer() for _ in range(config.layers)],
        "final_norm": gain(),
    }


def rms_norm(config: Config, gain: jax.Array, x: jax.Array) -> jax.Array:
    precise = x.astype(jnp.float32)  # the squares overflow in float16
    mean_square = jnp.mean(precise * precise, -1, keepdims=True)
    return gain * (precise * lax.rsqrt(mean_square + config.norm_epsilon)).astype(x.dtype)


def rotary(config: Config, x: jax.Array, positions: jax.Array) -> jax.Array:
    """Turns feature i with feature i + head_width / 2, the pairing the checkpoints assume."""
    half = config.head_width // 2
    frequencies = config.rope_theta ** (-jnp.arange(half, dtype=jnp.float32) / half)
    angles = positions[:, None] * frequencies
    cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
    first, second = jnp.split(x, 2, -1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


def attention(
    config: Config, layer: Params, x: jax.Array, cache: LayerCache | None, position: ArrayLike
) -> tuple[jax.Array, LayerCache]:
    """Causal grouped-query attention for tokens that start at `position`."""
    batch, length, _ = x.shape
    positions = position + jnp.arange(length)

    def split_heads(features: jax.Array) -> jax.Array:
        return features.reshape(batch, length, -1, config.head_width).swapaxes(1, 2)

    queries = rotary(config, split_heads(project(x, layer["q"])), positions)
    keys = rotary(config, split_heads(project(x, layer["k"])), positions)
    values = split_heads(project(x, layer["v"]))
    if cache is not None:
        keys, values = (
            lax.dynamic_update_slice_in_dim(cached, new.astype(cached.dtype), position, axis=2)
            for cached, new in zip(cache, (keys, values))
        )

    grouped = queries.reshape(batch, config.kv_heads, -1, length, config.head_width)
    scores = jnp.einsum("bghtd,bgsd->bghts", grouped, keys) * config.head_width**-0.5
    # The causal mask also hides the part of the cache that has not been written yet.
    visible = jnp.arange(keys.shape[2]) <= positions[:, None]
    weights = jax.nn.softmax(jnp.where(visible, scores, -jnp.inf))
    mixed = jnp.einsum("bghts,bgsd->btghd", weights, values).astype(x.dtype)
    return project(mixed.reshape(x.shape), layer["out"]), (keys, values)


def mlp(layer: Params, x: jax.Array) -> jax.Array:
    return project(jax.nn.silu(project(x, layer["gate"])) * project(x, layer["up"]), layer["down"])


def block(
    config: Config, layer: Params, x: jax.Array, cache: LayerCache | None, position: ArrayLike
) -> tuple[jax.Array, LayerCache]:
    normed = rms_norm(config, layer["attention_norm"], x)
    attended, cache = attention(config, layer, normed, cache, position)
    x = x + attended
    return x + mlp(layer, rms_norm(config, layer["mlp_norm"], x)), cache


def output_head(config: Config, params: Params, x: jax.Array) -> jax.Array:
    return rms_norm(config, params["final_norm"], x) @ params["embedding"].T


def forward(config: Config, params: Params, tokens: jax.Array) -> jax.Array:
    """Logits [batch, length, vocab] for tokens [batch, length]."""
    x = params["embedding"][tokens]
    for layer in params["layers"]:
        x, _ = block(config, layer, x, cache=None, position=0)
    return output_head(config, params, x)


def empty_cache(config: Config, batch: int, length: int, dtype: DTypeLike = jnp.float32) -> Cache:
    shape = (batch, config.kv_heads, length, config.head_width)
    # Separate buffers, so that a caller can donate them.
    return [(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)) for _ in range(config.layers)]


def extend(
    config: Config, params: Params, tokens: jax.Array, cache: Cache, position: ArrayLike
) -> tuple[jax.Array, Cache]:
    """Writes tokens [batch, length] into the cache from `position` on; they must fit.

    Returns the last token's logits [batch, vocab] and the new cache.
    """
    x = params["embedding"][tokens]
    new_cache = []
    for layer, layer_cache in zip(params["layers"], cache, strict=True):
        x, layer_cache = block(config, layer, x, layer_cache, position)
        new_cache.append(layer_cache)
    return output_head(config, params, x[:, -1]), new_cache


def loss(config: Config, params: Params, tokens: jax.Array) -> jax.Array:
    """Mean cross entropy of predicting each token from those before it."""
    logits = forward(config, params, tokens)[:, :-1].astype(jnp.float32)
    return -jnp.mean(jnp.take_along_axis(jax.nn.log_softmax(logits), tokens[:, 1:, None], -1))


def finetune_step(
    config: Config, params: Params, tokens: jax.Array, learning_rate: float = 1e-3
) -> tuple[jax.Array, Params]:
    """One step of plain SGD on every parameter."""
    value, grads = jax.value_and_grad(loss, argnums=1)(config, params, tokens)
    return value, jax.tree.map(lambda param, grad: param - learning_rate * grad, params, grads)


def chat_prompt(tokenizer: Tokenizer, text: str) -> list[int]:
    """The token ids that ask SmolLM2-Instruct to answer `text`."""
    turns = (("system", SYSTEM_MESSAGE), ("user", text))
    history = "".join(f"<|im_start|>{role}\n{message}<|im_end|>\n" for role, message in turns)
    return tokenizer.encode(f"{history}<|im_start|>assistant\n").ids


def generate(step: Step, params: Any, cache: Cache, prompt_tokens: Any, count: int) -> jax.Array:
    """Greedily continues prompts [batch, length], or a single one, by tokens [batch, count].

    `step` is `extend` with its config bound, compiled as the caller likes. The loop goes on
    past an end-of-text token, so that every timed run does the same work.
    """
    tokens = jnp.atleast_2d(jnp.asarray(prompt_tokens, jnp.int32))
    if count < 1:
        raise ValueError(f"count must be at least 1, not {count}")
    # Writing past the end would silently overwrite the last slot.
    needed, capacity = tokens.shape[1] + count - 1, cache[0][0].shape[2]
    if needed > capacity:
        raise ValueError(f"the cache holds {capacity} tokens, but {needed} are needed")

    position, generated = 0, []
    for _ in range(count):
        logits, cache = step(params, tokens, cache, jnp.int32(position))
        position += tokens.shape[1]
        tokens = jnp.argmax(logits, -1, keepdims=True).astype(jnp.int32)
        generated.append(tokens)
    return jnp.concatenate(generated, 1)
