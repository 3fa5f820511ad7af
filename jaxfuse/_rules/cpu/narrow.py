"""The "narrow" rule: a weight of a narrow type is not widened before its dot needs it.

XLA:CPU widens all such weights to float32 at the start, and so writes and reads a copy of the whole
model. It has a kernel for bfloat16 if the result is float32. And it moves no work out of a branch,
so any other weight is widened inside a branch that is always taken: in strips, for one row.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var
from jaxfuse._base.compat import Atom, aval, name_of
from jaxfuse._base.platforms import CPU, Work, copying
from jaxfuse._choose.planner import Planner
from jaxfuse._graph.builder import Builder, entries, shape
from jaxfuse._graph.contraction import Contraction, contractions
from jaxfuse._graph.graph import Graph
from jaxfuse._graph.match import Match, Replacements, Stated
from jaxfuse._graph.splice import can_splice, splice
from jaxfuse._rules.cpu import confining, strips, widening

OPERATIONS = ["dot_general"]
# With more rows, multiplying takes longer than even a copy into fresh memory.
MOST_ROWS = 128


def match(graph: Graph, eqn: JaxprEqn, planner: Planner) -> Match | None:
    op = Contraction.of(eqn)
    if not op.mergeable or not (weight := widening.widened_weight(graph, op)):
        return None
    # A weight that is widened once for several dots would be widened for each.
    is_alone = all(graph.sole_user(step.outvars[0]) for step in weight.steps)
    is_alone = is_alone and weight.readers == 1 and graph.is_given(weight.stored)
    widened = planner.once(_widened_bytes, graph)
    if not (is_alone and _copy_is_slow(graph, op, weight, widened)):
        return None
    dot = Work(multiplications=op.multiplications, reads=weight.entries)
    fresh = Work(fresh_bytes=CPU.working_bytes * weight.entries * (widened > CPU.fresh_bytes))
    stated = Stated(dot + copying(weight.entries) + fresh, dot + Work(elementwise=weight.entries))
    return Match(functools.partial(_replaced, graph, op, weight.steps), stated=stated)


def _widened_bytes(graph: Graph) -> int:
    weights = filter(None, (widening.widened_weight(graph, op) for op in contractions(graph)))
    return sum(CPU.working_bytes * weight.entries // weight.readers for weight in weights)


def _copy_is_slow(graph: Graph, op: Contraction, weight: widening.Weight, widened: int) -> bool:
    """`widened` is the size of all the graph's copies, which XLA makes before any dot."""
    rows, is_layer = op.multiplications // weight.entries, weight.stored in graph.slices
    if is_layer and rows == 1 and widening.is_widened_whole(weight.stored):
        # "slices" does better, if it finds the dot as it is written.
        return False
    if widened > CPU.cache_bytes:
        # A loop's temporary memory is mapped once for all its steps.
        return rows <= (
            MOST_ROWS if widened > CPU.fresh_bytes and not graph.is_nested else CPU.tile
        )
    # A loop's constant is widened once, and stays in the cache. A layer is copied for a branch.
    is_read_once = graph.reuse_of([weight.stored]) == 1 or graph.is_packed([weight.stored])
    is_large = weight.entries >= CPU.threaded_entries * (1 + is_layer)
    lhs = op.operands[0]
    return rows == 1 and is_read_once and is_large and bool(strips.cut_for(lhs.sizes(lhs.summed)))


def _replaced(graph: Graph, op: Contraction, steps: Sequence[JaxprEqn]) -> Replacements:
    build, dtype = Builder(graph, op.eqn), aval(op.result).dtype
    rows, weight = sorted(op.operands, key=lambda operand: entries(operand.value))
    if (in_strips := strips.product(build, op, rows, weight, steps)) is not None:
        result = confining.in_a_branch(graph, _from_operands(graph, in_strips, steps), rows.value)
        return {op.result: build.cast(result, dtype)}
    wide = jnp.dtype(jnp.float32) if dtype.itemsize < 4 else None
    product = op.emit(build, *op.operands, dtype=wide)
    for form in product, *_on_matrices(build, op, wide):
        if widening.widened_weight(graph, Contraction.of(graph.source(form))) is None:
            return {op.result: build.reshape(build.cast(form, dtype), shape(op.result))}
    eqns = [*steps, graph.source(product)]
    is_scaled = any(name_of(step) in ("mul", "div") for step in steps)
    if not is_scaled and dtype.itemsize <= 4 and can_splice(graph, op.eqn.invars):
        eqns[-1:] = _widened_by_all_threads(build, op, rows.value, weight.value)
    result = confining.in_a_branch(graph, eqns, rows.value)
    return {op.result: build.cast(result, dtype)}


def _from_operands(graph: Graph, result: Atom, steps: Sequence[JaxprEqn]) -> list[JaxprEqn]:
    """The new equations that lead to `result`, and those of `steps` that it still needs."""
    added = graph.added_for([result])
    used = {x for eqn in added for x in eqn.invars if isinstance(x, Var)}
    last = max((index for index, step in enumerate(steps) if step.outvars[0] in used), default=-1)
    return [*steps[: last + 1], *added]


def _widened_by_all_threads(
    build: Builder, op: Contraction, rows: Atom, weight: Atom
) -> list[JaxprEqn]:
    """XLA shares a product with 1 between its threads, where it leaves a bare cast to one."""
    graph, wide = build.graph, jnp.dtype(jnp.float32)
    (one,) = splice(build, _one, rows)
    cast = build.cast(weight, wide)
    scaled = build.apply(lax.mul, cast, one)
    sides = (
        x.holding(scaled if x.value is weight else build.cast(rows, wide)) for x in op.operands
    )
    made = [*([] if cast is weight else [cast]), scaled, op.emit(build, *sides, dtype=wide)]
    return list(map(graph.source, made))


def _one(witness: jax.Array) -> jax.Array:
    return lax.convert_element_type(confining.always(witness), jnp.float32)


def _on_matrices(build: Builder, op: Contraction, dtype: Any) -> list[Atom]:
    """The same dot with one axis for each role, if that takes no transpose of the weight."""
    if not op.is_symmetric or op.operands[0].batch or not can_splice(build.graph, op.eqn.invars):
        return []
    roles = ("free", "summed")
    sides = (x.arranged(build, x.storage_order, roles) for x in op.operands)
    return [op.emit(build, *sides, dtype=dtype)]
