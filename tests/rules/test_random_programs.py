"""Whatever the program, the rules and the transformations: equal values, and a valid jaxpr.

Seeded and quick by default. JAXFUSE_FUZZ_EXAMPLES=2000 runs that many from fresh seeds.
"""

import contextlib
import functools
import itertools
import random
from unittest import mock

import jax
import jax.numpy as jnp
import jaxfuse
import numpy as np
import programs
import pytest
import rigged
from hypothesis import given
from hypothesis import strategies as st
from jax.extend.core import check_jaxpr
from jaxfuse._base import compat
from jaxfuse._base.options import RULES
from neighbours.examples import EXAMPLES, IDLE
from properties import assert_close, quick, result
from seeds import LONG_RUN


def coin(seed):
    return lambda group: random.Random(f"{seed}{group.members}").random() < 0.7


# What "measure" picks depends on the clock, so it has no place in a seeded run.
POLICIES = ["always", "always", "always", "auto", coin(0), coin(1), *["measure"] * bool(LONG_RUN)]
options = st.fixed_dictionaries(
    {
        "policy": st.sampled_from(POLICIES),
        "time_budget": st.just(1),
        "rules": st.none() | st.sets(st.sampled_from(RULES), min_size=3),
    }
)


def gradient(fn):
    return jax.value_and_grad(lambda *args: programs.total(fn(*args)[-2:]), (0, 1))


def in_while_loop(fn):
    def step(state, bank):
        return state[0] + 1, jnp.tanh(state[1] + programs.total(fn(state[1], bank)))

    return lambda x, bank: jax.lax.while_loop(
        lambda s: s[0] < 2, functools.partial(step, bank=bank), (0, x)
    )


def in_scan(fn):
    def scanned(x, bank):
        return [
            jax.lax.scan(
                lambda x, _: (jnp.tanh(x + programs.total(fn(x, bank))), None), x, length=2
            )[0]
        ]

    return scanned


TRANSFORMS = {
    "plain": lambda fn: fn,
    "grad": gradient,
    "jvp": lambda fn: lambda *args: jax.jvp(fn, args, args),
    "vmap": lambda fn: lambda x, bank: jax.vmap(fn, (0, None))(jnp.stack([x, -x]), bank),
    "while": in_while_loop,
    "grad of scan": lambda fn: gradient(in_scan(fn)),
    "grad of checkpoint": lambda fn: gradient(jax.checkpoint(fn)),
}


@pytest.fixture(autouse=True)
def double_precision():
    with jax.enable_x64(True):
        yield
    jax.clear_caches()


machines = st.sampled_from([contextlib.nullcontext, *[rigged.every_rewrite_wins] * 2])


@pytest.mark.parametrize("name", ["plain", "grad", "while", "grad of scan"])
@quick
@given(programs.steps(), options, machines)
def test_a_transformation_inside(name, program, options, machine):
    fn, args = TRANSFORMS[name](functools.partial(programs.run, program)), programs.arguments()
    fused = jaxfuse.combine_parallel(fn, **options)
    with (
        machine(),
        mock.patch.object(compat, "lower_in_place", wraps=compat.lower_in_place) as lower,
    ):
        assert_close(result(fused, *args), result(fn, *args))
    for call in lower.call_args_list:
        check_jaxpr(call.args[1])


@quick
@given(programs.steps(), options, machines, st.sampled_from(list(TRANSFORMS)))
def test_a_transformation_around(program, options, machine, name):
    fn, args = functools.partial(programs.run, program), programs.arguments()
    fused = TRANSFORMS[name](jaxfuse.combine_parallel(fn, **options))
    with machine():
        assert_close(result(fused, *args), result(TRANSFORMS[name](fn), *args))


@quick
@given(programs.steps(), options, machines)
def test_packing(program, options, machine):
    def fn(bank, x):
        return programs.run(program, x, bank)

    x, bank = programs.arguments()
    with machine():
        plan = jaxfuse.prepack(jaxfuse.combine_parallel(fn, **options), bank, x)
        packed = plan.pack(bank)
        assert_close(result(plan.apply, packed, x), result(fn, bank, x))
    assert sum(a.nbytes for a in packed.values()) == sum(a.nbytes for a in jax.tree.leaves(bank))
    jax.tree.map(np.testing.assert_array_equal, plan.unpack(packed), bank)


@quick
@given(programs.steps(), options, machines, st.sampled_from(["plain", "grad"]), st.booleans())
def test_a_batch_on_several_devices(program, options, machine, name, by_hand):
    mesh = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Auto,))
    fn = jax.vmap(TRANSFORMS[name](functools.partial(programs.run, program)), (0, None))
    x, bank = programs.arguments()
    args = jax.device_put(np.stack([x, -x]), jax.NamedSharding(mesh, jax.P("d"))), bank
    if by_hand:
        specs = {"in_specs": (jax.P("d"), jax.P()), "out_specs": jax.P("d")}
        fn = jax.shard_map(fn, mesh=mesh, check_vma=False, **specs)
    with machine():
        assert_close(result(jaxfuse.combine_parallel(fn, **options), *args), result(fn, *args))


@rigged.every_rewrite_wins()
def test_the_programs_reach_every_rule():
    merged = set()
    for kind, seed in itertools.product({*programs.LEAVES, "rnn"}, range(2)):
        fn = functools.partial(programs.run, [programs.Step(kind, seed, ())])
        # At these sizes, these take most dots before another rule sees them.
        for each, rules in itertools.product(
            [fn, gradient(fn)], [None, set(RULES) - {"short", "contract", "small", "lanes"}]
        ):
            groups = jaxfuse.explain(
                jaxfuse.combine_parallel(each, rules=rules), *programs.arguments()
            ).groups
            merged |= {group.rule for group in groups if group.merged}
    # It needs packed weights, and test_unstacking.py has random programs for it.
    expected = set(RULES) - {"unstack", *IDLE}
    # A rule with examples in its own file may rest on their neighbours.
    expected -= {x.rule.name for x in EXAMPLES.values() if x.make.__module__.startswith("jaxfuse")}
    assert merged >= expected
