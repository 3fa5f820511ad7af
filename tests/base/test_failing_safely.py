"""When jaxfuse itself fails, the function runs as written, with one warning."""

import os
import subprocess
import sys
import warnings
from pathlib import Path

import jax
import jaxfuse
import pytest
from counting import count_dots
from dropin import assert_same, gated, gated_args, total
from jaxfuse._base import compat
from jaxfuse._choose.planner import Planner

AROUND = {
    "alone": lambda fn: fn,
    "jit": jax.jit,
    "grad": lambda fn: jax.jit(jax.grad(lambda *args: total(fn(*args)), (1, 2))),
    "vmap": lambda fn: lambda x, *ws: jax.vmap(fn, (0, None, None))(x[:, None], *ws),
}
PARTS = {
    "a rule": (Planner, "decide"),
    "tracing": (compat, "reading_rules"),
    "lowering": (compat, "lower_in_place"),
}


def broken(*args, **kwargs):
    raise AttributeError("renamed_in_a_newer_jax")


@pytest.fixture
def lenient(monkeypatch):
    monkeypatch.delenv("JAXFUSE_STRICT")


@pytest.mark.parametrize("around", AROUND)
@pytest.mark.parametrize("part", PARTS)
def test_a_part_that_raises_costs_one_warning(lenient, monkeypatch, part, around):
    monkeypatch.setattr(*PARTS[part], broken)
    fused = AROUND[around](jaxfuse.combine_parallel(gated, policy="always"))
    plain, args = AROUND[around](jax.jit(gated)), gated_args()
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert_same([fused(*args), fused(*args)], [plain(*args)] * 2)
        assert count_dots(fused, *args) == count_dots(plain, *args)
    assert [("renamed_in_a_newer_jax" in str(w.message)) for w in caught] == [True]


def test_strict_mode_raises(monkeypatch):
    monkeypatch.setattr(*PARTS["a rule"], broken)
    with pytest.raises(AttributeError, match="renamed"):
        jaxfuse.combine_parallel(gated)(*gated_args())


def test_explain_and_prepack_say_that_nothing_was_done(lenient, monkeypatch):
    def fn(weights, x):
        return gated(x, *weights)

    monkeypatch.setattr(*PARTS["a rule"], broken)
    x, *weights = gated_args()
    with pytest.warns(RuntimeWarning, match="renamed"):
        report, plan = jaxfuse.explain(fn, weights, x), jaxfuse.prepack(fn, weights, x)
        assert_same(plan.apply(plan.pack(weights), x), fn(weights, x))
    assert report.dots_after == 2
    assert all("runs as written" in each.notes[0] for each in (report, jaxfuse.explain(plan)))


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("around", ["alone", "jit"])
def test_after_a_failure_explain_says_what_ran(lenient, monkeypatch, part, around):
    fused, args = AROUND[around](jaxfuse.combine_parallel(gated, policy="always")), gated_args()
    with monkeypatch.context() as patch, pytest.warns(RuntimeWarning, match="renamed"):
        patch.setattr(*PARTS[part], broken)
        fused(*args)
    report = jaxfuse.explain(fused, *args)
    assert report.dots_after == 2 and not any(group.merged for group in report.groups)
    assert "runs as written" in report.notes[0] and "renamed" in report.notes[0]
    if part != "tracing":
        assert jaxfuse.explain(fused, args[0][:1], *args[1:]).dots_after == 1


def test_half_a_lowered_program_has_no_effects(lenient, monkeypatch, capsys):
    def fn(*args):
        jax.debug.print("once")
        return gated(*args)

    lower = compat.lower_in_place
    monkeypatch.setattr(compat, "lower_in_place", lambda *args: broken(lower(*args)))
    with pytest.warns(RuntimeWarning, match="renamed"):
        assert_same(jaxfuse.combine_parallel(fn)(*gated_args()), gated(*gated_args()))
    jax.effects_barrier()
    assert capsys.readouterr().out == "once\n"


def test_the_users_own_errors_are_not_ours(lenient):
    calls = []

    def fn(*args):
        calls.append(gated(*args))
        raise LookupError("no such layer")

    with warnings.catch_warnings(action="error"):
        with pytest.raises(LookupError):
            jaxfuse.combine_parallel(fn)(*gated_args())
        with pytest.raises(AttributeError, match="renamed"):
            jaxfuse.combine_parallel(gated, policy=broken)(*gated_args())
    assert len(calls) == 1


WITHOUT_A_NAME = """
import importlib, sys, warnings
import jax, jax.numpy as jnp, numpy as np, safetensors.numpy
module, _, name = sys.argv[1].rpartition(".")
delattr(importlib.import_module(module), name)
import jaxfuse

def heads(params, x):
    return [x @ head["w"] + head["b"] for head in params["heads"]], x @ params["out"].T

plan = jaxfuse.load_plan("plan_format_1.json", heads)
packed, x = safetensors.numpy.load_file("plan_format_1.safetensors"), jnp.ones((3, 4))
params = plan.unpack(packed)
for fn, weights in [
    (jaxfuse.combine_parallel(heads), params),
    (jax.jit(jaxfuse.combine_parallel(lambda *args: heads(*args))), params),
    (plan.apply, packed),
]:
    with warnings.catch_warnings(record=True, action="always") as caught:
        for rows in x, x, x[:2]:
            want = jax.jit(heads)(params, rows)
            jax.tree.map(np.testing.assert_allclose, fn(weights, rows), want)
    assert [name in str(w.message) for w in caught] == [True], caught
"""


@pytest.mark.parametrize(
    "name",
    [
        "jax.extend.core.JaxprEqn",
        "jax.interpreters.ad.primitive_jvps",
        "jax.interpreters.mlir.jaxpr_subcomp",
        "jax.interpreters.partial_eval.dce_jaxpr",
    ],
)
def test_a_name_that_is_missing_from_jax_costs_one_warning(lenient, name):
    tests = Path(__file__).parents[1]
    env = os.environ | {"PYTHONPATH": str(tests.parent)}
    command = [sys.executable, "-c", WITHOUT_A_NAME, name]
    subprocess.run(command, cwd=tests / "samples", env=env, check=True)
