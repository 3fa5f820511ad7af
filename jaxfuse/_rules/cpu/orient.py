"""A dot's operands are put in the order, and on the side, that XLA:CPU reads fastest.

It reads the left operand in the order that it lies in. The right one it repacks on every call, or
walks down column by column. An operand whose axes are out of order it copies, in a slow kernel.
Each of four rules names one place where that costs much: "layout", "turn", "swap" and "flatten".
"""

import functools
import math
from collections.abc import Iterator, Sequence

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn
from jaxfuse._base.compat import Atom, aval, name_of, xla_cpu
from jaxfuse._base.platforms import CPU, Work, copying
from jaxfuse._choose.planner import Planner
from jaxfuse._graph.builder import Builder, entries, shape, zero_for
from jaxfuse._graph.contraction import Contraction, Operand, swapped_order
from jaxfuse._graph.forms import can_replace
from jaxfuse._graph.graph import Graph
from jaxfuse._graph.match import Match, Replacements
from jaxfuse._graph.primitives import VIEWS
from jaxfuse._graph.weights import way_back
from jaxfuse._rules.cpu.widening import widened_weight

OPERATIONS, TAKES_ANY_OPERANDS = ["dot_general"], True
# The rows and the result get turned in place of the large operand. So that must be this many
# times their size: for a weight, and in a batched dot.
WEIGHT_RATIO, BATCHED_RATIO = 8, 2
# With more rows, multiplying takes most of the time. Above one vector, they must fill whole ones.
MOST_ROWS = 48
# Turning a weight round costs as much as several dots.
LEAST_USES = 32
SUMMED_LAST, SUMMED_FIRST = ("batch", "free", "summed"), ("batch", "summed", "free")


def match(graph: Graph, eqn: JaxprEqn, planner: Planner) -> Iterator[Match]:
    left, right = map(planner.entries, eqn.invars)
    if max(left, right) < CPU.cached_entries or not (op := Contraction.of(eqn)).mergeable:
        return
    build = Builder(graph, eqn)

    def named(rule: str, form: functools.partial[Replacements], avoids: Work) -> Match:
        return Match(form, rules=[rule], avoids=avoids, is_same_work=True)

    if _is_a_weight_for_few_rows(graph, op, planner) and not _is_fast_already(graph, op):
        yield named("layout", functools.partial(_weight_first, build, op), copying(right))
    if (side := _constant_out_of_order(graph, op, planner)) is not None:
        turned = functools.partial(_turned_once, build, op, side)
        yield named("turn", turned, Work(gathered=(left, right)[side]))
    if can_replace(graph, eqn) and _has_its_larger_operand_second(op):
        swapped = functools.partial(_swapped, build, op, *op.operands)
        yield named("swap", swapped, Work(gathered=right))
    if can_replace(graph, eqn) and _sums_over_several_first_axes(graph, op):
        yield named("flatten", functools.partial(_flattened, build, op), Work(gathered=left))


def _is_a_weight_for_few_rows(graph: Graph, op: Contraction, planner: Planner) -> bool:
    x, weight = op.operands
    size, others = planner.entries(weight.value), map(planner.entries, (x.value, op.result))
    rows = max(math.prod(map(guess, x.sizes(x.free))) for guess in planner.sizes)
    is_few = rows <= (CPU.lanes if rows % CPU.lanes else MOST_ROWS)
    if not is_few or size < max(2 * CPU.cached_entries, WEIGHT_RATIO * max(others)):
        return False
    if graph.mesh is not None or op.is_sharded(graph) or x.batch or not op.is_symmetric:
        return False
    # XLA has other kernels for narrow types, and would widen a weight that "narrow" does not.
    dtypes = [aval(value).dtype for value in op.eqn.invars]
    is_real = all(jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize >= 4 for dtype in dtypes)
    if not is_real or (x.is_vector and widened_weight(graph, op)):
        return False
    if max(weight.free, default=0) < min(weight.summed, default=0):
        return True
    if not graph.is_packed([weight.value]):
        # A loop's constant stays in the cache, so the gain would not pay for padded rows.
        return graph.reuse_of([weight.value]) >= LEAST_USES and rows % CPU.tile == 0
    # A walk down the columns for under half a tile of rows is slow only outside the cache.
    program = graph.program
    return 2 * rows >= CPU.tile or planner.sizes[0].bytes(program, program.inputs) > CPU.cache_bytes


def _is_fast_already(graph: Graph, op: Contraction) -> bool:
    """An older XLA:CPU runs `x @ w.T` for one row as a fused loop on all its threads.

    A dot that it fuses with an addition instead gets a transposed copy of the weight.
    """
    rows, weight = op.operands
    is_turned = rows.is_vector and weight.storage_order[-1] == "summed"
    if not (xla_cpu.FUSES_ANY_TURNED_WEIGHT and is_turned):
        return False
    user = graph.sole_user(op.result)
    while user and name_of(user) in VIEWS:
        user = graph.sole_user(user.outvars[0])
    is_added = user is not None and name_of(user) in ("add", "add_any")
    return not is_added and entries(rows.value, symbolic=1) < CPU.fused_depth


