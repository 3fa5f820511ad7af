"""The "layout" rule: a large weight that serves few rows goes first in its dot.

XLA:CPU reads the left operand of a dot in the order that it lies in. The right one it repacks on
every call, or walks down column by column.
"""

import functools
import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn
from jaxfuse._base.compat import Atom, aval, name_of, xla_cpu
from jaxfuse._choose.planner import Planner
from jaxfuse._choose.prices import CACHE_BYTES, TILE
from jaxfuse._choose.proposal import Proposal
from jaxfuse._graph.builder import Builder, entries, shape, zero_for
from jaxfuse._graph.contraction import Contraction
from jaxfuse._graph.graph import Graph
from jaxfuse._graph.load import FUSED_DEPTH
from jaxfuse._graph.primitives import VIEWS
from jaxfuse._rules.cpu.widening import widened_weight

# Below this, a weight stays in the nearest caches, and the order makes no difference.
LEAST_ENTRIES = 2**15
# The weight is this many times the size of the rows and of the result, which get turned instead.
LEAST_RATIO = 8
# With more rows, multiplying takes most of the time. Above one step, they must fill whole steps.
MOST_ROWS, ROWS_AT_A_STEP = 48, 16
# Turning a weight round costs as much as several dots.
LEAST_USES = 32


def apply(graph: Graph, planner: Planner) -> None:
    for eqn in graph.of_kind(["dot_general"]) if graph.mesh is None else ():
        graph.refresh(eqn)
        if planner.entries(eqn.invars[1]) < LEAST_ENTRIES:
            continue
        op = Contraction.of(eqn)
        if _is_plain(graph, op) and _gains(graph, planner, op) and not _is_fast_already(graph, op):
            planner.rewrite(graph, "layout", [eqn], functools.partial(_propose, graph))


def _is_plain(graph: Graph, op: Contraction) -> bool:
    if not op.mergeable or not op.is_symmetric or op.operands[0].batch or op.is_sharded(graph):
        return False
    # For narrow types XLA has other kernels, and would widen a weight that goes first.
    dtypes = [aval(x).dtype for x in op.eqn.invars]
    is_real = all(jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize >= 4 for dtype in dtypes)
    # Turning such a weight would widen it, and "narrow" does better.
    return is_real and not (op.operands[0].is_vector and widened_weight(graph, op))


def _gains(graph: Graph, planner: Planner, op: Contraction) -> bool:
    x, weight = op.operands
    rows = max(math.prod(map(size, x.sizes(x.free))) for size in planner.sizes)
    is_few = rows <= (ROWS_AT_A_STEP if rows % ROWS_AT_A_STEP else MOST_ROWS)
    others = max(map(planner.entries, (x.value, op.result)))
    if not is_few or planner.entries(weight.value) < LEAST_RATIO * others:
        return False
    if max(weight.free, default=0) < min(weight.summed, default=0):
        return True
    if (uses := graph.reuse_of([weight.value])) < math.inf:
        return uses >= LEAST_USES and rows >= TILE
    # A walk down the columns for under half a tile of rows is slow only outside the cache.
    program = graph.program
    return 2 * rows >= TILE or planner.sizes[0].bytes(program, program.inputs) > CACHE_BYTES


def _propose(graph: Graph, members: Sequence[JaxprEqn]) -> Proposal:
    op, build = Contraction.of(members[0]), Builder(graph, members[0])
    order = ("batch", "free", "summed")
    rows, weight = (x.arranged(build, order, order[1:]) for x in op.operands)
    count = shape(rows.value)[0]
    # XLA's kernels can take twice as long for 11 columns as for 16.
    is_plain = isinstance(count, int) and not aval(rows.value).manual_axis_type.varying
    extra = -count % TILE if is_plain and count > TILE // 2 else 0
    product = op.emit(build, weight, rows.holding(_pad_rows(build, rows.value, extra)))
    # Without the barrier, XLA folds the transpose into the dot and swaps the operands back.
    result = build.transpose(build.emit(lax.optimization_barrier_p, product), (1, 0))
    return Proposal({op.result: build.reshape(_pad_rows(build, result, -extra), shape(op.result))})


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
    return not is_added and entries(rows.value, symbolic=1) < FUSED_DEPTH


def _pad_rows(build: Builder, x: Atom, count: int) -> Atom:
    """Add rows of zeros to a matrix, or with a negative `count`, drop its last rows."""
    if count > 0:
        zeros = build.broadcast(zero_for(x), (count, shape(x)[1]))
        return build.emit(lax.concatenate_p, x, zeros, dimension=0)
    limits = {"start_indices": (0, 0), "limit_indices": (shape(x)[0] + count, shape(x)[1])}
    return build.emit(lax.slice_p, x, strides=None, **limits) if count else x
