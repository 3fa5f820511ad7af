"""`prepack` asks a clock where the cost model cannot know. A scripted one stands in for it."""

import itertools

import jax
import jax.numpy as jnp
import jaxfuse
import pytest
from checks import assert_same, random
from jaxfuse._base import timing
from jaxfuse._engine import tuning_cache
from jaxfuse._packing import referee
from test_packing import gated, gated_params, held


class Clock:
    def __init__(self):
        self.speedup, self.seconds, self.largest, self.races = 1.5, 1.0, 0, 0

    def rounds(self, calls, agree):
        plain, packed = (jax.tree.leaves(call()) for call in calls)
        assert [y.shape for y in plain] == [y.shape for y in packed]
        self.races += 1
        self.largest = max(self.largest, *(held(call.args) for call in calls))
        return itertools.repeat([self.speedup * self.seconds, self.seconds])


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(timing, "rounds", (clock := Clock()).rounds)
    return clock


def model(layers, x):
    for layer in layers:
        x = jnp.tanh(gated(layer, x) / 256)
    return x


def model_args():
    return [gated_params(256, 768, seed=seed) for seed in range(3)], *random((4, 256))


def actions(plan):
    return {weight.action for weight in jaxfuse.explain(plan).weights}


@pytest.mark.parametrize(
    ("speedup", "wanted"),
    [(1.5, {"transposed", "joined and transposed"}), (1.01, {"left"}), (0.7, {"left"})],
)
def test_weights_move_only_if_that_measures_faster(clock, speedup, wanted):
    clock.speedup, (params, x) = speedup, model_args()
    plan = jaxfuse.prepack(model, params, x)
    assert actions(plan) == wanted and clock.races == 2
    assert ("measured no faster" in str(plan)) == (wanted == {"left"})
    assert_same(plan.apply(plan.pack(params), x), model(params, x))


@pytest.mark.parametrize(
    ("speedup", "seconds", "wanted"),
    [(1.5, 1e-3, "joined"), (0.9, 1e-3, "left"), (1.5, 1e-4, "left")],
    ids=["faster", "slower", "saves too little"],
)
def test_vectors_that_meet_a_large_matrix_are_timed(clock, speedup, seconds, wanted):
    def scores(heads, x):
        return [x @ head for head in heads]

    clock.speedup, clock.seconds = speedup, seconds
    heads, x = random([(192,)] * 5, (2000, 192))
    plan = jaxfuse.prepack(scores, heads, x)
    assert (actions(plan), clock.races) == ({wanted}, 1)
    assert_same(plan.apply(plan.pack(heads), x), scores(heads, x))


def test_another_process_reads_the_answers(clock):
    first = jaxfuse.prepack(model, *model_args())
    tuning_cache._in_memory.clear()
    clock.speedup = 0.5
    assert actions(jaxfuse.prepack(model, *model_args())) == actions(first)
    assert clock.races == 2


def test_without_time_weights_are_left(clock):
    plan = jaxfuse.prepack(jaxfuse.combine_parallel(model, time_budget=0), *model_args())
    assert actions(plan) == {"left"} and clock.races == 0


def test_the_processes_of_a_job_ask_no_clock(clock, monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    assert actions(jaxfuse.prepack(model, *model_args())) == {"left"} and clock.races == 0


def test_a_huge_weight_is_timed_on_a_part(clock):
    w, x = (jax.ShapeDtypeStruct((rows, 2**16), jnp.float32) for rows in (2**16, 4))
    assert actions(jaxfuse.prepack(lambda w, x: x @ w, w, x)) == {"transposed"}
    assert 0 < clock.largest < 1.1 * referee.MOST_BYTES


def test_variables_are_refused_with_the_fix():
    class Variable:
        def assign(self, value):
            self.value = value

    with pytest.raises(TypeError, match=r"v\.value for v in"):
        jaxfuse.prepack(model, [Variable()], *random((4, 256)))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_narrow_tied_head_keeps_the_order_that_xla_reads_in_place(dtype):
    table, x = jnp.ones((2**14, 576), dtype), jnp.ones((1, 576), dtype)
    plan = jaxfuse.prepack(lambda params, x: x @ params["table"].T, {"table": table}, x)
    packed = plan.pack({"table": table})
    assert [leaf.shape for leaf in jax.tree.leaves(packed)] == [table.shape]
    compiled = jax.jit(plan.apply).lower(packed, x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**20
    assert (compiled(packed, x) == 576).all()
