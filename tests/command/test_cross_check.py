"""`--compare` runs both programs on one call's arguments, and notices a wrong rewrite."""

import warnings

import jax
import jax.numpy as jnp
import jaxfuse
import numpy as np
import optax
import pytest
from checks import assert_same, random
from jax import lax
from jaxfuse._base import timing
from jaxfuse._rules.cpu import short

ROWS, MATRIX = random((50_000, 3), (3, 3))
pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="Its rule is for a CPU.")


@pytest.fixture(autouse=True)
def comparing():
    # These two would take a loop's dot before "tiny" does.
    jaxfuse.enable(compare=True, without=["small", "lanes"])
    yield
    jaxfuse.disable()


@pytest.fixture
def plant(monkeypatch):
    """It has "tiny" pass its result through a mistake."""
    right = short._written_out

    def plant(mistake):
        monkeypatch.setattr(short, "_written_out", lambda *x, **own: mistake(right(*x, **own)))

    return plant


def text():
    return " ".join(str(jaxfuse.summary()).split())


def rotate(rows, matrix):
    return rows @ matrix


@pytest.mark.parametrize("donated", [(), (0,)])
@pytest.mark.parametrize(
    "mistake",
    [
        lambda y: y * 1.001,
        lambda y: y[::-1],
        lambda y: y.at[::64].set(jnp.nan),
        lambda y: y.at[:, 2].set(0),
    ],
    ids=["slightly", "out of order", "some NaNs", "one column"],
)
def test_a_wrong_rule_is_caught_before_any_result_gets_out(plant, mistake, donated):
    plant(mistake)
    step, inputs = jax.jit(rotate, donate_argnums=donated), [ROWS + 0 for _ in range(30)]
    with pytest.warns(RuntimeWarning, match="rotate: Its results DIFFER") as caught:
        results = [step(x, MATRIX) for x in inputs]
    assert_same(results, [rotate(ROWS, MATRIX)] * 30)
    assert len(caught) == 1 and [x.is_deleted() for x in inputs] == [bool(donated)] * 30
    assert "A rewrite is WRONG" in text() and "Verdict: none, since the results differ" in text()


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_wrong_gradient_shows_in_a_small_update_of_the_weights(plant, dtype):
    plant(lambda y: -y)

    def train(matrix, *, rows):
        loss = lambda w: jnp.mean(jnp.sin(rows @ w + 1).astype(dtype))  # noqa: E731
        return matrix - 1e-3 * jax.grad(loss)(matrix)

    with pytest.warns(RuntimeWarning, match="WRONG"):
        jax.jit(train)(MATRIX, rows=ROWS)


def test_neither_a_key_nor_the_edge_of_a_domain_hides_a_wrong_rule(plant):
    plant(lambda y: 2 * y)
    step = jax.jit(lambda p, matrix, key: (p @ matrix * jnp.sqrt(1 - p), jax.random.split(key)))
    with pytest.warns(RuntimeWarning, match="WRONG"):
        step(jnp.minimum(ROWS + 0.5, 1), MATRIX, jax.random.key(0))


def test_a_residual_of_constants_is_no_alarm(plant):
    plant(lambda y: y * (1 + 2**-23))
    wanted = ROWS @ MATRIX
    with warnings.catch_warnings(action="error"):
        jax.jit(lambda scale: jnp.abs(ROWS @ (scale * MATRIX) - wanted).max())(1.0)
    assert "DIFFER" not in text()


def test_a_while_loop_is_not_run_on_other_inputs(plant):
    plant(lambda y: 2 * y)

    def step(rows, matrix, ends):
        return rows @ matrix, lax.while_loop(lambda t: t != ends[1], lambda t: t + ends[0], 0.0)

    with pytest.warns(RuntimeWarning, match="this may be why"):
        assert jax.jit(step)(ROWS, MATRIX, jnp.array([1.0, 7.0]))[1] == 7


def test_a_right_rule_is_said_to_be_checked():
    step = jax.jit(lambda rows, scale, matrix: scale * rows @ matrix, static_argnums=1)
    with warnings.catch_warnings(action="error"):
        assert_same(step(ROWS, 2, matrix=MATRIX), 2 * ROWS @ MATRIX)
    assert "For 1 of 1 rewritten steps, the first call gave plain JAX's results" in text()


def test_adam_on_a_gradient_that_is_all_rounding_is_no_alarm():
    def loss(params, x):
        logits = jnp.hstack([x @ w for w in params["heads"]]) + x[:, :1] * params["shift"]
        return -jax.nn.log_softmax(logits)[:, 0].mean()

    def train(params, x):
        adam = optax.adam(1e-3)
        return adam.update(jax.grad(loss)(params, x), adam.init(params))[0]

    x, heads = random((1024, 256), [(256, 2)] * 12)
    with warnings.catch_warnings(action="error"):
        jax.jit(train)({"heads": [w / 8 for w in heads], "shift": jnp.zeros(1024)[:, None]}, x)
    assert "rewrote 1 of 1" in text() and "DIFFER" not in text()


def chaos(rows, matrix):
    return lax.fori_loop(0, 60, lambda _, x: jnp.sin(9 * x @ matrix), rows)


def test_a_chaotic_system_is_said_to_amplify_rounding(plant):
    plant(lambda y: y * (1 + 2**-23))
    with warnings.catch_warnings(action="error"):
        jax.jit(chaos)(ROWS, MATRIX)
    assert "Its results differ" in text() and "It amplifies rounding" in text()


def test_a_sampler_that_has_no_input_to_move_gets_the_likely_cause(plant):
    plant(lambda y: y * (1 + 2**-23))
    with pytest.warns(RuntimeWarning, match="amplifies rounding, and this may be why"):
        jax.jit(lambda key: chaos(jax.random.normal(key, ROWS.shape), MATRIX))(jax.random.key(0))
    assert "goes on as written" in text()


def logging(rows, matrix):
    jax.debug.callback(lambda: seen.append(None))
    return rows @ matrix


def calling_out(rows, matrix):
    return rows @ jax.pure_callback(lambda x: seen.append(None) or np.asarray(x), matrix, matrix)


seen = []


@pytest.mark.parametrize(
    ("fn", "cause"), [(logging, "it has effects"), (calling_out, "it calls code outside JAX")]
)
def test_a_step_that_must_not_run_twice_is_said_not_to_be_compared(fn, cause):
    seen.clear()
    jax.block_until_ready(jax.jit(fn)(ROWS, MATRIX)), jax.effects_barrier()
    assert len(seen) == 1 and f"Results were not compared, since {cause}" in text()


def test_with_no_room_for_a_copy_nothing_is_compared(monkeypatch):
    monkeypatch.setattr(timing.Clock, "free_bytes", lambda _: 1.5 * ROWS.nbytes)
    assert_same(jax.jit(rotate, donate_argnums=0)(ROWS + 0, MATRIX), ROWS @ MATRIX)
    assert "Results were not compared, since there is no room" in text()
