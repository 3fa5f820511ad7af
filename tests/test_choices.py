"""What "auto" makes of programs at sizes where the choice was measured to matter."""

import jax
import jax.numpy as jnp
import jaxfuse
import pytest
from checks import assert_same, count_in_loops, random
from counting import count_lowered, dots_in
from flax import linen as nn
from jax import lax


def shapes(*sizes):
    return jax.ShapeDtypeStruct(sizes, jnp.float32)


def merged_rules(fn, *args):
    return {group.rule for group in jaxfuse.explain(fn, *args).groups if group.merged}


def recurrence(h, weights):
    def step(h, _):
        return jnp.prod(jnp.stack([jnp.tanh(h @ w) for w in weights]), 0), None

    return lax.scan(step, h, length=64)[0]


@pytest.mark.parametrize("width", [384, 512, 1024])
def test_a_wide_stock_lstm_has_one_dot_per_step_for_one_sequence(width):
    model, xs = nn.RNN(nn.LSTMCell(width)), shapes(1, 128, width)
    params = jax.eval_shape(model.init, jax.random.key(0), xs)
    lowered = jax.jit(jaxfuse.combine_parallel(model.apply)).lower(params, xs)
    assert dots_in(count_in_loops(lowered)) == 1


def test_vectors_are_not_joined_into_a_product_that_waits_for_other_threads():
    assert merged_rules(recurrence, shapes(1, 200), [shapes(200, 200)] * 4) == set()


@pytest.mark.parametrize(("rows", "turned"), [(1, False), (2, False), (8, True), (16, True)])
def test_a_cached_weight_is_turned_round_only_for_enough_rows(rows, turned):
    rules = merged_rules(recurrence, shapes(rows, 512), [shapes(512, 512)])
    assert ("layout" in rules) == turned


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize(("layers", "turned"), [(2, False), (40, True)])
def test_weights_that_outgrow_the_cache_are_packed_output_first(layers, turned, rows):
    def fn(weights, x):
        for w in weights:
            x = jnp.tanh(x @ w)
        return x

    plan = jaxfuse.prepack(fn, [shapes(512, 512)] * layers, shapes(rows, 512))
    assert ("layout" in merged_rules(plan)) == turned


