"""What becomes of a weight between the way it is stored and its dot."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax.extend.core import JaxprEqn
from jaxfuse._base.compat import Atom, aval, name_of, xla_cpu
from jaxfuse._base.platforms import CPU
from jaxfuse._graph.builder import entries, shape
from jaxfuse._graph.contraction import Contraction, Operand
from jaxfuse._graph.graph import Graph
from jaxfuse._graph.primitives import JOINS, VIEWS

# What may lie between a stored weight and its dot: casts, scales, zero points and views.
_STEPS = ("convert_element_type", "mul", "div", "sub", "add", *VIEWS, *JOINS)
_MOST_STEPS = 8


def way_back(graph: Graph, value: Atom) -> tuple[Atom, list[JaxprEqn]]:
    """The stored weight, and the steps from there."""
    steps = []
    while len(steps) < _MOST_STEPS and (step := graph.producer(value, *_STEPS)):
        steps.insert(0, step)
        value = max(step.invars, key=lambda x: entries(graph.viewed(x)))
    return value, steps


def has_bfloat16_kernel(op: Contraction, has_one_row: bool) -> bool:
    """Whether XLA:CPU multiplies these narrow operands without widening them."""
    if any(aval(x).dtype != jnp.bfloat16 for x in op.eqn.invars):
        return False
    has_wide_result = aval(op.result).dtype == jnp.float32
    if has_one_row:
        are_matrices = all(len(shape(x)) == 2 for x in op.eqn.invars)
        return has_wide_result and are_matrices and xla_cpu.MULTIPLIES_A_BFLOAT16_ROW
    return has_wide_result or xla_cpu.MULTIPLIES_INTO_BFLOAT16


def is_turned_for_a_vector(rows: Operand, steps: Sequence[JaxprEqn]) -> bool:
    """Whether this is `x @ w.T` for one row, which XLA:CPU runs as a fused loop with no copy."""
    return rows.is_vector and "transpose" in map(name_of, steps)


def is_turned_before_the_loop(graph: Graph, eqn: JaxprEqn | None) -> bool:
    """Whether it is a transpose of a narrow constant that XLA:CPU does once, as it widens it.

    A dot that took the transpose over would repack the weight at every step.
    """
    if eqn is None or name_of(eqn) != "transpose":
        return False
    if graph.reuse_of(eqn.invars) <= 1 or graph.is_packed(eqn.invars):
        return False
    (weight,) = eqn.outvars
    dots = (x for x in graph.users.get(weight, ()) if x and name_of(x) == "dot_general")
    ops = (Contraction.of(dot) for dot in dots if dot.invars[1] is weight)
    return aval(weight).dtype.itemsize < 4 and any(map(_is_slow_to_turn, ops))


def _is_slow_to_turn(op: Contraction) -> bool:
    rows = op.operands[0]
    if not has_bfloat16_kernel(op, has_one_row=False):
        return not rows.is_vector
    count = math.prod(rows.sizes(rows.free))
    return not isinstance(count, int) or count > CPU.turned_bfloat16_rows
