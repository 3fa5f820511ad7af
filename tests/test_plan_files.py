"""Packed weights are saved by the usual libraries, and their plan as versioned JSON."""

import json
import subprocess
import sys
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import jaxfuse
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.flax
from checks import assert_same, random
from counting import count_dots
from optional_nnx import nnx

SAMPLES = Path(__file__).parent / "samples"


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


@pytest.mark.parametrize("version", [1])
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
