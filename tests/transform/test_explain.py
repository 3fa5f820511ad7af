"""`explain` and `compare` say what happened, and why."""

import jax
import jax.numpy as jnp
import jaxfuse
import models
import pytest
from checks import fuse, random
from counting import count_dots
from optional_nnx import nnx


def project(x, params):
    return [x @ w for w in params.values()]


def shapes(rows, depth, *widths):
    weights = {f"w{i}": jax.ShapeDtypeStruct((depth, n), jnp.float32) for i, n in enumerate(widths)}
    return jax.ShapeDtypeStruct((rows, depth), jnp.float32), weights


def reasons(fn, *args, **options):
    report = jaxfuse.explain(fuse(fn, **options), *args)
    return " ".join(group.reason for group in report.groups if not group.merged)


@pytest.mark.parametrize(
    "wrap", [lambda f: f, fuse, lambda f: jax.jit(fuse(f)), lambda f: fuse(jax.jit(f))]
)
def test_a_group_names_its_members(wrap):
    report = jaxfuse.explain(wrap(project), *shapes(4096, 512, 2, 3))
    (group,) = report.groups
    assert (report.dots_before, report.dots_after) == (2, 1)
    assert (group.rule, group.merged, group.copied_bytes) == ("shared", True, 512 * 5 * 4)
    assert [member.shapes for member in group.members] == [((4096, 512), (512, n)) for n in (2, 3)]
    assert group.members[1].paths == ("x", "params['w1']")
    assert group.members[0].source == f"{__file__}:{project.__code__.co_firstlineno + 1}"
    assert "params['w1'] [512,3]" in str(report)


def test_a_policy_function_sees_the_same_group():
    seen = []
    jax.jit(fuse(project, policy=seen.append)).lower(*shapes(4, 8, 2, 3))
    assert [member.paths for member in seen[0].members] == [
        ("x", f"params['w{i}']") for i in (0, 1)
    ]
    assert seen[0].members[0].source.startswith(__file__)


def test_the_source_of_a_library_layer_is_the_line_that_calls_it():
    fn, args = models.inference(models.llama_block("float32"))
    group = jaxfuse.explain(fuse(fn), *args).groups[0]
    assert all(member.source.startswith(models.__file__) for member in group.members)


def test_a_model_of_terabytes_needs_only_its_shapes():
    report = jaxfuse.explain(project, *shapes(1, 2**20, 2**20, 2**20))
    assert report.dots_after == 2
    assert "copying 8 TiB; it needs" in report.groups[0].reason


@pytest.mark.parametrize("name", ["lstm", "llama_scanned", "pinn", "inception"])
@pytest.mark.parametrize("policy", ["auto", "always"])
def test_the_counts_are_those_of_the_lowered_program(name, policy):
    fn, args = models.training(getattr(models, name)("float32"))
    fused = jaxfuse.combine_parallel(fn, policy=policy)
    report = jaxfuse.explain(fused, *args)
    assert (report.dots_before, report.dots_after) == (
        count_dots(fn, *args),
        count_dots(fused, *args),
    )


def test_near_misses_say_what_kept_them_apart():
    x, a, b = random((4, 4), (4, 4), (4, 4))
    assert "precision" in reasons(lambda x: (x @ a, jnp.dot(x, b, precision="highest")), x)
    assert "differ in dtype" in reasons(lambda x: (x @ a, x @ b.astype(jnp.bfloat16)), x)
    assert "different axes" in reasons(lambda x: (x @ a, x.T @ b), x)
    assert "depends on" in reasons(lambda x: x @ jnp.tanh(x @ a), x)
    assert "min_branches=3" in reasons(lambda x: (x @ a, x @ b), x, min_branches=3)
    assert "declined" in reasons(lambda x: (x @ a, x @ b), x, policy=lambda group: False)


def test_auto_leaves_a_wide_member_out_of_a_group_of_narrow_ones():
    report = jaxfuse.explain(project, *shapes(128, 1024, 1024, *[2] * 12))
    assert report.dots_after == 2
    assert "The 1 largest stay apart" in report.groups[0].reason


def test_auto_keeps_to_a_memory_budget():
    def fn(xs, w):
        return [x @ w for x in xs]

    xs, w = (
        [jax.ShapeDtypeStruct((8, 2**20), jnp.float32)] * 8,
        jax.ShapeDtypeStruct((2**20, 1024), jnp.float32),
    )
    report = jaxfuse.explain(fn, xs, w)
    assert report.dots_after == 8 and "over the budget" in report.groups[0].reason


def test_a_platform_with_rough_prices_gets_only_sure_merges():
    on_gpu = jaxfuse.combine_parallel(project, platform="gpu")
    assert jaxfuse.explain(on_gpu, *shapes(64, 64, *[2] * 40)).dots_after == 1
    report = jaxfuse.explain(on_gpu, *shapes(4096, 512, 512, 512, 512, 512))
    assert report.dots_after == 4 and "costs are rough" in report.groups[0].reason
    report = jaxfuse.explain(on_gpu, *shapes(64, 64, 2, 2, 2))
    assert report.dots_after == 3 and "XLA joins these itself" in report.groups[0].reason


