"""Each rewrite that is no plain merge: it happens, and the values stay, in every setting."""

import functools

import jax
import jax.numpy as jnp
import jaxfuse
import numpy as np
import pytest
import rigged
from checks import assert_same, random
from dropin import COLLECTIVE
from jax import lax
from jax.sharding import AxisType

INDICES = np.array([0, 2, -1, 7, 1, 1, 3, 0, -9, 2])


def last_token(x, w, b):
    return jnp.tanh((x @ w + b)[:, -1])


def chain(x, a, b):
    return x @ (a @ b)


def low_rank(x, w, a, b):
    return x @ (w + a @ b)


def messages(x, table, w):
    return x[:, :1] * jnp.tanh(jnp.concatenate([table[INDICES], table[-INDICES]], 1) @ w).sum(0)


def depthwise(x, kernel):
    order = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(x, kernel, (2, 1), "SAME", None, (1, 2), order, x.shape[3])


def attention(x, scale):
    weights = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", x, x * scale))
    return jnp.einsum("bhqk,bkhd->bqhd", weights, jnp.sin(x))


def narrow(x, w, scale):
    return x @ (w.astype(x.dtype) * scale)


def scanned(step, h, xs=None, **options):
    ys = lax.scan(step, h, xs, **options)[1]
    return ys.swapaxes(0, 1)


def with_head(h, w, head):
    return scanned(lambda h, _: (h := jnp.tanh(h @ w), jax.nn.log_softmax(h @ head)), h, length=5)


def joined_input(xs, w, reverse=False):
    def step(h, x):
        return (jnp.tanh(jnp.concatenate([x, h], 1) @ w),) * 2

    return scanned(step, xs[:, 0], xs.swapaxes(0, 1), reverse=reverse)


def fixed_keys(q, keys):
    return scanned(lambda q, _: (jnp.tanh(jnp.einsum("bhd,khd->bhk", q, keys)),) * 2, q, length=3)


def channels_first(x, kernel):
    return scanned(lambda x, _: (jnp.tanh(lax.conv(x, kernel, (1,), "SAME")),) * 2, x, length=3)


def layers(x, up, down):
    return lax.scan(lambda x, p: (jnp.tanh(x @ p[0]) @ p[1], None), x, (up, down), reverse=True)[0]


def indexed_layers(x, up, down):
    return lax.fori_loop(1, 3, lambda i, x: jnp.tanh(x @ up[i]) @ down[i], x)


def both_ways(xs, a, b):
    return joined_input(xs, a) * joined_input(xs, b, reverse=True)


# The rule, the function, and its arguments' shapes. The first argument and the result are a batch.
CASES = {
    "select": ("select", last_token, [(4, 6, 5), (5, 7), (7,)]),
    "chain": ("regroup", chain, [(4, 32), (32, 32), (32, 32)]),
    "low rank": ("regroup", low_rank, [(4, 48), (48, 48), (48, 2), (2, 48)]),
    "gather": ("gather", messages, [(4, 3), (4, 3), (6, 5)]),
    "depthwise": ("depthwise", depthwise, [(4, 7, 6, 3), (3, 2, 1, 6)]),
    "tiny": ("tiny", jnp.matmul, [(4, 5, 3), (3, 2)]),
    "swap": ("swap", attention, [(4, 16, 2, 2), (2,)]),
    "pieces": ("pieces", attention, [(4, 16, 2, 2), (2,)]),
    "narrow": ("narrow", narrow, [(4, 9), (9, 20), (20,)]),
    "tail": ("hoist", with_head, [(4, 3), (3, 3), (3, 9)]),
    "halves": ("hoist", joined_input, [(4, 5, 3), (6, 3)]),
    "blocks": ("blocks", joined_input, [(2, 101, 3), (6, 3)]),
    "blocks backwards": (
        "blocks",
        functools.partial(joined_input, reverse=True),
        [(2, 101, 3), (6, 3)],
    ),
    "turn": ("turn", fixed_keys, [(4, 2, 3), (3, 2, 3)]),
    "convolution": ("convolution", channels_first, [(4, 3, 6), (3, 3, 2)]),
    "unroll": ("unroll", channels_first, [(4, 3, 6), (3, 3, 2)]),
    "slices": ("slices", layers, [(4, 9), (3, 9, 20), (3, 20, 9)]),
    "indexed slices": ("slices", indexed_layers, [(4, 9), (3, 9, 20), (3, 20, 9)]),
    "loops": ("loops", both_ways, [(4, 5, 3), (6, 3), (6, 3)]),
}
every_case = pytest.mark.parametrize("name", CASES)