def _constant_out_of_order(graph: Graph, op: Contraction, planner: Planner) -> int | None:
    """The side of a loop's constant that is copied at every step, and is the largest array."""
    largest = max(map(planner.entries, (*op.eqn.invars, op.result)))
    sides = [
        side
        for side, x in enumerate(op.operands)
        if graph.reuse_of([x.value]) > 1 and planner.entries(x.value) == largest
        if not x.is_in_order
    ]
    return sides[0] if len(sides) == 1 else None


def _has_its_larger_operand_second(op: Contraction) -> bool:
    """`einsum` puts attention's values first, and its far larger weights second."""
    lhs, rhs = op.operands
    others = BATCHED_RATIO * max(entries(lhs.value), entries(op.result))
    is_turned = rhs.batch and rhs.free and rhs.is_in_order and rhs.storage_order[-1] == "summed"
    is_large = entries(rhs.value) >= max(CPU.threaded_entries, others)
    has_rows = math.prod(lhs.sizes(lhs.free)) >= CPU.tile
    return bool(is_turned) and is_large and has_rows and aval(op.result).dtype == "float32"


def _sums_over_several_first_axes(graph: Graph, op: Contraction) -> bool:
    """A weight's gradient sums like this, over the batch and the sequence."""
    lhs, rhs = op.operands
    leading, values = tuple(range(len(lhs.summed))), (*op.eqn.invars, op.result)
    return (
        len(leading) > 1
        and lhs.summed == rhs.summed == leading
        and not (lhs.batch or op.has_a_vector)
        # Once it is flat, threads share out its result, so that must be large too.
        and entries(lhs.value) >= CPU.threaded_entries
        and entries(op.result) >= CPU.cached_entries
        # XLA's own transpose of the operand may cancel an earlier one.
        and all(name_of(step) != "transpose" for step in way_back(graph, lhs.value)[1])
        and all(aval(x).dtype in ("float32", "float64") for x in values)
    )


def _as_matrices(build: Builder, op: Contraction, *orders: Sequence[str]) -> list[Operand]:
    return [x.arranged(build, order, order[1:]) for x, order in zip(op.operands, orders)]


def _pinned(build: Builder, x: Atom) -> Atom:
    """Beside a transpose, which XLA would otherwise fold back into the dot."""
    return build.emit(lax.optimization_barrier_p, x)


def _weight_first(build: Builder, op: Contraction) -> Replacements:
    rows, weight = _as_matrices(build, op, SUMMED_LAST, SUMMED_LAST)
    count = shape(rows.value)[0]
    # XLA's kernels can take twice as long for 11 columns as for 16.
    may_pad = isinstance(count, int) and not aval(rows.value).manual_axis_type.varying
    extra = -count % CPU.tile if may_pad and count > CPU.tile // 2 else 0
    product = op.emit(build, weight, rows.holding(_pad_rows(build, rows.value, extra)))
    result = _pad_rows(build, build.transpose(_pinned(build, product), (1, 0)), -extra)
    return {op.result: build.reshape(result, shape(op.result))}


def _pad_rows(build: Builder, x: Atom, count: int) -> Atom:
    """Add rows of zeros to a matrix, or with a negative `count`, drop its last rows."""
    if count > 0:
        zeros = build.broadcast(zero_for(x), (count, shape(x)[1]))
        return build.emit(lax.concatenate_p, x, zeros, dimension=0)
    limits = {"start_indices": (0, 0), "limit_indices": (shape(x)[0] + count, shape(x)[1])}
    return build.emit(lax.slice_p, x, strides=None, **limits) if count else x


def _turned_once(build: Builder, op: Contraction, side: int) -> Replacements:
    operands = list(op.operands)
    operands[side] = operands[side].arranged(build, SUMMED_LAST, ())
    # On the right of a batched dot, XLA would turn it back at every step.
    if side and operands[side].batch and op.is_symmetric and not op.is_sharded(build.graph):
        return _swapped(build, op, *operands)
    return {op.result: op.emit(build, operands[0], operands[1])}


def _swapped(build: Builder, op: Contraction, lhs: Operand, rhs: Operand) -> Replacements:
    back = swapped_order(len(lhs.batch), len(rhs.free), len(lhs.free))
    return {op.result: build.transpose(op.emit(build, rhs, lhs), back)}


def _flattened(build: Builder, op: Contraction) -> Replacements:
    lhs, rhs = _as_matrices(build, op, SUMMED_FIRST, SUMMED_FIRST)
    if not xla_cpu.READS_A_TURNED_LEFT_OPERAND:
        lhs = lhs.arranged(build, SUMMED_LAST, ())
        lhs = lhs.holding(_pinned(build, lhs.value))
    return {op.result: build.reshape(op.emit(build, lhs, rhs), shape(op.result))}
