"""Every form of a convolution, in any geometry, against sums that skip the padding."""

import itertools
from unittest import mock

import jax
import jax.numpy as jnp
import jaxfuse
import numpy as np
import pytest
import rigged
from checks import assert_same, random
from dropin import COLLECTIVE
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxfuse._base.platforms import Work
from jaxfuse._rules.cpu.convolutions import choice, forms, shifts, work
from neighbours.examples import gradient
from rewriting import rules_used
from seeds import seeds

LAST = "NHWC", "HWIO", "NHWC"
FORMS = {
    "patches": (forms.by_patches, False),
    "patches of the kernel": (forms.by_patches, True),
    "masked": (forms.by_masked_patches, False),
    "masked of the kernel": (forms.by_masked_patches, True),
    "overlapping sums": (forms.by_overlapping_sums, False),
    "groups": (forms.by_groups, False),
    "shifts": (shifts.Shifts(masks=True, unroll=None), False),
    "shifts in a loop": (shifts.Shifts(masks=True, unroll=2), False),
    "sums": (shifts.Sums(masks=True, is_looped=False), False),
    "sums in a loop": (shifts.Sums(masks=True, is_looped=True), False),
}


def drawn(seed, width):
    """A convolution, and its operands."""
    rng = np.random.default_rng(seed)
    axes, groups = "XYZ"[: rng.choice([1, 1, 2, 2, 3])], int(rng.choice([1, 1, 2, 3]))
    order = tuple("".join(rng.permutation([*own, *axes])) for own in ("NC", "OI", "NC"))
    steps = [tuple(rng.choice([1, 1, 2, 3], len(axes)).tolist()) for _ in range(3)]
    largest = 12 if len(axes) == 1 else 4
    image, window = ({a: int(rng.integers(1, largest)) for a in axes} for _ in range(2))
    padding = []
    for axis, holes, gaps in zip(axes, *steps[1:]):
        low = int(rng.integers(0, 4))
        short = (window[axis] - 1) * gaps - (image[axis] - 1) * holes - low
        padding.append((low, max(short, 0) + int(rng.integers(0, 3))))
    image |= {"N": width, "C": groups * width}
    window |= {"O": groups * width, "I": width}

    def fn(x, kernel):
        return lax.conv_general_dilated(x, kernel, steps[0], padding, *steps[1:], order, groups)

    shapes = (tuple(map(own.get, names)) for own, names in zip((image, window), order))
    return fn, random(*shapes, seed=seed)


@pytest.mark.parametrize("seed", seeds(quick=6))
@pytest.mark.parametrize("name", FORMS)
def test_a_form_in_any_geometry_with_both_gradients(name, seed):
    form, is_exchanged = FORMS[name]
    fn, args = drawn([seed, *name.encode()], 2)

    def only(conv, *_):
        own = conv.trimmed().exchanged() if is_exchanged else conv.trimmed()
        along = ("group", "row", "filter" if name == "overlapping sums" else "channel")
        is_unsafe = own.meets_padding and name in ("patches", "patches of the kernel", "groups")
        return [
            (["windows"], work.Choice(form, Work(), is_unsafe, 1 + seed % 2, along, is_exchanged))
        ]

    step = gradient(fn, (0, 1))
    with (
        mock.patch.object(choice, "_choices", only),
        rigged.every_rewrite_wins(),
        rigged.believing(choice, cache_bytes=4),
    ):
        fused = jaxfuse.combine_parallel(step, rules="windows")
        # Together, since a result of one entry may cancel.
        assert_same(*(ravel_pytree(each(*args))[0] for each in (fused, jax.jit(step))))
        assert rules_used(fused, *args) or not np.any(fn(*args))


def convolved(strides=(1, 1), holes=None, groups=1, padding=((1, 1), (1, 1))):
    return lambda x, w: lax.conv_general_dilated(x, w, strides, padding, holes, None, LAST, groups)


def with_cotangent(fn):
    def step(x, kernel, cotangent):
        result, back = jax.vjp(fn, x, kernel)
        return result, *back(cotangent)

    return step


def each_example(fn):
    step = with_cotangent(fn)
    return lambda x, w, g: jax.vmap(step, (0, None, 0))(x[:, None], w, g[:, None])


def in_a_loop(fn, length):
    step = with_cotangent(fn)
    return lambda x, w, g: lax.map(lambda x: step(x, w, g), jnp.stack([x] * length))


