"""The "argmax" rule: `argmax` and `argmin` compare integers, and look into one block of a long row.

XLA:CPU goes through floats one at a time, and each comparison waits for the last.
"""

from typing import Any

from jax.extend.core import JaxprEqn
from jaxfuse._base.compat import aval, name_of
from jaxfuse._base.platforms import CPU, Work, copying
from jaxfuse._choose.planner import Planner
from jaxfuse._graph.builder import entries, shape
from jaxfuse._graph.graph import Graph
from jaxfuse._graph.match import Form, Match, Stated
from jaxfuse._graph.storing import is_fusable
from jaxfuse._rules.cpu.sorting import forms, ordering
from jaxfuse._rules.cpu.sorting.keys import TYPES, Code

OPERATIONS = ["argmax", "argmin"]


def match(graph: Graph, eqn: JaxprEqn, planner: Planner) -> Match | None:
    x, (axis,), code = eqn.invars[0], eqn.params["axes"], Code(aval(eqn.invars[0]).dtype)
    rows = forms.Rows(shape(x), axis, is_fusable(graph, x))
    # XLA writes a shorter row out, and then compares many rows at once.
    if code.dtype.name not in TYPES or not 2 * CPU.lanes <= rows.length < 2**31:
        return None
    if not code.is_float and code.dtype.itemsize < CPU.working_bytes:
        return None
    written = Work(comparisons=entries(x) * (1.2 if code.is_float else 0.5))
    work = Work(comparisons=entries(x) / 2, launches=2)
    if rows.has_blocks:
        work = ordering.taking_largest(rows.length, 1, code.width) * (entries(x) // rows.length)
        work += Work(launches=12) + copying(entries(x) * rows.is_fusable)
    settings = {"is_max": name_of(eqn) == "argmax", "dtype": eqn.params["index_dtype"]}
    operations = ordering.FORM_OPERATIONS if rows.has_blocks else ordering.PLAIN_OPERATIONS
    stated = Stated(written, work, operations)
    return Match(Form(forms.first_extreme, x, rows=rows, **settings), stated=stated)


def example_best_and_worst(rows: Any = (64, 4), count: Any = (4000, 600)) -> Any:
    return lambda x: (x.argmax(1), x.argmin(1), x.argmin(0)), [(rows, count)]
