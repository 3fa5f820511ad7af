"""The "sum" and "hoist" rules keep terms that cancel together, and leave room for a total."""

import jax
import jax.numpy as jnp
import jaxfuse
import pytest
from checks import assert_same, check, check_lowered, count_in_loops, fuse, random
from counting import count_dots, dots_in
from jax import lax


@pytest.mark.parametrize(
    ("formula", "dots"),
    [
        ("c - p - q - r", 2),
        ("c + p - q - r", 1),
        ("p + (q + (r + c))", 1),
        ("p + (c + q) + r", 1),
        ("(c - d) + (p - q) + r", 1),
        ("p + q - c + r", 2),
        ("(p - c) + (q - d) + r", 3),
        ("(p + q - c) + (d - r)", 2),
    ],
)
def test_dots_are_joined_only_where_no_other_term_is_between(formula, dots):
    def fn(xs, ws, c, d):
        return eval(formula, dict(zip("pqr", map(jnp.dot, xs, ws)), c=c, d=d))

    args = random([(3, 5)] * 3, [(5, 4)] * 3, (3, 4), (3, 4))
    assert dots_in(check(fn, *args, rules="sum")) == dots


def test_a_bracket_of_other_terms_stays_exact():
    def fn(x, y, huge):
        return x @ x + y @ y + (huge - huge)

    args = *random((4, 4), (4, 4)), jnp.full((4, 4), 1e30)
    assert dots_in(check(fn, *args, rules="sum")) == 1


def test_a_float16_total_may_pass_what_float16_holds_on_its_way():
    def fn(c, x, y):
        return c + x @ x + y @ y

    args = [jnp.full((1, 1), value, jnp.float16) for value in (-60_000, 200, 201)]
    assert dots_in(check(fn, *args, rules="sum")) == 1


@pytest.mark.parametrize(
    ("update", "left"),
    [
        (lambda total, h, x: total + h.T @ h - x.T @ h, 0),
        (lambda total, h, x: total - (h.T @ h - 1), 1),
    ],
    ids=["dots alone", "with another term"],
)
def test_a_running_sum_leaves_its_loop_whole_or_not_at_all(update, left):
    def fn(xs):
        def step(state, x):
            h = jnp.tanh(state[0] + x)
            return (h, update(state[1], h, x)), None

        return lax.scan(step, (xs[0], jnp.ones((5, 5))), xs)[0]

    lowered = check_lowered(fn, *random((6, 3, 5)), rules="hoist")
    assert dots_in(count_in_loops(lowered)) == left


def test_the_report_says_why_terms_stay_apart():
    fused = fuse(lambda x, y, c: (x @ x - c) + y @ y, rules="sum")
    args = random((4, 4), (4, 4), (4, 4))
    assert "lose accuracy" in jaxfuse.explain(fused, *args).groups[0].reason
    assert count_dots(fused, *args) == 2
    assert_same(fused(*args), jax.jit(fused.__wrapped__)(*args))
