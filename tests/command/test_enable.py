"""`enable`, `disable` and `summary`. A scripted clock gives each program its time."""

import functools
import gc
import re
import threading
import weakref

import jax
import jax.numpy as jnp
import jaxfuse
import pytest
from checks import assert_same, random
from counting import count_dots
from jaxfuse import enable
from jaxfuse._base.compat import calls
from jaxfuse._base.steps import ESTIMATED, WRITTEN
from jaxfuse._command import watching
from jaxfuse._transform.carrying import lowering


def predict(x, heads):
    return jnp.stack([x @ w for w in heads])


ARGS = random((512, 256), [(256, 2)] * 12)


@pytest.fixture(autouse=True)
def disabled_afterwards():
    yield
    jaxfuse.disable()


def text():
    return " ".join(str(jaxfuse.summary()).split())


def test_jits_are_decorated_until_disable():
    own = jax.jit
    enable(), enable(rules="shared")
    kept, during = jax.jit, jax.jit(predict)
    jaxfuse.disable()
    assert jax.jit is own
    dots = [f.lower(*ARGS).as_text().count("dot_general") for f in (during, kept(predict))]
    assert dots == [1, 12]
    assert_same(during(*ARGS), predict(*ARGS))
    assert "rewrote 1 of 1" in text() and "not seen" not in text()


def test_mistakes_get_clear_errors(monkeypatch):
    monkeypatch.setattr(watching, "_latest", None)
    own = jax.jit
    with pytest.raises(RuntimeError, match=r"Call jaxfuse\.enable"):
        jaxfuse.summary()
    with pytest.raises(ValueError, match="policy must be"):
        enable(policy="fast")
    with pytest.raises(TypeError, match="compare must be True or False"):
        enable(compare="no")
    assert jax.jit is own


def test_buckets_apply_to_the_functions_that_have_their_arguments():
    enable(buckets={"x": {0: [(1, 100)]}})
    jitted = jax.jit(predict), jax.jit(lambda y, heads: predict(y, heads))
    assert [count_dots(f, *ARGS) for f in jitted] == [12, 1]


def test_by_default_no_call_is_seen_and_the_summary_says_what_was_rewritten():
    enable()
    for width in range(2, 12):
        jax.jit(lambda x: x @ x.T)(jnp.ones((width, 3)))
    step = jax.jit(predict)
    assert_same(step(*ARGS), predict(*ARGS))
    assert not calls.is_intercepted(step)
    assert "-- predict dots merged on a shared operand (1) <lambda> nothing" in text()
    assert "rewrote 1 of 11" in text() and "3 others Compiled programs" in text()
    assert "own work took" in text() and "Verdict" not in text() and "Use --compare" in text()


def test_steps_are_ranked_by_all_their_calls_which_are_counted_without_python(call_times):
    call_times.update({ESTIMATED: 1.0, WRITTEN: 1.0})
    enable(compare=True)
    for width in range(2, 12):
        jax.jit(lambda x: x @ x.T)(jnp.ones((width, 3)))
    step = jax.jit(predict)
    for _ in range(300):
        step(*ARGS)
    assert len(watching.latest().steps[-1].timed) < 20
    assert "-- predict 300 about 300 s dots merged on a shared operand (1) 1.00x" in text()
    assert "<lambda> 1 1 s" in text() and "3 others 3 3 s" in text()


@pytest.mark.parametrize("compare", [False, True])
def test_a_jit_that_closes_over_a_tracer_is_traced_once(compare):
    enable(compare=compare)
    traces = []

    def outer(x, heads):
        return jax.jit(lambda x: traces.append(None) or predict(x, heads))(x)

    assert_same(jax.jit(outer)(*ARGS), predict(*ARGS))
    assert len(traces) == 1


@pytest.mark.parametrize("compare", [False, True])
def test_the_summary_of_a_step_that_we_failed_on_says_so(monkeypatch, compare):
    monkeypatch.delenv("JAXFUSE_STRICT")
    monkeypatch.setattr(lowering, "optimise", None)
    enable(compare=compare)
    with pytest.warns(RuntimeWarning, match="jaxfuse failed"):
        assert_same(jax.jit(predict)(*ARGS), predict(*ARGS))
    assert "rewrote 0 of 1" in text() and "so the function runs as written" in text()


