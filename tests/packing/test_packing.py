"""Packed weights give the same results, hold each weight once, and leave no work for `apply`."""

import chex
import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import jaxfuse
import models
import numpy as np
import pytest
from checks import assert_same, random
from counting import count_dots, count_ops
from jax import lax
from jaxfuse._base.compat import xla_cpu
from jaxfuse._packing import names
from jaxfuse._packing.layout import Leaf, Pack, Part
from optional_nnx import nnx

(X,) = random((5, 8))


def gated(p, x):
    return (jnp.tanh(x @ p["gate"]) * (x @ p["up"])) @ p["down"]


def gated_params(width=8, hidden=12, lead=(), **options):
    shapes = [(width, hidden), (width, hidden), (hidden, width)]
    weights = random(*[(*lead, *shape) for shape in shapes], **options)
    return dict(zip(["gate", "up", "down"], weights))


def shapes_by_stem(packed):
    return {name.split("@")[0]: x.shape for name, x in packed.items()}


def held(tree):
    return sum({id(x): x.nbytes for x in jax.tree.leaves(tree)}.values())


def bits(tree):
    return jax.tree.map(lambda x: (str(x.dtype), x.shape, np.asarray(x).tobytes()), tree)


def work_on_weights(apply, packed, *args):
    """The operations of the lowered program that copy a weight of `packed`, or a part of one."""
    smallest = min(a.size for name, a in packed.items() if a.ndim > 1) // 3
    copies = []

    def visit(op):
        if op.name in ("stablehlo.concatenate", "stablehlo.transpose", "stablehlo.slice"):
            # The tests' inputs have 5 rows, and no weight has an axis of that size.
            sizes = op.results[0].type.shape
            if np.prod(sizes) >= smallest and 5 not in sizes:
                copies.append(f"{op.name} {sizes}")
        for inner in (o for region in op.regions for block in region.blocks for o in block):
            visit(inner.operation)

    visit(jax.jit(apply).lower(packed, *args).compiler_ir().operation)
    return copies


def check(fn, params, *args, dots):
    plan = jaxfuse.prepack(fn, params, *args)
    packed = plan.pack(params)
    arrays = [x for x in jax.tree.leaves(params) if hasattr(x, "nbytes")]
    assert sum(x.nbytes for x in packed.values()) == sum(x.nbytes for x in arrays)
    restored = plan.unpack(packed)
    assert jax.tree.structure(restored) == jax.tree.structure(params)
    assert bits([x for x in jax.tree.leaves(restored) if hasattr(x, "nbytes")]) == bits(arrays)
    assert_same(jax.jit(plan.apply)(packed, *args), eqx.filter_jit(fn)(params, *args))
    assert count_dots(plan.apply, packed, *args) <= dots
    return plan, packed


def check_no_work_left(fn, params, dots, width=8, dtype=jnp.float32):
    (x,) = random((5, width), dtype=dtype)
    plan, packed = check(fn, params, x, dots=dots)
    assert work_on_weights(plan.apply, packed, x) == []
    return plan, packed


def test_weights_that_share_an_input_are_joined():
    _, packed = check_no_work_left(gated, gated_params(), dots=2)
    assert shapes_by_stem(packed) == {"down": (12, 8), "gate+1": (8, 24)}


@pytest.mark.parametrize("rows", [4, 11])
def test_large_weights_for_few_rows_are_stored_output_first(rows):
    params, (x,) = gated_params(256, 768), random((rows, 256))
    plan, packed = check(gated, params, x, dots=2)
    assert shapes_by_stem(packed) == {"down": (256, 768), "gate+1": (1536, 256)}
    assert "transposed" in str(jaxfuse.explain(plan))
    assert work_on_weights(plan.apply, packed, *random((5, 256))) == []


def test_shapes_are_enough_and_other_sizes_work():
    params = gated_params()
    shapes = jax.eval_shape(lambda: (params, jnp.zeros((4, 8))))
    plan = jaxfuse.prepack(gated, *shapes)
    packed = plan.pack(params)
    for x in random((1, 8), (300, 8), (2, 7, 8)):
        assert_same(plan.apply(packed, x), gated(params, x))
        assert count_dots(plan.apply, packed, x) == 2


def test_apply_works_under_vmap_grad_and_export():
    params, (xs,) = gated_params(), random((3, 5, 8))
    plan, packed = check(gated, params, xs[0], dots=2)
    assert_same(jax.vmap(plan.apply, (None, 0))(packed, xs), gated(params, xs))
    grads = jax.grad(lambda p: plan.apply(p, xs).sum())(packed)
    assert_same(plan.unpack(grads), jax.grad(lambda p: gated(p, xs).sum())(params))
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 8"), jnp.float32)
    exported = jax.export.export(jax.jit(plan.apply))(packed, rows)
    assert_same(exported.call(packed, xs[0]), gated(params, xs[0]))
    assert jax.jit(exported.call).lower(packed, xs[0]).compile().as_text().count(" dot(") == 2


