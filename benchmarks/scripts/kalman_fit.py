"""Simulate tracks, fit a filter's noise levels, and filter each track. Some scans have no `jit`."""

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.scipy.stats import multivariate_normal

MOVE, SEE = 0.98 * jnp.eye(4) + 0.1 * jnp.eye(4, k=2), jnp.eye(2, 4)


def simulate(key, steps=2000):
    def step(state, noise):
        state = MOVE @ state + 0.1 * noise[:4]
        return state, SEE @ state + 0.5 * noise[4:]

    return lax.scan(step, jnp.zeros(4), jax.random.normal(key, (steps, 6)))[1]


def filtered(log_noise, track):
    def step(belief, seen):
        mean, cov = MOVE @ belief[0], MOVE @ belief[1] @ MOVE.T + jnp.diag(jnp.exp(log_noise[:4]))
        spread = SEE @ cov @ SEE.T + jnp.diag(jnp.exp(log_noise[4:]))
        gain = jnp.linalg.solve(spread, SEE @ cov).T
        evidence = multivariate_normal.logpdf(seen, SEE @ mean, spread)
        mean, cov = mean + gain @ (seen - SEE @ mean), cov - gain @ spread @ gain.T
        return (mean, (cov + cov.T) / 2), (mean, evidence)

    return lax.scan(step, (jnp.zeros(4), jnp.eye(4)), track)[1]


@jax.jit
def improve(log_noise, state, track):
    grads = jax.grad(lambda p: -filtered(p, track)[1].mean())(log_noise)
    updates, state = optimiser.update(grads, state)
    return log_noise + updates, state


tracks = [simulate(key) for key in jax.random.split(jax.random.key(0), 6)]
optimiser, log_noise = optax.adam(0.1), jnp.zeros(6)
state = optimiser.init(log_noise)
for track in tracks * 20:
    log_noise, state = improve(log_noise, state, track)
print(
    jnp.exp(log_noise).round(2), [f"{filtered(log_noise, track)[1].mean():.2f}" for track in tracks]
)
