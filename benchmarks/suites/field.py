"""A sample of what JAX users run, one model for each of twelve families. Weights are random.

They were chosen by popularity, before anything was timed. Training steps include their optimiser.
They need the `libraries` extra.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from benchmarks.suites.libraries import greedy, random_like, tokens
from benchmarks.workloads import Workload, normal

KEY = jax.random.PRNGKey(0)


def labels(*shape: int, below: int) -> jax.Array:
    return jnp.asarray(np.random.default_rng(below).integers(0, below, shape), jnp.int32)


def cross_entropy(logits, targets):
    return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()


def under_way(optimiser, params):
    """Adam's very first update is the gradient's sign, which rounding can flip."""
    state = jax.jit(optimiser.init)(params)
    if not optax.tree.get_all_with_path(state, "nu"):
        return state
    return optax.tree.set(
        state, nu=jax.tree.map(lambda p: jnp.asarray(np.full(p.shape, 1e-6, p.dtype)), params)
    )


def updating(loss, optimiser, params, *batch, has_aux=False) -> Workload:
    def step(params, state, *batch):
        value, grads = jax.value_and_grad(loss, has_aux=has_aux)(params, *batch)
        updates, state = optimiser.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    return Workload(step, (params, under_way(optimiser, params), *batch))


def language_model(model, ids) -> Workload:
    def loss(params, ids, key):
        logits = model(ids[:, :-1], params=params, dropout_rng=key, train=True).logits
        return cross_entropy(logits, ids[:, 1:])

    optimiser = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(3e-4))
    return updating(loss, optimiser, random_like(model.params_shape_tree), ids, KEY)


def classifier(model, x, y) -> Workload:
    def loss(params, x, y, key):
        return cross_entropy(model(x, params=params, dropout_rng=key, train=True).logits, y)

    return updating(loss, optax.adamw(5e-5), random_like(model.params_shape_tree), x, y, KEY)


def fan_in(shapes):
    """Weights that keep a deep network's activations in range."""

    def leaf(s):
        if s.ndim == 1:
            return jnp.asarray(np.abs(0.5 + np.asarray(normal(*s.shape, scale=0.1))))
        return normal(*s.shape, scale=float(np.prod(s.shape[:-1])) ** -0.5)

    return jax.tree.map(leaf, shapes)


def gpt2_train() -> Workload:
    from transformers import FlaxGPT2LMHeadModel, GPT2Config

    model = FlaxGPT2LMHeadModel(GPT2Config(4096, 128, 256, 3, 4), _do_init=False)
    return language_model(model, labels(4, 129, below=4096))


def bert_train() -> Workload:
    from transformers import BertConfig, FlaxBertForSequenceClassification

    model = FlaxBertForSequenceClassification(BertConfig(30522, 256, 3, 4, 1024), _do_init=False)
    return classifier(model, labels(8, 64, below=30522), labels(8, below=2))


def haiku_resnet18_train() -> Workload:
    import haiku as hk

    net = hk.without_apply_rng(hk.transform_with_state(lambda x: hk.nets.ResNet18(10)(x, True)))
    x = normal(8, 32, 32, 3)
    params, statistics = jax.eval_shape(net.init, KEY, x)
    statistics = jax.tree.map(lambda s: jnp.asarray(np.zeros(s.shape, s.dtype)), statistics)

    def loss(params, statistics, x, y):
        logits, statistics = net.apply(params, statistics, x)
        return cross_entropy(logits, y), statistics

    batch = statistics, x, labels(8, below=10)
    return updating(loss, optax.sgd(0.01, 0.9), random_like(params), *batch, has_aux=True)


def resnet50() -> Workload:
    from transformers import FlaxResNetForImageClassification, ResNetConfig

    model = FlaxResNetForImageClassification(ResNetConfig(num_labels=1000), _do_init=False)
    args = fan_in(model.params_shape_tree), normal(1, 3, 224, 224)
    return Workload(lambda params, x: model(x, params=params).logits, args)


