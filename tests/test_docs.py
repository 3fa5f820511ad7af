"""The manual's examples run."""

import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import jaxfuse
import numpy as np
import pytest
from checks import assert_same
from jaxfuse._base.compat import xla_cpu
from jaxfuse._choose.offer import Offer
from optional_nnx import Missing, nnx
from rewriting import rules_used

ROOT = Path(__file__).parents[1]


def blocks_of(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)


@pytest.mark.parametrize(("library", "rule"), [("keras", "depthwise"), ("transformers", "layout")])
def test_the_recipes_for_other_libraries(library, rule, monkeypatch, capsys):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    lowered = []
    monkeypatch.setattr(Offer, "carry_out", noting(Offer.carry_out, lowered))
    blocks = [block for block in blocks_of("docs/libraries.md") if f"{library}." in block]
    exec("\n".join(blocks), {})
    assert lowered and rule in capsys.readouterr().out


def noting(fn, calls):
    return lambda *args: calls.append(fn) or fn(*args)


@pytest.mark.parametrize("page", ["README.md", "docs/recipes.md", "docs/packing.md"])
def test_the_examples_run_and_merge(page, tmp_path, monkeypatch, capsys):
    blocks = blocks_of(page)
    if isinstance(nnx, Missing):
        # The other blocks still run.
        blocks = [block for block in blocks if "nnx" not in block]
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks), {})
    before, after = re.search(
        r"Dots: (\d+) as written, (\d+) after", capsys.readouterr().out
    ).groups()
    assert int(after) < int(before)


def test_every_link_leads_to_a_page_and_a_heading():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
        return {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings}

    broken = []
    for page in *ROOT.glob("*.md"), *ROOT.glob("docs/*.md"):
        prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {name}#{anchor}")
    assert not broken


def test_the_example_of_enable_gives_a_verdict():
    script = "\n".join(blocks_of("docs/command.md"))
    assert "Verdict: against" in subprocess.check_output([sys.executable, "-c", script], text=True)


def test_the_recipes_for_loops_are_rewritten_and_keep_their_values():
    names = {}
    blocks = blocks_of("docs/recipes.md")
    exec("\n".join([blocks[0], *(x for x in blocks if re.search("diffrax|rollout", x))]), names)
    weights, x = [w + 0.01 for w in names["policy"]], names["x"]
    for step, states in (names["solve"], x.reshape(-1, 32)), (names["improve"], x[0]):
        assert any(group.merged for group in jaxfuse.explain(step, weights, states).groups)
        assert_same(step(weights, states), jax.jit(step.__wrapped__)(weights, states))


def test_the_scientific_recipes_are_rewritten_and_keep_their_values():
    names, blocks = {}, blocks_of("docs/recipes.md")
    exec("\n".join([blocks[0], *(x for x in blocks if "diffrax" in x)]), names)
    readings = jnp.sin(jnp.arange(64 * 256 * 2.0)).reshape(64, 256, 2)
    for step, x in (names["follow"], readings), (names["react"], jnp.array([0.04, 3e7, 1e4])):
        np.testing.assert_allclose(step(x), jax.jit(step.__wrapped__)(x), atol=1e-4)
        if xla_cpu.MAKES_LARGE_LOOPS_ONE_KERNEL:
            assert "small" in rules_used(step, x)


def test_a_second_process_finds_the_rewritten_program_in_jaxs_cache(tmp_path):
    script = "\n".join(blocks_of("README.md")).partition("print(")[0] + "predict(heads, x)"
    env = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path)}
    env["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    for _ in range(2):
        subprocess.run([sys.executable, "-c", script], env=env, check=True)
    assert len(list(tmp_path.glob("jit_predict*cache"))) == 1
