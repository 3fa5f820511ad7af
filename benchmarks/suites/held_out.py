"""Library models that nothing was tuned on. They are reported apart, and must stay untuned."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.suites.libraries import KEY, greedy, keras_model, random_like, tokens
from benchmarks.workloads import Workload, normal, training


def opt_generate() -> Workload:
    from transformers import FlaxOPTForCausalLM, OPTConfig

    model = FlaxOPTForCausalLM(OPTConfig(num_hidden_layers=4), _do_init=False)
    return greedy(model, tokens(2, 32, below=50_000), max_length=40, min_length=40)


def vit_infer() -> Workload:
    from transformers import FlaxViTModel, ViTConfig

    config = ViTConfig(384, num_hidden_layers=6, num_attention_heads=6, intermediate_size=1536)
    model = FlaxViTModel(config, _do_init=False)
    args = (random_like(model.params_shape_tree), normal(1, 3, 224, 224))
    return Workload(lambda params, image: model(image, params=params).pooler_output, args)


def keras_separable_train() -> Workload:
    from keras import Input, Sequential, layers

    blocks = [
        layer
        for width in (32, 64, 128)
        for layer in (layers.SeparableConv1D(width, 5, activation="relu"), layers.MaxPooling1D())
    ]
    head = layers.GlobalAveragePooling1D(), layers.Dense(10)
    return keras_model(Sequential([Input((512, 16)), *blocks, *head]), True, 16)


def equinox_lstm_train() -> Workload:
    """A language model, with its head inside the loop."""
    import equinox as eqx

    def forward(params, ids):
        embed, cell, head = params

        def step(state, token):
            state = cell(embed(token), state)
            return state, head(state[0])

        return lax.scan(step, (jnp.zeros(192),) * 2, ids)[1]

    embed, head = eqx.nn.Embedding(2000, 96, key=KEY), eqx.nn.Linear(192, 2000, key=KEY)
    params = embed, eqx.nn.LSTMCell(96, 192, key=KEY), head
    return Workload(training(jax.vmap(forward, (None, 0))), (params, tokens(8, 80, below=2000)))


HELD_OUT: dict[str, Callable[[], Workload]] = {
    fn.__name__: fn for fn in (opt_generate, vit_infer, keras_separable_train, equinox_lstm_train)
}