def gradient(fn, argnums=0):
    return jax.value_and_grad(lambda *args: jnp.sum(jnp.sin(fn(*args))), argnums)


def mapped(fn):
    return lambda x, *rest: jax.vmap(lambda x: fn(x, *rest))(jnp.stack([x, -x]))


def in_a_loop(fn):
    return lambda x, *rest: lax.map(lambda x: fn(x, *rest), jnp.stack([x, -x]))


SETTINGS = {
    "plain": lambda fn: fn,
    "grad": gradient,
    "vmap": mapped,
    "checkpoint": lambda fn: gradient(jax.checkpoint(fn)),
    "loop": in_a_loop,
}


@pytest.fixture(autouse=True)
def every_rewrite_wins():
    with rigged.every_rewrite_wins():
        yield


def case(name):
    rule, fn, shapes = CASES[name]
    args = random(*shapes)
    if rule == "narrow":
        args[1] = (8 * args[1]).astype(jnp.int8)
    return rule, fn, args


def rewritten(rule, fn, **options):
    """The rules for loops work through "hoist"."""
    rules = [rule, *["hoist"] * (rule in ("blocks", "turn", "recompute", "slices", "unroll"))]
    return jaxfuse.combine_parallel(fn, rules=rules, **options)


def rules_used(fused, *args):
    return {group.rule for group in jaxfuse.explain(fused, *args).groups if group.merged}


def check(rule, fn, *args):
    fused = rewritten(rule, fn)
    assert_same(jax.jit(fused)(*args), jax.jit(fn)(*args))
    assert rule in rules_used(fused, *args)


# A backward pass needs the whole of the huge value, and the widened weight, a second time.
NOT_PROVOKED = {("pieces", "grad"), ("narrow", "grad")}
# Inside another loop, the convolutions would be as slow unrolled.
NOT_PROVOKED |= {("unroll", "loop")}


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
        assert name in UNSHARDED_ONLY or rule in rules_used(fused, *args)


@every_case
def test_a_policy_function_can_veto_it(name):
    rule, fn, args = case(name)
    vetoed = rewritten(rule, fn, policy=lambda group: group.rule != rule)
    declined = [g for g in jaxfuse.explain(vetoed, *args).groups if g.rule == rule]
    assert declined and not any(group.merged for group in declined)
    assert_same(vetoed(*args), fn(*args))


def test_a_backward_loop_recomputes_what_is_cheap():
    check("recompute", gradient(joined_input, 1), *random((4, 5, 3), (6, 3)))


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("seed", range(3))
def test_depthwise_in_any_geometry_with_both_gradients(rank, seed):
    rng, axes = np.random.default_rng([rank, seed]), "XYZ"[:rank]
    order = tuple("".join(rng.permutation([*own, *axes])) for own in ("NC", "OI", "NC"))
    strides, holes, gaps = (tuple(rng.integers(1, 3, rank).tolist()) for _ in range(3))
    padding = [(int(rng.integers(-1, 3)), int(rng.integers(1, 3))) for _ in axes]
    image, window = {"N": 2, "C": 3}, {"O": 3 * int(rng.integers(1, 3)), "I": 1}

    def fn(x, kernel):
        return lax.conv_general_dilated(x, kernel, strides, padding, holes, gaps, order, 3)

    args = random(
        *(tuple(s.get(a, n) for a in o) for s, n, o in zip((image, window), (5, 2), order))
    )
    check("depthwise", gradient(fn, (0, 1)), *args)
    assert jaxfuse.explain(gradient(fn, (0, 1)), *args).dots_after == 0


def test_padding_does_not_turn_an_infinite_weight_into_nan():
    x, kernel = jnp.ones((1, 5, 5, 2)), jnp.ones((3, 3, 1, 2)).at[0, 0].set(jnp.inf)
    got = jaxfuse.combine_parallel(depthwise)(x, kernel)
    assert not jnp.isnan(got).any() and jnp.isfinite(got[0, 0]).all() and jnp.isinf(got).any()
    assert rules_used(depthwise, x, kernel) == {"depthwise"}


def test_a_large_window_is_left_alone():
    (group,) = jaxfuse.explain(depthwise, *random((1, 40, 40, 2), (31, 31, 1, 2))).groups
    assert not group.merged and "compile slowly" in group.reason


