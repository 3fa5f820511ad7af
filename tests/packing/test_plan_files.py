"""Packed weights are saved by the usual libraries, and their plan as versioned JSON."""

import copy
import json
import re
import subprocess
import sys
from pathlib import Path

import chex
import jax
import jax.extend.random
import jax.numpy as jnp
import jaxfuse
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.flax
from checks import assert_same, random
from counting import count_dots
from optional_nnx import nnx

SAMPLES = Path(__file__).parents[1] / "samples"


def heads(params, x):
    return [x @ head["w"] + head["b"] for head in params["heads"]], x @ params["out"].T


def sample_params():
    """The tree that the samples hold."""
    count = iter(np.arange(1000, dtype=np.float32))

    def array(*shape):
        return jnp.asarray([next(count) for _ in range(np.prod(shape))]).reshape(shape) / 64

    return {"heads": [{"w": array(4, n), "b": array(n)} for n in (2, 6)], "out": array(2, 4)}


@pytest.fixture
def saved(tmp_path):
    params, (x,) = sample_params(), random((3, 4))
    plan = jaxfuse.prepack(heads, params, x)
    plan.save(tmp_path / "plan.json")
    return tmp_path / "plan.json", plan.pack(params)


@pytest.mark.parametrize("version", [1, 2])
def test_a_sample_of_each_format_opens_whole(version):
    plan = jaxfuse.load_plan(SAMPLES / f"plan_format_{version}.json", heads)
    packed = safetensors.flax.load_file(SAMPLES / f"plan_format_{version}.safetensors")
    chex.assert_trees_all_equal(plan.unpack(packed), sample_params())
    (x,) = random((3, 4))
    assert_same(plan.apply(packed, x), heads(sample_params(), x))