CASES = {
    "small image": (convolved(), (4, 2, 2, 32), (3, 3, 32, 32)),
    "one point": (convolved(), (8, 1, 1, 64), (3, 3, 64, 64)),
    "transposed": (convolved(holes=(2, 2), padding=((2, 1), (2, 1))), (4, 6, 6, 16), (3, 3, 16, 8)),
    "groups": (convolved(groups=4), (2, 8, 8, 32), (3, 3, 8, 32)),
    "many groups": (convolved((2, 2), groups=20), (2, 8, 8, 100), (3, 3, 5, 100)),
    "one channel": (convolved(), (2, 64, 64, 1), (3, 3, 1, 1)),
    "wide filter": (convolved(padding=((5, 5), (5, 5))), (2, 32, 32, 1), (11, 11, 1, 1)),
    "one filter": (convolved(), (2, 16, 16, 32), (3, 3, 32, 1)),
}
WAYS = {
    "plain": with_cotangent,
    "each example": each_example,
    "short loop": lambda fn: in_a_loop(fn, 2),
    "long loop": lambda fn: in_a_loop(fn, 20),
}


def arguments(fn, *shapes):
    args = random(*shapes)
    return *args, *random(jax.eval_shape(fn, *args).shape, seed=1)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", CASES)
def test_by_default_what_is_finite_as_written_stays_so(name, way):
    step, args = WAYS[way](CASES[name][0]), arguments(*CASES[name])
    plain, fused = jax.jit(step), jax.jit(jaxfuse.combine_parallel(step))
    assert rules_used(fused, *args) & {"windows", "depthwise"}
    assert_same(fused(*args), plain(*args))
    for index, corner in itertools.product(range(3), (0, -1)):
        poisoned = [
            x.at[(corner,) * 4].set(jnp.inf) if i == index else x for i, x in enumerate(args)
        ]
        for ours, theirs in zip(fused(*poisoned), plain(*poisoned)):
            is_finite = np.isfinite(theirs)
            assert_same(jnp.where(is_finite, ours, 0), jnp.where(is_finite, theirs, 0))


@pytest.mark.parametrize("name", ["small image", "transposed", "groups"])
def test_training_on_a_sharded_batch(name):
    step, (x, kernel, g) = with_cotangent(CASES[name][0]), arguments(*CASES[name])
    with jax.set_mesh(jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Auto,))):
        args = jax.device_put((x, kernel, g), (jax.P("d"), jax.P(), jax.P("d")))
        fused = jaxfuse.combine_parallel(step)
        ours, plain = (jax.jit(each).lower(*args).compile() for each in (fused, step))
        assert_same(ours(*args), plain(*args))
        assert len(COLLECTIVE.findall(ours.as_text())) <= len(COLLECTIVE.findall(plain.as_text()))
        assert "windows" in rules_used(fused, *args)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64", "complex64"])
def test_other_types(dtype):
    fn, *shapes = CASES["small image"]
    with jax.enable_x64(True):
        args = [x.astype(dtype) * (1 + 1j if dtype == "complex64" else 1) for x in random(*shapes)]
        got, want = jaxfuse.combine_parallel(fn)(*args), jax.jit(fn)(*args)
        assert got.dtype == want.dtype and rules_used(fn, *args) == {"windows"}
        assert jnp.abs(got - want).max() <= 64 * jnp.finfo(dtype).eps * jnp.abs(want).max()


def test_large_patches_are_made_in_chunks():
    fn = jax.grad(lambda w, x: jnp.sin(lax.conv_transpose(x, w, (2, 2), "SAME")).sum())
    args = [jax.ShapeDtypeStruct(s, "float32") for s in ((4, 4, 64, 64), (64, 32, 32, 64))]
    fused = jaxfuse.combine_parallel(fn)
    ours, plain = (jax.jit(f).lower(*args).compile().memory_analysis() for f in (fused, fn))
    assert "windows" in rules_used(fused, *args)
    assert ours.temp_size_in_bytes <= plain.temp_size_in_bytes + 2**26


def test_an_ordinary_convolution_and_other_platforms_are_left_alone():
    assert not rules_used(convolved(), *random((8, 32, 32, 64), (3, 3, 64, 64)))
    fn, *shapes = CASES["small image"]
    assert not rules_used(jaxfuse.combine_parallel(fn, platform="tpu"), *random(*shapes))


def test_shifted_products_do_not_repeat_what_feeds_them():
    def fn(x, kernel):
        return convolved(groups=8, padding="VALID")(jnp.sin(x), kernel)

    args = random((2, 16, 16, 8), (5, 5, 1, 8))
    text = jax.jit(jaxfuse.combine_parallel(fn)).lower(*args).compile().as_text()
    assert text.count(" sine(") == 1 and " convolution(" not in text
