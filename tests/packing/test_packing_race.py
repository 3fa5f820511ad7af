"""`prepack` races the model packed and unpacked. A scripted clock is passed in."""

import jax
import jax.numpy as jnp
import jaxfuse
import pytest
import rigged
from checks import assert_same, random
from jaxfuse._engine.racing import tuning_cache
from jaxfuse._packing import parts
from test_packing import gated, gated_params, held


class Clock(rigged.Clock):
    speedup = 1.5

    def rounds(self, calls, agree):
        self.races, self.calls = self.races + 1, calls
        while True:
            # The estimate's choice comes first, and the model as written second.
            yield [self.speedup if index == 1 else 1 for index in range(len(calls))]


@pytest.fixture
def clock():
    return Clock()


def model(layers, x):
    for layer in layers:
        x = jnp.tanh(gated(layer, x) / 256)
    return x


def model_args(layers=3):
    return [gated_params(256, 768, seed=seed) for seed in range(layers)], *random((4, 256))


def actions(plan):
    return {weight.action for weight in jaxfuse.explain(plan).weights}


@pytest.mark.parametrize("policy", ["auto", "measure"])
@pytest.mark.parametrize(("speedup", "wanted"), [(1.5, {"transposed"}), (0.7, {"left"})])
def test_weights_stay_if_the_packed_model_measures_slower(clock, policy, speedup, wanted):
    clock.speedup, (params, x) = speedup, model_args()
    plan = jaxfuse.prepack(clock.decorate(model, policy=policy), params, x)
    assert actions(plan) == wanted and clock.races == 1
    assert f"estimated {speedup:.2f}x" in str(plan)
    assert_same(plan.apply(plan.pack(params), x), model(params, x))


def test_a_join_that_is_estimated_to_gain_little_is_packed_if_it_wins():
    clock, (params, x) = rigged.Clock(), model_args()
    plan = jaxfuse.prepack(clock.decorate(model), params, x)
    assert actions(plan) == {"transposed", "joined and transposed"} and len(clock.calls) == 3
    assert_same(plan.apply(plan.pack(params), x), model(params, x))


@pytest.mark.parametrize(("speedup", "wanted"), [(1.5, "joined"), (0.7, "left")])
def test_small_weights_are_timed_too(clock, speedup, wanted):
    def scores(heads, x):
        return [x @ head for head in heads]

    clock.speedup, (heads, x) = speedup, random([(16, 2)] * 8, (32, 16))
    plan = jaxfuse.prepack(clock.decorate(scores), heads, x)
    assert (actions(plan), clock.races) == ({wanted}, 1)
    assert_same(plan.apply(plan.pack(heads), x), scores(heads, x))


def test_another_process_reads_the_winner(clock):
    clock.speedup = 0.5
    assert actions(jaxfuse.prepack(clock.decorate(model), *model_args())) == {"left"}
    tuning_cache._in_memory.clear()
    clock.speedup = 1.5
    assert actions(jaxfuse.prepack(clock.decorate(model), *model_args())) == {"left"}
    assert clock.races == 1


def test_without_time_the_estimate_stands(clock):
    plan = jaxfuse.prepack(clock.decorate(model, time_budget=0), *model_args())
    assert actions(plan) == {"transposed"} and clock.races == 0
    assert "the cost model decides" in str(plan)


def test_the_processes_of_a_job_ask_no_clock(clock, monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    plan = jaxfuse.prepack(clock.decorate(model), *model_args())
    assert actions(plan) == {"transposed"} and clock.races == 0


@pytest.mark.parametrize(("speedup", "wanted"), [(1.5, {"transposed", "left"}), (0.7, {"left"})])
def test_a_large_model_is_timed_on_its_first_layers(clock, monkeypatch, speedup, wanted):
    def fn(params, tokens):
        return jax.jit(model)(params["layers"], params["table"][tokens])

    monkeypatch.setattr(parts, "MOST_BYTES", 5 * 2**20)
    params = {"layers": model_args(layers=8)[0], "table": random((8192, 256))[0]}
    clock.speedup, tokens = speedup, jnp.arange(4)
    plan = jaxfuse.prepack(clock.decorate(fn), params, tokens)
    assert actions(plan) == wanted and "arrays were used" in str(plan)
    assert all(0 < held(call.args) <= parts.MOST_BYTES for call in clock.calls)
    assert_same(plan.apply(plan.pack(params), tokens), fn(params, tokens))


def test_a_weight_too_large_to_copy_is_left_to_the_estimate(clock):
    w, x = (jax.ShapeDtypeStruct((rows, 2**16), jnp.float32) for rows in (2**16, 4))
    plan = jaxfuse.prepack(clock.decorate(lambda w, x: x @ w), w, x)
    assert actions(plan) == {"transposed"} and clock.races == 0
    assert "the cost model decides" in str(plan)


def test_an_example_of_shapes_with_huge_results_is_not_run(clock):
    def fn(heads, x):
        return [x @ head for head in heads], x @ x.T

    head, x = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in [(16, 2), (20_000, 16)])
    plan = jaxfuse.prepack(clock.decorate(fn), [head] * 8, x)
    assert actions(plan) == {"joined"} and clock.races == 0 and "free memory" in str(plan)


def test_a_wish_for_determinism_is_heeded(clock, monkeypatch):
    args = model_args()
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_deterministic_ops=true")
    assert "deterministic" in str(jaxfuse.prepack(clock.decorate(model), *args))
    assert clock.races == 0


def test_it_races_while_jit_is_disabled(clock):
    with jax.disable_jit():
        assert actions(jaxfuse.prepack(clock.decorate(model), *model_args())) == {"transposed"}
    assert clock.races == 1
