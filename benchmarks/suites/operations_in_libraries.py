"""Library code that spends its time in sorts and running sums, called as its users call it."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax import lax

from benchmarks.suites.field import KEY
from benchmarks.workloads import Workload, normal


def transformers_sampling(batch: int = 4, vocabulary: int = 50_257) -> Workload:
    """The choice of the next token from GPT-2's logits, with a temperature, top-k and top-p."""
    from transformers import generation

    warpers = generation.FlaxLogitsProcessorList(
        [
            generation.FlaxTemperatureLogitsWarper(0.8),
            generation.FlaxTopKLogitsWarper(50),
            generation.FlaxTopPLogitsWarper(0.9),
        ]
    )

    def step(logits, key):
        return jax.random.categorical(key, warpers(None, logits, 0))

    return Workload(step, (normal(batch, vocabulary, scale=3), KEY))


def blackjax_particle_filter(particles: int = 20_000, steps: int = 10) -> Workload:
    """A bootstrap filter for a random walk, with residual resampling and a 90% interval."""
    from blackjax.smc import resampling

    def step(x, given):
        key, observed = given
        moving, choosing = jax.random.split(key)
        x = x + 0.3 * jax.random.normal(moving, x.shape)
        weights = jax.nn.softmax(-((x - observed) ** 2) / 2)
        x = x[resampling.residual(choosing, weights, particles)]
        return x, jnp.quantile(x, jnp.array([0.05, 0.5, 0.95]))

    def track(x, keys, observations):
        return lax.scan(step, x, (keys, observations))[1]

    return Workload(track, (normal(particles), jax.random.split(KEY, steps), normal(steps)))


def evosax_generation(population: int = 8192, size: int = 8) -> Workload:
    """One generation of OpenAI's evolution strategy, which ranks its members."""
    from evosax.algorithms import Open_ES

    strategy = Open_ES(population, jnp.zeros(size))
    params = strategy.default_params

    def step(state, key):
        members, state = strategy.ask(key, state, params)
        fitness = (members**2 - jnp.cos(members)).sum(1)
        return strategy.tell(key, members, fitness, state, params)[0].mean

    return Workload(step, (strategy.init(KEY, jnp.ones(size), params), KEY))


def ott_sliced_wasserstein(points: int = 4096, projections: int = 32) -> Workload:
    from ott.tools import sliced

    def distance(x, y):
        return sliced.sliced_wasserstein(x, y, n_proj=projections, rng=KEY)[0]

    return Workload(distance, (normal(points, 16), 1 + normal(points, 16)))


def optax_simplex_projection(rows: int = 64, size: int = 2000) -> Workload:
    return Workload(jax.vmap(optax.projections.projection_simplex), (normal(rows, size),))


OPERATIONS_IN_LIBRARIES: dict[str, Callable[[], Workload]] = {
    fn.__name__: fn
    for fn in (
        transformers_sampling,
        blackjax_particle_filter,
        evosax_generation,
        ott_sliced_wasserstein,
        optax_simplex_projection,
    )
}
