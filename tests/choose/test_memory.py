"""The bound on temporary memory holds under "measure", and at every size of an export."""

import functools

import jax
import jax.numpy as jnp
import jaxfuse
import large_programs
import pytest
import rigged
from checks import assert_same, random
from jax import lax
from jaxfuse._choose.memory import budget
from jaxfuse._engine import memory_check

MIB = 2**20


def shaped(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def compiled(fn, *args):
    return jax.jit(fn).lower(*args).compile()


def temp_bytes(fn, *args):
    return compiled(fn, *args).memory_analysis().temp_size_in_bytes


def test_measure_never_tries_a_program_that_is_over_the_budget():
    def fn(x, weights):
        return [x @ w for w in weights]

    args = shaped(1, 2048), [shaped(2048, 4096)] * 3
    with rigged.every_merge_wins():
        fused = jaxfuse.combine_parallel(fn, policy="measure")
        assert temp_bytes(fused, *args) < MIB
        assert jaxfuse.explain(fused, *args).dots_after == 3


def test_merges_that_may_run_at_once_share_the_budget():
    def fn(xs, towers):
        return [jnp.tanh(x @ a) * (x @ b) for x, (a, b) in zip(xs, towers)]

    args = [shaped(1, 2048)] * 8, [[shaped(2048, 1024)] * 2] * 8
    with rigged.every_merge_wins():
        fused = jaxfuse.combine_parallel(fn, rules="shared")
        assert sum(group.merged for group in jaxfuse.explain(fused, *args).groups) == 3
        assert temp_bytes(fused, *args) <= temp_bytes(fn, *args) + 64 * MIB


@pytest.mark.parametrize("buckets", [None, {"x": {0: [(1, 64), (64, None)]}}])
def test_an_export_merges_only_at_sizes_that_fit(buckets):
    def fn(x, weights):
        return [x @ w for w in weights]

    (weights,) = random([(256, 2)] * 16)
    rows = shaped(*jax.export.symbolic_shape("rows, 256"))
    fused = jaxfuse.combine_parallel(fn, buckets=buckets)
    call = jax.export.export(jax.jit(fused))(rows, weights).call
    (x,) = random((500, 256))
    assert_same(call(x, weights), fn(x, weights))
    assert compiled(call, x, weights).as_text().count(" dot(") == 1
    assert temp_bytes(call, shaped(4_000_000, 256), weights) < 64 * MIB


def test_stacked_loops_do_not_add_up_their_memory():
    def fn(layers, xs):
        for w, u in layers:
            xs = lax.scan(lambda h, x, w=w, u=u: (jnp.tanh(x @ w + h @ u),) * 2, xs[0], xs)[1]
        return xs

    args = [[shaped(512, 512)] * 2] * 6, shaped(8192, 1, 512)
    groups = jaxfuse.explain(fn, *args).groups
    assert sum(group.merged and group.rule == "hoist" for group in groups) == 6
    assert temp_bytes(jaxfuse.combine_parallel(fn), *args) <= temp_bytes(fn, *args) + 64 * MIB


def training(fn):
    return jax.grad(lambda *args: jnp.sum(fn(*args) ** 2))


@pytest.mark.parametrize("wrap", [lambda fn: fn, training], ids=["inference", "training"])
@pytest.mark.parametrize("steps", [100_000, 100_003])
def test_a_long_loop_works_in_blocks(wrap, steps):
    def fn(weights, xs):
        def step(h, x):
            return (jnp.tanh(x @ weights[0] + h @ weights[1]),) * 2

        return lax.scan(step, xs[0], xs)[1]

    args = [shaped(256, 256)] * 2, shaped(steps, 1, 256)
    fused = jaxfuse.combine_parallel(wrap(fn))
    assert {"blocks", "hoist"} <= {g.rule for g in jaxfuse.explain(fused, *args).groups if g.merged}
    before = temp_bytes(wrap(fn), *args)
    assert temp_bytes(fused, *args) <= max(before + 64 * MIB, 1.25 * before)


def test_narrow_weights_are_not_all_widened_at_once():
    def fn(x, weights):
        for w in weights:
            x = jnp.tanh(x @ w)
        return x

    x, w = (jax.ShapeDtypeStruct((rows, 1024), jnp.float16) for rows in (4, 1024))
    assert temp_bytes(jaxfuse.combine_parallel(fn), x, [w] * 12) < temp_bytes(fn, x, [w] * 12) / 4


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_a_scan_over_layers_holds_one_weight_at_a_time(dtype):
    def layer(x, weights):
        return functools.reduce(lambda x, w: jnp.tanh(x @ w), weights, x), None

    def fn(x, stacks):
        return lax.scan(layer, x, stacks)[0]

    x, stack = (jax.ShapeDtypeStruct(shape, dtype) for shape in ((4, 1024), (6, 1024, 1024)))
    ours, plain = (temp_bytes(f, x, [stack] * 6) for f in (jaxfuse.combine_parallel(fn), fn))
    assert ours < plain / 3


def test_large_outer_products_keep_the_form_that_xla_fuses():
    program = large_programs.Program(212898978)
    assert str(program).startswith("grad(grad(4 towers)) on float32[1, 512]")
    fused = jaxfuse.combine_parallel(program.run)
    assert any(group.merged for group in jaxfuse.explain(fused, program.inputs).groups)
    assert temp_bytes(fused, program.inputs) <= 1.25 * temp_bytes(program.run, program.inputs)


def test_a_bfloat16_decoder_widens_neither_its_layers_nor_its_tied_head():
    def fn(x, weights, table):
        for w in weights:
            x = jnp.tanh(x @ w)
        return x[:, -1] @ table.T

    x, w, table = (
        jax.ShapeDtypeStruct(s, jnp.bfloat16) for s in [(1, 1, 1024), (1024, 1024), (2**13, 1024)]
    )
    args = x, [w] * 12, table
    assert temp_bytes(jaxfuse.combine_parallel(fn), *args) < temp_bytes(fn, *args) / 4


@pytest.mark.parametrize("steps", [500, 499, 2003])
def test_blocks_do_not_repeat_the_copies_that_xla_makes_in_a_body(steps):
    def fn(x, xs, kernels):
        def step(carry, row):
            h, order = (carry[0] + row)[None], ("NWC", "WIO", "NWC")
            for k in kernels:
                h = jnp.tanh(lax.conv_general_dilated(h, k, (1,), "SAME", dimension_numbers=order))
            return (h[0], carry[1] + h[0].T @ jnp.sin(h[0])), None

        return jnp.matmul(*lax.scan(step, (x, jnp.zeros((2048, 2048))), xs)[0])

    shapes = (1, 2048), (steps, 1, 2048), (3, 2048, 2048)
    x, xs, kernel = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes)
    fused, args = jaxfuse.combine_parallel(fn), (x, xs, [kernel] * 6)
    made = [group.rule for group in jaxfuse.explain(fused, *args).groups if group.merged]
    assert made.count("blocks") == 1 and "hoist" in made
    assert temp_bytes(fused, *args) <= 1.25 * temp_bytes(fn, *args)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.int8])
