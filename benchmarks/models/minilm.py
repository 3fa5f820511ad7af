"""The BERT sentence encoder all-MiniLM-L6-v2."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from benchmarks.models.checkpoint import Tokenizer, read_checkpoint

DEFAULT = "sentence-transformers/all-MiniLM-L6-v2"

Params = dict[str, Any]


@dataclass(frozen=True)
class Config:
    width: int
    layers: int
    heads: int
    norm_epsilon: float = 1e-12

    @property
    def head_width(self) -> int:
        return self.width // self.heads


def load(
    source: str | Path = DEFAULT, dtype: DTypeLike = jnp.float32
) -> tuple[Config, Params, Tokenizer]:
    """Loads a pretrained model from a hub name or a local folder."""
    checkpoint = read_checkpoint(source, dtype)
    checkpoint.require(model_type="bert", hidden_act="gelu")
    settings = checkpoint.settings
    config = Config(
        width=settings["hidden_size"],
        layers=settings["num_hidden_layers"],
        heads=settings["num_attention_heads"],
        norm_epsilon=settings["layer_norm_eps"],
    )

    def dense_params(prefix: str) -> Params:
        return {
            "kernel": checkpoint.projection(f"{prefix}.weight"),
            "bias": checkpoint.array(f"{prefix}.bias"),
        }

    def norm_params(prefix: str) -> Params:
        return {
            "gain": checkpoint.array(f"{prefix}.LayerNorm.weight"),
            "bias": checkpoint.array(f"{prefix}.LayerNorm.bias"),
        }

    def layer(prefix: str) -> Params:
        return {
            "q": dense_params(f"{prefix}.attention.self.query"),
            "k": dense_params(f"{prefix}.attention.self.key"),
            "v": dense_params(f"{prefix}.attention.self.value"),
            "out": dense_params(f"{prefix}.attention.output.dense"),
            "attention_norm": norm_params(f"{prefix}.attention.output"),
            "up": dense_params(f"{prefix}.intermediate.dense"),
            "down": dense_params(f"{prefix}.output.dense"),
            "mlp_norm": norm_params(f"{prefix}.output"),
        }

    params = {
        "word_embedding": checkpoint.array("embeddings.word_embeddings.weight"),
        "position_embedding": checkpoint.array("embeddings.position_embeddings.weight"),
        "segment_embedding": checkpoint.array("embeddings.token_type_embeddings.weight"),
        "embedding_norm": norm_params("embeddings"),
        "layers": [layer(f"encoder.layer.{index}") for index in range(config.layers)],
    }
    return config, params, checkpoint.tokenizer


def tokenize(tokenizer: Tokenizer, sentences: Sequence[str]) -> tuple[jax.Array, jax.Array]:
    """Token ids and a mask that is true for real tokens, both padded to the longest sentence."""
    # The saved tokenizer pads everything to 128 tokens, mostly wasted work for a sentence.
    encodings = [tokenizer.encode(sentence) for sentence in sentences]
    rows = [list(compress(encoding.ids, encoding.attention_mask)) for encoding in encodings]
    lengths = np.array([len(row) for row in rows])
    mask = np.arange(lengths.max()) < lengths[:, None]
    ids = np.zeros(mask.shape, np.int32)
    ids[mask] = np.concatenate(rows)
    return jnp.asarray(ids), jnp.asarray(mask)


def dense(params: Params, x: jax.Array) -> jax.Array:
    return x @ params["kernel"] + params["bias"]


def layer_norm(config: Config, params: Params, x: jax.Array) -> jax.Array:
    centred = x - jnp.mean(x, -1, keepdims=True)
    variance = jnp.mean(centred * centred, -1, keepdims=True)
    return centred * lax.rsqrt(variance + config.norm_epsilon) * params["gain"] + params["bias"]


def attention(config: Config, layer: Params, x: jax.Array, mask: jax.Array) -> jax.Array:
    by_head = (*x.shape[:2], config.heads, config.head_width)
    queries = dense(layer["q"], x).reshape(by_head)
    keys = dense(layer["k"], x).reshape(by_head)
    values = dense(layer["v"], x).reshape(by_head)
    scores = jnp.einsum("bthd,bshd->bhts", queries, keys) * config.head_width**-0.5
    weights = jax.nn.softmax(jnp.where(mask[:, None, None, :], scores, -jnp.inf))
    mixed = jnp.einsum("bhts,bshd->bthd", weights, values)
    return dense(layer["out"], mixed.reshape(x.shape))


def mlp(layer: Params, x: jax.Array) -> jax.Array:
    return dense(layer["down"], jax.nn.gelu(dense(layer["up"], x), approximate=False))


def embed(config: Config, params: Params, ids: jax.Array, mask: jax.Array) -> jax.Array:
    """Unit vectors [batch, width]: the dot product of two is the sentences' similarity."""
    x = params["word_embedding"][ids] + params["position_embedding"][: ids.shape[1]]
    x = x + params["segment_embedding"][0]  # a lone sentence is always the first segment
    x = layer_norm(config, params["embedding_norm"], x)
    for layer in params["layers"]:
        x = layer_norm(config, layer["attention_norm"], x + attention(config, layer, x, mask))
        x = layer_norm(config, layer["mlp_norm"], x + mlp(layer, x))
    pooled = jnp.mean(x, axis=1, where=mask[..., None])
    return pooled / jnp.linalg.norm(pooled, axis=-1, keepdims=True)
