"""The "layout" rule: a large weight that serves few rows goes first in its dot.

XLA:CPU reads the left operand of a dot in the order that it lies in. The right one it repacks on
every call, or walks down column by column.
"""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn
from jaxfuse._base import compat
from jaxfuse._base.compat import Atom, aval, name_of
from jaxfuse._cost.planner import Planner
from jaxfuse._cost.proposal import Proposal
from jaxfuse._cost.widening import widened_weight
from jaxfuse._cost.work import TILE
from jaxfuse._graph.builder import Builder, entries, shape, zero_for
from jaxfuse._graph.contraction import Contraction
from jaxfuse._graph.graph import Graph
from jaxfuse._graph.load import FUSED_DEPTH
from jaxfuse._graph.primitives import VIEWS
from jaxfuse._rules import joining

# Below this, a weight stays in the nearest caches, and the order makes no difference.
LEAST_ELEMENTS = 2**15
# Must be above 1: `a @ a.T` is its own mirror image, and would be replaced by itself.
LEAST_RATIO = 4
# Up to this many rows, reading the weight is so much of a dot's time that no margin is needed.
SURE_ROWS = 16


def apply(graph: Graph, planner: Planner) -> None:
    def propose(members: Sequence[JaxprEqn]) -> Proposal:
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
        result = build.reshape(_pad_rows(build, result, -extra), shape(op.result))
        is_few = isinstance(count, int) and count <= SURE_ROWS
        is_packed = graph.reuse_of([op.operands[1].value]) == math.inf
        is_sure = is_few and (is_packed or (not extra and _is_free_to_turn(graph, op)))
        doubts = ["padded" if extra and not is_sure else "turned"]
        return Proposal({op.result: result}, riskless=is_sure, doubts=doubts)

    for eqn in graph.of_kind(["dot_general"]):
        graph.refresh(eqn)
        if joining.elements(planner, eqn.invars[1]) < LEAST_ELEMENTS:
            continue
        op = Contraction.of(eqn)
        if op.mergeable and _is_candidate(graph, planner, op) and not _is_fast_already(graph, op):
            planner.rewrite(graph, "layout", [op.eqn], propose)


def mends_a_vector_product(graph: Graph, planner: Planner, op: Contraction) -> bool:
    """Whether `x @ w.T` for one row is fast once this rule has run, with no copy of the weight."""
    is_large = joining.elements(planner, op.eqn.invars[1]) >= LEAST_ELEMENTS
    if not (planner.uses("layout") and is_large and op.operands[0].is_vector):
        return False
    return op.operands[1].storage_order[-1] == "summed" and _is_candidate(graph, planner, op)


def _is_candidate(graph: Graph, planner: Planner, op: Contraction) -> bool:
    if not planner.machine.is_cpu or not op.is_symmetric or op.operands[0].batch:
        return False
    rows, weight = (joining.elements(planner, value) for value in op.eqn.invars)
    lopsided = weight >= LEAST_RATIO * rows
    # Turning a weight round costs more than it saves, unless that is done once for many uses.
    is_ready = _is_free_to_turn(graph, op) or graph.reuse_of(op.eqn.invars[1:]) > 1
    # For narrow types XLA has other kernels, and would widen a weight that goes first.
    dtypes = [aval(x).dtype for x in op.eqn.invars]
    is_real = all(jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize >= 4 for dtype in dtypes)
    # Turning such a weight would widen it, and "narrow" does better.
    is_real &= not (op.operands[0].is_vector and widened_weight(graph, op))
    return lopsided and is_ready and is_real and graph.mesh is None and not op.is_sharded(graph)


def _is_fast_already(graph: Graph, op: Contraction) -> bool:
    """Before JAX 0.11, XLA:CPU runs `x @ w.T` for one row as a fused loop on all its threads.

    A dot that it fuses with an addition instead gets a transposed copy of the weight.
    """
    rows, weight = op.operands
    if compat.VERSION >= (0, 11) or not rows.is_vector or weight.storage_order[-1] != "summed":
        return False
    user = graph.sole_user(op.result)
    while user and name_of(user) in VIEWS:
        user = graph.sole_user(user.outvars[0])
    is_added = user is not None and name_of(user) in ("add", "add_any")
    return not is_added and entries(rows.value, symbolic=1) < FUSED_DEPTH


def _is_free_to_turn(graph: Graph, op: Contraction) -> bool:
    weight = op.operands[1]
    return (
        max(weight.free, default=0) < min(weight.summed, default=0)
        or graph.reuse_of([weight.value]) == math.inf
    )


def _pad_rows(build: Builder, x: Atom, count: int) -> Atom:
    """Add rows of zeros to a matrix, or with a negative `count`, drop its last rows."""
    if count > 0:
        zeros = build.broadcast(zero_for(x), (count, shape(x)[1]))
        return build.emit(lax.concatenate_p, x, zeros, dimension=0)
    limits = {"start_indices": (0, 0), "limit_indices": (shape(x)[0] + count, shape(x)[1])}
    return build.emit(lax.slice_p, x, strides=None, **limits) if count else x
