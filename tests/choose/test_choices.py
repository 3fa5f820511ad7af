"""What "auto" makes of programs at sizes where the choice was measured to matter."""

import jax
import jax.numpy as jnp
import jaxfuse
import pytest
from checks import assert_same, count_in_loops, random
from counting import count_lowered, dots_in
from flax import linen as nn
from jax import lax
from jaxfuse._base import platforms


def shapes(*sizes):
    return jax.ShapeDtypeStruct(sizes, jnp.float32)


def merged_rules(fn, *args):
    return {group.rule for group in jaxfuse.explain(fn, *args).groups if group.merged}


def recurrence(h, weights):
    def step(h, _):
        return jnp.prod(jnp.stack([jnp.tanh(h @ w) for w in weights]), 0), None

    return lax.scan(step, h, length=64)[0]


@pytest.mark.parametrize("width", [384, 512])
def test_a_wide_stock_lstm_has_one_dot_per_step_for_one_sequence(width):
    model, xs = nn.RNN(nn.LSTMCell(width)), shapes(1, 128, width)
    params = jax.eval_shape(model.init, jax.random.key(0), xs)
    lowered = jax.jit(jaxfuse.combine_parallel(model.apply)).lower(params, xs)
    assert dots_in(count_in_loops(lowered)) == 1


@pytest.mark.parametrize(("batch", "steps", "width"), [(32, 64, 256), (16, 50, 128)])
def test_a_bidirectional_lstm_of_two_layers_is_hoisted(batch, steps, width):
    def layer():
        return nn.Bidirectional(*(nn.RNN(nn.LSTMCell(width)) for _ in "fb"))

    model, xs = nn.Sequential([layer(), layer()]), shapes(batch, steps, width // 2)
    params = jax.eval_shape(model.init, jax.random.key(0), xs)
    assert "hoist" in merged_rules(jax.grad(lambda *args: model.apply(*args).sum()), params, xs)


@pytest.mark.parametrize("platform", ["cpu", "gpu", "tpu"])
def test_the_estimate_of_a_join_is_the_one_in_the_manual(platform):
    m, k, n, price = 512, 256, 16, platforms.named(platform).prices

    def dot(n):
        arithmetic = price.multiplications * m * k * n + price.writes * m * n
        if platform == "cpu":
            return arithmetic + 2 * price.launches + 3 * price.reads * k * n
        return arithmetic + 1.5 * price.launches + price.reads * (m * k + k * n)

    joined = (
        price.launches
        + (price.reads + price.writes) * k * 3 * n
        + dot(3 * n)
        + price.elementwise * m * 3 * n
    )
    seen = []
    fn = jaxfuse.combine_parallel(
        lambda x, ws: [x @ w for w in ws], platform=platform, policy=seen.append, rules="shared"
    )
    jaxfuse.explain(fn, shapes(m, k), [shapes(k, n)] * 3)
    assert seen[0].estimate == pytest.approx(3 * dot(n) / joined)


@pytest.mark.parametrize(("finish", "is_made"), [(jnp.abs, True), (jnp.linalg.norm, False)])
def test_a_tiny_matrix_stays_a_dot_before_a_reduction(finish, is_made):
    rules = merged_rules(lambda x, w: finish(x @ w), shapes(2**16, 6), shapes(6, 2))
    assert ("tiny" in rules) == is_made


@pytest.mark.parametrize(("queries", "is_made"), [(1, True), (256, False)])
def test_keys_are_turned_before_a_loop_only_for_few_queries(queries, is_made):
    def fn(q, keys):
        def step(total, _):
            return jnp.einsum("qhd,khd->hqk", q + total, keys).max(), None

        return lax.scan(step, 0.0, length=16)[0]

    assert ("turn" in merged_rules(fn, shapes(queries, 6, 32), shapes(256, 6, 32))) == is_made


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


@pytest.mark.parametrize(("depth", "width"), [(96, 16), (192, 8)])
@pytest.mark.parametrize(("window", "merged"), [(1, False), (3, True)])
def test_kernel_gradients_merge_only_where_windows_overlap(window, merged, depth, width):
    assert merges_kernel_gradients(window, 24, depth, width) == merged


@pytest.mark.parametrize(("batch", "side", "depth"), [(1, 23, 160), (1, 38, 96), (2, 36, 48)])
@pytest.mark.parametrize(("width", "merged"), [(32, False), (8, True)])
def test_kernel_gradients_merge_only_if_narrow(width, merged, batch, side, depth):
    assert merges_kernel_gradients(3, side, depth, width, batch) == merged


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


def test_turned_weights_for_one_row_go_first_and_are_not_copied_into_a_stack():
    def fn(hs, weights):
        def step(hs, _):
            return [jnp.tanh(h @ w.T) for h, w in zip(hs, weights)], None

        return lax.scan(step, hs, length=16)[0]

    args = jax.tree.map(lambda x: x / 16, random([(1, 256)] * 6, [(256, 256)] * 6))
    assert merged_rules(fn, *args) == ({"layout"} if jax.__version_info__ >= (0, 11) else set())
    assert_same(jaxfuse.combine_parallel(fn)(*args), fn(*args))


@pytest.mark.parametrize(("depth", "merged"), [(8, jax.__version_info__ < (0, 11)), (512, True)])
def test_tiny_dots_stay_in_a_loop_where_xla_fuses_them(depth, merged):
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


def test_bfloat16_scores_are_made_in_pieces_only_where_xla_writes_those_in_place():
    def attention(q, k):
        return jnp.einsum("hqk,khd->qhd", nn.softmax(jnp.tril(jnp.einsum("qhd,khd->hqk", q, k))), k)

    x = jax.ShapeDtypeStruct((1360, 8, 16), jnp.bfloat16)
    assert ("pieces" in merged_rules(attention, x, x)) == (jax.__version_info__ >= (0, 11))


@pytest.mark.parametrize(("batch", "has_mask"), [(1, False), (2, False), (2, True)])
def test_attention_is_cut_into_pieces_only_where_xla_stores_its_scores(batch, has_mask):
    def attention(x):
        scores = jnp.einsum("bqhd,bkhd->bhqk", x, x)
        weights = nn.softmax(jnp.tril(scores) if has_mask else scores)
        return jnp.einsum("bhqk,bkhd->bqhd", weights, jnp.sin(x))

    x = shapes(batch, 1280, 8, 16)
    stored = jax.jit(attention).lower(x).compile().memory_analysis().temp_size_in_bytes
    assert ("pieces" in merged_rules(attention, x)) == (stored > 4 * 8 * 1280**2)


def test_brackets_stay_around_a_product_that_a_long_loop_makes_once():
    def fn(x, a, b, steps):
        return lax.scan(lambda x, _: (jnp.tanh(x @ (a @ b)), None), x, length=steps)[0]

    x, w = shapes(4, 1024), shapes(1024, 1024)
    assert "regroup" in merged_rules(lambda *args: fn(*args, 2), x, w, w)
    assert "regroup" not in merged_rules(lambda *args: fn(*args, 500), x, w, w)


@pytest.mark.parametrize(("tokens", "is_cut"), [(2000, True), (1997, False)])
def test_a_prime_number_of_tokens_is_not_cut_into_single_rows(tokens, is_cut):
    def attention(x):
        return jnp.einsum("hqk,hkd->hqd", nn.relu(jnp.einsum("hqd,hkd->hqk", x, x)), x)

    x = shapes(4, tokens, 16)
    assert ("pieces" in merged_rules(attention, x)) == is_cut
