"""Fit a neural ODE to damped oscillations."""

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import optax

TIMES = jnp.linspace(0, 5, 40)


def solve(field, start):
    term, control = diffrax.ODETerm(lambda t, y, _: field(y)), diffrax.PIDController(1e-3, 1e-6)
    saved = diffrax.SaveAt(ts=TIMES)
    return diffrax.diffeqsolve(
        term, diffrax.Tsit5(), 0, 5, 0.1, start, saveat=saved, stepsize_controller=control
    ).ys


@eqx.filter_jit
def train_step(net, state, paths):
    def loss(net):
        return jnp.mean((jax.vmap(lambda start: solve(net, start))(paths[:, 0]) - paths) ** 2)

    value, grads = eqx.filter_value_and_grad(loss)(net)
    updates, state = optimiser.update(grads, state)
    return eqx.apply_updates(net, updates), state, value


starts = jax.random.normal(jax.random.key(0), (8, 32, 2))
paths = jax.vmap(
    jax.vmap(lambda start: solve(lambda y: jnp.array([y[1], -y[0] - 0.3 * y[1]]), start))
)(starts)
net, optimiser = eqx.nn.MLP(2, 2, 64, 2, jax.nn.softplus, key=jax.random.key(1)), optax.adam(3e-3)
state = optimiser.init(eqx.filter(net, eqx.is_array))
for step in range(300):
    net, state, value = train_step(net, state, paths[step % 8])
print(f"loss {value:.2f}")
