"""Numbers, objects and results that are not arrays, and pickling."""

import collections
import dataclasses
import functools
import gc
import logging
import os
import subprocess
import sys
import types
import weakref

import cloudpickle
import equinox as eqx
import jax
import jax.numpy as jnp
import jaxfuse
import numpy as np
import pytest
from dropin import assert_same, fuse, gated, gated_args
from flax import linen

X = np.ones((2, 2), np.float32)


def counted(fn):
    """The decorated function, and a list with an item for each trace."""
    traces = []
    return fuse(lambda *args: traces.append(None) or fn(*args)), traces


@pytest.mark.parametrize(
    ("start", "advance"),
    [
        (0, lambda n: n + 1),
        (0.0, lambda t: t + 0.1),
        (1.0, lambda rate: rate * 0.9),
        (1000, lambda n: n / 2),
        (1, lambda n: (3 * n + 1) % 101),
        (10_000, lambda n: n // 2 - 1),
        (1.1, lambda x: -(x**2)),
    ],
)
def test_a_number_that_is_fed_back_stays_exact_and_stops_compiling(start, advance):
    step, traces = counted(lambda state, x: ({"n": advance(state["n"])}, state["n"] * (x @ x)))
    state, want = {"n": start}, start
    for _ in range(7):
        state, y = step(state, X)
        np.testing.assert_allclose(y, want * (X @ X), rtol=1e-6)
        want = advance(want)
        assert (type(state["n"]), state["n"]) == (type(want), want)
    assert len(traces) <= 2


def test_a_count_may_outgrow_the_devices_integers():
    step, traces = counted(lambda n, x: (n + 2**30, x @ x))
    used = fuse(lambda n, x: (n * 1000, x * (n * 1000 / 7)))
    n, m = 0, 1
    for _ in range(5):
        n, _ = step(n, X)
        m, y = used(m, X)
        np.testing.assert_allclose(y, X * (m / 7), rtol=1e-6)
    assert (n, m, len(traces)) == (5 * 2**30, 1000**5, 2)


@pytest.mark.parametrize(
    "use", [lambda n: jnp.ones(n), lambda n: 1 if n % 2 else 2, lambda n: f"step {n}", jnp.asarray]
)
def test_a_number_that_is_fed_back_may_still_steer(use):
    step, n = fuse(lambda n, x: (n + 1, use(n), x @ x)), 0
    for want in range(4):
        n, got, _ = step(n, X)
        assert_same(got, use(want))


def test_a_number_that_steers_does_not_hold_back_another():
    step, traces = counted(lambda phase, n, x: (1 - phase, n + 1, n * (x @ x if phase else x)))
    phase, n = 0, 0
    for _ in range(16):
        phase, n, _ = step(phase, n, X)
    assert (phase, n) == (0, 16)
    assert len(traces) <= 6


def test_a_count_beside_nnx_state():
    nnx = pytest.importorskip("flax.nnx", exc_type=Exception)

    def update(total, n):
        total[...] += n
        return n + 1

    (step, traces), total, n = counted(update), nnx.Variable(jnp.zeros(())), 0
    for _ in range(6):
        n = step(total, n)
    assert (n, total[...]) == (6, 15)
    assert len(traces) <= 3


@pytest.mark.parametrize("kind", [int, np.int64])
def test_a_size_beside_arrays(kind):
    class Head(eqx.Module):
        w: jax.Array
        rows: int

    def fn(head, x):
        return x[: head.rows] @ head.w, head

    fused, head = fuse(fn), Head(jnp.asarray(X), kind(1))
    for _ in range(2):
        assert fused(head, X)[0].shape == (1, 2)
    assert jaxfuse.explain(fused, head, X).dots_before == 1


def test_a_numpy_integer_that_is_data_compiles_once():
    fused, traces = counted(lambda batch: batch["x"] * batch["label"])
    assert [fused({"x": X, "label": label})[0, 0] for label in np.arange(3)] == [0, 1, 2]
    assert len(traces) == 1


class Box:
    def __init__(self, item):
        self.item = item

    def get(self):
        return self.item


class Base:
    __slots__ = ("__hidden", "item")


class Derived(Base):
    __slots__ = ("__dict__",)

    def __init__(self, item):
        self.item = item


@dataclasses.dataclass(frozen=True)
class Frozen:
    item: object


class Named(Box):
    def __hash__(self):
        return 0

    def __eq__(self, other):
        return isinstance(other, Named)


def deep(box):
    outer = functools.reduce(lambda inner, _: Box(inner), range(2000), box)
    outer.cycle = outer
    return outer, lambda x: functools.reduce(lambda x, _: x.item, range(2001), x)


@pytest.mark.parametrize("kind", [Box, Derived, Named, lambda x: types.SimpleNamespace(item=x)])
@pytest.mark.parametrize(
    "hold",
    [
        lambda box: (box, lambda x: x.item),
        lambda box: (Frozen(box), lambda x: x.item.item),
        lambda box: (functools.partial(Box.get, box), lambda x: x()),
        lambda box: (types.MethodType(Box.get, box), lambda x: x()),
        lambda box: (Box(collections.deque([{"a": box}])), lambda x: x.item[0]["a"].item),
        deep,
    ],
)
def test_a_change_is_seen(kind, hold):
    box = kind(1.0)
    argument, read = hold(box)
    fused, traces = counted(lambda argument, x: read(argument) * x)
    for box.item in 1.0, 2.0, 1.0, 2.0:
        assert fused(argument, X)[0, 0] == box.item
    assert len(traces) == 2


@pytest.mark.parametrize(("size", "edited"), [(4, 1), (100_000, 77_777), (2**21, slice(None))])
def test_an_edit_of_a_numpy_array_is_seen(size, edited):
    box = Box(np.zeros(size, np.float32))
    fused = fuse(lambda box: jnp.asarray(box.item[edited].max()))
    assert fused(box) == 0
    box.item[edited] = 1
    assert fused(box) == 1


def test_a_change_inside_a_decorated_partial_is_seen():
    box = Box(1.0)
    fused = fuse(functools.partial(lambda box, x: box.item * x, box))
    assert [fused(X)[0, 0] for box.item in (1.0, 2.0)] == [1, 2]


def test_methods_may_share_a_counter():
    class Model:
        def __init__(self):
            self.traces, self.log = 0, logging.getLogger("model")

        @fuse
        def first(self, x, mode):
            self.traces += 1
            self.last = x @ x
            return self.last

        @fuse
        def second(self, x):
            self.traces += 1
            return x @ x

    model = Model()
    for i in range(3):
        model.first(X, "a"), model.second(X), model.first(X, "b"), logging.getLogger(f"new{i}")
    assert model.traces == 3


def test_what_another_function_changed_while_tracing_is_seen():
    box, read = Box(1.0), fuse(lambda box, x: box.item * x)
    read(box, X)
    fuse(lambda box: setattr(box, "item", 2.0))(box)
    assert read(box, X)[0, 0] == 2


@pytest.mark.parametrize("make", [lambda: Frozen((1, "a")), lambda: linen.Dense(3), np.float32])
def test_equal_values_share_a_trace(make):
    fused, traces = counted(lambda config, x: x @ x)
    fused(make(), X), fused(make(), X)
    assert len(traces) == 1


@pytest.mark.parametrize(
    "passed", [lambda m: m, lambda m: m.get, lambda m: [functools.partial(m.get)], Frozen]
)
def test_a_long_lived_function_keeps_neither_a_model_nor_its_weights(passed):
    model = Box(jnp.ones((2, 2)))
    alive, weights = weakref.ref(model), weakref.ref(model.item)
    fused = fuse(lambda argument, x: (x @ alive().item, argument))
    for _ in range(2):
        fused(passed(model), X)
    del model
    gc.collect()
    assert alive() is None
    jax.clear_caches()
    gc.collect()
    assert weights() is None


def test_a_numpy_batch_takes_the_same_path_as_a_jax_one():
    def python_calls(*args):
        fused, calls = fuse(gated), []
        fused(*args), fused(*args)
        sys.setprofile(lambda frame, event, _: calls.append(event))
        fused(*args)
        sys.setprofile(None)
        return calls.count("call")

    x, *weights = gated_args()
    assert python_calls(np.asarray(x), *weights) == python_calls(x, *weights)


def test_a_numpy_array_of_strings_is_static():
    fused = fuse(lambda names, x: len(names[0]) * x)
    assert [fused(np.array([name]), X)[0, 0] for name in ("a", "bb")] == [1, 2]


@pytest.mark.filterwarnings("ignore:Python iterable type")
@pytest.mark.parametrize(
    "wrap", [Box, Derived, Frozen, lambda y: lambda: y, lambda y: (y for _ in "a"), deep]
)
def test_a_result_that_hides_a_tracer_is_refused(wrap):
    with pytest.raises(TypeError, match="not a valid JAX type"):
        fuse(lambda x: {"out": wrap(x @ x)})(X)


def test_other_results_come_back():
    box, fused = Box(jnp.ones(2)), fuse(lambda box, x: (x @ x, box, Frozen(3), "done", 2, jnp.add))
    for _ in range(2):
        assert fused(box, X)[1:] == (box, Frozen(3), "done", 2, jnp.add)


def test_cloudpickle_to_a_fresh_process():
    def fn(p, x):
        return (x @ p["a"]) * (x @ p["b"])

    class Model:
        @fuse
        def decorated(self, p, x):
            return fn(p, x)

        def __call__(self, p, x):
            return fn(p, x)

    @fuse
    def recursive(p, x, depth=1):
        return recursive(p, x, 0) if depth else fn(p, x)

    params = {"a": X, "b": X}
    plan = jaxfuse.prepack(fuse(fn), params, X)
    versions = [fuse(fn), fuse(jax.jit(fn)), jax.jit(fuse(fn)), Model().decorated, fuse(Model())]
    versions += [fuse(Model().__call__), recursive, fuse(functools.partial(fn))]
    versions += [fuse(eqx.filter_jit(fn))]
    cases = [(f, params) for f in versions] + [(plan.apply, plan.pack(params))]
    for version, p in cases:
        version(p, X)
    script = (
        "import pickle, sys; cases, x = pickle.load(sys.stdin.buffer); import jaxfuse\n"
        "for f, p in cases: print(int(f(p, x)[0, 0]), jaxfuse.explain(f, p, x).dots_after)"
    )
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    sent = cloudpickle.dumps((cases, X))
    printed = subprocess.check_output([sys.executable, "-c", script], input=sent, env=env)
    assert printed.decode().splitlines() == [
        f"4 {jaxfuse.explain(f, p, X).dots_after}" for f, p in cases
    ]
