"""The "gather" rule: rows that are looked up many times are multiplied once, before the lookup."""

import functools
import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var
from jaxfuse._base.compat import Atom, aval, name_of
from jaxfuse._choose.planner import Planner
from jaxfuse._graph.builder import Builder, shape
from jaxfuse._graph.contraction import Contraction, Operand
from jaxfuse._graph.graph import Graph
from jaxfuse._graph.match import Match, Replacements
from jaxfuse._graph.splice import can_splice

OPERATIONS, TAKES_ANY_OPERANDS = ["dot_general"], True
# How often the average row must be looked up.
LEAST_REPEATS = 2


def match(graph: Graph, eqn: JaxprEqn, planner: Planner) -> Match | None:
    if not graph.producer(rows := eqn.invars[0], "gather", "concatenate"):
        return None
    parts = _parts(graph, op) if (op := Contraction.of(eqn)).mergeable else ()
    if not (lookups := [lookup for part in parts if (lookup := _lookup(graph, part))]):
        return None
    read_once = [lookup for lookup in lookups if graph.sole_user(lookup.outvars[0])]
    removed = [graph.source(rows), *read_once] if graph.sole_user(rows) else []
    return Match(functools.partial(_looked_up_afterwards, graph, op, parts), also_removed=removed)


def _parts(graph: Graph, op: Contraction) -> Sequence[Atom]:
    """What lies side by side in the rows of `rows @ matrix`, if the dot has that form."""
    rows, matrix = op.operands
    last = len(shape(rows.value)) - 1
    if rows.batch or rows.summed != (last,) or len(matrix.free) != 1:
        return ()
    dtype = aval(op.result).dtype
    is_whole = can_splice(graph, [matrix.value]) and op.eqn.params["out_sharding"] is None
    is_whole = is_whole and can_splice(graph, [rows.value, op.result], whole=(-1,))
    # A weight's gradient would still need the rows, and all their memory.
    users = graph.users.get(rows.value, ()) if isinstance(rows.value, Var) else ()
    is_dropped = all(_multiplies_rows(user, rows) for user in users)
    if not (is_whole and is_dropped and jnp.issubdtype(dtype, jnp.floating)):
        return ()
    join = graph.producer(rows.value, "concatenate")
    # The products of the parts are added in the type of the result.
    has_room = dtype.itemsize >= 4 and not hasattr(op.eqn.params["precision"], "accumulation_type")
    return join.invars if join and join.params["dimension"] == last and has_room else [rows.value]


def _multiplies_rows(user: JaxprEqn | None, rows: Operand) -> bool:
    return bool(
        user and name_of(user) == "dot_general" and Contraction.of(user).operands[0] == rows
    )


def _lookup(graph: Graph, part: Atom) -> JaxprEqn | None:
    """The gather that makes `part` from whole rows of a much smaller table."""
    eqn = graph.producer(part, "gather")
    if eqn is None or not can_splice(graph, eqn.invars[:1]) or len(shape(eqn.invars[0])) != 2:
        return None
    (count, width), (*lookups, _), params = shape(eqn.invars[0]), shape(part) or (0,), eqn.params
    whole_rows = lax.GatherDimensionNumbers((len(lookups),), (0,), (0,))
    if (params["dimension_numbers"], params["slice_sizes"]) != (whole_rows, (1, width)):
        return None
    # Only a row of NaNs gives a row of the same value when it is multiplied.
    fills = params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    keeps_fill = not fills or math.isnan(params["fill_value"])
    return eqn if keeps_fill and math.prod(lookups) >= LEAST_REPEATS * count else None


def _looked_up_afterwards(graph: Graph, op: Contraction, parts: Sequence[Atom]) -> Replacements:
    build, (rows, matrix) = Builder(graph, op.eqn), op.operands
    widths = [shape(part)[-1] for part in parts]
    blocks = build.split(matrix.value, widths, matrix.summed[0]) if parts[1:] else [matrix.value]
    products = []
    for part, block in zip(parts, map(matrix.holding, blocks)):
        if (lookup := _lookup(graph, part)) is None:
            products.append(op.emit(build, rows.holding(part), block))
            continue
        table = op.emit(build, Operand(lookup.invars[0], (), (1,), (0,)), block)
        params = lookup.params | {"slice_sizes": (1, shape(table)[1])}
        products.append(build.emit(lookup.primitive, table, lookup.invars[1], **params))
    return {op.result: functools.reduce(functools.partial(build.apply, lax.add), products)}
