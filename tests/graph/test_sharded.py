"""Sharded groups merge shard by shard, and add no communication."""

import functools

import jax
import jax.numpy as jnp
import jaxfuse
import pytest
from checks import assert_same, random
from counting import count_dots
from dropin import COLLECTIVE, assert_no_more_collectives
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

WIDTH, HEAD = 32, 4
SHAPES = {
    "q": (32, 32),
    "k": (32, 16),
    "v": (32, 16),
    "out": (32, 32),
    "gate": (32, 48),
    "up": (32, 48),
    "down": (48, 32),
}
ROWS = ("out", "down")
both_axis_types = pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])


def block(p, x, result=None):
    """A Llama block. With Explicit axes, a sum over a sharded axis must say how its `result` is."""

    def norm(x):
        return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-5)

    h = norm(x)
    q = (h @ p["q"]).reshape(*x.shape[:2], 4, 2, HEAD)
    k, v = ((h @ p[name]).reshape(*x.shape[:2], 4, HEAD) for name in "kv")
    weights = jax.nn.softmax(jnp.einsum("bqghd,bkgd->bghqk", q, k) / 8)
    attended = jnp.einsum("bghqk,bkgd->bqghd", weights, v).reshape(x.shape)
    x = x + jnp.matmul(attended, p["out"], out_sharding=result)
    h = norm(x)
    return x + jnp.matmul(
        jax.nn.silu(h @ p["gate"]) * (h @ p["up"]), p["down"], out_sharding=result
    )


def training(fn):
    return jax.value_and_grad(lambda p, x: jnp.mean(fn(p, x) ** 2))


def placed(mesh, x_spec, weight_spec):
    x, *weights = random((4, 5, WIDTH), *SHAPES.values())
    params = {
        n: jax.device_put(w / 4, NamedSharding(mesh, weight_spec(n)))
        for n, w in zip(SHAPES, weights)
    }
    return params, jax.device_put(x, NamedSharding(mesh, x_spec))


def tensor_parallel(axis_type, shape=(1, 4)):
    mesh = jax.make_mesh(shape, ("data", "model"), (axis_type,) * 2)
    rows = P("data") if shape[0] > 1 else P()
    fn = functools.partial(
        block, result=NamedSharding(mesh, rows) if axis_type == AxisType.Explicit else None
    )
    return (
        mesh,
        fn,
        placed(mesh, rows, lambda name: P("model") if name in ROWS else P(None, "model")),
    )


def collectives(fn, *args):
    return len(COLLECTIVE.findall(jax.jit(fn).lower(*args).compile().as_text()))


@both_axis_types
@pytest.mark.parametrize("shape", [(1, 4), (2, 2)])
@pytest.mark.parametrize("rules", [("shared", "sum"), None])
@pytest.mark.parametrize(
    ("mode", "dots"), [(lambda fn: fn, 6), (training, 19)], ids=["inference", "training"]
)
def test_a_tensor_parallel_block(axis_type, shape, rules, mode, dots):
    mesh, fn, args = tensor_parallel(axis_type, shape)
    fused = jax.jit(jaxfuse.combine_parallel(mode(fn), policy="always", rules=rules))
    with jax.set_mesh(mesh):
        assert_no_more_collectives(fused, jax.jit(mode(fn)), *args)
        assert count_dots(fused, *args) <= count_dots(mode(fn), *args)
        assert fused.lower(*args).as_text().count("dot_general") <= dots


@both_axis_types
def test_gradients_taken_outside_add_no_communication(axis_type):
    mesh, fn, args = tensor_parallel(axis_type)
    fused = jax.jit(training(jaxfuse.combine_parallel(fn)))
    with jax.set_mesh(mesh):
        assert_no_more_collectives(fused, jax.jit(training(fn)), *args)


@both_axis_types
def test_packed_weights_keep_their_sharding(axis_type):
    mesh, fn, (params, x) = tensor_parallel(axis_type)
    with jax.set_mesh(mesh):
        plan = jaxfuse.prepack(fn, params, x)
        packed = plan.pack(params)
        assert len(packed) == 4
        (joined,) = (array for name, array in packed.items() if name.startswith("q+2@"))
        assert joined.sharding.spec == P(None, "model")
        assert_same(jax.jit(plan.apply)(packed, x), jax.jit(fn)(params, x))
        assert count_dots(plan.apply, packed, x) == 6
        assert collectives(plan.apply, packed, x) <= collectives(fn, params, x)
        for name, weight in plan.unpack(packed).items():
            assert weight.sharding.is_equivalent_to(params[name].sharding, 2)
            assert jnp.array_equal(weight, params[name])


def test_under_fsdp_auto_merges_and_saves_gathers():
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,))
    args = placed(mesh, P("data"), lambda _: P("data"))
    fused = jax.jit(jaxfuse.combine_parallel(block))
    assert_no_more_collectives(fused, jax.jit(block), *args)
    assert (collectives(block, *args), collectives(jaxfuse.combine_parallel(block), *args)) == (
        7,
        4,
    )
    assert jaxfuse.explain(fused, *args).dots_after == 6


def test_auto_leaves_a_group_whose_sharding_it_cannot_see():
    _, fn, (params, x) = tensor_parallel(AxisType.Auto)

    def outer(fn):
        return jax.jit(lambda p, x: fn(jax.tree.map(jnp.sin, p), x))

    assert_no_more_collectives(outer(jaxfuse.combine_parallel(fn)), outer(fn), params, x)


@pytest.mark.parametrize("how", ["auto", "explicit", "shard_map"])
def test_a_data_parallel_recurrent_loop_is_hoisted(how):
    def loss(weights, xs):
        def step(h, x):
            h = jnp.tanh(x @ weights[0] + h @ weights[1]) * jax.nn.sigmoid(
                x @ weights[2] + h @ weights[3]
            )
            return h, h

        return jnp.sum(lax.scan(step, xs[0] * 0, xs)[1] ** 2)

    mesh = jax.make_mesh((4,), ("d",), (AxisType.Auto if how == "auto" else AxisType.Explicit,))
    if how == "shard_map":
        local = loss
        loss = jax.shard_map(
            lambda *args: lax.psum(local(*args), "d"), in_specs=(P(), P(None, "d")), out_specs=P()
        )
    weights, xs = random([(6, 6)] * 4, (3, 8, 6))
    weights, xs = jax.device_put(
        (weights, xs), (NamedSharding(mesh, P()), NamedSharding(mesh, P(None, "d")))
    )
    fused = jax.jit(jaxfuse.combine_parallel(jax.grad(loss), policy="always"))
    with jax.set_mesh(mesh):
        assert_no_more_collectives(fused, jax.jit(jax.grad(loss)), weights, xs)
        report = jaxfuse.explain(fused, weights, xs)
    assert report.dots_after <= 5 and any(g.merged for g in report.groups if g.rule == "hoist")
