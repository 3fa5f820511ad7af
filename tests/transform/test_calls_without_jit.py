"""Numbers, objects and results that are not arrays, and pickling."""

import collections
import contextlib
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


@pytest.fixture
def compilations():
    """A list with an item for each."""
    found = []

    def listen(name, *_, **__):
        found.extend([name] * name.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield found
    jax.monitoring.unregister_event_duration_listener(listen)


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
def test_a_number_that_is_fed_back_stays_exact_and_stops_compiling(start, advance, compilations):
    step = fuse(lambda state, x: ({"n": advance(state["n"])}, state["n"] * (x @ x)))
    state, want = {"n": start}, start
    for _ in range(7):
        state, y = step(state, X)
        np.testing.assert_allclose(y, want * (X @ X), rtol=1e-6)
        want = advance(want)
        assert (type(state["n"]), state["n"]) == (type(want), want)
    # The first value may be an integer where the others are floats.
    assert len(compilations) <= 2 + (type(want) is not type(start))


def test_a_count_may_outgrow_the_devices_integers(compilations):
    step = fuse(lambda n, x: (n + 2**30, x @ x))
    used = fuse(lambda n, x: (n * 1000, x * (n * 1000 / 7)))
    n, m = 0, 1
    for _ in range(5):
        n, _ = step(n, X)
        m, y = used(m, X)
        np.testing.assert_allclose(y, X * (m / 7), rtol=1e-6)
    assert (n, m, len(compilations)) == (5 * 2**30, 1000**5, 1 + 2)


@pytest.mark.parametrize(
    "use", [lambda n: jnp.ones(n), lambda n: 1 if n % 2 else 2, lambda n: f"step {n}", jnp.asarray]
)
def test_a_number_that_is_fed_back_may_still_steer(use):
    step, n = fuse(lambda n, x: (n + 1, use(n), x @ x)), 0
    for want in range(4):
        n, got, _ = step(n, X)
        assert_same(got, use(want))


def test_a_number_that_steers_does_not_hold_back_another(compilations):
    step = fuse(lambda phase, n, x: (1 - phase, n + 1, n * (x @ x if phase else x)))
    phase, n = 0, 0
    for _ in range(16):
        phase, n, _ = step(phase, n, X)
    assert (phase, n) == (0, 16)
    assert len(compilations) <= 4


def test_a_count_beside_nnx_state(compilations):
    nnx = pytest.importorskip("flax.nnx", exc_type=Exception)

    def update(total, n):
        total[...] += n
        return n + 1

    step, total, n = fuse(update), nnx.Variable(jnp.zeros(())), 0
    compilations.clear()
    for _ in range(6):
        n = step(total, n)
    assert len(compilations) <= 2
    assert (n, total[...]) == (6, 15)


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


def test_a_numpy_integer_that_is_data_stops_compiling(compilations):
    fused = fuse(lambda batch: batch["x"] * batch["label"])
    results = [fused({"x": X, "label": label}) for label in np.arange(5)]
    assert len(compilations) == 2
    assert [np.asarray(y)[0, 0] for y in results] == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("around", [lambda fn: fn, lambda fn: jax.grad(fn, 1)])
def test_a_step_count_may_seed_dropout_and_be_logged(around, compilations):
    seen = []

    def loss(step, w):
        mask = jax.random.bernoulli(jax.random.fold_in(jax.random.key(0), step), 0.5, w.shape)
        jax.debug.callback(lambda step: seen.append(int(step)), jnp.asarray(step))
        return jax.nn.relu(jax.checkpoint(jnp.sin)(mask * w) @ w).sum()

    w, fused = jnp.ones((6, 6)), around(fuse(loss))
    wanted = [around(loss)(step, w) for step in range(7)]
    got = [fused(step, w) for step in range(4)]
    compilations.clear()
    got += [fused(step, w) for step in range(4, 7)]
    jax.effects_barrier()
    assert not compilations and seen == [*range(7)] * 2
    assert_same(got, wanted)


def test_a_function_that_is_traced_at_every_call_says_so_once(compilations):
    fused = fuse(lambda step, x: x @ x)
    with pytest.warns(RuntimeWarning, match="100 times.*put jax.jit") as caught:
        for step in range(300):
            fused(step, X)
    assert [warning.filename for warning in caught] == [__file__]
    # Its traces must not push its program out of the cache.
    assert len(compilations) == 1


def test_an_array_that_a_trace_stores_is_refused_with_a_remedy():
    class Masked:
        @functools.cached_property
        def mask(self):
            with self.context:
                return jnp.tril(jnp.ones((2, 2)))

    fused, leaking, sound = fuse(lambda model, x: model.mask @ x), Masked(), Masked()
    leaking.context, sound.context = contextlib.nullcontext(), jax.ensure_compile_time_eval()
    assert_same(fused(sound, X), fused(sound, X))
    fused(leaking, X)
    with pytest.raises(jax.errors.UnexpectedTracerError, match="ensure_compile_time_eval"):
        fused(leaking, X)


def test_an_objects_arrays_may_be_anywhere_under_a_transfer_guard():
    x, w = (jax.device_put(X, device) for device in jax.devices()[:2])
    fused = fuse(lambda box, scale, x: scale * np.ones(2) * (x @ box.item))
    assert fused(Box(w), 1.0, x).devices() == x.devices()
    fused, box = fuse(fused.__wrapped__), Box(x)
    with jax.transfer_guard("disallow"):
        results = [fused(box, scale, x) for scale in (1.0, 2.0, 3.0)]
    assert [y[0, 0] for y in results] == [2, 4, 6]


def test_a_pallas_kernel_that_is_made_in_each_trace_stops_compiling(compilations):
    from jax.experimental import pallas

    def fn(box, x):
        def kernel(a, out):
            out[...] = a[...] @ a[...]

        squared = pallas.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)
        return jax.custom_batching.sequential_vmap(squared)(x) @ x

    fused = fuse(fn)
    assert [np.asarray(fused(Box(0), X))[0, 0] for _ in range(5)] == [4] * 5
    # Pallas's first use changes the key of JAX's own caches.
    assert len(compilations) <= 2


