"""The "short" and "tiny" rules: a sum along a short axis is written out, term by term.

XLA:CPU runs its vector instructions along the last axis, and its dots on tiles. A few coordinates
leave both mostly empty. "tiny" comes after the merges and "lanes", for a dot with a tiny matrix and
for a sum of coordinates that they have left.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn
from jaxfuse._base.compat import Shape, aval, name_of, xla_cpu
from jaxfuse._base.platforms import CPU, Work
from jaxfuse._choose.planner import Planner
from jaxfuse._graph.builder import entries, shape
from jaxfuse._graph.contraction import Contraction
from jaxfuse._graph.graph import Graph
from jaxfuse._graph.match import Form, Match, Stated
from jaxfuse._graph.splice import can_splice
from jaxfuse._graph.storing import is_fusable, stored
from jaxfuse._rules.algebra import formula, indices
from jaxfuse._rules.algebra.formula import Evaluation, Label, Sum
from jaxfuse._rules.algebra.reading import Reader
from jaxfuse._rules.named import Named

OPERATIONS = ["dot_general", "reduce_sum"]
# Up to this length, a last axis that is stored is added up faster column by column too.
MOST_COORDINATES = 3


def match(graph: Graph, eqn: JaxprEqn, planner: Planner) -> list[Match] | None:
    is_dot = name_of(eqn) == "dot_general"
    size = Contraction.of(eqn).multiplications if is_dot else entries(eqn.invars[0])
    types = {aval(x).dtype.name for x in (*eqn.invars, *eqn.outvars)}
    if size < CPU.least_products or types not in ({"float32"}, {"float64"}):
        return None
    reader = Reader(graph, eqn)
    along = reader.summed if is_dot else indices.flat(reader.operands[0][1])[-1:]
    if len(along) != 1 or along[0].size > CPU.lanes or eqn.params.get("out_sharding"):
        return None
    found = reader.read(written_out=along[0])
    if found is None or along[0].parts:
        return None
    # Whether it is made from far smaller arrays, and so need never be stored.
    is_made = all(CPU.tile * entries(x) <= size for x in found.operands)
    is_looked_up = any(isinstance(x, formula.Rows) for x in found.total.factors)
    # XLA would repeat the terms for each reader, such as each shift of a stencil.
    users = graph.users[eqn.outvars[0]]
    stores = not all(user is None or name_of(user) == "transpose" for user in users)
    # Where storing takes a call, that may cost more than one plain product with a vector.
    is_single = is_dot and not (is_looked_up or eqn.params["dimension_numbers"][1][0])
    is_short = _gains(graph, eqn, is_looked_up) if is_dot else is_made
    is_short &= not (is_single and stores and xla_cpu.FUSES_ACROSS_BARRIERS)
    is_of_coordinates = along[0].size <= MOST_COORDINATES and eqn.params.get("axes") == (
        len(shape(eqn.invars[0])) - 1,
    )
    settings = {"total": found.total, "labels": found.labels, "sizes": shape(eqn.outvars[0])}
    settings |= {"label": reader.label_of(along[0]), "may_loop": can_splice(graph, eqn.invars)}
    # As written, each short run costs as much as an entry that is gathered.
    written = Work(fused_products=size, gathered=size / along[0].size)
    stated = Stated(written, Work(fused_products=size, launches=along[0].size))
    return [
        Match(
            Form(_written_out, *found.operands, **settings, stores=own), rules=[rule], stated=stated
        )
        for rule, applies, own in [
            ("short", is_short, stores),
            ("tiny", is_dot and _has_a_tiny_matrix(graph, eqn), False),
            ("tiny", not is_dot and is_of_coordinates, stores),
        ]
        if applies
    ]


def _has_a_tiny_matrix(graph: Graph, dot: JaxprEqn) -> bool:
    rows, matrix = Contraction.of(dot).operands
    return (
        rows.roles[:2] == ((), (len(shape(rows.value)) - 1,))
        and math.prod(rows.sizes(rows.free)) >= CPU.cached_entries
        and len(shape(matrix.value)) == 2
        and max(shape(matrix.value)) <= CPU.tile
        # A dot is fast with its reduction, and these products are not.
        and not graph.is_only_reduced(dot.outvars[0])
    )


def _gains(graph: Graph, dot: JaxprEqn, is_looked_up: bool) -> bool:
    op = Contraction.of(dot)
    lhs = op.operands[0]
    if is_looked_up:
        return op.has_a_vector
    # With two long sides, as in attention, a dot gains more than its operands' transposes cost.
    is_thin = any(math.prod(x.sizes(x.free)) <= CPU.tile for x in op.operands)
    is_turned = is_thin and not all(x.is_in_order for x in op.operands)
    # Unless its result is transposed too, to end in a batch axis.
    user = graph.sole_user(op.result)
    if user and name_of(user) == "transpose":
        is_turned |= user.params["permutation"][-1] < len(lhs.batch)
    is_slow = is_turned or (op.has_a_vector and not _reads_stored_matrices(graph, op))
    return math.prod(lhs.sizes(lhs.summed)) <= CPU.tile and is_slow


def _reads_stored_matrices(graph: Graph, op: Contraction) -> bool:
    """XLA has a fast loop for a batch of matrices times vectors, but fuses nothing into it."""
    matrices = max(op.operands, key=lambda x: entries(x.value))
    is_by_rows = not matrices.is_vector and matrices.storage_order[-1] == "summed"
    return bool(matrices.batch) and is_by_rows and not is_fusable(graph, matrices.value)


def _written_out(
    *operands: jax.Array,
    total: Sum,
    labels: formula.Labels,
    sizes: Shape,
    label: Label,
    stores: bool,
    may_loop: bool,
) -> jax.Array:
    others = [x for x in labels if x != label]
    # A dot's result has its own order, and a sum's operand has one already.
    names = others if len(total.factors) > 1 else formula.labels_of(*total.factors)
    names = tuple(x for x in dict.fromkeys([*names, *total.summed]) if x != label)

    def term(place: int | jax.Array) -> jax.Array:
        factors = map(Evaluation(operands, {label: place}).of, total.factors)
        product = functools.reduce(lax.mul, (formula.spread(x, names) for x in factors))
        return formula.spread(formula.reduced(Named(product, names), others), others)

    if label in total.summed:
        result = functools.reduce(lax.add, map(term, range(label.size)))
    elif may_loop:
        # Side by side, all the terms would be in memory at once.
        result = jnp.moveaxis(lax.map(term, lax.iota("uint32", label.size)), 0, labels.index(label))
    else:
        result = jnp.stack(list(map(term, range(label.size))), labels.index(label))
    return (stored if stores else jnp.asarray)(result.reshape(sizes))