def test_a_faster_form_of_one_operation_has_an_estimate_too():
    report = jaxfuse.explain(lambda x, w: x @ w.T, *random((8, 512), (512, 512)))
    (group,) = report.groups
    assert group.rule == "layout" and group.estimate > 1 and group.saving > 0
    assert f"speed-up: roughly {report.estimate:.1f}x" in str(report)


def test_names_from_users_code_stay_text():
    x, weights = shapes(4, 8, 2, 3)
    weights = {"<script>alert(1)</script>": weights["w0"], "b": weights["w1"]}
    for report in (
        jaxfuse.explain(fuse(project), x, weights),
        jaxfuse.prepack(lambda p, x: project(x, p), weights, x),
    ):
        page = report._repr_html_()
        assert "<script>" not in page and "&lt;script&gt;" in page and "<svg" in page
    plan = jaxfuse.prepack(lambda p, x: project(x, p), {"\x1b[2J": weights["b"]}, x)
    assert "\x1b" not in str(plan)


def test_compare_times_both_versions_and_donates_nothing():
    x, *weights = random((16, 8), (8, 2), (8, 3))
    result = jaxfuse.compare(fuse(jax.jit(project, donate_argnums=0)), x, dict(enumerate(weights)))
    assert 0 < result.spread[0] <= result.speedup <= result.spread[1]
    assert result.max_error < 1e-5 and not x.is_deleted()
    assert result.temp_bytes_after > result.temp_bytes_before
    assert "as written" in str(result) and "<table" in result._repr_html_()


def test_compare_needs_arrays():
    with pytest.raises(TypeError, match="x is only a shape"):
        jaxfuse.compare(project, *shapes(4, 8, 2, 3))


def test_nnx_state_is_left_as_it_was():
    def step(model, x):
        model.count[...] += 1
        model.out[...] = jnp.tanh(x @ model.a[...]) * (x @ model.b[...])

    x, a, b = random((4, 4), (4, 4), (4, 4))
    model = nnx.Dict(
        a=nnx.Param(a), b=nnx.Param(b), out=nnx.Variable(x), count=nnx.Variable(jnp.zeros(()))
    )
    for fn in fuse(step), fuse(nnx.jit(step)):
        assert jaxfuse.explain(fn, model, x).dots_after == 1
        assert jaxfuse.compare(fn, model, x).max_error < 1e-5
    assert model.count[...] == 0


def test_a_report_fits_a_screen_and_keeps_its_details():
    def fn(inputs):
        return [project(x, weights) for x, weights in inputs]

    inputs = [shapes(1024 + rows, 512, 2, 2, 2) for rows in range(40)]
    inputs += [shapes(1, 2048 + depth, 2048, 2048) for depth in range(60)]
    report = jaxfuse.explain(fn, inputs)
    text = str(report)
    assert text.startswith("Rewrites: 40 shared") and len(text.splitlines()) <= 50
    assert f"{report.estimate:.1f}x" in text and report.estimate > 1
    assert "(60 like this)" in text and "prepack" in text
    assert report.details().count("Estimated at") == 100


def test_a_function_that_is_left_alone_says_so():
    assert str(jaxfuse.explain(project, *shapes(4, 8, 2))).startswith("No rewrite")


def test_the_profile_names_the_operation_and_the_line():
    def fn(x, w):
        def step(x, _):
            return jnp.sin(x @ w), None

        return jax.lax.scan(step, x, length=4)[0]

    result = jaxfuse.compare(fn, *random((512, 512), (512, 512)))
    entries = {entry.operation: entry for entry in result.profile}
    assert entries["dot_general"].source == f"{__file__}:{fn.__code__.co_firstlineno + 2}"
    shares = [entry.share for entry in result.profile]
    assert shares == sorted(shares, reverse=True) and sum(shares) == pytest.approx(1)
    assert "dot_general" in str(result) and "<svg" in result._repr_html_()


def test_only_inference_is_told_to_pack():
    def layer(weights, x):
        return sum(jnp.tanh(x @ w).sum() for w in weights)

    args = [jnp.ones((512, 512))] * 3, jnp.ones((1, 512))
    assert "prepack" in str(jaxfuse.explain(layer, *args))
    for step in jax.grad(layer), jax.grad(jax.jit(layer)):
        assert "prepack" not in str(jaxfuse.explain(step, *args))


def test_a_plan_that_packs_nothing_claims_nothing():
    def heads(bias, x, weights):
        return [x @ w + bias for w in weights]

    plan = jaxfuse.prepack(heads, jnp.ones(2), jnp.ones((512, 256)), [jnp.ones((256, 2))] * 12)
    assert "rearranges 0 of" in str(plan) and "merged" not in str(plan)
