"""The workloads, by subject."""

from benchmarks import workloads
from benchmarks.suites import forms, libraries, loops, more, narrow, traps

SUITES = {
    "libraries": libraries.LIBRARIES,
    "core": workloads.WORKLOADS,
    "narrow": narrow.NARROW,
    "forms": forms.FORMS,
    "loops": loops.LOOPS,
    "traps": traps.TRAPS,
    "more": more.WORKLOADS,
}
WORKLOADS = {name: make for suite in SUITES.values() for name, make in suite.items()}
