"""Merge the parallel dots of a JAX program, where that pays."""

from jaxfuse._base.buckets import exp_buckets, uniform_buckets
from jaxfuse._base.report import Comparison, Group, Member, PackedWeight, ProfileEntry, Report
from jaxfuse._packing.plan import Plan, load_plan, prepack
from jaxfuse._transform.decorator import combine_parallel
from jaxfuse._transform.inspection import compare, explain

__all__ = [
    "Comparison",
    "Group",
    "Member",
    "PackedWeight",
    "Plan",
    "ProfileEntry",
    "Report",
    "combine_parallel",
    "compare",
    "exp_buckets",
    "explain",
    "load_plan",
    "prepack",
    "uniform_buckets",
]