@pytest.mark.parametrize(("width", "copies"), [(8, 1), (256, 3)], ids=["scanned", "unstacked"])
def test_layers_stacked_under_scan(width, copies):
    def fn(params, x):
        return lax.scan(lambda x, p: (jnp.tanh(gated(p, x) / width), None), x, params)[0]

    check_no_work_left(fn, gated_params(width, 3 * width, lead=(3,)), 2 * copies, width)


BODIES = {
    "while": lambda f, x: lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, f(s[1])), (0, x))[
        1
    ],
    "cond": lambda f, x: lax.cond(x[0, 0] < 9, f, jnp.sin, x),
    "remat": lambda f, x: jax.checkpoint(f)(x),
    "jit": lambda f, x: jax.jit(f)(x),
}


@pytest.mark.parametrize("body", BODIES)
def test_weights_used_inside_a_body(body):
    check_no_work_left(lambda p, x: BODIES[body](lambda x: gated(p, x), x), gated_params(), dots=2)


def test_stacked_layers_inside_a_while_loop():
    def fn(params, x):
        return BODIES["while"](
            lambda x: lax.scan(lambda x, p: (gated(p, x), None), x, params)[0], x
        )

    check_no_work_left(fn, gated_params(lead=(3,)), dots=2)


def test_weights_used_twice():
    check_no_work_left(lambda p, x: gated(p, gated(p, x)), gated_params(), dots=4)


def test_a_tied_weight_is_left_and_the_report_says_why():
    def fn(p, tokens):
        x = p["table"][tokens]
        return x @ p["table"].T, x @ p["value"]

    params = dict(zip(["table", "value"], random((11, 8), (8, 3))))
    plan, packed = check(fn, params, jnp.arange(5), dots=2)
    assert packed["table"] is params["table"]
    (table,) = [w for w in jaxfuse.explain(plan).weights if w.name == "table"]
    assert table.action == "left" and "stored only once" in table.reason


def test_biases_are_joined_too():
    def fn(heads, x):
        return [jax.nn.relu(x @ w + b) for w, b in heads]

    heads = random([(8, 3), (3,)], [(8, 6), (6,)])
    plan, packed = check_no_work_left(fn, heads, dots=1)
    assert len(packed) == 2
    assert count_ops(plan.apply, packed, *random((5, 8)))["concatenate"] == 0


def test_the_functions_own_joins_and_transposes_are_done_by_pack():
    def fn(p, x):
        return x @ jnp.concatenate([p["gate"], p["down"].T], 1)

    check_no_work_left(fn, gated_params(), dots=1)


def test_bfloat16_weights_keep_their_bits():
    def fn(p, x):
        return gated(jax.tree.map(lambda w: w.astype(jnp.float32), p), x)

    params = gated_params(dtype=jnp.bfloat16)
    plan, packed = check_no_work_left(fn, params, dots=2)
    assert {x.dtype for x in packed.values()} == {jnp.dtype(jnp.bfloat16)}
    odd = np.resize(np.array([0x7F81, 0xFFFF, 0x0001, 0x8000], np.uint16), (8, 12))
    params["gate"] = jnp.asarray(odd.view(jnp.bfloat16))
    assert bits(plan.unpack(plan.pack(params))) == bits(params)


@pytest.mark.parametrize("scale_first", [True, False])
def test_int8_weights_stay_int8(scale_first):
    def fn(layers, x):
        if scale_first:
            return [x @ (w.astype(x.dtype) * scale) for w, scale in layers]
        return [x @ w.astype(x.dtype) * scale for w, scale in layers]

    layers = list(zip(random((8, 6), (8, 12), dtype=jnp.int8), random((6,), (12,))))
    _, packed = check_no_work_left(fn, layers, dots=1)
    assert sorted((str(x.dtype), x.shape) for x in packed.values()) == [
        ("float32", (18,)),
        ("int8", (8, 18)),
    ]


def test_numpy_leaves_of_any_width_and_leaves_that_are_not_weights():
    def fn(p, x):
        return p["activation"](gated(p, x)) * p["scale"] + p["step"]

    params = {name: np.asarray(w, np.float64) + 1e-12 for name, w in gated_params().items()}
    params |= {"activation": jnp.sin, "scale": 0.5, "step": np.int32(3), "unused": None}
    check(fn, params, *random((5, 8)), dots=2)


