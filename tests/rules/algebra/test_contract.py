"""Contractions in many spellings, under the default settings."""

import jax
import jax.numpy as jnp
import jaxfuse
import numpy as np
import optax
import pytest
import rigged
from checks import assert_same, random
from jax import lax
from neighbours.examples import gradient
from rewriting import rules_used
from seeds import seeds

IDS = np.random.default_rng(0).integers(-3, 520, (4, 64))
SQUARES = [(256, 256)] * 2


def hot(ids=IDS, **options):
    return jax.nn.one_hot(ids, 512, **options)


def outer(x, y):
    return jax.vmap(jnp.outer)(x, y)


def clipped(w, x):
    grads = jax.vmap(jax.grad(lambda w, x: jnp.sum(jnp.tanh(x[None] @ w) ** 2)), (None, 0))(w, x)
    return optax.per_example_global_norm_clip([grads], 0.5)[0][0]


def attend(q, keys):
    return jnp.einsum("qhd,khd->hqk", q, keys)


SPELLINGS = {
    "two vmaps": (
        jax.vmap(jax.vmap(lambda x, y: (x * y).sum(), (None, 0)), (0, None)),
        [(64, 32)] * 2,
    ),
    "a mean": (lambda x, y: (x[:, :, None] * y).mean(1), [(64, 48), (48, 32)]),
    "repeat": (lambda q, k: attend(q, jnp.repeat(k, 4, 1)), [(2, 8, 32), (256, 2, 32)]),
    "tile": (lambda q, k: attend(q, jnp.tile(k, (1, 4, 1))), [(2, 8, 32), (256, 2, 32)]),
    "scaled repeat": (lambda q, k: attend(q, jnp.repeat(k, 4, 1) / 8), [(2, 8, 32), (256, 2, 32)]),
    "one hot": (lambda table: hot() @ table, [(512, 24)]),
    "one hot first": (lambda table: jnp.einsum("vbt,dv->btd", hot(axis=0), table), [(24, 512)]),
    "compared": (lambda t: (IDS[..., None] == jnp.arange(512)).astype(t.dtype) @ t, [(512, 24)]),
    "bytes": (lambda t: jax.nn.one_hot(IDS.astype("uint8"), 256) @ t, [(256, 24)]),
    "rows of an identity": (lambda table: jnp.eye(512)[jnp.asarray(IDS)] @ table, [(512, 24)]),
    "bins": (lambda x: jnp.einsum("btv,btd->bvd", hot(), x), [(4, 64, 24)]),
    "cross-entropy": (lambda x: jnp.sum(hot() * jax.nn.log_softmax(x), -1), [(4, 64, 512)]),
    "masked": (lambda x: jnp.where(hot(dtype=bool), x, 0).sum(), [(4, 64, 512)]),
    "diagonal matrix": (lambda w, d: w @ jnp.diag(d), [(256, 256), (256,)]),
    "scaled identity": (lambda w, d: (jnp.eye(256) * d) @ w, [(256, 256), (256,)]),
    "block diagonal": (lambda a, x: jnp.kron(jnp.eye(16), a) @ x, [(16, 16), (256, 32)]),
    "diagonal": (lambda a, b: jnp.diag(a @ b), SQUARES),
    "variances": (
        lambda a, b: jnp.diagonal(jnp.exp(a[:1] - a[0][:, None]) - b.T @ b / 64),
        SQUARES,
    ),
    "batch of diagonals": (jax.vmap(lambda a: jnp.diag(a @ a.T)), [(4, 128, 64)]),
    "indexed diagonal": (lambda a, b: (a @ b)[jnp.arange(256), jnp.arange(256)], SQUARES),
    "einsum diagonal": (lambda a, b: jnp.einsum("ii->i", a @ b), SQUARES),
    "trace": (lambda a, b: jnp.trace(a @ b + a), SQUARES),
    "masked trace": (lambda a, b: jnp.sum(a @ b * jnp.eye(256)) / 16, SQUARES),
    "kronecker": (lambda a, b, v: jnp.kron(a, b) @ v, [(16, 24), (20, 12), (288,)]),
    "three factors": (lambda a, v: v @ jnp.kron(a, jnp.kron(a, a)), [(8, 8), (512,)]),
    "outer product": (lambda u, v, w: jnp.outer(u, v) @ w, [(256,), (256,), (256, 64)]),
    "norms": (lambda x, y: jnp.linalg.norm(outer(x, y), axis=(1, 2)), [(16, 64), (16, 96)]),
    "squares": (lambda x, y: jnp.mean(outer(x, y) ** 2, 0), [(16, 64), (16, 96)]),
    "divided": (lambda x, y: jnp.sum(outer(x, y) / (2 + x[:, :1, None]), 0), [(16, 64), (16, 96)]),
    "optax": (clipped, [(64, 96), (16, 64)]),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_and_its_gradient(name):
    fn, shapes = SPELLINGS[name]
    args = random(*shapes)
    for each in fn, gradient(fn, tuple(range(len(args)))):
        assert "contract" in rules_used(each, *args)
        assert_same(jaxfuse.combine_parallel(each)(*args), jax.jit(each)(*args))
    assert "contract" not in rules_used(jaxfuse.combine_parallel(fn, platform="tpu"), *args)


@pytest.mark.parametrize("name", ["two vmaps", "repeat", "one hot", "bins", "diagonal", "squares"])
def test_bfloat16(name):
    fn, shapes = SPELLINGS[name]
    args = random(*shapes, dtype=jnp.bfloat16)
    assert_same(jaxfuse.combine_parallel(fn)(*args), jax.jit(fn)(*args))
    assert ("contract" in rules_used(fn, *args)) == (name != "squares")


LOOKALIKES = {
    "another diagonal": lambda a, b: jnp.diag(a @ b, 1),
    "a shifted identity": lambda a, b: jnp.eye(256, k=1) @ a,
    "a triangle": lambda a, b: jnp.tril(a) @ b,
    "a mask off the diagonal": lambda a, b: jnp.where(jnp.eye(256) > 0, 0, a @ b).sum(),
    "smoothed labels": lambda a, b: (0.9 * jax.nn.one_hot(IDS[0], 256) + 0.1) @ a,
    "a function of an identity": lambda a, b: jnp.exp(jnp.eye(256)) @ a,
    "a product that is also returned": lambda a, b: (c := a @ b, jnp.diag(c))[::-1],
    "a scale": lambda a, b: jnp.sum(a * b[0], 1),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_what_only_looks_alike_is_left_alone(name):
    fn, args = LOOKALIKES[name], random(*SQUARES)
    assert "contract" not in rules_used(fn, *args)
    assert_same(jaxfuse.combine_parallel(fn)(*args), jax.jit(fn)(*args))


def test_a_dot_for_exact_products_asks_for_the_highest_precision():
    fn, shapes = SPELLINGS["two vmaps"]
    fused = jaxfuse.combine_parallel(fn)
    assert "precision = [HIGHEST, HIGHEST]" in jax.jit(fused).lower(*random(*shapes)).as_text()


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_factors_that_leave_the_range_in_another_order_run_as_written(scale):
    fn, shapes = SPELLINGS["squares"]
    x, y = random(*shapes)
    assert_same(
        jaxfuse.combine_parallel(fn)(x * scale, y / scale), jax.jit(fn)(x * scale, y / scale)
    )


def test_a_mask_still_hides_an_infinity():
    def fn(x, table):
        return jnp.where(hot(IDS[0], dtype=bool), x, 0).repeat(2, 0) @ table

    x, table = random((64, 1), (512, 64))
    x = jnp.where((IDS[0] < 0)[:, None] | (IDS[0] >= 512)[:, None], jnp.inf, x).at[0].set(1)
    assert_same(jaxfuse.combine_parallel(fn)(x, table), jax.jit(fn)(x, table))


def random_formula(seed):
    """Arrays of small whole numbers go through views, products and masks, into a sum."""
    rng = np.random.default_rng(seed)

    def pick(choices):
        return choices[rng.integers(len(choices))]

    def given(*sizes):
        return lax.optimization_barrier(jnp.asarray(rng.integers(-2, 3, sizes), "float32"))

    def matrix(rows, columns, depth):
        def again(rows=rows, columns=columns):
            return matrix(rows, columns, depth - 1)

        ids, half = jnp.asarray(rng.integers(-1, columns + 1, rows)), rows // pick([2, 3])
        ways = [
            lambda: again(columns, rows).T,
            lambda: again(columns, rows).reshape(rows, columns),
            lambda: again() * again(),
            lambda: again() * given(*pick([(), (columns,), (rows, 1)])),
            lambda: pick([jnp.negative, jnp.square, jnp.abs, lambda x: x / 2, lambda x: x + 1])(
                again()
            ),
            lambda: jnp.outer(given(rows), given(columns)),
            lambda: jnp.broadcast_to(given(columns), (rows, columns)),
            lambda: jax.nn.one_hot(ids, columns),
            lambda: jnp.where(jax.nn.one_hot(ids, columns, dtype=bool), again(), 0),
            lambda: again(columns=(k := pick([1, 4, 6]))) @ again(rows=k),
        ]
        if rows == columns:
            ways += [lambda: jnp.eye(rows), lambda: jnp.diag(given(rows))] * 2
        if half and rows % half == 0:
            ways += [lambda: jnp.repeat(again(half), rows // half, 0)]
            ways += [lambda: jnp.tile(again(half), (rows // half, 1))]
        if rows % 2 == columns % 2 == 0:
            ways += [lambda: jnp.kron(again(2, 2), again(rows // 2, columns // 2))]
        return pick(ways)() if depth and rng.random() < 0.85 else given(rows, columns)

    def total():
        m, k, n = (pick([4, 6, 12]) for _ in range(3))
        roots = [
            lambda: matrix(m, k, 3) @ matrix(k, n, 2),
            lambda: matrix(m, k, 3).sum(pick([0, 1, None])),
            lambda: jnp.sum(matrix(m, k, 2)[:, :, None] * matrix(k, n, 2), pick([0, 1, 2, (0, 1)])),
            lambda: pick([jnp.trace, jnp.diag])(matrix(m, m, 3)),
        ]
        return pick(roots)()

    return [total() for _ in range(8)]


@pytest.mark.parametrize("seed", seeds(quick=20))
def test_random_formulas_are_exact_on_whole_numbers(seed):
    def fn():
        return random_formula(seed)

    with rigged.every_rewrite_wins():
        fused = jaxfuse.combine_parallel(fn, rules=["contract", "short"][: 1 + seed % 2])
        assert rules_used(fused)
        assert_same(jax.jit(fused)(), jax.jit(fn)())
