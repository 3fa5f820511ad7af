"""On a GPU, "auto" confirms its choice by a race. A clock that claims to be one is passed in."""

import gc

import jax
import jax.numpy as jnp
import jaxfuse
import pytest
import rigged
from checks import assert_same, random
from counting import count_dots
from jaxfuse._base.machine import cache_folder
from jaxfuse._engine.racing import trial, tuning_cache


def project(x, weights):
    return [jnp.tanh(x @ w) for w in weights]


ARGS = random((16, 32), [(32, 4)] * 8)


@pytest.fixture
def clock():
    clock = rigged.Clock()
    clock.platform = "gpu"
    return clock


def note_of(fused):
    return jaxfuse.explain(fused, *ARGS).notes[0]


@pytest.mark.parametrize(
    ("seconds", "dots"),
    [(lambda dots: dots, 1), (lambda dots: 1 / dots, 8), (lambda dots: 1, 1)],
    ids=["confirmed", "overruled", "a tie"],
)
def test_one_race_of_two_programs_decides(clock, seconds, dots):
    clock.seconds_by_dots, fused = seconds, clock.decorate(project, platform="gpu")
    assert "will be timed" in note_of(fused) and clock.races == 0
    assert_same(fused(*ARGS), project(*ARGS))
    tuning_cache._in_memory.clear()
    assert count_dots(fused, *ARGS) == jaxfuse.explain(fused, *ARGS).dots_after == dots
    assert (clock.races, len(clock.calls)) == (1, 2)
    assert f"estimated {seconds(8) / seconds(1):.2f}x" in note_of(fused)


@pytest.mark.parametrize(("here", "dots"), [("gpu", 8), ("cpu", 1)])
def test_what_cannot_be_raced_for_a_callback_runs_as_written_on_a_gpu_at_hand(clock, here, dots):
    def checked(x, weights):
        return project(jax.pure_callback(lambda x: x, x, x), weights)

    clock.platform, fused = here, clock.decorate(checked, platform="gpu")
    assert count_dots(fused, *ARGS) == dots and clock.races == 0
    assert "outside JAX" in note_of(fused)
    assert_same(fused(*ARGS), project(*ARGS))


def test_a_program_with_no_rewrite_is_not_raced(clock):
    fused = clock.decorate(project, platform="gpu")
    assert count_dots(fused, ARGS[0], ARGS[1][:1]) == 1
    assert clock.races == 0 and not cache_folder().exists()


@pytest.mark.parametrize(("here", "wanted"), [("cpu", "cpu"), ("tpu", "tpu"), ("cpu", "gpu")])
def test_nothing_runs_for_any_other_platform_or_a_gpu_that_is_not_at_hand(clock, here, wanted):
    clock.platform = here
    assert count_dots(clock.decorate(project, platform=wanted), *ARGS) == 1
    assert clock.races == 0


@pytest.mark.parametrize(
    ("flags", "races"),
    [
        ("--xla_gpu_deterministic_ops=true", 0),
        ("--xla_gpu_exclude_nondeterministic_ops", 0),
        ("--xla_gpu_autotune_level=0", 0),
        ("--xla_gpu_deterministic_ops=false --xla_gpu_autotune_level=2", 1),
    ],
)
def test_a_wish_for_determinism_in_the_flags(clock, monkeypatch, flags, races):
    # XLA reads its flags once, and must not see these.
    jax.jit(project)(*ARGS)
    monkeypatch.setenv("XLA_FLAGS", flags)
    fused = clock.decorate(project, platform="gpu")
    assert (count_dots(fused, *ARGS), clock.races) == (1, races)
    assert races or "deterministic" in note_of(fused)


def test_a_wish_for_determinism_in_the_options_of_a_jit(clock):
    jitted = jax.jit(project, compiler_options={"xla_gpu_deterministic_ops": True})
    fused = clock.decorate(jitted, platform="gpu")
    assert (fused.lower(*ARGS).as_text().count("dot_general"), clock.races) == (1, 0)
    assert jaxfuse.explain(fused, *ARGS).dots_after == 1 and "deterministic" in note_of(fused)


def test_a_decorated_function_in_a_loop_takes_part_in_the_same_race(clock):
    inner = clock.decorate(project, platform="gpu")

    def fn(x, weights):
        return jax.lax.map(lambda x: inner(x, weights), x[None])

    clock.seconds_by_dots, fused = lambda dots: 1 / dots, clock.decorate(fn, platform="gpu")
    assert (count_dots(fused, *ARGS), clock.races) == (8, 1)
    assert_same(fused(*ARGS), fn(*ARGS))


def test_a_sharded_step_with_a_typed_key_is_raced(clock):
    def fn(key, x, weights):
        return project(x, weights), jax.random.normal(key)

    mesh = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Auto,))
    places = [jax.NamedSharding(mesh, jax.P(*spec)) for spec in ((), ("d",), ())]
    args = jax.device_put([jax.random.key(0), *ARGS], places)
    assert_same(clock.decorate(fn, platform="gpu")(*args), fn(*args))
    assert clock.races == 1


def test_no_time_keeps_the_estimate(clock):
    fused = clock.decorate(project, platform="gpu", time_budget=0)
    assert (count_dots(fused, *ARGS), clock.races) == (1, 0)
    assert "time_budget is 0" in note_of(fused)


def test_the_processes_of_a_job_are_not_made_to_wait_for_each_other(clock, monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    fused = clock.decorate(project, platform="gpu")
    assert (count_dots(fused, *ARGS), clock.races) == (1, 0)
    assert "several processes" in note_of(fused)


def test_a_function_with_effects_is_not_run_twice(clock, capsys):
    def fn(x, weights):
        jax.debug.print("once")
        return project(x, weights)

    fused = clock.decorate(fn, platform="gpu")
    assert_same(fused(*ARGS), project(*ARGS))
    jax.effects_barrier()
    assert capsys.readouterr().out == "once\n" and "effects, so the cost model" in note_of(fused)


def test_with_no_room_nothing_is_allocated(clock, monkeypatch):
    monkeypatch.setattr(trial, "inputs_for", lambda *_: pytest.fail("it allocated"))
    clock.room, fused = 1000, clock.decorate(project, platform="gpu")
    assert (count_dots(fused, *ARGS), clock.races) == (1, 0)
    assert "too little free memory, so the cost model decides" in note_of(fused)


@pytest.mark.parametrize("error", [jax.errors.JaxRuntimeError, ValueError])
@pytest.mark.parametrize("moment", ["inputs", "rounds"])
def test_running_out_of_memory_costs_only_the_trial(clock, monkeypatch, moment, error):
    def exhausted(*_):
        raise error("RESOURCE_EXHAUSTED: Out of memory while allocating")

    if moment == "inputs":
        monkeypatch.setattr(trial, "inputs_for", exhausted)
    else:
        clock.rounds = exhausted
    fused = clock.decorate(project, platform="gpu")
    gc.collect()
    gc.disable()
    try:
        held = len(jax.live_arrays())
        assert count_dots(fused, *ARGS) == 1
        # At once, since the real call needs that memory next.
        assert len(jax.live_arrays()) == held
    finally:
        gc.enable()
    assert_same(fused(*ARGS), project(*ARGS))
    # Another process may have more room.
    assert "too little free memory" in note_of(fused) and not cache_folder().exists()