def test_a_callback_writes_to_the_list_of_its_own_call():
    @dataclasses.dataclass
    class Log:
        items: list

    @fuse
    def fn(log, x):
        jax.debug.callback(lambda y: log.items.append(y), x @ x)

    logs = [Log([]) for _ in range(3)]
    for log in logs:
        fn(log, X)
    jax.effects_barrier()
    assert [len(log.items) for log in logs] == [1, 1, 1]


def test_a_derivatives_rule_sees_what_its_object_holds_now():
    def loss(box, x):
        scaled = jax.custom_vjp(lambda x: x)
        scaled.defvjp(lambda x: (x, None), lambda _, g: (box.item * g,))
        return scaled(x @ X).sum()

    box, gradient = Box(0.0), jax.grad(fuse(loss), 1)
    assert [gradient(box, X)[0, 0] for box.item in (1.0, 2.0, 3.0)] == [2, 4, 6]


def test_a_number_inside_a_loop_is_part_of_the_program():
    fused = fuse(lambda rate, x: jax.lax.fori_loop(0, 2, lambda _, x: rate * (x @ X), x))
    assert [fused(rate, X)[0, 0] for rate in (1.0, 2.0, 3.0, 1.0)] == [4, 16, 36, 4]


def test_jaxs_settings_and_caches_apply():
    settings = {"scale": 1}
    fused = fuse(lambda x: settings["scale"] * jnp.arange(2.0) @ x)
    outer = jax.jit(fused)
    assert (fused(X).dtype, outer(X)[0]) == (jnp.float32, 1)
    with jax.enable_x64(True):
        assert fuse(lambda: jnp.arange(2.0))().dtype == jnp.float64
        assert fused(X).dtype == jax.jit(fused.__wrapped__)(X).dtype
    settings["scale"] = 2
    outer.clear_cache()
    assert outer(X)[0] == 2
    jax.clear_caches()
    assert fused(X)[0] == 2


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


@dataclasses.dataclass(unsafe_hash=True)
class Mutable:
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


