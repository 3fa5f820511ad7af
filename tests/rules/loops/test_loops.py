"""The "hoist" rule, and gradients taken outside the decorator."""

import jax
import jax.ad_checkpoint
import jax.numpy as jnp
import jaxfuse
import models
import pytest
from checks import assert_same, check_lowered, count_in_loops, fuse, random
from counting import count_dots, count_lowered, dots_in
from flax import linen as nn
from jax import lax
from rewriting import rules_used


def rnn(weights, h, xs, wrap=lambda step: step, **options):
    def step(h, x):
        h = jnp.tanh(jnp.sin(x) @ weights[0] + h @ weights[1])
        return h, h

    return jnp.sum(lax.scan(wrap(step), h, xs, **options)[1] ** 2)


def rnn_args(steps=6):
    return random([(5, 4), (4, 4)], (3, 4), (steps, 3, 5))


def dots_per_step(fn, *args, **options):
    return dots_in(count_in_loops(check_lowered(fn, *args, **{"rules": None} | options)))


@pytest.mark.parametrize("policy", ["always", "auto"])
def test_a_stock_lstm_has_one_dot_left_per_step(policy):
    model, xs = nn.RNN(nn.LSTMCell(32)), random((2, 200, 32))[0]
    assert dots_per_step(model.apply, model.init(jax.random.key(0), xs), xs, policy=policy) == 1


@pytest.mark.parametrize(
    ("options", "copies"), [({}, 1), ({"reverse": True}, 1), ({"unroll": 2}, 2)]
)
def test_only_the_recurrence_stays_in_both_loops(options, copies):
    assert dots_per_step(jax.grad(lambda *args: rnn(*args, **options)), *rnn_args()) == 2 * copies


@pytest.mark.parametrize("steps", [0, 1])
def test_a_loop_too_short_to_gain_stays_right(steps):
    assert dots_in(count_lowered(check_lowered(jax.grad(rnn), *rnn_args(steps), rules=None))) <= 4


def test_a_fori_loop_that_indexes_its_inputs():
    def fn(weights, h, xs):
        return lax.fori_loop(1, 6, lambda i, h: jnp.tanh(xs[i] @ weights[0] + h @ weights[1]), h)

    assert dots_per_step(fn, *rnn_args()) == 1


def test_joins_leave_nested_loops():
    def fn(h, a, b):
        def inner(h):
            return lax.fori_loop(0, 3, lambda _, h: jnp.tanh(h @ a) * (h @ b), h)

        return lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, inner(s[1])), (0, h))[1]

    per_step = count_in_loops(check_lowered(fn, *random((3, 4), (4, 4), (4, 4)), rules=None))
    assert (dots_in(per_step), per_step["concatenate"]) == (1, 0)


def test_a_running_sum_that_is_read_in_the_loop_stays_there():
    def fn(total, xs):
        return lax.scan(lambda total, x: (total + jnp.tanh(x + total[0]).T @ x, total), total, xs)

    assert dots_per_step(fn, *random((5, 5), (6, 3, 5))) == 1


def test_a_narrow_running_sum_keeps_its_wide_type():
    def fn(xs):
        def step(state, x):
            h = state[0] + x
            return (h, state[1] + (h.T @ h).astype(jnp.float32)), None

        return lax.scan(step, (xs[0], jnp.zeros((2, 2))), xs * 0)[0][1]

    # Each step's product fits in float16, and their sum does not.
    assert dots_per_step(fn, jnp.full((8, 1, 2), 128, jnp.float16)) == 0


def test_a_symbolic_number_of_steps():
    weights, h, _ = rnn_args()
    xs = jax.ShapeDtypeStruct(jax.export.symbolic_shape("steps, 3, 5"), jnp.float32)
    for policy in "auto", "always":
        fused = jax.jit(jaxfuse.combine_parallel(jax.grad(rnn), policy=policy))
        exported = jax.export.export(fused)(weights, h, xs)
        for steps in 1, 7:
            assert_same(exported.call(*rnn_args(steps)), jax.grad(rnn)(*rnn_args(steps)))
    assert dots_in(count_in_loops(fused.lower(weights, h, xs))) == 2