@pytest.mark.parametrize(
    "turned",
    [lambda w: w.astype(float).T, lambda w: w.T.astype(float), lambda w: (w.astype(float) / 9).T],
    ids=["cast first", "cast last", "scaled"],
)
def test_a_huge_tied_head_that_xla_widens_as_it_reads_is_left_as_written(turned, dtype):
    def fn(x, table):
        return x @ turned(table)

    args = jax.ShapeDtypeStruct((1, 512), jnp.float32), jax.ShapeDtypeStruct((2**17, 512), dtype)
    fused = jaxfuse.combine_parallel(fn)
    assert not any(group.merged for group in jaxfuse.explain(fused, *args).groups)
    assert temp_bytes(fused, *args) < 2**20


def test_hoisted_steps_of_one_row_count_the_copy_that_xla_may_make():
    program = large_programs.Program(892374694)
    assert "map[500](rnn[100](4 towers, 1 towers)) on float32[1, 64]" in str(program)
    fused = jaxfuse.combine_parallel(program.run)
    assert "hoist" in {g.rule for g in jaxfuse.explain(fused, program.inputs).groups if g.merged}
    assert temp_bytes(fused, program.inputs) <= temp_bytes(program.run, program.inputs) + 2**26


@pytest.mark.parametrize(
    "seed, text",
    [
        pytest.param(511066291, "rnn[500](4 kernel", id="a slice makes a dot too thin to fuse"),
        pytest.param(773977725, "indexed[12](4 sum)", id="a thin dot widens its operand"),
        pytest.param(511066536, "cond(1 towers, 4 towers)", id="a cast is fused into a pooled dot"),
        pytest.param(773977620, "grad(grad(4 pooled", id="many outer products"),
        pytest.param(773977477, "map[100](4 head", id="blocks around narrow constants"),
        pytest.param(773977882, "repeat[4000](1 lookup)", id="a sum over steps of one row"),
        pytest.param(622395672, "map[4000](4 head)", id="a chain of hoisted dots"),
    ],
)
def test_what_xla_fuses_as_written_is_counted_once_it_is_stored(seed, text):
    program = large_programs.Program(seed)
    assert text in str(program)
    fused = jaxfuse.combine_parallel(program.run)
    assert any(group.merged for group in jaxfuse.explain(fused, program.inputs).groups)
    before = temp_bytes(program.run, program.inputs)
    assert temp_bytes(fused, program.inputs) <= before + max(2**26, before / 4)


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(773977817, id="a pooled result was never stored"),
        pytest.param(441230007, id="a narrow weight that was fused is widened"),
        pytest.param(441230076, id="a transpose needs a second copy"),
        pytest.param(107912763, id="turned copies of weights are all held at once"),
        pytest.param(21665341, id="a folded transpose comes back as a copy"),
    ],
)
def test_what_the_estimate_misses_is_found_by_the_compiler(seed):
    program = large_programs.Program(seed)
    before = temp_bytes(program.run, program.inputs)
    after = temp_bytes(jaxfuse.combine_parallel(program.run), program.inputs)
    assert after <= before + max(2**26, before / 4)