@pytest.mark.parametrize(
    "kind", [Box, Derived, Named, Mutable, lambda x: types.SimpleNamespace(item=x)]
)
@pytest.mark.parametrize(
    "hold",
    [
        lambda box: (box, lambda x: x.item),
        lambda box: (Frozen(box), lambda x: x.item.item),
        lambda box: (functools.partial(Box.get, box), lambda x: x()),
        lambda box: (types.MethodType(Box.get, box), lambda x: x()),
        lambda box: (Box(collections.deque([{"a": box}])), lambda x: x.item[0]["a"].item),
        lambda box: (lambda: box.item, lambda x: x()),
        lambda box: (type("Settings", (), {"box": box}), lambda x: x.box.item),
        deep,
    ],
)
def test_a_change_is_seen(kind, hold, compilations):
    box = kind(1.0)
    argument, read = hold(box)
    fused = fuse(lambda argument, x: read(argument) * x)
    for box.item in 1.0, 2.0, 1.0, 3.0:
        assert np.asarray(fused(argument, X))[0, 0] == box.item
    assert len(compilations) == 2


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("size", "edited"), [(4, 1), (100_000, 77_777), (2**21, 12_345)])
def test_an_edit_of_a_numpy_array_is_seen(size, edited, dtype):
    box = Box(np.zeros(size, dtype))
    fused = fuse(lambda box: jnp.max(box.item))
    assert fused(box) == 0
    box.item[edited] = 1
    assert fused(box) == 1


def test_a_change_inside_a_decorated_partial_is_seen():
    box = Box(1.0)
    fused = fuse(functools.partial(lambda box, x: box.item * x, box))
    assert [fused(X)[0, 0] for box.item in (1.0, 2.0)] == [1, 2]


def test_an_objects_counter_counts_every_call(compilations):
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
    assert (model.traces, len(compilations)) == (9, 2)


def test_what_another_function_changed_while_tracing_is_seen():
    box, read = Box(1.0), fuse(lambda box, x: box.item * x)
    read(box, X)
    fuse(lambda box: setattr(box, "item", 2.0))(box)
    assert read(box, X)[0, 0] == 2


@pytest.mark.parametrize(
    "make",
    [
        lambda: Frozen((1, "a")),
        lambda: linen.Sequential((linen.Dense(3), linen.relu, linen.LayerNorm(dtype=jnp.bfloat16))),
        lambda: linen.RNN(linen.LSTMCell(4)).apply,
        lambda: linen.MultiHeadDotProductAttention(2),
        lambda: [jax.nn.gelu, jnp.add, jnp.mean, jnp.einsum, np.tanh, abs, jax.lax.Precision.HIGH],
        lambda: functools.partial(jax.nn.softmax, axis=0),
        lambda: eqx.nn.MLP(2, 2, 2, 1, key=jax.random.key(0)),
        np.float32,
    ],
)
def test_equal_plain_values_share_a_trace(make):
    fused, traces = counted(lambda config, x: x @ x)
    for value in make(), make():
        fused(value, X)
    assert len(traces) == 1


def test_a_partial_of_arrays_is_traced_once():
    traces = []
    fused = fuse(functools.partial(lambda p, x: traces.append(0) or x @ p["w"], {"w": jnp.eye(2)}))
    assert_same([fused(X), fused(X)], [jnp.asarray(X)] * 2)
    assert len(traces) == 1


@pytest.mark.parametrize("kind", [Box, Mutable])
def test_a_result_that_can_be_changed_is_new_at_every_call(kind):
    fused = fuse(lambda x: (x @ x, kind("new")))
    fused(X)[1].item = "changed"
    assert fused(X)[1].item == "new"


def test_an_error_names_the_function_and_its_argument():
    def steer(mode, params):
        return 1 if params["gate"].sum() > 0 else mode

    with pytest.raises(TypeError, match=r"(?s)function steer .*params\['gate'\]"):
        fuse(steer)("mode", {"gate": X})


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
    assert alive() is None and weights() is None


def test_a_numpy_batch_takes_the_same_path_as_a_jax_one():
    def python_calls(*args):
        fused, calls = fuse(gated), []
        fused(*args), fused(*args)
        sys.setprofile(lambda frame, event, _: calls.append(event))
        fused(*args)
        sys.setprofile(None)
        return calls.count("call")

    x, *weights = gated_args()
    assert python_calls(np.asarray(x), *weights) == python_calls(x, *weights) < 20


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
