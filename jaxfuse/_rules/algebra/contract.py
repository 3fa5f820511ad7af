"""The "contract" rule: a sum of products does only the work that its result needs.

It is read as one formula, however it was spelled. It is for a CPU: XLA:GPU fuses most such formulas
into fewer kernels as they are written, and a scatter there adds in no fixed order.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn
from jaxfuse._base.compat import Shape, aval, name_of
from jaxfuse._base.platforms import CPU, Work
from jaxfuse._choose.planner import Planner
from jaxfuse._graph import forms
from jaxfuse._graph.builder import entries, shape
from jaxfuse._graph.graph import Graph, Refusal
from jaxfuse._graph.match import Form, Guard, Match, Stated
from jaxfuse._rules.algebra import brackets, formula, structure
from jaxfuse._rules.algebra.formula import Evaluation, Sum
from jaxfuse._rules.algebra.reading import Reader

OPERATIONS = ["dot_general", "reduce_sum", "gather"]


def match(graph: Graph, eqn: JaxprEqn, planner: Planner) -> Match | None:
    name, dtype = name_of(eqn), aval(eqn.outvars[0]).dtype
    is_small = max(map(entries, eqn.invars)) < CPU.least_products
    if is_small or not jnp.issubdtype(dtype, jnp.floating):
        return None
    is_float = all(jnp.issubdtype(aval(x).dtype, jnp.floating) for x in eqn.invars)
    if not (structure.takes_a_diagonal(graph, eqn) if name == "gather" else is_float):
        return None
    reader = Reader(graph, eqn)
    if dtype.itemsize < 2 or eqn.params.get("out_sharding") or not (found := reader.read()):
        return None
    total, operands = found.total, found.operands
    # XLA itself sums a broadcast without making it.
    if name == "reduce_sum" and len(total.factors) + len(total.one_hots) + reader.identities < 2:
        return None
    # A scatter adds in sequence, as a dot may, and so rounds worse than a sum does.
    if name != "dot_general" and any(hot.label not in total.summed for hot in total.one_hots):
        return None
    # A formula that only says again what was written has nothing to gain.
    if (work := formula.work(total)) == found.work_as_written:
        return None
    settings = {"total": total, "labels": found.labels, "sizes": shape(eqn.outvars[0])}
    form, guard = Form(_computed, *operands, **settings), None
    if formula.moves_brackets(total):
        values = (
            x for each in forms.covered_by(graph, eqn, form) for x in (*each.invars, *each.outvars)
        )
        floats = {aval(x).dtype.name for x in values if jnp.issubdtype(aval(x).dtype, jnp.floating)}
        if floats not in ({"float32"}, {"float64"}):
            raise Refusal(
                "Its factors could go in a better order, but not safely in low precision."
            )
        read = sum(formula.size_of(formula.labels_of(x)) for x in total.factors)
        guard = Guard(_is_within_range, Work(launches=len(total.factors), reads=read))
    return Match(form, guard=guard, stated=Stated(found.work_as_written, work))


def _is_within_range(*operands: jax.Array, total: Sum, **_: Any) -> jax.Array:
    arrays = [Evaluation(operands).of(factor).array for factor in total.factors]
    # The reciprocal of a huge divisor underflows on its own.
    reciprocals = (x for x, factor in zip(arrays, total.factors) if formula.is_reciprocal(factor))
    fits = brackets.can_be_scaled(arrays, formula.size_of(total.summed))
    return functools.reduce(operator.and_, map(jnp.all, reciprocals), fits)


def _computed(*operands: jax.Array, total: Sum, labels: formula.Labels, sizes: Shape) -> jax.Array:
    evaluation = Evaluation(operands)
    factors = list(map(evaluation.of, total.factors))

    def result(arrays: Sequence[jax.Array]) -> jax.Array:
        values = [factor.holding(x) for factor, x in zip(factors, arrays)]
        return formula.spread(evaluation.summed(total, values), labels).reshape(sizes)

    arrays = [x.array for x in factors]
    if not formula.moves_brackets(total):
        return result(arrays)
    return brackets.scaled(arrays, formula.size_of(total.summed), result)
