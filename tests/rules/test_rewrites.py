"""Each example of a rule is rewritten on sharded inputs, and can be turned down.

Sizes are small, and rigged to be rewritten. `test_neighbours.py` has real ones too.
"""

import jax
import jaxfuse
import pytest
from checks import assert_same, random
from dropin import COLLECTIVE
from jax import lax
from jax.sharding import AxisType
from jaxfuse._base.compat import xla_cpu
from neighbours.examples import attend, gradient, joined_input
from neighbours.trying import UNPACKED, rigged_case
from rewriting import check, rules_used

pytestmark = pytest.mark.usefixtures("every_rewrite_wins")
every_example = pytest.mark.parametrize("name", UNPACKED)

# Their forms have a branch or a loop of their own, in which devices would wait for each other.
UNSHARDED_ONLY = {"chain", "low_rank", "kronecker", "quantised", "long_attention"}
UNSHARDED_ONLY |= {"scanned_layers", "indexed_layers", "few_convolutions", "many_convolutions"}
UNSHARDED_ONLY |= {"solver", "tied_head", *["max_pooling"] * xla_cpu.POOLING_MAY_DROP_NANS}
# These follow an axis only on one device.
UNSHARDED_ONLY |= {"filtered_tracks", "stepped_ensemble", "mixture_density"}
# These lay all their rows side by side, or have a branch.
UNSHARDED_ONLY |= {"example_sorted_by_lookup", "example_running_totals"}
UNSHARDED_ONLY |= {"example_quantiles", "example_best_few", "example_best_and_worst"}
UNSHARDED_ONLY |= {"example_long_filter", "example_wrapped"}
# JAX cannot tell the explicit sharding of a lookup, nor that of some reshapes, mostly before 0.12.
NOT_EXPLICIT = {"embedding", "trained_pooling"}
NOT_EXPLICIT |= {*["repeated_heads", "upsampling"] * (jax.__version_info__ < (0, 12))}
# Their first input has no batch, or shares it with another.
UNBATCHED = {"trace", "diagonal", "class_sums", "running_total", "trained_gates"}
UNBATCHED |= {"half_precision", "batched_vectors", "messages", "over_two_axes"}
UNBATCHED |= {"many_solves", "many_gaussians", "many_frames", "example_periodic_laplacian"}
UNBATCHED |= {"example_solvers_with_a_history", "example_shared_covariance"}
UNBATCHED |= {"example_unread_messages", "example_collocation_points"}
UNBATCHED |= {"example_ranked_at_each_step", "example_median_of_shifts", "example_one_token"}
UNBATCHED |= {"example_sorted_rows", "example_ranked_pairs", "example_drawdown", "filled_triangles"}
UNBATCHED |= {"example_rolling_minimum", "example_flattened", "shuffled_and_unique", "sums_of_runs"}


@pytest.mark.parametrize("name", [name for name in UNPACKED if name not in UNBATCHED])
@pytest.mark.parametrize("how", [AxisType.Auto, AxisType.Explicit, "shard_map"])
def test_a_sharded_batch_needs_no_more_communication(name, how):
    rule, fn, (x, *rest), decorate = rigged_case(name)
    mesh = jax.make_mesh((2,), ("d",), (AxisType.Auto if how == "shard_map" else how,))
    if how == "shard_map":
        specs = jax.P("d"), *[jax.P()] * len(rest)
        fn = jax.shard_map(fn, mesh=mesh, in_specs=specs, out_specs=jax.P("d"))
    with jax.set_mesh(mesh):
        args = jax.device_put(x, jax.P("d")), *jax.device_put(rest, jax.P())
        fused = decorate(fn)
        plain, ours = (jax.jit(each).lower(*args).compile() for each in (fn, fused))
        assert_same(ours(*args), plain(*args))
        assert len(COLLECTIVE.findall(ours.as_text())) <= len(COLLECTIVE.findall(plain.as_text()))
        is_left = name in UNSHARDED_ONLY or (how == AxisType.Explicit and name in NOT_EXPLICIT)
        assert is_left or rule in rules_used(fused, *args)


@pytest.mark.parametrize("how", [AxisType.Auto, AxisType.Explicit])
def test_rows_are_looked_up_after_their_dot_beside_a_sharded_batch(how):
    _, lookup, args, decorate = rigged_case("messages")

    def fn(x):
        return x * lookup(*args).sum(0)

    with jax.set_mesh(jax.make_mesh((2,), ("d",), (how,))):
        x = jax.device_put(*random((4, 1)), jax.P("d"))
        assert_same(decorate(fn)(x), fn(x))
        assert "gather" in rules_used(decorate(fn), x)


@every_example
def test_a_policy_function_can_veto_it(name):
    rule, fn, args, decorate = rigged_case(name)
    vetoed = decorate(fn, policy=lambda group: group.rule != rule)
    declined = [g for g in jaxfuse.explain(vetoed, *args).groups if g.rule == rule]
    assert declined and not any(group.merged for group in declined)
    assert_same(vetoed(*args), fn(*args))


def test_a_constant_that_is_turned_alone_is_turned_before_its_loop():
    _, fn, args, decorate = rigged_case("fixed_keys")
    text = jax.jit(decorate(fn)).lower(*args).as_text()
    assert text.index("-> tensor<2x9x9xf32>") < text.index("stablehlo.while")


@pytest.mark.parametrize(("rule", "other"), [("blocks", "hoist"), ("epilogue", "shared")])
def test_a_rule_that_only_builds_on_others_says_so(rule, other):
    with pytest.warns(UserWarning, match=f"Add .*{other}"):
        jaxfuse.combine_parallel(joined_input, rules=rule)


def both_ways(xs, a, b):
    return joined_input(xs, a) * joined_input(xs, b, reverse=True)


def test_a_backward_loop_recomputes_what_is_cheap():
    check("recompute", gradient(joined_input, 1), *random((4, 5, 3), (6, 3)))


def test_a_loop_that_both_reads_and_writes_stored_steps():
    second_order = gradient(lambda *args: gradient(both_ways, 1)(*args)[1], 1)
    check("recompute", second_order, *random((2, 3, 3), (6, 3), (6, 3)))


def test_a_loop_of_no_steps():
    def fn(x, scale):
        return lax.scan(lambda x, _: (attend(x, scale), None), x, length=0)[0]

    check("pieces", fn, *random((4, 16, 2, 2), (2,)))
