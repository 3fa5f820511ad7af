"""An operation means the same after a rewrite has moved or merged it."""

import re

import jax
import jax.numpy as jnp
import jaxfuse
import pytest
import rigged
from checks import assert_same, random
from jax import lax
from neighbours.trying import UNPACKED, rigged_case

HOST = jax.memory.Space.Host


def dots(fn, args, platform):
    text = jax.jit(fn).trace(*args).lower(lowering_platforms=(platform,)).as_text()
    return [line for line in text.splitlines() if "stablehlo.dot_general" in line]


def with_head(h, w, head):
    return lax.scan(lambda h, _: (jnp.tanh(h @ w), h @ head), h, length=8)[1]


EXACT = {
    "vectors that share a matrix": (lambda w, vs: [w @ v for v in vs], [(8, 8), [(8,)] * 5]),
    "rows that share a matrix": (lambda w, vs: [v @ w for v in vs], [(8, 8), [(1, 8)] * 5]),
    "outer products": (lambda us, vs: sum(map(jnp.matmul, us, vs)), [[(8, 1)] * 3, [(1, 8)] * 3]),
    "a head after a loop": (with_head, [(8,), (8, 8), (8, 16)]),
}


@pytest.mark.parametrize("platform", ["cuda", "tpu", "cpu"])
@pytest.mark.parametrize("name", EXACT)
def test_a_matrix_made_of_vectors_asks_to_stay_exact(name, platform):
    fn, args = EXACT[name][0], random(*EXACT[name][1])
    fused = jaxfuse.combine_parallel(fn, policy="always")
    # A dot that is left with its vector keeps its precision, and so its kernel.
    assert sum("HIGHEST" in line for line in dots(fused, args, platform)) == (platform != "cpu")
    assert_same(fused(*args), jax.jit(fn)(*args))


def test_a_vector_does_not_slow_the_matrices_that_share_its_weight():
    fused = jaxfuse.combine_parallel(lambda w, xs: [x @ w for x in xs], policy="always")
    found = dots(fused, random((8, 8), [(8,), (4, 8), (4, 8)]), "cuda")
    assert len(found) == 2 and not any("HIGHEST" in line for line in found)


@pytest.mark.parametrize("name", UNPACKED)
@rigged.every_rewrite_wins()
def test_no_form_takes_up_the_settings_of_the_moment(name):
    rule, fn, args, decorate = rigged_case(name)
    # These two work in 64 bits under any settings.
    foreign = "bf16" if rule in ("sort", "remainder") else r"bf16|[<x][if]64>(?! ?}|,)"

    def exact(*args):
        with jax.default_matmul_precision(None), jax.named_scope("model"):
            return fn(*args)

    with jax.default_matmul_precision("BF16_BF16_F32"), jax.numpy_rank_promotion("allow"):
        lowered = jax.jit(decorate(exact)).lower(*args)
    assert not re.search(foreign, re.sub(r"dense<.*", "", lowered.as_text()))
    names = re.findall(r'op_name="([^"]*/(?:dot_general|conv_gen))', lowered.compile().as_text())
    assert all("model" in name for name in names), names


@pytest.mark.parametrize(
    ("offloaded", "transform"),
    [("inputs", jax.jit), ("outputs", jax.jit), ("weight", jax.jit), ("inputs", jax.grad)],
)
@rigged.every_rewrite_wins()
def test_a_loop_with_arrays_on_the_host_is_lowered(offloaded, transform):
    def rnn(w, xs):
        def step(h, x):
            x, own = jax.device_put((x, stored), jax.memory.Space.Device)
            h = jnp.tanh(x @ w + h @ own)
            return h, jax.device_put(h @ w, HOST) if offloaded == "outputs" else h @ w

        stored = jax.device_put(w, HOST) if offloaded == "weight" else w
        given = jax.device_put(xs, HOST) if offloaded == "inputs" else xs
        ys = lax.scan(step, xs[0], given)[1]
        return jax.device_put(ys, jax.memory.Space.Device).sum()

    args, fused = random((8, 8), (300, 2, 8)), jaxfuse.combine_parallel(transform(rnn))
    assert dots(fused, args, "tpu")
    assert_same(fused(*args), jax.jit(transform(rnn))(*args))


@rigged.every_rewrite_wins()
def test_a_chain_that_ends_in_a_vector_is_regrouped_exactly_on_a_gpu():
    fused = jaxfuse.combine_parallel(lambda a, b, v: (a @ b) @ v)
    found = dots(fused, random((64, 64), (64, 64), (64,)), "cuda")
    assert ["HIGHEST" in line for line in found[:3]] == [True, True, False]


@pytest.mark.parametrize("in_a_loop", [False, True])
@rigged.every_rewrite_wins()
def test_a_difference_of_equal_dots_stays_zero(in_a_loop):
    def fn(us, ws, others):
        if not in_a_loop:
            return us[0] @ ws[0] - us[0] @ others[0]
        step = lambda total, x: (total + (x[0] @ x[1] - x[0] @ x[2]), None)  # noqa: E731
        return lax.scan(step, jnp.zeros((32, 32)), (us, ws, others))[0]

    us, ws = random((9, 32, 4), (9, 4, 32))
    rules = ["sum", "hoist"]
    assert not jaxfuse.combine_parallel(fn, rules=rules)(us, 1e4 * ws, 1e4 * ws).any()


def test_loops_that_are_merged_keep_their_named_scopes():
    def fn(xs, w):
        def run(name, activation):
            with jax.named_scope(name):
                return lax.scan(lambda h, x: (activation(h @ w + x), None), xs[0], xs)[0]

        return run("forward", jnp.sin), run("backward", jnp.cos)

    fused = jax.jit(jaxfuse.combine_parallel(fn, policy="always"))
    text = fused.lower(*random((5, 2, 4), (4, 4))).compile().as_text()
    assert text.count(" while(") == 1 and re.search(
        r'op_name="(?!.*forward).*backward/.*cos"', text
    )


def test_an_export_with_a_large_weight():
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 2048"), "float32")
    weight = jax.ShapeDtypeStruct((2048, 8192), "float32")
    exported = jax.export.export(jax.jit(jaxfuse.combine_parallel(jnp.matmul)))(rows, weight)
    assert "dot_general" in exported.mlir_module()