@pytest.mark.parametrize("outside", [False, True])
def test_what_checkpoint_saves_stays_saved(outside):
    def loss(weights, h, xs):
        def step(h, x):
            return jnp.tanh(jnp.tanh(x @ weights[0] + h @ weights[1]) @ weights[2] / 16), None

        return lax.scan(jax.checkpoint(step), h, xs)[0].sum()

    def memory(fn):
        return jax.jit(fn).lower(*args).compile().memory_analysis().temp_size_in_bytes

    args = random([(4, 256), (4, 256), (256, 4)], (8, 4), (200, 8, 4))
    fused = jax.grad(fuse(loss, rules=None)) if outside else fuse(jax.grad(loss), rules=None)
    assert_same(jax.jit(fused)(*args), jax.jit(jax.grad(loss))(*args))
    assert memory(fused) < 1.5 * memory(jax.grad(loss))


def test_auto_does_not_store_every_step_of_a_large_batch():
    shapes = [(1024, 1024), (1024, 1024)], (1024, 1024), (512, 1024, 1024)
    args = jax.tree.map(
        lambda s: jax.ShapeDtypeStruct(s, jnp.float32),
        list(shapes),
        is_leaf=lambda s: type(s) is tuple,
    )
    assert dots_in(count_in_loops(jax.jit(jaxfuse.combine_parallel(rnn)).lower(*args))) == 2


@pytest.mark.parametrize("name", ["lstm", "gru", "multi_task", "llama_block", "inception"])
def test_gradients_taken_outside_merge_as_well_as_inside(name):
    model = getattr(models, name)("float32")

    def loss(params, *inputs):
        return sum(jnp.sum(y**2) for y in jax.tree.leaves(model.apply(params, *inputs)))

    args, options = (model.params, *model.inputs), {"rules": ("shared", "sum", "epilogue", "hoist")}
    outside = jax.grad(fuse(loss, **options))
    models.assert_same(jax.jit(outside)(*args), jax.jit(jax.grad(loss))(*args), "float32")
    inside = count_dots(fuse(jax.grad(loss), **options), *args)
    assert count_dots(outside, *args) <= inside < count_dots(jax.grad(loss), *args)


def test_a_loop_around_the_decorator_stores_no_more_weights_for_its_gradient(capsys):
    def loss(cell, weights, h):
        return lax.scan(lambda h, _: (cell(h, weights), None), h, length=7)[0].sum()

    def cell(h, weights):
        a, b = (jnp.sin(w) for w in weights)
        return jnp.tanh(h @ a) * (h @ b)

    args = random([(5, 5)] * 2, (3, 5))

    def stacked_weights(cell):
        jax.ad_checkpoint.print_saved_residuals(lambda *args: loss(cell, *args), *args)
        return capsys.readouterr().out.count("[7,5,5]")

    assert stacked_weights(fuse(cell)) <= stacked_weights(cell)
    assert_same(jax.grad(loss, 1)(fuse(cell), *args), jax.grad(loss, 1)(cell, *args))
    assert count_dots(jax.grad(lambda *args: loss(fuse(cell, rules=None), *args)), *args) == 3


def test_a_constant_half_of_a_joined_input_stays_right():
    def fn(w, h):
        def step(h, _):
            return jnp.tanh(jnp.concatenate([jnp.ones((3, 3)), h], 1) @ w), None

        return lax.scan(step, h, length=3)[0]

    assert dots_per_step(fn, *random((6, 3), (3, 3))) == 1


@pytest.mark.parametrize(("platform", "loops"), [("cpu", False), ("gpu", True)])
def test_loops_of_tiny_arrays_stay_apart_on_a_cpu(platform, loops):
    def systems(xs, ws):
        return [lax.fori_loop(0, 100, lambda _, x, w=w: jnp.cos(x @ w), x) for x, w in zip(xs, ws)]

    fused, args = jaxfuse.combine_parallel(systems, platform=platform), random(*[[(5, 5)] * 6] * 2)
    assert ("loops" in rules_used(fused, *args)) == loops
    assert_same(fused(*args), systems(*args))
