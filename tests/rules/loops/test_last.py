"""A carry that no step reads."""

import jax
import jax.numpy as jnp
import jaxfuse
import pytest
from checks import assert_same, count_in_loops, random
from jax import lax
from rewriting import rules_used

X, DATA, XS = random((4, 16), (16, 2048), (24, 4, 16))


def density(x):
    return jnp.log1p(jnp.square(x @ DATA)).sum(1)


def check(fn, *args):
    fused = jax.jit(jaxfuse.combine_parallel(fn))
    assert_same(fused(*args), jax.jit(fn)(*args))
    return (
        "last" in rules_used(fused, *args)
        and not count_in_loops(fused.lower(*args))["log_plus_one"]
    )


@pytest.mark.parametrize("steps", [0, 1, 5])
@pytest.mark.parametrize("is_of_the_old_state", [False, True])
def test_a_loop_of_any_length(steps, is_of_the_old_state):
    def step(_, state):
        return (x := jnp.sin(state[0]) + 1), density(state[0] if is_of_the_old_state else x)

    assert check(lambda x, n: lax.fori_loop(0, n, step, (x, x[:, 0])), X, jnp.asarray(steps))


@pytest.mark.parametrize("reverse", [False, True])
def test_it_reads_the_last_input_of_a_scan(reverse):
    def step(state, x):
        return (jnp.sin(state[0] + x), density(x * state[0])), state[0][0]

    assert check(lambda x, xs: lax.scan(step, (x, x[:, 0]), xs, reverse=reverse), X, XS)


def test_a_carry_that_the_condition_reads_stays():
    def step(state):
        return (x := state[0] / 2), density(x)

    assert not check(lambda x: lax.while_loop(lambda s: s[1][0] > 9, step, (x, x[:, 0] + 99)), X)


def test_a_callback_runs_at_every_step():
    calls = []

    def step(_, state):
        value = density(state[0])
        return state[0] / 2, jax.pure_callback(lambda x: calls.append(1) or x, value, value)

    jax.block_until_ready(
        jaxfuse.combine_parallel(lambda x: lax.fori_loop(0, 9, step, (x, x[:, 0])))(X)
    )
    assert len(calls) == 9
