"""The "contract" rule: a sum of products does only the work that its result needs.

It is read as one formula, however it was spelled. It is for a CPU: XLA:GPU fuses most such formulas
into fewer kernels as they are written, and a scatter there adds in no fixed order.
"""

import functools
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var
from jaxfuse._base import compat
from jaxfuse._base.compat import Atom, Jaxpr, Shape, aval, name_of
from jaxfuse._graph.builder import entries, shape
from jaxfuse._graph.graph import Graph, Refusal
from jaxfuse._graph.splice import can_splice
from jaxfuse._rules.algebra import brackets, formula, structure
from jaxfuse._rules.algebra.formula import Evaluation, Sum
from jaxfuse._rules.algebra.reading import Reader
from jaxfuse._rules.matching import Match

OPERATIONS = ["dot_general", "reduce_sum", "gather"]
# With fewer in each operand, the launches are most of the time.
LEAST_ENTRIES = 2**16
# Of the work, by a rough count.
LEAST_SAVING = 2


def match(graph: Graph, eqn: JaxprEqn) -> Match | None:
    name, dtype = name_of(eqn), aval(eqn.outvars[0]).dtype
    if max(map(entries, eqn.invars)) < LEAST_ENTRIES or not jnp.issubdtype(dtype, jnp.floating):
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
    if LEAST_SAVING * formula.work(total) > found.work_as_written:
        return None
    written = None
    if formula.moves_brackets(total):
        written = _as_written(graph, eqn, operands)
    settings = {"total": total, "labels": found.labels, "sizes": shape(eqn.outvars[0])}
    return Match(_computed, *operands, **settings, written=written)


def _as_written(graph: Graph, eqn: JaxprEqn, operands: list[Atom]) -> Jaxpr:
    """For the guard to fall back on. It takes all the operands."""
    eqns = graph.ancestors(eqn.outvars, set(filter(None, map(graph.producer, operands))))
    values = [x for each in eqns for x in (*each.invars, *each.outvars) if isinstance(x, Var)]
    floats = {aval(x).dtype.name for x in values if jnp.issubdtype(aval(x).dtype, jnp.floating)}
    if floats not in ({"float32"}, {"float64"}):
        raise Refusal("Its factors could go in a better order, but not safely in a narrow type.")
    if not can_splice(graph, [x for x in values if shape(x)]):
        raise Refusal("The guard for a better order would make devices wait for each other.")
    inputs = [x if isinstance(x, Var) else Var(x.aval) for x in operands]
    return compat.rebuilt(compat.opened(graph.like), inputs, eqn.outvars, eqns, frozenset())


def _computed(
    *operands: jax.Array, total: Sum, labels: formula.Labels, sizes: Shape, written: Jaxpr
) -> jax.Array:
    evaluation = Evaluation(operands)
    factors = list(map(evaluation.of, total.factors))

    def result(arrays: Sequence[jax.Array]) -> jax.Array:
        values = [factor.holding(x) for factor, x in zip(factors, arrays)]
        return formula.spread(evaluation.summed(total, values), labels).reshape(sizes)

    arrays = [x.array for x in factors]
    if written is None:
        return result(arrays)
    # The reciprocal of a huge divisor underflows on its own.
    reciprocals = (x for x, factor in zip(arrays, total.factors) if formula.is_reciprocal(factor))
    is_intact = functools.reduce(operator.and_, map(jnp.all, reciprocals), True)
    terms = formula.size_of(total.summed)
    return brackets.within_range(
        arrays, terms, is_intact, result, lambda: compat.evaluate(written, *operands)[0]
    )
