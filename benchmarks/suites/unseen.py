"""Six more popular models, chosen before they were timed. Nothing was or may be tuned on them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn

from benchmarks.suites.field import KEY, classifier, cross_entropy, labels, updating
from benchmarks.suites.libraries import keras_model, random_like
from benchmarks.workloads import Workload, normal


def flax_mnist_train() -> Workload:
    """A network of the size that Flax's tutorial trains."""
    pool = partial(nn.avg_pool, window_shape=(2, 2), strides=(2, 2))
    blocks = [layer for width in (32, 64) for layer in (nn.Conv(width, (3, 3)), nn.relu, pool)]
    head = lambda x: x.reshape(len(x), -1), nn.Dense(256), nn.relu, nn.Dense(10)
    model, x = nn.Sequential([*blocks, *head]), normal(128, 28, 28, 1)

    def loss(params, x, y):
        return cross_entropy(model.apply(params, x), y)

    params = jax.jit(model.init)(KEY, x)
    return updating(loss, optax.sgd(0.1, 0.9), params, x, labels(128, below=10))


def vit_train() -> Workload:
    from transformers import FlaxViTForImageClassification, ViTConfig

    config = ViTConfig(192, 4, 3, 768, image_size=32, patch_size=4, num_labels=10)
    model = FlaxViTForImageClassification(config, _do_init=False)
    return classifier(model, normal(16, 3, 32, 32), labels(16, below=10))


class _WithOldClip:
    def __getattr__(self, name: str) -> Any:
        return (lambda x, a_max: jnp.minimum(x, a_max)) if name == "clip" else getattr(jnp, name)


def t5_train() -> Workload:
    from transformers import FlaxT5ForConditionalGeneration, T5Config
    from transformers.models.t5 import modeling_flax_t5

    # This model calls `clip` by a keyword that JAX has since renamed.
    modeling_flax_t5.jnp = _WithOldClip()
    config = T5Config(8000, 256, 64, 1024, 2, num_heads=4)
    model = FlaxT5ForConditionalGeneration(config, _do_init=False)

    def loss(params, source, target, key):
        given = {"params": params, "dropout_rng": key, "train": True}
        logits = model(source, decoder_input_ids=target[:, :-1], **given).logits
        return cross_entropy(logits, target[:, 1:])

    batch = labels(8, 64, below=8000), labels(8, 33, below=8000), KEY
    return updating(loss, optax.adamw(3e-4), random_like(model.params_shape_tree), *batch)


def dcgan_train() -> Workload:
    """The generator's step, through the discriminator."""
    up, down = (partial(x, kernel_size=(4, 4), strides=(2, 2)) for x in (nn.ConvTranspose, nn.Conv))
    start = nn.Dense(4 * 4 * 256), lambda x: nn.relu(x).reshape(-1, 4, 4, 256)
    generator = nn.Sequential([*start, up(128), nn.relu, up(64), nn.relu, up(3), nn.tanh])
    blocks = [layer for width in (64, 128, 256) for layer in (down(width), nn.leaky_relu)]
    critic = nn.Sequential([*blocks, lambda x: x.reshape(len(x), -1), nn.Dense(1)])

    def loss(params, judge, z):
        return nn.softplus(-critic.apply(judge, generator.apply(params, z))).mean()

    z = normal(32, 100)
    judge = jax.jit(critic.init)(KEY, normal(1, 32, 32, 3))
    return updating(loss, optax.adam(2e-4, 0.5), jax.jit(generator.init)(KEY, z), judge, z)


def keras_efficientnet() -> Workload:
    from keras import applications

    return keras_model(applications.EfficientNetB0(weights=None), False, 1)


def diffrax_neural_ode_train() -> Workload:
    import diffrax

    field = nn.Sequential([nn.Dense(64), nn.softplus, nn.Dense(64), nn.softplus, nn.Dense(2)])

    def solve(params, start):
        term = diffrax.ODETerm(lambda t, y, params: field.apply(params, y))
        saved = diffrax.SaveAt(ts=jnp.linspace(0, 10, 100))
        given = {"saveat": saved, "stepsize_controller": diffrax.PIDController(1e-3, 1e-6)}
        return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 10, 0.1, start, params, **given).ys

    def loss(params, paths):
        return jnp.mean((jax.vmap(solve, (None, 0))(params, paths[:, 0]) - paths) ** 2)

    params = random_like(jax.eval_shape(field.init, KEY, normal(2)))
    return updating(loss, optax.adabelief(3e-3), params, normal(32, 100, 2))


UNSEEN: dict[str, Callable[[], Workload]] = {
    fn.__name__: fn
    for fn in (
        flax_mnist_train,
        vit_train,
        t5_train,
        dcgan_train,
        keras_efficientnet,
        diffrax_neural_ode_train,
    )
}
