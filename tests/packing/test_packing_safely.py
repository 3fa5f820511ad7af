"""Packing loses no weight and no update, whatever goes wrong."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import jaxfuse
import numpy as np
import pytest
from checks import assert_same, random
from jaxfuse._packing import move
from optional_nnx import nnx

(X,) = random((5, 8))


def layers(params, x):
    for gate, up in params:
        x = jnp.tanh(x @ gate) * (x @ up)
    return x


def weights(count=3):
    return [tuple(random((8, 8), (8, 8), seed=seed)) for seed in range(count)]


def on_every_device(x):
    mesh = jax.sharding.Mesh(jax.devices(), "d")
    return jax.device_put(x, jax.NamedSharding(mesh, jax.P()))


@pytest.mark.parametrize("alias", [jax.device_put, on_every_device])
@pytest.mark.parametrize("order", ["first", "last"])
def test_release_spares_memory_that_another_leaf_shares(alias, order):
    def fn(params, x):
        return layers(params["layers"], x)

    params = {"layers": weights()}
    plan = jaxfuse.prepack(fn, params | {order: jax.ShapeDtypeStruct((8, 8), "float32")}, X)
    params[order] = alias(params["layers"][1][0])
    want = jax.tree.map(np.array, params)
    with pytest.warns(UserWarning) if alias is jax.device_put else jax.named_scope("apart"):
        packed = plan.pack(params, release=True)
    assert params["layers"][0][0].is_deleted()
    jax.tree.map(np.testing.assert_array_equal, plan.unpack(packed), want)


def test_weights_on_different_devices_are_refused_by_name():
    params = weights()
    plan = jaxfuse.prepack(layers, params, X)
    params[2] = tuple(map(jax.device_put, params[2], jax.devices()))
    with pytest.raises(ValueError, match=r"'2\.0', '2\.1' cannot be packed together"):
        plan.pack(params, release=True)
    assert not any(x.is_deleted() for x in jax.tree.leaves(params))


@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
@pytest.mark.parametrize("container", [list, tuple])
def test_a_pack_that_is_cut_short_gives_the_weights_back(monkeypatch, error, container):
    first, *others = weights()
    params = container([first, first, *others])
    want, plan, join = jax.tree.map(np.array, params), jaxfuse.prepack(layers, params, X), move.join

    def fail_at_the_last(pack, leaves):
        if leaves[0] is others[-1][0]:
            assert first[0].is_deleted()
            raise error
        return join(pack, leaves)

    with monkeypatch.context() as patch, pytest.raises(error) as caught:
        patch.setattr(move, "join", fail_at_the_last)
        plan.pack(params, release=True)
    kept = params if container is list else caught.value.params
    assert kept[0][0] is kept[1][0]
    jax.tree.map(np.testing.assert_array_equal, plan.unpack(plan.pack(kept, release=True)), want)


def test_the_weights_can_be_recovered_even_if_unpacking_fails(monkeypatch):
    inner = weights()
    params, want = ({"layers": inner},), jax.tree.map(np.array, inner)
    plan = jaxfuse.prepack(lambda params, x: layers(params[0]["layers"], x), params, X)
    with monkeypatch.context() as patch, pytest.raises(MemoryError) as caught:
        patch.setattr(move, "join", failing_after(move.join, 2))
        patch.setattr(move, "cut", failing_after(move.cut, 1))
        plan.pack(params, release=True)
    caught.value.recover()
    jax.tree.map(np.testing.assert_array_equal, inner, want)


def failing_after(fn, count):
    calls = iter(range(count))

    def limited(*args):
        if next(calls, None) is None:
            raise MemoryError
        return fn(*args)

    return limited


def test_a_module_has_its_weights_again_after_a_failure(monkeypatch):
    model = block(lambda rngs: jnp.tanh)
    want, plan = model(X), jaxfuse.prepack(call, model, X)
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(move, "join", failing_after(move.join, 1))
        plan.pack(model, release=True)
    assert_same(model(X), want)
    with pytest.raises(ValueError, match="has the setting relu"):
        plan.pack(block(lambda rngs: jax.nn.relu))
    assert_same(plan.apply(plan.pack(block(lambda rngs: jnp.tanh)), X), want)


def block(extra):
    class Block(nnx.Module):
        def __init__(self, rngs):
            self.a, self.b = (nnx.Linear(8, 8, rngs=rngs) for _ in "ab")
            self.extra = extra(rngs=rngs)

        def __call__(self, x):
            return self.extra(self.a(x) * self.b(x))

    return Block(nnx.Rngs(0))


def call(model, x):
    return model(x)


STATEFUL = {
    "dropout": lambda rngs: nnx.Dropout(0.5, rngs=rngs),
    "statistics": lambda rngs: nnx.BatchNorm(8, rngs=rngs),
}
THROUGH = {
    "nothing": lambda: call,
    "jit": lambda: nnx.jit(call),
    "remat": lambda: nnx.remat(call),
    "cond": lambda: lambda model, x: nnx.cond(x.sum() > 0, call, call, model, x),
    "scan": lambda: (
        lambda model, x: nnx.scan(
            lambda carry: (carry[0], call(*carry)), in_axes=nnx.Carry, out_axes=nnx.Carry, length=2
        )((model, x))[1]
    ),
}


@pytest.mark.parametrize("through", THROUGH)
@pytest.mark.parametrize("state", STATEFUL)
def test_nnx_updates_are_refused_and_evaluation_is_not(state, through):
    model, fn = block(STATEFUL[state]), THROUGH[through]()
    plan = jaxfuse.prepack(fn, model, X)
    with pytest.raises(ValueError, match=r"updates params\.extra.*model\.eval\(\)"):
        plan.apply(plan.pack(model), X)
    model.eval()
    with pytest.raises(ValueError, match="has the setting True, but the plan was made with False"):
        plan.pack(model)
    plan = jaxfuse.prepack(fn, model, X)
    assert_same(plan.apply(plan.pack(model), X), fn(model, X))


def test_nnx_state_in_another_argument_is_updated():
    graph, params, rest = nnx.split(block(STATEFUL["dropout"]), nnx.Param, ...)

    def fn(params, rest, x):
        return nnx.merge(graph, params, rest)(x)

    plan = jaxfuse.prepack(fn, params, rest, X)
    apply = functools.partial(plan.apply, plan.pack(params), rest, X)
    assert ((apply() == 0) != (apply() == 0)).any()


def test_a_static_field_that_differs_from_the_plans_is_refused():
    class Scaled(eqx.Module):
        pairs: list
        scale: float = eqx.field(static=True)

    plan = jaxfuse.prepack(lambda m, x: m.scale * layers(m.pairs, x), Scaled(weights(), 1.0), X)
    assert len(plan.pack(Scaled(weights(), 1.0))) == 3
    with pytest.raises(ValueError, match=r"Scaled in params has the setting 2\.0"):
        plan.pack(Scaled(weights(), 2.0))