@pytest.mark.parametrize(("depth", "has_bias"), [(512, False), (512, True), (4096, False)])
def test_a_transposed_weight_goes_before_a_vector_unless_xla_reads_it_fast(depth, has_bias):
    def head(x, embedding, bias):
        return x @ embedding.T + bias if has_bias else x @ embedding.T

    args = random((1, depth), (2**21 // depth, depth), (2**21 // depth,))
    is_fused = jax.__version_info__ < (0, 11) and depth == 512 and not has_bias
    assert merged_rules(head, *args) == (set() if is_fused else {"layout"})
    assert_same(jaxfuse.combine_parallel(head)(*args), head(*args))


def merges_kernel_gradients(window, side, depth, width, batch=2):
    def gradients(x, cotangents):
        def conv(k):
            layout = ("NHWC", "HWIO", "NHWC")
            return lax.conv_general_dilated(x, k, (1, 1), "SAME", dimension_numbers=layout)

        kernel = shapes(window, window, depth, width)
        return [jax.linear_transpose(conv, kernel)(g) for g in cotangents]

    x, cotangent = (shapes(batch, side, side, channels) for channels in (depth, width))
    return "shared" in merged_rules(gradients, x, [cotangent] * 6)


@pytest.mark.parametrize(("depth", "width"), [(96, 16), (192, 9)])
@pytest.mark.parametrize(("window", "merged"), [(1, False), (3, True)])
def test_kernel_gradients_merge_only_where_windows_overlap(window, merged, depth, width):
    assert merges_kernel_gradients(window, 24, depth, width) == merged


@pytest.mark.parametrize(("batch", "side", "depth"), [(1, 23, 160), (1, 38, 96), (2, 36, 48)])
@pytest.mark.parametrize(("width", "merged"), [(32, False), (8, True)])
def test_kernel_gradients_merge_only_if_narrow(width, merged, batch, side, depth):
    assert merges_kernel_gradients(3, side, depth, width, batch) == merged


@pytest.mark.parametrize(("side", "depth"), [(14, 96), (20, 48)])
@pytest.mark.parametrize(("batch", "merged"), [(2, True), (8, False), (16, False)])
def test_kernel_gradients_merge_only_over_a_small_batch(batch, merged, side, depth):
    assert merges_kernel_gradients(3, side, depth, 8, batch) == merged


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_the_gradient_of_stacked_heads_is_never_taken_apart(axis):
    def loss(heads, x, labels):
        return -jnp.mean(labels * jnp.stack([nn.log_softmax(x @ w + b) for w, b in heads], axis))

    heads, x, labels = random([[(64, 3), (3,)]] * 12, (1024, 64), (12, 1024, 3))
    args = heads, x, jnp.moveaxis(labels, 0, axis)
    fused = jax.jit(jaxfuse.combine_parallel(jax.grad(loss)))
    assert_same(fused(*args), jax.grad(loss)(*args))
    counts = count_lowered(fused.lower(*args))
    # Only the weights and the biases are joined, and only the labels are transposed.
    assert (dots_in(counts), counts["concatenate"]) == (2, 2)
    assert counts["transpose"] == (axis != 1)


@pytest.mark.parametrize(("rows", "arrays"), [(8, 1), (80, 4)])
def test_wide_weights_are_packed_together_only_for_few_rows(rows, arrays):
    weights = [jnp.zeros((448, 448)) for _ in range(4)]
    plan = jaxfuse.prepack(lambda ws, x: [x @ w for w in ws], weights, shapes(rows, 448))
    assert len(plan.pack(weights)) == arrays


@pytest.mark.parametrize(("rows", "merged"), [(8, False), (2048, True)])
def test_a_call_that_would_save_only_microseconds_runs_as_written(rows, merged):
    def heads(x, weights):
        return [x @ w for w in weights]

    args = random((rows, 64), [(64, 2)] * 12)
    report = jaxfuse.explain(heads, *args)
    assert (report.dots_after == 1) == merged
    assert merged or "too little" in report.groups[0].reason
    assert_same(jaxfuse.combine_parallel(heads)(*args), heads(*args))


@pytest.mark.parametrize(("width", "is_made"), [(16, False), (1024, True)])
def test_constants_leave_a_loop_only_if_the_call_saves_enough(width, is_made):
    def fn(h, a, b):
        return lax.scan(lambda h, _: (jnp.tanh(h @ jnp.concatenate([a, b])), None), h, length=8)[0]

    args = [x / width for x in random((2, width), (width // 2, width), (width // 2, width))]
    assert ("hoist" in merged_rules(fn, *args)) == is_made
    assert_same(jaxfuse.combine_parallel(fn)(*args), fn(*args))


@pytest.mark.parametrize(("count", "is_made"), [(1, True), (16, False)])
def test_a_slight_saving_does_not_risk_the_threads_of_a_loop_of_many_short_dots(count, is_made):
    def loss(weights, xs):
        def step(level, _):
            return jnp.mean(sum((x + level) @ w for x, w in zip(xs, weights)) ** 2), None

        return lax.scan(step, 0.0, length=32)[0]

    args = random([(160, 48)] * count, [(96, 160)] * count)
    weights, xs = jax.tree.map(lambda x: x / 16, args)
    (group,) = (g for g in jaxfuse.explain(jax.grad(loss), *args).groups if g.rule == "recompute")
    assert group.estimate > 1.05
    assert group.merged == is_made
    assert is_made or "too little" in group.reason
    assert_same(jaxfuse.combine_parallel(jax.grad(loss))(weights, xs), jax.grad(loss)(weights, xs))


@pytest.mark.parametrize(("dtype", "merged"), [("float16", False), ("float32", True)])
def test_a_loop_of_converted_dots_has_more_to_lose_with_its_threads(dtype, merged):
    def loss(weights, x):
        def step(level, _):
            shifted = x + level
            return sum(jnp.mean(jnp.abs(shifted @ w) ** 2) for w in weights), None

        return lax.scan(step, x[0, 0], length=64)[0]

    weight, x = (jax.ShapeDtypeStruct(size, dtype) for size in [(80, 12), (10, 80)])
    groups = jaxfuse.explain(jax.grad(loss), [weight] * 12, x).groups
    assert any(group.merged for group in groups) == merged
    assert merged or any("too little" in group.reason for group in groups)


@pytest.mark.parametrize(
    ("count", "width", "is_made"),
    [(3, 1024, True), (12, 512, False), (24, 512, True), (96, 256, False)],
)
def test_a_layer_of_many_parallel_dots_is_cut_late_only_if_it_is_large(count, width, is_made):
    def fn(x, stacks):
        def layer(x, weights):
            return sum(jnp.tanh(x @ w) for w in weights), None

        return lax.scan(layer, x, stacks)[0]

    rules = merged_rules(fn, shapes(2, width), [shapes(4, width, width)] * count)
    assert ("slices" in rules) == is_made


@pytest.mark.parametrize(("count", "merged"), [(4, True), (20, False)])
def test_a_join_before_a_loop_needs_the_full_margin_if_it_outgrows_the_cache(count, merged):
    rules = merged_rules(recurrence, shapes(1, 512), [shapes(512, 512)] * count)
    assert ("shared" in rules) == merged


def test_turned_weights_for_one_row_go_first_and_are_not_copied_into_a_stack():
    def fn(hs, weights):
        def step(hs, _):
            return [jnp.tanh(h @ w.T) for h, w in zip(hs, weights)], None

        return lax.scan(step, hs, length=16)[0]

    args = jax.tree.map(lambda x: x / 16, random([(1, 256)] * 6, [(256, 256)] * 6))
    assert merged_rules(fn, *args) == ({"layout"} if jax.__version_info__ >= (0, 11) else set())
    assert_same(jaxfuse.combine_parallel(fn)(*args), fn(*args))


@pytest.mark.parametrize(("depth", "merged"), [(8, False), (512, True)])
def test_saved_launches_do_not_pay_for_a_rewrite(depth, merged):
    """XLA fuses small kernels, so a loop of them is far quicker than its launches suggest."""

    def fn(weights, xs):
        return lax.map(lambda x: sum(jnp.sum((x @ w) ** 2) for w in weights), xs)

    assert bool(merged_rules(fn, [shapes(depth, depth)] * 3, shapes(64, 1, depth))) == merged


@pytest.mark.parametrize(("dtype", "is_exchanged"), [("float32", True), ("bfloat16", False)])
def test_a_dot_that_no_rule_touches_keeps_the_form_that_xla_would_give_it(dtype, is_exchanged):
    def fn(x, weights, a, b):
        return [x @ w for w in weights], (a @ b).T

    args = random((4, 8), [(8, 3)] * 2, (5, 6), (6, 7))
    args = jax.tree.map(lambda x: x.astype(dtype), args)
    fused = jax.jit(jaxfuse.combine_parallel(fn, policy="always"))
    counts = count_lowered(fused.lower(*args))
    assert (dots_in(counts), counts["transpose"]) == (2, not is_exchanged)
    assert_same(fused(*args), jax.jit(fn)(*args))


@pytest.mark.parametrize("rows", [4, 40])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_constant_that_xla_turns_as_it_widens_it_keeps_its_transpose(dtype, rows):
    def fn(h, w, wide):
        def step(h, _):
            return jnp.tanh(h @ w.T + (h @ wide)[:, :1]), None

        return lax.scan(step, h, length=16)[0]

    args = [x.astype(dtype) / 8 for x in random((rows, 64), (64, 64), (64, 4096))]
    fused = jax.jit(jaxfuse.combine_parallel(fn))
    has_fast_kernel = rows == 4 and jax.__version_info__ >= (0, 11)
    is_widened = dtype == "float16" or (dtype == "bfloat16" and not has_fast_kernel)
    assert merged_rules(fn, *args) == {"select"}
    assert count_lowered(fused.lower(*args))["transpose"] == is_widened
    assert_same(fused(*args), jax.jit(fn)(*args))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_one_row_reads_a_turned_layer_in_its_stack_only_where_xla_does_that_fast(dtype):
    def fn(x, stacks):
        def step(x, weights):
            return jnp.tanh(x @ weights[0].T) @ weights[1].T, None

        return lax.scan(step, x, stacks)[0]

    x, stack = (jax.ShapeDtypeStruct(shape, dtype) for shape in [(1, 1280), (6, 1280, 1280)])
    assert bool(merged_rules(fn, x, [stack] * 2)) == (jax.__version_info__ >= (0, 11))


@pytest.mark.parametrize(("rows", "merged"), [(8, False), (256, True)])
def test_small_products_with_vectors_do_not_become_a_call_of_a_library(rows, merged):
    def fn(x, vectors):
        def step(x, _):
            return x + sum(jnp.sin(x @ v) for v in vectors), None

        return lax.scan(step, x, length=256)[0]

    rules = merged_rules(fn, shapes(rows, 64), [shapes(64, 1)] * 16)
    assert ("shared" in rules) == merged


@pytest.mark.parametrize(("finish", "merged"), [(jnp.abs, False), (nn.softmax, True)])
def test_the_last_cheap_steps_of_a_branch_stay_after_the_split(finish, merged):
    def fn(xs, w):
        return [finish(x @ w) for x in xs]

    rules = merged_rules(fn, [shapes(4, 512)] * 12, shapes(512, 1024))
    assert "shared" in rules
    assert ("epilogue" in rules) == merged


@pytest.mark.parametrize("width", [128, 512])
def test_a_stack_that_is_widened_whole_is_cut_late_only_for_large_weights(width):
    def fn(x, stack):
        return lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, stack)[0]

    sizes = (4, width), (2**24 // width**2, width, width)
    rules = merged_rules(fn, *(jax.ShapeDtypeStruct(shape, "bfloat16") for shape in sizes))
    assert ("slices" in rules) == (width == 512 and jax.__version_info__ < (0, 11))


@pytest.mark.parametrize(("columns", "is_made"), [(4, True), (24, False)])
def test_a_slice_is_cut_out_late_only_if_it_outweighs_its_result(columns, is_made):
    def fn(stacks, w):
        return lax.map(lambda xs: sum(jnp.sum(jnp.tanh(x @ w)) for x in xs), stacks)

    args = [shapes(8, 2**16, 24)] * 2, shapes(24, columns)
    assert any(g.rule == "slices" for g in jaxfuse.explain(fn, *args).groups) == is_made


@pytest.mark.parametrize(("dtype", "is_made"), [("float32", True), ("float16", False)])
def test_a_narrow_loop_stores_what_it_did_unless_much_is_saved(dtype, is_made):
    def loss(w, xs):
        def step(h, x):
            return nn.sigmoid(h @ w) * jnp.tanh(x + h), None

        return lax.scan(step, xs[0], xs)[0].sum()

    args = (jax.ShapeDtypeStruct(shape, dtype) for shape in [(64, 64), (100, 128, 64)])
    assert ("recompute" in merged_rules(jax.grad(loss), *args)) == is_made


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e4m3fn"])
def test_no_history_is_stored_where_each_step_would_convert_all_of_it(dtype):
    def fn(w, head, h):
        def step(h, _):
            h = h @ w
            return h, jnp.dot(h, head, preferred_element_type=jnp.float32)

        return lax.scan(step, h, length=4000)[1]

    sizes = (256, 256), (256, 8), (1, 256)
    args = (jax.ShapeDtypeStruct(shape, dtype) for shape in sizes)
    is_in_place = dtype == "float16" or (dtype == "bfloat16" and jax.__version_info__ >= (0, 11))
    groups = [g for g in jaxfuse.explain(fn, *args).groups if g.rule == "hoist"]
    assert (min(group.estimate for group in groups) > 1) == is_in_place


@pytest.mark.parametrize("steps", [8, 400])
def test_a_short_sum_stays_in_its_loop_where_it_would_wake_a_pool_of_threads(steps):
    def fn(xs, gs):
        def step(total, pair):
            return total + pair[0].T @ pair[1], None

        return lax.scan(step, jnp.zeros((1024, 4)), (xs, gs))[0]

    group = jaxfuse.explain(fn, shapes(steps, 2, 1024), shapes(steps, 2, 4)).groups[0]
    assert group.rule == "hoist"
    assert group.merged == (steps == 400)
    assert ("launches" in group.reason) == (steps == 8 and jax.__version_info__ < (0, 12))


@pytest.mark.parametrize(("finish", "merged"), [(jnp.abs, True), (jnp.linalg.norm, False)])
def test_dots_that_are_one_kernel_with_their_reductions_stay_apart(finish, merged):
    def heads(x, weights):
        return [finish(x @ w) for w in weights]

    assert ("shared" in merged_rules(heads, shapes(4096, 32), [shapes(32, 2)] * 12)) == merged
