"""The manual's examples run."""

import re
from pathlib import Path

import pytest
from jaxfuse._choose.planner import Planner
from optional_nnx import Missing, nnx

ROOT = Path(__file__).parents[1]


def blocks_of(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)


@pytest.mark.parametrize(("library", "rule"), [("keras", "depthwise"), ("transformers", "layout")])
def test_the_recipes_for_other_libraries(library, rule, monkeypatch, capsys):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    lowered = []
    monkeypatch.setattr(Planner, "carry_out", noting(Planner.carry_out, lowered))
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
