"""Train a small transformer on characters, and sample from it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from flax.training.train_state import TrainState


class Model(nn.Module):
    @nn.compact
    def __call__(self, ids, training):
        x = nn.Embed(65, 128)(ids) + nn.Embed(64, 128)(jnp.arange(ids.shape[1]))
        for _ in range(3):
            x += nn.MultiHeadAttention(4)(nn.LayerNorm()(x), mask=nn.make_causal_mask(ids))
            h = nn.Dense(128)(nn.gelu(nn.Dense(512)(nn.LayerNorm()(x))))
            x += nn.Dropout(0.1, deterministic=not training)(h)
        return nn.Dense(65)(nn.LayerNorm()(x))


@jax.jit
def train_step(state, ids, key):
    def loss(params):
        logits = state.apply_fn(params, ids[:, :-1], True, rngs={"dropout": key})
        return optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, 1:]).mean()

    value, grads = jax.value_and_grad(loss)(state.params)
    return state.apply_gradients(grads=grads), value


@jax.jit
def extend(params, ids, key):
    token = jax.random.categorical(key, model.apply(params, ids, False)[:, -1])
    return jnp.concatenate([ids[:, 1:], token[:, None]], 1)


rng, key, model = np.random.default_rng(0), jax.random.key(0), Model()
text = np.cumsum(rng.integers(1, 4, 100_000)) % 65
params = model.init(key, jnp.zeros((1, 64), int), False)
state = TrainState.create(apply_fn=model.apply, params=params, tx=optax.adamw(1e-3))
for step in range(80):
    batch = text[rng.integers(len(text) - 65, size=(12, 1)) + np.arange(65)]
    state, value = train_step(state, batch, jax.random.fold_in(key, step))
ids = jnp.asarray(text[None, :64])
for own_key in jax.random.split(key, 50):
    ids = extend(state.params, ids, own_key)
print(f"loss {value:.2f}", ids[0, -10:])
