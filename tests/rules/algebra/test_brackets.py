"""The guard for moved brackets vouches for ordinary data, and for none that cancels."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jaxfuse._graph import forms
from rewriting import rewritten, rules_used

N = 384
rng = np.random.default_rng(0)
A, B = rng.normal(size=(2, N, N))
DIFFERENCES = np.diff(np.eye(N + 1), axis=0)[:, :N]


def normal(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape)


def chain(a, b, v):
    return (a @ b) @ v


def adapter(x, w, a, b):
    return x @ (w + 0.5 * (a @ b))


def adapter_gradients(x, w, a, b):
    return jax.grad(lambda a, b: jnp.sum(adapter(x, w, a, b) ** 2), (0, 1))(a, b)


@pytest.fixture
def is_vouched_for(monkeypatch, every_rewrite_wins):
    """The written form gives NaN, so that it shows."""
    guarded = forms._Guarded.__call__

    def marked(guard, *operands, **settings):
        made = guard.function(*operands, **settings)
        holds = guard.holds(*made, *operands, **settings)
        return jnp.where(holds, guarded(guard, *operands, **settings), jnp.nan)

    def check(fn, *args):
        args = [x.astype(np.float32) for x in args]
        fused = rewritten("regroup", fn)
        assert rules_used(fused, *args) == {"regroup"}
        got, want = (jax.tree.leaves(f(*args)) for f in (fused, jax.jit(fn)))
        if any(np.isnan(x).any() for x in got):
            return False
        for x, y in zip(got, want):
            np.testing.assert_allclose(x, y, atol=1e-5 * np.abs(y).max())
        return True

    monkeypatch.setattr(forms._Guarded, "__call__", marked)
    yield check


ORDINARY = {
    "a vector": (chain, A, B, normal(N)),
    "columns": (chain, A, B, normal(N, 12)),
    "positive": (chain, abs(A), abs(B), abs(normal(N, 2))),
    "ones": (chain, np.ones((N, N)), np.ones((N, N)), np.ones(N)),
    "rows of zeros": (chain, A * (normal(N, 1) > 0), B, normal(N, 3) * [1, 0, 1]),
    "columns that are alike": (chain, A, B, normal(N, 1) + normal(N, 8) / 100),
    "small values": (chain, A / 1e3, B / 1e3, normal(N) / 1e5),
    "differences with no offset": (chain, DIFFERENCES, B, normal(N)),
    "an adapter": (adapter_gradients, normal(16, N), A, normal(N, 8), normal(8, N) / 9),
    "a new adapter": (adapter_gradients, normal(16, N), A, normal(N, 8), np.zeros((8, N))),
    "one token": (adapter, normal(1, N), A, normal(N, 16), normal(16, N) / 9),
}
ONE_ROW = np.arange(N)[:, None] == 7
CANCELLING = {
    "every row": (chain, DIFFERENCES, B + 1e3, normal(N)),
    "one row": (chain, np.where(ONE_ROW, DIFFERENCES, A), B + 1e3, normal(N)),
    "one of many rows": (chain, np.where(ONE_ROW, DIFFERENCES, A), B + 1e3, normal(N, 12)),
    "an offset that adds up": (chain, DIFFERENCES[:-1], B + 3, abs(normal(N, 12))),
    "a block between larger ones": (
        chain,
        np.where(np.arange(N)[:, None] < N // 2, DIFFERENCES, np.eye(N)),
        np.where(np.arange(N) < N // 2, B + 1e4, 1e4 * B),
        normal(N, 4) * np.kron(np.eye(2), np.ones((N // 2, 2))),
    ),
    "an overflow": (chain, A / 1e30, B * 1e30, normal(N) * 1e10),
    "an underflow": (chain, A * 1e18, B / 1e18, normal(N, 2) * [1, 1e-22]),
    "an infinity": (chain, A, np.where(ONE_ROW, np.inf, B), normal(N)),
    "one column of a sum": (
        adapter,
        normal(16, N),
        A - 500 * (normal(N, 8) @ normal(8, N)) * ONE_ROW.T,
        normal(N, 8),
        1e3 * normal(8, N) * ONE_ROW.T,
    ),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_data_keeps_the_new_brackets(is_vouched_for, name):
    assert is_vouched_for(*ORDINARY[name])


@pytest.mark.parametrize("name", CANCELLING)
def test_other_data_is_computed_as_written(is_vouched_for, name):
    assert not is_vouched_for(*CANCELLING[name])


def test_a_large_scale_comes_before_what_would_underflow(is_vouched_for):
    args = abs(A) * 1e-20, abs(B), abs(normal(N, 4)) * 1e-22
    assert is_vouched_for(lambda a, b, v: (1e20 * (a @ b)) @ v, *args)
