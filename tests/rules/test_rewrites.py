"""Each rewrite that is no plain merge: it happens, and the values stay, in every setting.

Sizes are small, and rigged to be rewritten. `test_defaults.py` has real ones.
"""

import jax
import jax.numpy as jnp
import jaxfuse
import pytest
from checks import assert_same, random
from dropin import COLLECTIVE
from jax import lax
from jax.sharding import AxisType
from jaxfuse._base.compat import xla_cpu
from rule_cases import (
    CASES,
    SETTINGS,
    attention,
    both_ways,
    case,
    check,
    gradient,
    joined_input,
    rewritten,
    rules_used,
)

pytestmark = pytest.mark.usefixtures("every_rewrite_wins")
every_case = pytest.mark.parametrize("name", CASES)


# A backward pass needs the whole of the huge value, and the widened weight, a second time.
NOT_PROVOKED = {("pieces", "grad"), ("narrow", "grad")}
# Inside another loop, the convolutions would be as slow unrolled.
NOT_PROVOKED |= {("unroll", "loop")}
# A loop maps its memory once for all its steps.
NOT_PROVOKED |= {("pieces", "loop")}
# With a batch axis, it is no weight's gradient.
NOT_PROVOKED |= {("flatten", "vmap")}


@every_case
@pytest.mark.parametrize("setting", SETTINGS)
def test_it_happens_and_keeps_the_values(name, setting):
    rule, fn, args = case(name)
    fn = SETTINGS[setting](fn)
    fused = rewritten(rule, fn)
    assert_same(jax.jit(fused)(*args), jax.jit(fn)(*args))
    assert (rule in rules_used(fused, *args)) == ((name, setting) not in NOT_PROVOKED)


@every_case
def test_gradients_of_the_weights(name):
    _, fn, args = case(name)
    weights = tuple(i for i, x in enumerate(args) if x.dtype == jnp.float32)
    fused = jaxfuse.combine_parallel(gradient(fn, weights))
    assert_same(fused(*args), gradient(fn, weights)(*args))
    assert rules_used(fused, *args)


# Their forms have a branch or a loop of their own, in which devices would wait for each other.
UNSHARDED_ONLY = ("chain", "low rank", "narrow", "pieces", "slices", "indexed slices")
UNSHARDED_ONLY += ("kronecker", "convolution", *["pooling"] * xla_cpu.POOLING_MAY_DROP_NANS)
# JAX cannot tell the explicit sharding of a lookup, nor before 0.11 that of some reshapes.
NOT_EXPLICIT = ["one hot", *["repeat", "overlapping sums"] * (jax.__version_info__ < (0, 11))]


@every_case
@pytest.mark.parametrize("how", [AxisType.Auto, AxisType.Explicit, "shard_map"])
def test_a_sharded_batch_needs_no_more_communication(name, how):
    rule, fn, (x, *rest) = case(name)
    mesh = jax.make_mesh((2,), ("d",), (AxisType.Auto if how == "shard_map" else how,))
    if how == "shard_map":
        specs = jax.P("d"), *[jax.P()] * len(rest)
        fn = jax.shard_map(fn, mesh=mesh, in_specs=specs, out_specs=jax.P("d"))
    with jax.set_mesh(mesh):
        args = jax.device_put(x, jax.P("d")), *jax.device_put(rest, jax.P())
        fused = rewritten(rule, fn)
        ours, plain = (jax.jit(each).lower(*args).compile() for each in (fused, fn))
        assert_same(ours(*args), plain(*args))
        assert len(COLLECTIVE.findall(ours.as_text())) <= len(COLLECTIVE.findall(plain.as_text()))
        is_left = name in UNSHARDED_ONLY or (how == AxisType.Explicit and name in NOT_EXPLICIT)
        assert is_left or rule in rules_used(fused, *args)


@every_case
def test_a_policy_function_can_veto_it(name):
    rule, fn, args = case(name)
    vetoed = rewritten(rule, fn, policy=lambda group: group.rule != rule)
    declined = [g for g in jaxfuse.explain(vetoed, *args).groups if g.rule == rule]
    assert declined and not any(group.merged for group in declined)
    assert_same(vetoed(*args), fn(*args))


def test_a_backward_loop_recomputes_what_is_cheap():
    check("recompute", gradient(joined_input, 1), *random((4, 5, 3), (6, 3)))


def test_a_loop_that_both_reads_and_writes_stored_steps():
    second_order = gradient(lambda *args: gradient(both_ways, 1)(*args)[1], 1)
    check("recompute", second_order, *random((2, 3, 3), (6, 3), (6, 3)))


def test_a_loop_of_no_steps():
    def fn(x, scale):
        return lax.scan(lambda x, _: (attention(x, scale), None), x, length=0)[0]

    check("pieces", fn, *random((4, 16, 2, 2), (2,)))
