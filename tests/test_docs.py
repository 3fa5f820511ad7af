"""The manual's examples run."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("page", ["README.md", "docs/recipes.md", "docs/packing.md"])
def test_the_examples_run_and_merge(page, tmp_path, monkeypatch, capsys):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks), {})
    before, after = re.search(
        r"Dots: (\d+) as written, (\d+) after", capsys.readouterr().out
    ).groups()
    assert int(after) < int(before)
