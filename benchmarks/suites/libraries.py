"""Models whose code comes from a library, called as its users call it. Weights are random.

They need the `libraries` extra.
"""

import os
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from jax import lax

from benchmarks.workloads import Workload, normal, training

os.environ.setdefault("KERAS_BACKEND", "jax")
KEY = jax.random.key(0)


def tokens(*shape: int, below: int) -> jax.Array:
    return jax.random.randint(KEY, shape, 2, below)


def random_like(shapes, dtype=jnp.float32):
    """Weights without an initialiser, which would compile a kernel for every shape."""

    def leaf(s):
        values = 1 + normal(*s.shape, scale=0.1) if s.ndim == 1 else normal(*s.shape, scale=0.03)
        return values.astype(dtype)

    return jax.tree.map(leaf, shapes)


def linen(model: nn.Module, train: bool, *inputs) -> Workload:
    params = jax.jit(model.init)(KEY, *inputs)
    return Workload(training(model.apply) if train else model.apply, (params, *inputs))


def greedy(model, prompt, dtype=jnp.float32, **options) -> Workload:
    def generate(params, prompt):
        return model.generate(prompt, params=params, **options).sequences

    return Workload(generate, (random_like(model.params_shape_tree, dtype), prompt))


def gpt2_generate() -> Workload:
    from transformers import FlaxGPT2LMHeadModel, GPT2Config

    model = FlaxGPT2LMHeadModel(GPT2Config(n_layer=6), _do_init=False)
    return greedy(model, tokens(1, 16, below=50_000), max_length=24, min_length=24, pad_token_id=0)


def whisper_generate() -> Workload:
    from transformers import FlaxWhisperForConditionalGeneration, WhisperConfig

    model = FlaxWhisperForConditionalGeneration(WhisperConfig(), _do_init=False)
    return greedy(model, normal(1, 80, 3000), max_length=25, min_length=25)


def minilm(dtype, length=16) -> Workload:
    from transformers import BertConfig, FlaxBertModel

    config = BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536)
    model = FlaxBertModel(config, dtype=dtype, _do_init=False)
    args = (random_like(model.params_shape_tree, dtype), tokens(1, length, below=30_000))
    return Workload(lambda params, ids: model(ids, params=params).last_hidden_state, args)


def keras_model(model, train: bool, batch: int) -> Workload:
    def forward(weights, state, x):
        return model.stateless_call(weights, state, x, training=train)[0]

    variables = model.trainable_variables, model.non_trainable_variables
    weights, state = ([v.value for v in group] for group in variables)
    args = (weights, state, normal(batch, *model.input_shape[1:]))
    return Workload(training(forward) if train else forward, args)


def keras_mobilenet() -> Workload:
    import keras

    model = keras.applications.MobileNetV2((96, 96, 3), 0.5, include_top=False, weights=None)
    for kernel in (v for v in model.weights if v.ndim == 4):  # so that activations do not vanish
        inputs = np.prod(kernel.shape[: 3 if kernel.shape[-1] > 1 else 2])
        kernel.assign(normal(*kernel.shape, scale=float(inputs) ** -0.5))
    return keras_model(model, False, 8)


def keras_rnn_train() -> Workload:
    from keras import Input, Sequential, layers

    both_ways = layers.Bidirectional(layers.LSTM(128, return_sequences=True))
    model = Sequential([Input((100, 64)), both_ways, layers.GRU(128), layers.Dense(10)])
    return keras_model(model, True, 32)


def flax_tagger(train: bool, cell=nn.OptimizedLSTMCell, batch=32) -> Workload:
    both_ways = nn.Bidirectional(nn.RNN(cell(256)), nn.RNN(cell(256)))
    model = nn.Sequential([nn.Embed(5000, 128), both_ways, nn.Dense(17)])
    return linen(model, train, tokens(batch, 64, below=5000))


def flax_conv_lstm_train() -> Workload:
    return linen(nn.RNN(nn.ConvLSTMCell(16, (3, 3))), True, normal(2, 6, 16, 16, 8))


def equinox_gru_train(batch=32, steps=100) -> Workload:
    import equinox as eqx

    def forward(params, xs):
        cell, head = params
        return head(lax.scan(lambda h, x: (cell(x, h), None), jnp.zeros(256), xs)[0])

    params = eqx.nn.GRUCell(64, 256, key=KEY), eqx.nn.Linear(256, 10, key=KEY)
    return Workload(training(jax.vmap(forward, (None, 0))), (params, normal(batch, steps, 64)))


def mamba_train() -> Workload:
    class Block(nn.Module):
        @nn.compact
        def __call__(self, u):
            x, z = nn.Dense(512)(u), nn.Dense(512)(u)
            x = nn.silu(nn.Conv(512, (4,), padding="CAUSAL", feature_group_count=512)(x))
            b, c, low = (nn.Dense(16)(x) for _ in range(3))
            dt = nn.softplus(nn.Dense(512)(low))
            a = -jnp.exp(self.param("a", nn.initializers.normal(), (16, 512)))

            @jax.checkpoint
            def advance(h, now):
                x, b, c, dt = now
                h = jnp.exp(dt[:, None] * a) * h + b[..., None] * (dt * x)[:, None]
                return h, jnp.einsum("bnd,bn->bd", h, c)

            by_step = [value.swapaxes(0, 1) for value in (x, b, c, dt)]
            y = lax.scan(advance, jnp.zeros((len(u), 16, 512)), by_step)[1]
            return nn.Dense(256)(y.swapaxes(0, 1) * nn.silu(z))

    return linen(Block(), True, normal(4, 128, 256))


