"""The manual's examples run."""

import re
from pathlib import Path

import pytest
from optional_nnx import Missing, nnx

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("page", ["README.md", "docs/recipes.md", "docs/packing.md"])
def test_the_examples_run_and_merge(page, tmp_path, monkeypatch, capsys):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)
    if isinstance(nnx, Missing):
        # The other blocks still run.
        blocks = [block for block in blocks if "nnx" not in block]
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks), {})
    before, after = re.search(
        r"Dots: (\d+) as written, (\d+) after", capsys.readouterr().out
    ).groups()
    assert int(after) < int(before)
