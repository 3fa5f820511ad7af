"""Weights of narrow types, at sizes that are rigged to be rewritten."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import jaxfuse
import pytest
from checks import assert_same, random
from neighbours.examples import EXAMPLES, dequantised, layers
from neighbours.trying import FIRED, tried
from neighbours.variations import Neighbour
from rewriting import check, rewritten, rules_used

pytestmark = pytest.mark.usefixtures("every_rewrite_wins")


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("spec", ["mk,kn->mn", "mk,nk->mn"])
def test_narrow_weights_either_way_round(dtype, spec):
    check("narrow", functools.partial(jnp.einsum, spec), *random((1, 9), (9, 9), dtype=dtype))


def in_groups(x, w, scales):
    return x @ (w.reshape(4, 6, 20).astype(x.dtype) * scales).reshape(24, 20)


STRIPS = {
    "plain": (lambda x, w: x @ w.astype(x.dtype), [(1, 24), (24, 20)]),
    "weight first": (lambda x, w: w.astype(x.dtype) @ x, [(24,), (20, 24)]),
    "scaled": (dequantised, [(1, 1, 35), (35, 20), (20,)]),
    "scaled by input": (dequantised, [(1, 24), (24, 20), (24, 1)]),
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


@pytest.mark.parametrize("setting", ["vmap", "scan"])
def test_strips_under_a_transformation(setting):
    one_row = Neighbour(EXAMPLES["quantised"], False, {"rows": 1, "depth": 24})
    assert tried(dataclasses.replace(one_row, transformation=setting)) == FIRED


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