def diffusers_unet_train() -> Workload:
    from diffusers import FlaxUNet2DConditionModel

    model = FlaxUNet2DConditionModel(
        sample_size=16,
        down_block_types=("DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
        block_out_channels=(64, 128),
        layers_per_block=1,
        attention_head_dim=4,
        cross_attention_dim=128,
    )
    batch = normal(4, 4, 16, 16), labels(4, below=1000), normal(4, 16, 128)

    def loss(params, noise, *batch):
        return jnp.mean((model.apply(params, *batch).sample - noise) ** 2)

    params = random_like(jax.eval_shape(model.init, KEY, *batch))
    return updating(loss, optax.adamw(1e-4), params, normal(4, 4, 16, 16), *batch)


def wav2vec2() -> Workload:
    from transformers import FlaxWav2Vec2ForCTC, Wav2Vec2Config

    norms = {"do_stable_layer_norm": True, "feat_extract_norm": "layer", "conv_bias": True}
    model = FlaxWav2Vec2ForCTC(Wav2Vec2Config(num_hidden_layers=4, **norms), _do_init=False)
    args = random_like(model.params_shape_tree), normal(1, 16_000)
    return Workload(lambda params, sound: model(sound, params=params).logits, args)


def mistral_generate() -> Workload:
    """Grouped-query attention."""
    from transformers import FlaxMistralForCausalLM, MistralConfig

    config = MistralConfig(
        16_000, 512, 1536, 4, 8, 2, max_position_embeddings=128, sliding_window=128
    )
    model = FlaxMistralForCausalLM(config, _do_init=False)
    return greedy(model, tokens(1, 32, below=16_000), max_length=48, min_length=48, pad_token_id=0)


def rejax_ppo_train() -> Workload:
    """One iteration: a scanned rollout, advantages, and epochs of minibatches."""
    from rejax import PPO

    ppo = PPO.create(env="CartPole-v1", num_envs=32, num_steps=128, num_epochs=4, num_minibatches=4)

    def step(state):
        state = ppo.train_iteration(state)
        return state.actor_ts.params, state.critic_ts.params, state.last_obs

    return Workload(step, (jax.jit(ppo.init_state)(KEY),))


def numpyro_nuts() -> Workload:
    """A hierarchical regression, with an intercept and a slope for each group."""
    import numpyro
    from numpyro.distributions import HalfNormal, Normal
    from numpyro.infer import NUTS

    def model(x, group, y):
        means = numpyro.sample("means", Normal().expand([2]))
        scales = numpyro.sample("scales", HalfNormal().expand([3]))
        with numpyro.plate("groups", 100):
            a = numpyro.sample("a", Normal(means[0], scales[0]))
            b = numpyro.sample("b", Normal(means[1], scales[1]))
        numpyro.sample("y", Normal(a[group] + b[group] * x, scales[2]), obs=y)

    data = normal(5000), labels(5000, below=100), normal(5000)
    start = numpyro.infer.init_to_median
    kernel = NUTS(
        model, step_size=2e-3, adapt_step_size=False, max_tree_depth=6, init_strategy=start
    )

    def sample(state, *data):
        def draw(state, _):
            state = kernel.sample(state, data, {})
            return state, state.z

        return lax.scan(draw, state, length=10)[1]

    state = jax.tree.map(jnp.asarray, kernel.init(KEY, 0, model_args=data, model_kwargs={}))
    return Workload(sample, (state, *data))


def tinygp_train() -> Workload:
    """The marginal likelihood and its gradient. Only the step's inside is float64."""
    from tinygp import GaussianProcess, kernels, transforms

    def loss(p, x, y):
        kernel = jnp.exp(p["size"]) * transforms.Linear(jnp.exp(-p["scales"]), kernels.ExpSquared())
        return -GaussianProcess(kernel, x, diag=jnp.exp(p["noise"])).log_probability(y)

    def step(*args):
        with jax.enable_x64(True):
            results = jax.value_and_grad(loss)(*jax.tree.map(lambda x: x.astype("float64"), args))
            return jax.tree.map(lambda x: x.astype("float32"), results)

    params = {"size": jnp.zeros(()), "scales": jnp.ones(8), "noise": -jnp.ones(())}
    return Workload(step, (params, normal(800, 8), normal(800)))


def diffrax_reaction_diffusion() -> Workload:
    """Gray and Scott's equations on a grid, by the method of lines."""
    import diffrax

    def field(t, y, rates):
        spread = sum(jnp.roll(y, s, axis) for s in (1, -1) for axis in (1, 2)) - 4 * y
        (u, v), (feed, kill) = y, rates
        du = 0.16 * spread[0] - u * v * v + feed * (1 - u)
        return jnp.stack([du, 0.08 * spread[1] + u * v * v - (feed + kill) * v])

    def solve(rates, start):
        control = diffrax.PIDController(1e-5, 1e-7)
        saved = diffrax.SaveAt(ts=jnp.linspace(0, 100, 11))
        problem = diffrax.ODETerm(field), diffrax.Tsit5(), 0, 100, 0.1, start, rates
        return diffrax.diffeqsolve(*problem, saveat=saved, stepsize_controller=control).ys

    return Workload(solve, (jnp.array([0.035, 0.06]), 0.4 + normal(2, 128, 128, scale=0.05)))


def optax_dpsgd_train() -> Workload:
    """Per-example gradients of the small network that private-training papers use on MNIST."""
    from flax import linen as nn

    pool = partial(nn.max_pool, window_shape=(2, 2), strides=(1, 1))
    first, second = nn.Conv(16, (8, 8), 2), nn.Conv(32, (4, 4), 2, "VALID")
    head = lambda x: x.reshape(len(x), -1), nn.Dense(32), nn.relu, nn.Dense(10)
    model = nn.Sequential([first, nn.relu, pool, second, nn.relu, pool, *head])
    optimiser = optax.contrib.dpsgd(0.25, 1.0, 1.1, 0)

    def step(params, state, x, y):
        loss = jax.grad(lambda p, x, y: cross_entropy(model.apply(p, x[None]), y[None]))
        updates, _ = optimiser.update(jax.vmap(loss, (None, 0, 0))(params, x, y), state, params)
        return optax.apply_updates(params, updates), updates

    x = normal(128, 28, 28, 1)
    params = jax.jit(model.init)(KEY, x[:1])
    return Workload(step, (params, optimiser.init(params), x, labels(128, below=10)))


FIELD: dict[str, Callable[[], Workload]] = {
    "gpt2_train": gpt2_train,
    "bert_train": bert_train,
    "haiku_resnet18_train": haiku_resnet18_train,
    "resnet50": resnet50,
    "diffusers_unet_train": diffusers_unet_train,
    "wav2vec2": wav2vec2,
    "mistral_generate": mistral_generate,
    "rejax_ppo_train": rejax_ppo_train,
    "numpyro_nuts": numpyro_nuts,
    "tinygp_train": tinygp_train,
    "diffrax_reaction_diffusion": diffrax_reaction_diffusion,
    "optax_dpsgd_train": optax_dpsgd_train,
}
