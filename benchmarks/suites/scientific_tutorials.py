"""Science on CPUs: eight programs from libraries' tutorials, held back from work on the rules.

They were chosen by popularity before anything was timed. Models are the tutorials', in float32,
scaled so that a call takes 3 to 150 ms. Chains and paths are short, so that rounding does not grow.
Data are random, from a seed that each program sets. They need the `libraries` extra.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.suites.field import KEY
from benchmarks.workloads import Workload


def single(*arrays) -> tuple[jax.Array, ...]:
    return tuple(jnp.asarray(array, jnp.float32) for array in arrays)


def blackjax_hmc_chains() -> Workload:
    """BlackJAX's quickstart: the mean and scale of 1,000 values, by HMC with 60 leapfrog steps."""
    import blackjax

    def chain(start, key, seen):
        def log_density(p):
            each = jax.scipy.stats.norm.logpdf(seen, p["mean"], jnp.exp(p["log_scale"]))
            return each.sum() + p["log_scale"]

        hmc = blackjax.hmc(log_density, 1e-3, jnp.array([0.5, 0.01]), 60)

        def draw(state, key):
            state, _ = hmc.step(key, state)
            return state, state.position

        return lax.scan(draw, hmc.init(start), jax.random.split(key, 25))[1]

    (seen,) = single(np.random.default_rng(0).normal(10, 20, 1000))
    start = {"mean": jnp.ones(4), "log_scale": jnp.ones(4)}
    return Workload(jax.vmap(chain, (0, 0, None)), (start, jax.random.split(KEY, 4), seen))


def dynamax_hmm_em() -> Workload:
    """Dynamax's Gaussian HMM, with five states around a circle: ten iterations of EM."""
    from dynamax.hidden_markov_model import GaussianHMM

    states, rng = 5, np.random.default_rng(0)
    angles = 2 * np.pi * np.arange(states) / states
    centres = np.stack([np.sin(angles), np.cos(angles)], 1)
    visited = np.cumsum(rng.random((3, 1000)) < 0.2, 1) % states
    seen, guess = single(rng.normal(centres[visited], 0.2), rng.normal(centres, 0.2))
    model = GaussianHMM(states, 2, transition_matrix_stickiness=10.0)
    params, properties = model.initialize(
        KEY,
        initial_probs=jnp.full(states, 1 / states),
        transition_matrix=0.5 * jnp.eye(states) + 0.5 / states,
        emission_means=guess,
        emission_covariances=jnp.tile(0.2 * jnp.eye(2), (states, 1, 1)),
    )

    def fit(params, seen):
        return model.fit_em(params, properties, seen, num_iters=10, verbose=False)

    return Workload(fit, (params, seen))


def dynamax_pendulum_ekf() -> Workload:
    """Dynamax's pendulum, seen through the sine of its angle: extended smoothing of 16 tracks."""
    from dynamax.nonlinear_gaussian_ssm import ParamsNLGSSM, extended_kalman_smoother

    dt, gravity, spread = 0.0125, 9.8, 0.3

    def swing(x, sin=jnp.sin):
        return x[0] + dt * x[1], x[1] - dt * gravity * sin(x[0])

    def smooth(start, track):
        params = ParamsNLGSSM(
            initial_mean=start,
            initial_covariance=0.1 * jnp.eye(2),
            dynamics_function=lambda x: jnp.stack(swing(x)),
            dynamics_covariance=jnp.array([[dt**3 / 3, dt**2 / 2], [dt**2 / 2, dt]]),
            emission_function=lambda x: jnp.sin(x[:1]),
            emission_covariance=spread**2 * jnp.eye(1),
        )
        result = extended_kalman_smoother(params, track)
        return result.marginal_loglik, result.smoothed_means, result.smoothed_covariances

    path = [(np.pi / 2, 0.0)]
    while len(path) < 400:
        path.append(swing(path[-1], np.sin))
    tracks = np.random.default_rng(0).normal(np.sin(path)[:, :1], spread, (16, 400, 1))
    return Workload(jax.vmap(smooth, (None, 0)), single(path[0], tracks))


def diffrax_sde_paths() -> Workload:
    """Diffrax's first SDE, a decay with growing noise: Euler steps on a virtual Brownian tree."""
    import diffrax

    def path(start, key):
        noise = diffrax.VirtualBrownianTree(0.0, 3.0, 1e-3, (), key)
        drift = diffrax.ODETerm(lambda t, y, _: -y)
        terms = diffrax.MultiTerm(drift, diffrax.ControlTerm(lambda t, y, _: t / 10, noise))
        saved = diffrax.SaveAt(ts=jnp.linspace(0.0, 3.0, 13))
        return diffrax.diffeqsolve(terms, diffrax.Euler(), 0.0, 3.0, 0.05, start, saveat=saved).ys

    return Workload(jax.vmap(path, (None, 0)), (jnp.ones(()), jax.random.split(KEY, 128)))