def projections(x, weights):
    return [x @ w for w in weights]


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.vmap, jax.jit], ids=["plain", "vmap", "jit"])
def test_a_program_that_the_compiler_finds_too_large_runs_as_written(monkeypatch, wrap):
    monkeypatch.setattr(budget.MemoryBudget, "reserve", lambda *_: None)
    leading = (2,) * (wrap is jax.vmap)
    args = shaped(*leading, 1, 2048), [shaped(*leading, 2048, 4096)] * 3
    with rigged.every_merge_wins():
        fused = jaxfuse.combine_parallel(projections)
        assert temp_bytes(wrap(fused), *args) <= temp_bytes(wrap(projections), *args)
        report = jaxfuse.explain(wrap(fused), *args)
    assert report.dots_after == 3 and report.estimate == 1
    assert report.groups and not any(group.merged for group in report.groups)
    assert "over the bound on memory" in str(report)


def test_the_compiler_is_asked_once_and_only_about_large_arrays_that_are_lowered(monkeypatch):
    asked = []
    monkeypatch.setattr(memory_check, "excess", lambda *args: asked.append(args) or 0)
    with rigged.every_merge_wins():
        fused = jax.jit(jaxfuse.combine_parallel(projections))
        small, large = ((shaped(1, 2048), [shaped(2048, n)] * 3) for n in (64, 2048))
        assert fused.lower(*small).as_text().count("dot_general") == 1
        traced = fused.trace(*large)
        assert not asked
        assert traced.lower().as_text().count("dot_general") == 1
    assert len(asked) == 1


def test_with_no_compiler_to_ask_only_rewrites_that_are_sure_to_fit_are_made():
    def fn(x, small, large):
        return projections(jnp.tanh(x), small), projections(x, large)

    args = shaped(1, 2048), [shaped(2048, 8)] * 3, [shaped(2048, 2048)] * 3
    with rigged.every_merge_wins():
        traced = jax.jit(jaxfuse.combine_parallel(fn)).trace(*args)
        texts = [traced.lower(lowering_platforms=(name,)).as_text() for name in ("cpu", "tpu")]
    assert [text.count("dot_general") for text in texts] == [2, 4]


def test_the_stages_between_a_refs_effects_share_one_bound():
    def fn(total, x, layers):
        for weights in layers:
            total[...] += sum(y.sum() for y in projections(x * total[...], weights))

    args = jax.new_ref(jnp.ones(())), shaped(1, 2048), [[shaped(2048, 2048)] * 3] * 4
    with rigged.every_merge_wins():
        assert temp_bytes(jaxfuse.combine_parallel(fn), *args) <= temp_bytes(fn, *args) + 64 * MIB
