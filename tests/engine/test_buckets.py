"""One plan for each size range."""

import jax
import jax.numpy as jnp
import jaxfuse
import pytest
from checks import assert_same, random
from counting import count_ops

WEIGHTS = [(5, 4), (5, 7), (5, 2)]


def project(x, weights):
    return [x @ w for w in weights]


def exported(fn, shape="rows, 5", weights=WEIGHTS):
    specs = jax.export.symbolic_args_specs(random((1, weights[0][0]), weights), [shape, None])
    return jax.export.export(jax.jit(fn))(*specs)


def dots_run(call, *args):
    """How many dots are left once the sizes are known and the compiler has folded the switch."""
    text = jax.jit(call).lower(*args).compile().as_text()
    assert " conditional(" not in text
    return text.count(" dot(")


def from_four_rows(group):
    return group.ranges[0][2][0] >= 4


def test_each_size_runs_the_plan_of_its_range_and_equal_plans_share_a_branch():
    buckets = {"x": {0: [(2, 4), (4, 8), (8, 16), (20, None)]}}
    program = exported(jaxfuse.combine_parallel(project, policy=from_four_rows, buckets=buckets))
    assert program.mlir_module().count("stablehlo.dot_general") == 3 + 1
    for rows, dots in {2: 3, 3: 3, 4: 1, 15: 1, 16: 3, 19: 3, 20: 1, 500: 1}.items():
        args = random((rows, 5), WEIGHTS)
        assert_same(program.call(*args), project(*args))
        assert dots_run(program.call, *args) == dots


def test_auto_merges_only_the_ranges_where_it_pays():
    weights = [jax.ShapeDtypeStruct((1024, 2), jnp.float32)] * 2
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("2 * half, 1024"), jnp.float32)
    fused = jaxfuse.combine_parallel(
        project, rules="shared", buckets={"x": {-2: [(1, 3), (512, None)]}}
    )
    report = jaxfuse.explain(fused, x, weights)
    assert [group.ranges for group in report.groups] == [
        (("x", -2, r),) for r in [(1, 3), (512, None)]
    ]
    assert report.groups[0].estimate < report.groups[1].estimate and report.groups[1].merged


@pytest.mark.parametrize(("rows", "dots"), [(2, 3), (4, 1), (8, 3)])
def test_concrete_sizes_leave_no_dispatch(rows, dots):
    fused = jaxfuse.combine_parallel(
        project, policy=from_four_rows, buckets={"x": {0: [(1, 4), (4, 8)]}}
    )
    args = random((rows, 5), WEIGHTS)
    assert_same(fused(weights=args[1], x=args[0]), project(*args))
    ops = count_ops(fused, *args)
    assert (ops["dot_general"], ops["case"], ops["if"]) == (dots, 0, 0)


def test_closed_over_weights_are_held_once():
    (weights,) = random([(64, 40), (64, 24)])
    fused = jaxfuse.combine_parallel(
        lambda x: project(x, weights),
        policy=from_four_rows,
        buckets={"x": {0: [(1, 4), (4, None)]}},
    )
    program = jax.export.export(jax.jit(fused))(
        jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 64"), jnp.float32)
    )
    assert program.mlir_module().count("stablehlo.dot_general") == 3
    assert len(program.mlir_module_serialized) < 1.5 * sum(w.nbytes for w in weights)


def test_two_arguments_serialised_with_their_gradient():
    def fn(x, y, weights):
        return sum(jnp.sin(z).sum() for z in project(x, weights) + project(y, weights[:2]))

    buckets = {name: {0: [(1, 4), (4, None)]} for name in "xy"}
    fused = jaxfuse.combine_parallel(fn, policy=from_four_rows, buckets=buckets)
    specs = jax.export.symbolic_args_specs(random((1, 5), (1, 5), WEIGHTS), ["m, 5", "n, 5", None])
    program = jax.export.deserialize(
        jax.export.export(jax.jit(fused))(*specs).serialize(vjp_order=1)
    )
    assert "stablehlo.case" in program.mlir_module()
    for m, n in (1, 9), (6, 2):
        args = random((m, 5), (n, 5), WEIGHTS)
        assert_same(jax.value_and_grad(program.call)(*args), jax.value_and_grad(fn)(*args))
