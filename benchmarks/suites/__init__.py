"""The workloads, by subject."""

import fnmatch
from collections.abc import Callable, Sequence

from benchmarks import workloads
from benchmarks.suites import (
    algebra,
    field,
    forms,
    held_out,
    in_libraries,
    libraries,
    loops,
    losses,
    more,
    narrow,
    operations,
    operations_in_libraries,
    science,
    scientific_tutorials,
    sinks,
    traps,
    tutorials,
    unseen,
)

SUITES = {
    "field": field.FIELD,
    "tutorials": tutorials.TUTORIALS,
    "scientific_tutorials": scientific_tutorials.SCIENTIFIC_TUTORIALS,
    "science": science.SCIENCE,
    "operations": operations.OPERATIONS,
    "operations_in_libraries": operations_in_libraries.OPERATIONS_IN_LIBRARIES,
    "unseen": unseen.UNSEEN,
    "libraries": libraries.LIBRARIES,
    "held_out": held_out.HELD_OUT,
    "core": workloads.WORKLOADS,
    "narrow": narrow.NARROW,
    "forms": forms.FORMS,
    "sinks": sinks.SINKS,
    "algebra": algebra.ALGEBRA,
    "in_libraries": in_libraries.IN_LIBRARIES,
    "loops": loops.LOOPS,
    "traps": traps.TRAPS,
    "losses": losses.LOSSES,
    "slow_to_compile": losses.SLOW_TO_COMPILE,
    "more": more.WORKLOADS,
}
WORKLOADS = {name: make for suite in SUITES.values() for name, make in suite.items()}


def matching(given: Sequence[str], fail: Callable[[str], object]) -> list[str]:
    """The workloads that any of these suites, names or patterns stands for."""
    patterns = [name for each in given for name in SUITES.get(each, [each])]
    for pattern in patterns:
        if not fnmatch.filter(WORKLOADS, pattern):
            fail(f"no workload matches {pattern!r}; choose from {', '.join([*SUITES, *WORKLOADS])}")
    return [name for name in WORKLOADS if any(fnmatch.fnmatch(name, p) for p in patterns)]