def mixture_of_experts(rows=32) -> Workload:
    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x):
            dense = partial(nn.Dense, use_bias=False)
            top, chosen = lax.top_k(dense(8)(x), 2)
            shares = (jax.nn.one_hot(chosen, 8) * jax.nn.softmax(top)[..., None]).sum(-2)
            experts = [dense(256)(nn.silu(dense(512)(x)) * dense(512)(x)) for _ in range(8)]
            return x + sum(shares[:, i, None] * y for i, y in enumerate(experts))

    return linen(nn.Sequential([Layer(), Layer()]), False, normal(rows, 256))


def scanned_transformer(dtype, rows=8) -> Workload:
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            types = {"dtype": dtype, "param_dtype": dtype}
            dense = partial(nn.Dense, **types)
            x = x + nn.MultiHeadDotProductAttention(8, **types)(nn.RMSNorm(**types)(x))
            h = nn.RMSNorm(**types)(x)
            return x + dense(512)(nn.silu(dense(1536)(h)) * dense(1536)(h)), None

    model = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=6)()
    x = normal(1, rows, 512).astype(dtype)
    return Workload(lambda p, x: model.apply(p, x, None)[0], (jax.jit(model.init)(KEY, x, None), x))


def jraph_train(nodes=1000, edges=6000, width=128) -> Workload:
    import jraph

    class Net(nn.Module):
        @nn.compact
        def __call__(self, graph):
            def update(*parts):
                return nn.Dense(width)(nn.relu(nn.Dense(width)(jnp.concatenate(parts[:3], -1))))

            for _ in range(2):
                new = jraph.GraphNetwork(update, update)(graph)
                graph = graph._replace(nodes=graph.nodes + new.nodes, edges=graph.edges + new.edges)
            return graph.nodes

    senders, receivers = tokens(2, edges, below=nodes)
    counts = jnp.array([nodes]), jnp.array([edges])
    features = normal(nodes, width), normal(edges, width)
    return linen(Net(), True, jraph.GraphsTuple(*features, receivers, senders, None, *counts))


def numpyro_svi() -> Workload:
    import numpyro
    from numpyro.distributions import Normal
    from numpyro.infer import SVI, Trace_ELBO, autoguide

    def model(fixed, grouped, y):
        def effect(name, design):
            return design @ numpyro.sample(name, Normal().expand(design.shape[1:]).to_event(1))

        mean = effect("fixed", fixed) + effect("grouped", grouped)
        scale = jax.nn.softplus(0.1 * effect("scale", fixed)) + 0.1
        numpyro.sample("y", Normal(mean, scale), obs=y)

    def fit(state, *data):
        return lax.scan(lambda state, _: svi.update(state, *data), state, length=50)[1]

    data = normal(10_000, 100), normal(10_000, 20), normal(10_000)
    svi = SVI(model, autoguide.AutoNormal(model), numpyro.optim.Adam(1e-2), Trace_ELBO())
    return Workload(fit, (svi.init(jax.random.PRNGKey(0), *data), *data))


def twin_critics_train(batch=256) -> Workload:
    class Critics(nn.Module):
        @nn.compact
        def __call__(self, x):
            def critic():
                return nn.Dense(1)(nn.relu(nn.Dense(256)(nn.relu(nn.Dense(256)(x)))))

            return jnp.stack([critic(), critic()])

    optimiser = optax.adam(3e-4, eps=1e-4)

    def update(params, target, state, now, later):
        goal = 1 + 0.99 * Critics().apply(target, later).min(0)
        grads = jax.grad(lambda p: jnp.mean((Critics().apply(p, now) - goal) ** 2))(params)
        updates, state = optimiser.update(grads, state)
        params = optax.apply_updates(params, updates)
        return params, optax.incremental_update(params, target, 0.005), state

    now, later = normal(2, batch, 23)
    params, target = (Critics().init(key, now) for key in jax.random.split(KEY))
    return Workload(update, (params, target, optimiser.init(params), now, later))


LIBRARIES: dict[str, Callable[[], Workload]] = {
    "gpt2_generate": gpt2_generate,
    "whisper_generate": whisper_generate,
    "minilm_f32": partial(minilm, jnp.float32),
    "minilm_bf16": partial(minilm, jnp.bfloat16),
    "keras_mobilenet": keras_mobilenet,
    "keras_rnn_train": keras_rnn_train,
    "flax_tagger_train": partial(flax_tagger, True),
    "flax_conv_lstm_train": flax_conv_lstm_train,
    "equinox_gru_train": equinox_gru_train,
    "mamba_train": mamba_train,
    "mixture_of_experts": mixture_of_experts,
    "scanned_transformer_f32": partial(scanned_transformer, jnp.float32),
    "scanned_transformer_bf16": partial(scanned_transformer, jnp.bfloat16),
    "jraph_train": jraph_train,
    "numpyro_svi": numpyro_svi,
    "twin_critics_train": twin_critics_train,
}
