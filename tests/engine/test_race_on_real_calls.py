"""Under "measure", a step that made-up inputs cannot serve is timed on its own calls."""

import json

import equinox
import jax
import jax.numpy as jnp
import jaxfuse
import pytest
from checks import assert_same, random
from counting import count_dots
from jaxfuse._base.machine import cache_folder
from jaxfuse._base.steps import BOLD, ESTIMATED, WRITTEN
from jaxfuse._engine.racing import tuning_cache

# "auto" merges the first group, and only the bold program the second.
ARGS = random((2048, 128), [(128, 2)] * 8, (24, 32), [(32, 16), (32, 24), (32, 16)])
DOTS = {WRITTEN: 11, ESTIMATED: 4, BOLD: 2}


def project(x, heads, y, weights):
    return [x @ w for w in heads], [y @ w for w in weights]


@pytest.mark.parametrize("winner", DOTS)
@pytest.mark.parametrize("jit", [lambda fn: fn, jax.jit, equinox.filter_jit])
def test_a_step_with_a_callback_is_raced_and_its_winner_stored(call_times, jit, winner):
    call_times.update(dict.fromkeys(DOTS, 0.02) | {winner: 0.01})
    seen, traces = [], []

    def logging(*args):
        traces.append(None)
        jax.debug.callback(lambda: seen.append(None))
        return project(*args)

    step = jaxfuse.combine_parallel(jit(logging), policy="measure")
    for _ in range(25):
        assert_same(step(*ARGS), project(*ARGS))
    jax.effects_barrier()
    assert (len(seen), len(traces)) == (25, 1)
    (entry,) = cache_folder().glob("*.json")
    assert json.loads(entry.read_text())["winner"] == winner
    tuning_cache._in_memory.clear()
    report = jaxfuse.explain(step, *ARGS)
    assert "Timed on its own calls" in report.notes[0]
    assert report.dots_after == count_dots(step, *ARGS) == DOTS[winner]
    # As in a new process, nothing is timed now.
    call_times.clear()
    again = jaxfuse.combine_parallel(jit(logging), policy="measure")
    assert_same([again(*ARGS) for _ in range(4)], [project(*ARGS)] * 4)


def test_a_while_loop_runs_as_long_as_its_own_arguments_say(call_times):
    call_times.update({WRITTEN: 0.01, ESTIMATED: 0.02, BOLD: 0.02})

    def looping(steps, *args):
        return project(*args), jax.lax.fori_loop(0, steps, lambda _, n: n + 1, 0)

    step = jaxfuse.combine_parallel(jax.jit(looping), policy="measure")
    assert [int(step(jnp.int32(n), *ARGS)[1]) for n in range(300, 325)] == [*range(300, 325)]
    assert jaxfuse.explain(step, jnp.int32(0), *ARGS).dots_after == DOTS[WRITTEN]