def test_another_process_serves_the_weights(saved, tmp_path):
    _, packed = saved
    safetensors.flax.save_file(packed, tmp_path / "packed.safetensors")
    script = """
import sys, jax, jaxfuse, safetensors.flax
def heads(params, x):
    return [x @ head["w"] + head["b"] for head in params["heads"]], x @ params["out"].T
plan = jaxfuse.load_plan("plan.json", heads)
packed = safetensors.flax.load_file("packed.safetensors")
print(sum(y.sum() for y in jax.tree.leaves(plan.apply(packed, jax.numpy.ones((7, 4))))))
"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path)
    want = sum(y.sum() for y in jax.tree.leaves(heads(sample_params(), jnp.ones((7, 4)))))
    assert float(printed) == pytest.approx(float(want))


def test_orbax(saved, tmp_path):
    path, packed = saved
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "weights", packed)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "weights", jax.tree.map(jnp.zeros_like, packed))
    plan = jaxfuse.load_plan(path, heads)
    chex.assert_trees_all_equal(plan.unpack(restored), sample_params())
    assert count_dots(plan.apply, restored, *random((3, 4))) == 1


def test_a_tree_of_classes_needs_its_shapes(tmp_path):

    def attend(model, x):
        return model(x)

    def make():
        return nnx.MultiHeadAttention(2, 8, decode=False, rngs=nnx.Rngs(0))

    (x,) = random((5, 8))
    plan = jaxfuse.prepack(attend, make(), x)
    plan.save(tmp_path / "plan.json")
    with pytest.raises(TypeError, match="eval_shape"):
        jaxfuse.load_plan(tmp_path / "plan.json", attend)
    loaded = jaxfuse.load_plan(tmp_path / "plan.json", attend, jax.eval_shape(make))
    assert_same(loaded.apply(plan.pack(make()), x), make()(x))


def test_a_file_that_is_cut_short_anywhere_is_refused(saved):
    path, _ = saved
    whole = path.read_bytes().strip()
    for length in range(0, len(whole), 37):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="cut short"):
            jaxfuse.load_plan(path, heads)


def test_a_newer_format_is_refused(saved):
    path, _ = saved
    path.write_text(json.dumps({"jaxfuse_plan": 99}))
    with pytest.raises(ValueError, match=r"format 99.*Upgrade"):
        jaxfuse.load_plan(path, heads)


def test_another_function_or_tree_is_refused(saved):
    path, _ = saved
    with pytest.raises(ValueError, match="made for the function 'heads'"):
        jaxfuse.load_plan(path, sample_params)
    with pytest.raises(ValueError, match="at 'out'"):
        jaxfuse.load_plan(path, heads, sample_params() | {"out": jnp.zeros(3)})


def test_a_file_saved_again_by_an_editor_opens(saved):
    path, packed = saved
    text = json.dumps(json.loads(path.read_text()), indent=2).replace("\n", "\r\n")
    path.write_bytes(text.encode("utf-8-sig"))
    chex.assert_trees_all_equal(jaxfuse.load_plan(path, heads).unpack(packed), sample_params())


def test_a_failed_save_leaves_the_old_file(saved, monkeypatch):
    path, _ = saved
    before, plan = path.read_bytes(), jaxfuse.load_plan(path, heads)

    def full_disk(*args):
        raise OSError("No space left on device")

    monkeypatch.setattr(Path, "write_text", full_disk)
    with pytest.raises(OSError, match="No space"):
        plan.save(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def sample(version):
    plan = SAMPLES / f"plan_format_{version}.json"
    return plan, safetensors.flax.load_file(plan.with_suffix(".safetensors"))


@pytest.mark.parametrize("version", [1, 2])
def test_a_loaded_plan_keeps_its_format_and_names(version, tmp_path):
    path, stored = sample(version)
    plan = jaxfuse.load_plan(path, heads)
    chex.assert_trees_all_equal(plan.pack(sample_params()), stored)
    plan.save(tmp_path / "again.json")
    assert (tmp_path / "again.json").read_text() == path.read_text()
    assert ("format 1" in str(plan)) == (version == 1)


def test_the_formats_refuse_each_others_weights():
    for mine, theirs in (1, 2), (2, 1):
        with pytest.raises(ValueError, match=r"It has 'heads\.0\.w\+2.*another plan"):
            jaxfuse.load_plan(sample(mine)[0], heads).unpack(sample(theirs)[1])


def test_a_square_weight_that_format_1_turned_is_refused_by_a_plan_that_leaves_it():
    w, x = random((4, 4), (3, 4))
    plan = jaxfuse.prepack(lambda p, x: x @ p["w"], {"w": w}, x)
    assert jaxfuse.explain(plan).weights[0].action == "left"
    with pytest.raises(ValueError, match="holds 'w'"):
        plan.apply({"w": w.T}, x)


def own_key():
    like = jax.extend.random.threefry_prng_impl
    methods = {name: getattr(like, name) for name in ("seed", "split", "random_bits", "fold_in")}
    impl = jax.extend.random.define_prng_impl(key_shape=(2,), tag="mine", **methods)
    return jax.random.key(0, impl=impl)


LEAVES = {
    "threefry": lambda: jax.random.split(jax.random.key(0), (2, 2)),
    "rbg": lambda: jax.random.key(0, impl="rbg"),
    "unsafe_rbg": lambda: jax.random.key(0, impl="unsafe_rbg"),
    "own key": own_key,
    **{
        name: lambda name=name: jnp.zeros(2, name)
        for name in ("bool", "int4", "uint8", "bfloat16", "float8_e4m3fn", "complex64")
    },
}


@pytest.mark.parametrize("kind", LEAVES)
def test_a_plan_loads_whatever_its_leaves_types(kind, tmp_path):
    params, (x,) = sample_params() | {"extra": LEAVES[kind]()}, random((3, 4))
    plan = jaxfuse.prepack(heads, params, x)
    plan.save(tmp_path / "plan.json")
    for given in None, jax.eval_shape(lambda: params):
        loaded = jaxfuse.load_plan(tmp_path / "plan.json", heads, given)
        assert loaded.unpack(plan.pack(params))["extra"] is params["extra"]
    assert_same(loaded.apply(plan.pack(params), x), heads(params, x))


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: "[" * 100_000,
        lambda text: text.replace('"out"]', '{"list": [' * 5_000 + "]}" * 5_000 + "]"),
        lambda text: text.replace('"axis": 1', '"axis": 0, "axis": 1'),
        lambda text: text.replace('"axis": 1', '"axis": ' + "1" * 5_000),
        lambda text: text.replace('["b", "heads.0.b"]', '["b", "heads.1.b"]'),
        lambda text: text.replace('"float32"', '"object"'),
        lambda text: text.replace('"float32"', '"f4,("'),
    ],
)
@pytest.mark.parametrize("version", [1, 2])
def test_odd_damage_is_called_damage(version, damage, tmp_path):
    (tmp_path / "plan.json").write_text(damage(sample(version)[0].read_text()))
    with pytest.raises(ValueError, match="damaged"):
        jaxfuse.load_plan(tmp_path / "plan.json", heads)


ODD_VALUES = [
    *(None, True, False, -1, 0, 1, 2, 4, 1.0, 0.5, 10**30, float("inf"), float("nan")),
    *("", "1", "out", "int32", "key<fry>", "\ud800", [], [[]], [0], [1, 0], {}, {"list": []}),
]


def mutated(content, rng):
    """A copy in which one value is replaced, dropped, repeated or swapped with another."""

    def places(node):
        for key in list(node) if type(node) is dict else range(len(node)):
            yield node, key
            if type(node[key]) in (dict, list):
                yield from places(node[key])

    content = copy.deepcopy(content)
    found = list(places(content))
    (node, key), (other, other_key) = (found[i] for i in rng.integers(len(found), size=2))
    how = rng.integers(5)
    if how == 0:
        del node[key]
    elif how == 1 and type(node) is list:
        node.append(node[key])
    elif how == 2:
        node[key], other[other_key] = copy.deepcopy(other[other_key]), copy.deepcopy(node[key])
    else:
        node[key] = ODD_VALUES[rng.integers(len(ODD_VALUES))]
    return content


@pytest.mark.parametrize("version", [1, 2])
def test_a_mutated_plan_is_refused_clearly_or_reads_right(version, tmp_path):
    (source, stored), path = sample(version), tmp_path / "plan.json"
    content, params = json.loads(source.read_text()), sample_params()
    stored, rng = jax.tree.map(np.asarray, stored), np.random.default_rng(version)
    # With no checksum, a change that makes another whole plan shows only beside the weights.
    others = "|made for the function|Pass it as params|^params has|^The packed tree has"
    for _ in range(1500):
        text = json.dumps(mutated(content, rng))
        path.write_text(text)
        try:
            plan = jaxfuse.load_plan(path, heads, params if rng.integers(2) else None)
            restored = plan.unpack(stored)
        except (ValueError, TypeError) as error:
            assert re.search("damaged" + others * (version == 1), str(error)), text
        else:
            assert version == 1 or json.loads(text) == content
            assert jax.tree.all(jax.tree.map(np.array_equal, restored, params)), text