def optimistix_ode_fit() -> Workload:
    """Optimistix's fit of Lotka and Volterra's four rates, by Levenberg-Marquardt through Tsit5."""
    import diffrax
    import optimistix

    def field(t, y, k):
        meetings = y[0] * y[1]
        return jnp.stack([k[0] * y[0] - k[1] * meetings, k[3] * meetings - k[2] * y[1]])

    def populations(rates, start):
        problem = diffrax.ODETerm(field), diffrax.Tsit5(), 0.0, 30.0, 0.2, start, rates
        saved = diffrax.SaveAt(ts=jnp.linspace(0.0, 30.0, 20))
        return diffrax.diffeqsolve(*problem, saveat=saved, adjoint=diffrax.ForwardMode()).ys

    simulate = jax.vmap(populations, (None, 0))

    def fit(guess, starts, seen):
        def misfit(rates, _):
            return simulate(rates, starts) - seen

        solver = optimistix.LevenbergMarquardt(1e-3, 1e-3)
        return optimistix.least_squares(misfit, solver, guess).value

    rates, starts = single([0.1, 0.02, 0.4, 0.02], [[9, 9], [10, 10], [11, 11]])
    return Workload(fit, (jnp.zeros(4), starts, jax.jit(simulate)(rates, starts)))


def tinygp_quasiseparable_train() -> Workload:
    """tinygp's scalable kernels, an oscillator plus Matern 3/2: a likelihood and its gradient."""
    from tinygp import GaussianProcess
    from tinygp.kernels import quasisep

    def loss(logs, t, y):
        p = jax.tree.map(jnp.exp, logs)
        kernel = quasisep.SHO(p["omega"], p["quality"], p["swing"])
        kernel += quasisep.Matern32(p["scale"], p["drift"])
        return -GaussianProcess(kernel, t, diag=p["noise"]).log_probability(y)

    rng = np.random.default_rng(0)
    t = np.sort(rng.uniform(0, 500, 5000))
    y = rng.normal(np.sin(t + 0.1 * np.sin(0.3 * t)), 0.3)
    start = {"omega": 2.0, "quality": 3.0, "swing": 1.0, "scale": 2.0, "drift": 0.5, "noise": 0.2}
    logs = {name: jnp.log(jnp.float32(value)) for name, value in start.items()}
    return Workload(jax.value_and_grad(loss), (logs, *single(t, y)))


def ott_sinkhorn_gradient() -> Workload:
    """OTT's first tutorial: the entropic cost between two clouds, and its gradient to one."""
    from ott.geometry.pointcloud import PointCloud
    from ott.solvers import linear

    def cost(x, y):
        return linear.solve(PointCloud(x, y)).reg_ot_cost

    rng = np.random.default_rng(0)
    clouds = single(rng.normal(0, 1, (400, 2)), rng.normal(0.5, 1, (500, 2)))
    return Workload(jax.value_and_grad(cost), clouds)


def pennylane_vqe() -> Workload:
    """PennyLane's ground state of hydrogen on four qubits: 100 steps of descent, from 32 angles."""
    import pennylane as qml

    # PennyLane 0.45 still calls this name, which JAX has removed.
    jax.core.is_concrete = lambda x: (
        not isinstance(x, jax.core.Tracer) or x.to_concrete_value() is not None
    )
    molecule = qml.qchem.Molecule(["H", "H"], np.array([[0, 0, -0.70108983], [0, 0, 0.70108983]]))
    hamiltonian, qubits = qml.qchem.molecular_hamiltonian(molecule)

    @qml.qnode(qml.device("default.qubit", wires=qubits), interface="jax")
    def energy(angle):
        qml.BasisState(qml.qchem.hf_state(2, qubits), range(qubits))
        qml.DoubleExcitation(angle, range(qubits))
        return qml.expval(hamiltonian)

    def descend(angle, _):
        value, slope = jax.value_and_grad(energy)(angle)
        return angle - 0.4 * slope, value

    def minimise(angle):
        return lax.scan(descend, angle, length=100)

    return Workload(jax.vmap(minimise), single(np.random.default_rng(0).uniform(-1, 1, 32)))


SCIENTIFIC_TUTORIALS: dict[str, Callable[[], Workload]] = {
    "blackjax_hmc_chains": blackjax_hmc_chains,
    "dynamax_hmm_em": dynamax_hmm_em,
    "dynamax_pendulum_ekf": dynamax_pendulum_ekf,
    "diffrax_sde_paths": diffrax_sde_paths,
    "optimistix_ode_fit": optimistix_ode_fit,
    "tinygp_quasiseparable_train": tinygp_quasiseparable_train,
    "ott_sinkhorn_gradient": ott_sinkhorn_gradient,
    "pennylane_vqe": pennylane_vqe,
}
