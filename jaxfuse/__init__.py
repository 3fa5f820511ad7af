"""Rewrite the dots, convolutions and loops of a JAX program into faster forms."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from jaxfuse._base.buckets import exp_buckets, uniform_buckets
from jaxfuse._base.reports.comparison import Comparison, ProfileEntry
from jaxfuse._base.reports.groups import Group, Member, PackedWeight
from jaxfuse._base.reports.report import Report
from jaxfuse._command.summary import Summary
from jaxfuse._command.watching import disable, enable, summary

if TYPE_CHECKING:
    from jaxfuse._packing.plan import Plan, load_plan, prepack
    from jaxfuse._transform.decorating.decorator import combine_parallel
    from jaxfuse._transform.inspecting.inspection import compare, explain

__all__ = [
    "Comparison",
    "Group",
    "Member",
    "PackedWeight",
    "Plan",
    "ProfileEntry",
    "Report",
    "Summary",
    "combine_parallel",
    "compare",
    "disable",
    "enable",
    "exp_buckets",
    "explain",
    "load_plan",
    "prepack",
    "summary",
    "uniform_buckets",
]

# JAX reads its variables on import, and under `python -m jaxfuse` a script has yet to set them.
_NEEDING_JAX = {
    **dict.fromkeys(["Plan", "load_plan", "prepack"], "_packing.plan"),
    **dict.fromkeys(["compare", "explain"], "_transform.inspecting.inspection"),
    "combine_parallel": "_transform.decorating.decorator",
}
if "jax" in sys.modules:
    # `jitted` imports `jax.extend`, which may change the key of JAX's caches, so do it early.
    importlib.import_module("jaxfuse._base.jitted")


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("jaxfuse")
    if name not in _NEEDING_JAX:
        raise AttributeError(f"module 'jaxfuse' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"jaxfuse.{_NEEDING_JAX[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