@pytest.mark.parametrize(
    ("name", "dots"),
    [
        ("linen_attention", 4),
        ("nnx_attention", 4),
        ("equinox_attention", 4),
        ("llama_scanned", 6),
        ("inception", 5),
        ("greedy_decode", 7),
        ("lstm", 2),
    ],
)
def test_stock_models(name, dots):
    model = getattr(models, name)("float32")
    check(model.apply, model.params, *model.inputs, dots=dots)


def test_modules_as_parameters():
    (x,) = random((5, 8))
    attention = nnx.MultiHeadAttention(2, 8, decode=False, rngs=nnx.Rngs(0))
    check(lambda model, x: model(x), attention, x, dots=4)
    attention = eqx.nn.MultiheadAttention(2, 8, key=jax.random.key(0))
    check(lambda model, x: model(x, x, x), attention, x, dots=4)


def test_haiku():
    net = hk.without_apply_rng(
        hk.transform(
            lambda x: hk.MultiHeadAttention(2, 4, w_init=hk.initializers.RandomNormal())(x, x, x)
        )
    )
    (x,) = random((5, 8))
    check(net.apply, net.init(jax.random.key(0), x), x, dots=4)


def test_another_function_can_use_the_same_packed_weights():
    params, (x,) = gated_params(), random((5, 8))
    plan, packed = check(gated, params, x, dots=2)
    twice = plan.wrap(lambda p, x: gated(p, gated(p, x)))
    assert_same(twice(packed, x), gated(params, gated(params, x)))
    assert count_dots(twice, packed, x) == 4


def test_release_deletes_only_what_has_moved():
    params = jax.tree.map(lambda w: w + 0, gated_params())
    plan = jaxfuse.prepack(gated, params, *random((5, 8)))
    packed = plan.pack(params, release=True)
    assert {name: w.is_deleted() for name, w in params.items()} == {
        "gate": True,
        "up": True,
        "down": False,
    }
    chex.assert_trees_all_equal(plan.unpack(packed), gated_params())
    with pytest.raises(ValueError, match="release=True"):
        plan.pack(params)


def test_release_keeps_an_array_that_is_in_the_tree_twice():
    params = jax.tree.map(lambda w: w + 0, gated_params(8, 8))
    params["down"] = params["up"]
    plan = jaxfuse.prepack(gated, params, *random((5, 8)))
    restored = plan.unpack(plan.pack(params, release=True))
    chex.assert_trees_all_equal(restored["down"], restored["up"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda p: p.pop("up"), "no leaf 'up'"),
        (lambda p: p.update(extra=p["up"]), "extra leaf 'extra'"),
        (lambda p: p.update(up=p["up"][:4]), r"float32\[4, 12\] at 'up'"),
        (lambda p: p.update(up=p["up"].astype(jnp.float16)), r"float16\[8, 12\] at 'up'"),
    ],
)
def test_a_wrong_tree_is_refused_by_path_and_nothing_is_released(change, message):
    params = gated_params()
    plan = jaxfuse.prepack(gated, params, *random((5, 8)))
    change(params)
    with pytest.raises(ValueError, match=message):
        plan.pack(params, release=True)
    assert not any(w.is_deleted() for w in params.values())


def test_apply_refuses_weights_that_are_not_packed():
    params, (x,) = gated_params(), random((5, 8))
    with pytest.raises(ValueError, match=r"packed tree has no leaf 'gate\+1@.*plan\.pack\(params"):
        jaxfuse.prepack(gated, params, x).apply(params, x)


def joining(names, axis=1, join=jnp.concatenate):
    """A function whose own join decides the packing."""
    return lambda p, x: x @ join([p[name] for name in names], axis)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (joining("abc"), joining("acb")),
        (joining("abc"), joining("cba")),
        (joining("abc", 0, jnp.stack), joining("abc", 1, jnp.stack)),
        (joining("abc"), lambda p, x: x @ jnp.concatenate([p["a"], p["b"].T, p["c"]], 1)),
        (joining("ab"), lambda p, x: x @ p["a"]),
    ],
    ids=["order", "first member", "axis", "transposition", "not joined"],
)
def test_weights_of_another_plan_are_refused(one, other):
    params, (x,) = dict(zip("abc", random(*[(3, 3)] * 3))), random((5, 3))
    plans = [jaxfuse.prepack(fn, params, x) for fn in (one, other)]
    for mine, theirs in plans, plans[::-1]:
        packed = theirs.pack(params)
        for use in mine.unpack, lambda p, m=mine: m.apply(p, x), jax.jit(mine.wrap(lambda p: p)):
            with pytest.raises(ValueError, match=r"which holds '[abc]'.*another plan packed it"):
                use(packed)
        assert bits(mine.unpack(mine.pack(theirs.unpack(packed)))) == bits(params)


