"""Whether the user keeps XLA:GPU from choosing its kernels by a clock. Then we use none either."""

import contextlib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_SWITCHES = (
    "xla_gpu_deterministic_ops",
    "xla_gpu_exclude_nondeterministic_ops",
    # These two repeat the choices of an earlier run.
    "xla_gpu_load_autotune_results_from",
    "xla_gpu_require_complete_aot_autotune_results",
)
_FLAG = re.compile(r"""--(\w+)(?:=("[^"]*"|'[^']*'|\S*))?""")


def is_asked_for(compiler_options: Mapping[str, Any]) -> bool:
    """Whether these options, or `XLA_FLAGS`, ask for the same results in every run."""
    given = {name: str(value).lower() for name, value in (_flags() | {**compiler_options}).items()}
    is_on = any(given.get(name, "") not in ("", "false", "0") for name in _SWITCHES)
    return is_on or given.get("xla_gpu_autotune_level") == "0"


def _flags() -> dict[str, str]:
    """XLA takes a value that starts with no dash for the name of a file of flags."""
    text = os.environ.get("XLA_FLAGS", "")
    if text and not text.lstrip().startswith("-"):
        with contextlib.suppress(OSError):
            text = Path(text).read_text(errors="replace")
    return {x[1]: "true" if x[2] is None else x[2].strip("\"'") for x in _FLAG.finditer(text)}