@pytest.mark.parametrize("scale", [1e30, 1e-30])
def test_regrouping_neither_overflows_nor_vanishes(scale):
    x, a, b = random((4, 32), (32, 32), (32, 32))
    check("regroup", chain, x * scale, a * scale, b / scale)


@pytest.mark.parametrize("mode", ["clip", "fill", "wrap"])
def test_a_lookup_out_of_range_behaves_as_before(mode):
    check("gather", lambda t, w: jnp.take(t, INDICES, 0, mode=mode) @ w, *random((4, 3), (3, 5)))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("spec", ["mk,kn->mn", "mk,nk->mn"])
def test_narrow_weights_either_way_round(dtype, spec):
    check("narrow", functools.partial(jnp.einsum, spec), *random((1, 9), (9, 9), dtype=dtype))


def in_groups(x, w, scales):
    return x @ (w.reshape(4, 6, 20).astype(x.dtype) * scales).reshape(24, 20)


STRIPS = {
    "plain": (lambda x, w: x @ w.astype(x.dtype), [(1, 24), (24, 20)]),
    "weight first": (lambda x, w: w.astype(x.dtype) @ x, [(24,), (20, 24)]),
    "scaled": (narrow, [(1, 1, 35), (35, 20), (20,)]),
    "scaled by input": (narrow, [(1, 24), (24, 20), (24, 1)]),
    "in groups": (in_groups, [(1, 24), (24, 20), (4, 1, 20)]),
    "heads out": (
        lambda x, w: jnp.einsum("bd,dhk->bhk", x, w.astype(x.dtype)),
        [(1, 24), (24, 3, 5)],
    ),
    "heads in": (
        lambda x, w: jnp.einsum("bkh,hkd->bd", x, w.astype(x.dtype)),
        [(1, 16, 3), (3, 16, 5)],
    ),
}


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("name", STRIPS)
def test_a_vector_reads_a_narrow_weight_in_strips(name, dtype):
    fn, shapes = STRIPS[name]
    args = list(random(*shapes, dtype=dtype))
    args[1] = (8 * args[1]).astype(jnp.int8)
    check("narrow", fn, *args)
    assert "optimization_barrier" in jax.jit(rewritten("narrow", fn)).lower(*args).as_text()


@pytest.mark.parametrize("setting", ["loop", "vmap"])
def test_strips_under_a_transformation(setting):
    x, w, scale = random((1, 24), (24, 20), (20,))
    check("narrow", SETTINGS[setting](narrow), x, (8 * w).astype(jnp.int8), scale)


def test_an_infinity_in_a_strip_reaches_only_its_own_column():
    x, w = random((1, 24), (24, 20), dtype=jnp.float16)
    w = w.at[5, 3].set(jnp.inf)
    check("narrow", jnp.matmul, x, w)
    assert jnp.isfinite(rewritten("narrow", jnp.matmul)(x, w)).sum() == 19


def test_a_depth_that_no_count_of_strips_divides():
    check("narrow", jnp.matmul, *random((1, 17), (17, 20), dtype=jnp.float16))


def test_a_narrow_weight_under_rows_of_several_axes():
    check("narrow", jnp.matmul, *random((1, 1, 9), (9, 20), dtype=jnp.bfloat16))


@pytest.mark.parametrize(("rows", "rules"), [(2, {"narrow", "slices"}), (1, {"narrow"})])
def test_a_layer_is_widened_beside_its_dot_and_cut_out_there_unless_in_strips(rows, rules):
    args = random((rows, 9), (3, 9, 20), (3, 20, 9), dtype=jnp.float16)
    fused = jaxfuse.combine_parallel(layers)
    assert_same(fused(*args), jax.jit(layers)(*args))
    assert {"narrow", "slices"} & rules_used(fused, *args) == rules
    assert jax.jit(fused).lower(*args).compile().as_text().count(" conditional(") == 2


def test_a_loop_that_both_reads_and_writes_stored_steps():
    second_order = gradient(lambda *args: gradient(both_ways, 1)(*args)[1], 1)
    check("recompute", second_order, *random((2, 3, 3), (6, 3), (6, 3)))


def test_a_loop_of_no_steps():
    def fn(x, scale):
        return lax.scan(lambda x, _: (attention(x, scale), None), x, length=0)[0]

    check("pieces", fn, *random((4, 16, 2, 2), (2,)))