def test_a_name_records_every_part_of_the_arrangement():
    def pack(widths=(4, 8), **how):
        leaves = (Leaf(path, (4, n), "float32") for path, n in zip("ab", widths))
        return Pack("", tuple(Part(leaf, (0, 1)) for leaf in leaves), "", **{"axis": 1} | how)

    square = [pack((4, 4), **how) for how in ({}, {"axis": 0}, {"stacked": True})]
    packs = [pack(), pack((8, 4)), pack(shards=2), pack(shards=4), *square]
    assert len({names.named(pack).name for pack in packs}) == len(packs)


def test_repeated_layers_make_one_row_of_the_report():
    layers = [gated_params(seed=seed) for seed in range(3)]
    plan = jaxfuse.prepack(lambda ps, x: gated(ps[0], gated(ps[1], gated(ps[2], x))), layers, X)
    assert str(plan).count("gate+1") == 1


def with_head(p, x):
    return jnp.tanh(x @ p["a"]) * (x @ p["b"]) * (x @ p["table"]) @ p["head"].T


def tied_params():
    params = dict(zip(["a", "b", "table"], random(*[(8, 12)] * 3)))
    return params | {"head": params["table"]}


def check_tied(plan, fn, params):
    packed = plan.pack(params)
    assert held(packed) == held(params) == held(plan.unpack(packed))
    assert bits(plan.unpack(packed)) == bits(params)
    assert_same(jax.jit(plan.apply)(packed, X), fn(params, X))
    grads = jax.grad(lambda p: plan.apply(p, X).sum())(packed)
    assert_same(plan.unpack(grads), jax.grad(lambda p: fn(p, X).sum())(params))
    return packed


@pytest.mark.parametrize("numpy", [False, True])
def test_a_tied_array_is_stored_once(numpy):
    params = tied_params()
    if numpy:
        params = jax.tree.map(np.array, params)
        params["head"] = params["table"]
    plan = jaxfuse.prepack(with_head, params, X)
    assert set(shapes_by_stem(check_tied(plan, with_head, params))) == set(params)
    assert "same array" in str(plan)
    check_tied(plan, with_head, params | {"head": params["head"] + 1})


def test_layers_that_share_their_arrays_share_the_packed_ones():
    def fn(layers, x):
        return gated(layers[1], gated(layers[0], x))

    layers = [gated_params()] * 2
    for example in layers, jax.eval_shape(lambda: layers):
        plan = jaxfuse.prepack(fn, example, X)
        assert count_dots(plan.apply, check_tied(plan, fn, layers), X) == 4
    check_tied(plan, fn, [layers[0], gated_params(seed=1)])
    packed = plan.pack(layers, release=True)
    assert layers[0]["gate"].is_deleted()
    assert bits(plan.unpack(packed)) == bits([gated_params()] * 2)


def test_a_tie_that_shapes_could_not_show_is_stored_once_with_a_warning():
    params = tied_params()
    plan = jaxfuse.prepack(with_head, jax.eval_shape(lambda: params), X)
    with pytest.warns(UserWarning, match="one array at 'head', 'table'"):
        check_tied(plan, with_head, params)
        packed = plan.pack(params, release=True)
    assert bits(plan.unpack(packed)) == bits(tied_params())
    with pytest.raises(ValueError, match="never packed"):
        plan.apply(params, X)
    assert len(check_tied(plan, with_head, params | {"head": params["head"] + 1})) == 2


def test_variables_are_refused_with_the_fix():
    class Variable:
        def assign(self, value):
            self.value = value

    with pytest.raises(TypeError, match=r"v\.value for v in"):
        jaxfuse.prepack(gated, [Variable()], *random((4, 256)))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_narrow_tied_head_keeps_the_order_that_xla_reads_in_place(dtype):
    table, x = jnp.ones((2**14, 576), dtype), jnp.ones((1, 576), dtype)
    plan = jaxfuse.prepack(lambda params, x: x @ params["table"].T, {"table": table}, x)
    packed = plan.pack({"table": table})
    assert [leaf.shape for leaf in jax.tree.leaves(packed)] == [table.shape]
    compiled = jax.jit(plan.apply).lower(packed, x).compile()
    # Where XLA would widen the whole table, strips of it are added up.
    is_fused = xla_cpu.FUSES_ANY_TURNED_WEIGHT or xla_cpu.FUSES_A_PLAIN_TURNED_WEIGHT
    assert compiled.memory_analysis().temp_size_in_bytes < (2**20 if is_fused else table.nbytes / 2)
    assert (compiled(packed, x) == 576).all()
