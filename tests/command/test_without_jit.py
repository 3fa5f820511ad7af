"""Under `enable`, loops and random functions are rewritten although they have no `jit`."""

import gc
import weakref

import jax
import jax.numpy as jnp
import jaxfuse
import numpy as np
import pytest
from checks import assert_same, random
from jax import lax
from jax.extend.core.primitives import scan_p, while_p
from jaxfuse._command import verdict, watching

X, HEADS = random((512, 256), [(256, 2)] * 12)


def predict(scale, heads):
    return jnp.stack([(scale * X) @ w for w in heads]).mean() + 1


LOOPS = {
    "scan": lambda w: lax.scan(lambda s, _: (predict(s, w), s), 1.0, length=3),
    "map": lambda w: lax.map(lambda s: predict(s, w), jnp.arange(3.0)),
    "fori_loop": lambda w: lax.fori_loop(0, 3, lambda _, s: predict(s, w), 1.0),
    "fori_loop to an array": lambda w: lax.fori_loop(
        0, jnp.int32(3), lambda _, s: predict(s, w), 1.0
    ),
    "while_loop": lambda w: lax.while_loop(
        lambda x: x[0] < 3, lambda x: (x[0] + 1, predict(x[1], w)), (0, 1.0)
    ),
    "grad": lambda w: jax.grad(lambda w: lax.fori_loop(0, 3, lambda _, s: predict(s, w), 1.0))(w),
}


@pytest.fixture(autouse=True)
def disabled_afterwards():
    yield
    jaxfuse.disable()


def rewrites():
    return sum(verdict.rewrites(step).total() for step in watching.latest().steps)


@pytest.fixture
def compilations():
    def note(event, _, fun_name=""):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    names = []
    jax.monitoring.register_event_duration_secs_listener(note)
    yield names
    jax.monitoring.unregister_event_duration_listener(note)


@pytest.mark.parametrize("compare", [False, True])
@pytest.mark.parametrize("kind", LOOPS)
def test_a_loop_is_rewritten_and_keeps_its_values(kind, compare):
    expected = LOOPS[kind](HEADS)
    jaxfuse.enable(compare=compare)
    assert_same(LOOPS[kind](HEADS), expected)
    assert rewrites()


def test_disable_restores_jaxs_own_loops():
    own = scan_p.impl, while_p.impl, lax.scan, lax.while_loop, lax.fori_loop
    jaxfuse.enable(), jaxfuse.enable(), jaxfuse.disable()
    assert own == (scan_p.impl, while_p.impl, lax.scan, lax.while_loop, lax.fori_loop)
    LOOPS["scan"](HEADS)
    assert not watching.latest().steps


def test_disable_jit_still_runs_a_loop_in_python():
    jaxfuse.enable()
    seen = []
    with jax.disable_jit():
        lax.fori_loop(0, 3, lambda i, s: seen.append(int(i)) or s, 0)
    assert seen == [0, 1, 2]


def test_a_new_closure_is_compiled_again_only_if_its_program_differs(compilations):
    def powers(base, start):
        return lax.scan(lambda s, _: (base * s + start, s), 1.0, length=4)[1].tolist()

    zero, one = jnp.zeros(()), jnp.ones(())
    jaxfuse.enable(compare=True)
    found = powers(2, zero), powers(2, one), powers(3, zero), powers(2, zero)
    assert found == ([1, 2, 4, 8], [1, 3, 7, 15], [1, 3, 9, 27], [1, 2, 4, 8])
    assert sum("scan" in name for name in compilations) == 2
    assert [step.shared for step in watching.latest().steps] == [2, 0]


def test_each_loop_calls_its_own_callback_in_order():
    def logged():
        def body(i, _):
            jax.debug.callback(lambda i: seen.append(int(i)), i, ordered=True)

        seen = []
        lax.fori_loop(0, 3, body, None)
        jax.effects_barrier()
        return seen

    jaxfuse.enable()
    assert [logged(), logged()] == [[0, 1, 2]] * 2


def test_each_loop_counts_in_its_own_variable():
    def negatives(values):
        def note(x):
            nonlocal count
            count += int(x < 0)

        count = 0
        lax.map(lambda x: jax.debug.callback(note, x), values)
        jax.effects_barrier()
        return count

    jaxfuse.enable()
    assert [negatives(sign * jnp.ones(4)) for sign in (1, -1)] == [0, 4]


def test_a_loop_runs_at_compile_time_and_writes_to_a_ref():
    def counted():
        with jax.ensure_compile_time_eval():
            return int(lax.fori_loop(0, 4, lambda i, s: s + i, 0))

    jaxfuse.enable()
    assert jax.jit(counted)() == 6
    ref = jax.new_ref(jnp.zeros(3))
    lax.fori_loop(0, 3, lambda i, _: ref.__setitem__(i, 1.0 + i), None)
    assert ref[...].tolist() == [1, 2, 3]


def test_a_loops_arrays_are_freed():
    jaxfuse.enable()
    heads = [jnp.array(w) for w in HEADS]
    left = weakref.ref(heads[0])
    LOOPS["scan"](heads)
    del heads
    jax.clear_caches(), gc.collect()
    assert left() is None


@pytest.mark.parametrize("is_partitionable", [False, True])
def test_random_functions_are_unrolled_and_give_the_same_bits(is_partitionable):
    def drawn():
        jax.clear_caches()
        keys = jax.random.split(jax.random.fold_in(jax.random.key(1), 2), 3)
        values = [jax.random.uniform(keys[0], shape) for shape in [(), (0, 2), (3, 3, 5, 7)]]
        values.append(jax.vmap(lambda key: jax.random.bernoulli(key, 0.3, (5,)))(keys))
        return [jax.random.key_data(keys), *values], jax.random.normal(keys[1], (33, 2))

    with jax.threefry_partitionable(is_partitionable):
        expected = drawn()
        jaxfuse.enable()
        found = drawn()
    jax.tree.map(np.testing.assert_array_equal, found[0], expected[0])
    assert_same(found[1], expected[1])
    assert watching.latest().samplers >= 6 and "random functions" in str(jaxfuse.summary())


@pytest.mark.parametrize("options", [{"without": "threefry"}, {"policy": lambda group: False}])
def test_random_functions_follow_the_users_choice_of_rules(options):
    jaxfuse.enable(**options)
    jax.clear_caches()
    jax.random.uniform(jax.random.key(0), (3,))
    assert not watching.latest().samplers