@pytest.mark.parametrize("count", [1, 5, 40])
def test_a_compared_jit_frees_its_closure_at_once(count):
    enable(compare=True)
    heads = [jnp.array(w) for w in ARGS[1]]
    step, left = jax.jit(functools.partial(predict, heads=heads)), weakref.ref(heads[0])
    gc.disable()
    try:
        for _ in range(count):
            step(ARGS[0])
        del step, heads
        assert left() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("ours", "winner", "words"),
    [
        (0.004, ESTIMATED, r"steps run about 2\.50x as fast.* 2\.50x 120 ms at call 2[01]"),
        (0.02, WRITTEN, r"longer run would lose.* 0\.50x 120 ms never .* went on as written"),
    ],
)
def test_programs_take_turns_and_the_faster_goes_on(call_times, ours, winner, words):
    call_times.update({ESTIMATED: ours, WRITTEN: 0.01})
    enable(compare=True)
    step = jax.jit(predict)
    for _ in range(60):
        assert_same(step(*ARGS), predict(*ARGS))
    (noted,) = watching.latest().steps
    noted.compiling = {ESTIMATED: 0.32, WRITTEN: 0.2}
    assert (noted.winner, noted.calls, len(noted.times[WRITTEN])) == (winner, 60, 5)
    assert [report.dots_after for report in noted.reports.values()] == [1, 12]
    assert re.search(words, text())


def test_the_allocators_gain_is_told_apart(call_times):
    call_times.update({ESTIMATED: 0.004, WRITTEN: 0.01})
    enable(compare=True)
    step = jax.jit(predict)
    for _ in range(30):
        step(*ARGS)
    watching.latest().steps[0].unkept = [0.02] * 5
    watching.latest().has_set_allocator = True
    assert re.search(r"5\.00x in all: .*allocator 2\.00x rewrites 2\.50x", text())
    assert re.search(
        r"run about 5\.00x as fast.* steps saves 0\.18 s .* allocator saves 0\.30 s", text()
    )


def test_each_call_runs_once_on_its_own_arguments_and_is_traced_once():
    enable(compare=True)
    seen, traces = [], []

    def train(state, x, heads):
        traces.append(None)
        jax.debug.callback(lambda n: seen.append(int(n)), state, ordered=True)
        count = jax.lax.while_loop(lambda n: n <= state, lambda n: n + 1, 0 * state)
        return count, predict(x, heads)

    step, state = jax.jit(train, donate_argnums=0), jnp.int32(0)
    for _ in range(50):
        state, _ = step(state, *ARGS)
    jax.effects_barrier()
    assert (seen, len(traces)) == (list(range(50)), 1)
    assert "measured speed-up" in text() and "too few calls" not in text()


def test_an_error_in_a_race_is_the_calls_own():
    enable(compare=True)

    def check(is_bad):
        seen.append(is_bad)
        if is_bad:
            raise LookupError("bad batch")

    step = jax.jit(lambda bad, *args: (jax.debug.callback(check, bad), predict(*args)))
    seen = []
    for index in range(20):
        try:
            jax.block_until_ready(step(index % 3 == 0, *ARGS))
            assert index % 3
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            assert "bad batch" in str(error) and not index % 3
    assert len(seen) == 20


def test_a_race_is_no_new_trace():
    enable(compare=True)
    step = jax.jit(predict)
    expected = step(*ARGS)
    with jax.no_tracing():
        results = [step(*ARGS) for _ in range(50)]
    assert_same(results[-1], expected)
    assert "measured speed-up" in text() and "too few calls" not in text()


def test_threads_may_share_a_step():
    enable(compare=True)
    step, results = jax.jit(predict), []
    step(*ARGS)
    work = [lambda: results.extend(step(*ARGS) for _ in range(30))] * 3
    threads = [threading.Thread(target=each) for each in work]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert_same(results, [predict(*ARGS)] * 90)


def test_with_nothing_rewritten_it_says_where_the_time_goes():
    enable(compare=True)
    step, x = jax.jit(lambda x: x @ x), jnp.eye(512)
    for _ in range(3):
        step(x)
    assert text().startswith("Verdict:") and "jaxfuse rewrote 0 of 1 steps" in text()
    assert "Its time goes to dot_general" in text() and "speed-up" not in text()


def test_a_name_stays_text():
    enable()

    def named(x):
        return x @ x

    named.__name__ = "<b>\x1b[2J"
    jax.jit(named)(jnp.eye(2))
    assert "<b>" not in jaxfuse.summary()._repr_html_() and "\x1b" not in text()
