"""Write `api.md` from the docstrings. With `--check`, fail if it is out of date."""

import inspect
import re
import sys
from pathlib import Path
from typing import Any

import jaxfuse

ORDER = [
    *("combine_parallel", "enable", "disable", "summary", "explain", "compare", "prepack"),
    *("load_plan", "Plan", "Summary"),
    *("uniform_buckets", "exp_buckets", "Report", "Group", "Member", "PackedWeight", "Comparison"),
    "ProfileEntry",
]


def section(name: str, item: Any, level: str = "##") -> str:
    text = inspect.getdoc(item) or ""
    text = re.sub(r"^(Args|Attributes):\n", "", text, flags=re.M)
    text = re.sub(r"^    (\w+): ", r"- `\1`: ", text, flags=re.M)
    text = re.sub(r"^        ", "  ", text, flags=re.M)
    text = re.sub(r"^>>>.*", lambda found: f"```pycon\n{found[0]}\n```", text, flags=re.M | re.S)
    if inspect.isclass(item):
        methods = [(k, v) for k, v in vars(item).items() if inspect.isfunction(v) and k[0] != "_"]
        inner = [section(f"{name}.{key}", method, "###") for key, method in methods]
        return "\n\n".join([f"{level} {name}", text, *inner])
    given = [p for p in inspect.signature(item).parameters.values() if p.name != "self"]
    signature = inspect.Signature([p.replace(annotation=p.empty) for p in given])
    return f"{level} {name}\n\n```python\n{name}{signature}\n```\n\n{text}"


if __name__ == "__main__":
    assert sorted(ORDER) == sorted(jaxfuse.__all__)
    intro = (
        "# API\n\nMade from the docstrings by `python docs/build.py`. The tests run every example."
    )
    page = "\n\n".join([intro, *(section(name, getattr(jaxfuse, name)) for name in ORDER)]) + "\n"
    path = Path(__file__).with_name("api.md")
    if "--check" not in sys.argv:
        path.write_text(page)
    elif path.read_text() != page:
        sys.exit("docs/api.md is out of date. Run `python docs/build.py`.")
