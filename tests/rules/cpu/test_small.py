"""Small matrices that are written out are as accurate as LAPACK's, and fail as they do.

Every size is rigged to be rewritten. `test_neighbours.py` has the default settings.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
import jaxfuse
import numpy as np
import pytest
from jax import lax
from rewriting import rules_used

pytestmark = pytest.mark.usefixtures("every_rewrite_wins")
COUNT = 600
TYPES = ["float32", "float64", "complex64", "complex128"]
every_type = pytest.mark.parametrize("dtype", TYPES)


@pytest.fixture(autouse=True)
def wide_types():
    with jax.enable_x64(True):
        yield


def normal(*shape, dtype, seed=0):
    real, imaginary = np.random.default_rng([seed, *shape]).standard_normal((2, COUNT, *shape))
    return real + 1j * imaginary if "complex" in dtype else real


def adjoint(a):
    return a.conj().swapaxes(-1, -2)


def conditioned(size, dtype, is_positive=False):
    """With as large a condition as leaves two digits."""
    u, v = (np.linalg.qr(normal(size, size, dtype=dtype, seed=seed))[0] for seed in (1, 2))
    scales = np.geomspace(1, 100 * np.finfo(dtype).eps, size)
    return (u * scales) @ adjoint(u if is_positive else v)


def badly_scaled(size, dtype, is_positive=False):
    a, rng = normal(size, size, dtype=dtype), np.random.default_rng(3)
    rows, columns = 10 ** rng.uniform(-8, 8, (2, COUNT, size, 1))
    if is_positive:
        return rows * (a @ adjoint(a) + np.eye(size)) * adjoint(rows)
    return rows * a * adjoint(columns)


def both(fn, *args):
    """The results as written, and rewritten."""
    fused = jaxfuse.combine_parallel(fn)
    assert "small" in rules_used(fused, *args)
    return [jax.tree.map(np.asarray, jax.jit(each)(*args)) for each in (fn, fused)]


def exact(x):
    return np.asarray(x, np.clongdouble)


def assert_as_small(plain, ours, dtype):
    """Errors, one for each matrix: in the middle of their range and at its end."""
    for share in (0.5, 1):
        assert np.quantile(ours, share) <= 4 * np.quantile(plain, share) + np.finfo(dtype).eps


@every_type
@pytest.mark.parametrize("size", [1, 2, 5, 8])
@pytest.mark.parametrize("matrices", [conditioned, badly_scaled])
def test_a_solve_leaves_as_small_a_residual(matrices, size, dtype):
    a, b = matrices(size, dtype).astype(dtype), normal(size, 2, dtype=dtype).astype(dtype)

    def residual(x):
        return (abs(exact(a) @ x - b) / (abs(exact(a)) @ abs(x)).max((1, 2), keepdims=True)).max(1)

    assert_as_small(*map(residual, both(jnp.linalg.solve, a, b)), dtype)


@every_type
@pytest.mark.parametrize("size", [2, 7])
@pytest.mark.parametrize("matrices", [conditioned, badly_scaled])
def test_cholesky_gives_the_matrix_back(matrices, size, dtype):
    a = matrices(size, dtype, is_positive=True).astype(dtype)
    scales = np.sqrt(abs(np.diagonal(exact(a), 0, 1, 2)))[..., None]

    def error(low):
        return (abs(exact(low) @ adjoint(low) - a) / scales / adjoint(scales)).max((1, 2))

    assert_as_small(*map(error, both(jnp.linalg.cholesky, a)), dtype)


@every_type
@pytest.mark.parametrize(
    ("shape", "mode"), [((3, 3), "reduced"), ((5, 2), "complete"), ((2, 4), "reduced")]
)
def test_qr_has_the_same_signs_at_any_scale(shape, mode, dtype):
    a, limits = normal(*shape, dtype=dtype), np.finfo(dtype)
    a[:50], a[50:100, :, 0] = np.triu(a[:50]), 0
    scales = np.resize([1, 1e6 * float(limits.tiny), float(limits.max) / 1e6], (COUNT, 1, 1))
    (q, r), ours = both(functools.partial(jnp.linalg.qr, mode=mode), (a * scales).astype(dtype))
    np.testing.assert_allclose(ours.Q, q, atol=2000 * limits.eps)
    np.testing.assert_allclose(ours.R / scales, r / scales, atol=2000 * limits.eps)


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@pytest.mark.parametrize("shape", [(4, 4), (5, 3), (2, 6)])
def test_lu_takes_the_same_pivots_also_at_ties_and_zeros(shape, dtype):
    a = normal(*shape, dtype=dtype)
    a[:100, :, 0], a[100:200, :, 1], a[200:300, :, 0] = 0, 0, np.resize([1, -1], shape[0])

    def factors(a):
        lu, pivots, order = lax.linalg.lu(a)
        return lu, pivots, order, lax.linalg.lu_pivots_to_permutation(pivots, shape[0])

    for plain, ours in zip(*both(factors, a.astype(dtype))):
        np.testing.assert_allclose(ours, plain, atol=1e-4)


def test_a_triangular_solve_reads_only_its_triangle_in_every_manner():
    names = "left_side", "lower", "transpose_a", "conjugate_a", "unit_diagonal"
    a = (normal(3, 3, dtype="complex") + 4 * np.eye(3)).astype("complex64")

    def solves(a, b):
        for flags in itertools.product([False, True], repeat=len(names)):
            manner = dict(zip(names, flags))
            is_read = np.tri(3, k=-manner["unit_diagonal"], dtype=bool)
            own = jnp.where(is_read if manner["lower"] else is_read.T, a, jnp.nan)
            yield lax.linalg.triangular_solve(own, b if manner["left_side"] else b.mT, **manner)

    plain, ours = both(lambda *args: list(solves(*args)), a, a[..., :2])
    for want, got in zip(plain, ours):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4, equal_nan=False)


FAILING = {
    "cholesky": jnp.linalg.cholesky,
    "inv": jnp.linalg.inv,
    "slogdet": lambda a: jnp.linalg.slogdet(a, method="lu"),
    "qr": jnp.linalg.qr,
}


@pytest.mark.parametrize("name", FAILING)
@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_singular_and_indefinite_matrices_fail_as_in_lapack(name, dtype):
    a = normal(4, 4, dtype=dtype)
    a = a + adjoint(a) + 3 * np.eye(4)
    for place in range(4):
        a[place:200:4, place], a[place:200:4, :, place] = 0, 0
    a[200:210], a[210:220] = 0, 1
    for plain, ours in zip(*map(jax.tree.leaves, both(FAILING[name], a.astype(dtype)))):
        np.testing.assert_array_equal(np.isfinite(ours), np.isfinite(plain))


@pytest.mark.parametrize("name", FAILING)
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_missing_value_stays_in_its_own_matrix(name, value):
    a = normal(4, 4, dtype="float32")
    a = a @ adjoint(a) + np.eye(4)
    a.reshape(COUNT, 16)[np.arange(160), np.arange(160) % 16] = value
    for plain, ours in zip(*map(jax.tree.leaves, both(FAILING[name], a.astype("float32")))):
        # Builds of LAPACK differ in which entries of an LU factor it reaches.
        assert name == "inv" or np.isfinite(ours[np.isfinite(plain)]).all()
        assert name != "cholesky" or (np.isfinite(ours) == np.isfinite(plain)).all()
        np.testing.assert_allclose(ours[160:], plain[160:], atol=1e-4)


@pytest.mark.parametrize(
    "fn", [jnp.linalg.inv, lambda a: jnp.linalg.slogdet(a)[1], jnp.linalg.cholesky]
)
def test_gradients_are_written_out_too(fn):
    a = normal(4, 4, dtype="float64")
    gradient = jax.grad(lambda a: jnp.sin(fn(a @ a.mT + jnp.eye(4))).sum())
    np.testing.assert_allclose(*both(gradient, a), atol=1e-11)
    assert "lapack" not in jax.jit(jaxfuse.combine_parallel(gradient)).lower(a).as_text()


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_complex_values_are_the_same_as_pairs(dtype):
    def fn(x):
        z = lax.conj(x) * (1 + 2j) - jnp.exp(1j * x[::-1])
        return jnp.concatenate([z.sum(0, keepdims=True), jnp.where(z.real > 0, -z, x)[1:] @ z])

    x, fused = normal(3, 3, dtype=dtype).astype(dtype), jaxfuse.combine_parallel(jax.vmap(fn))
    assert "lanes" in rules_used(fused, x)
    np.testing.assert_allclose(fused(x), jax.vmap(fn)(x), rtol=1e-4, atol=1e-4)
