"""The "short" rule: a sum along a short axis is written out, term by term.

XLA:CPU runs its vector instructions along the last axis, and its dots on tiles. A few coordinates
leave both mostly empty.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn
from jaxfuse._base.compat import Shape, aval, name_of, xla_cpu
from jaxfuse._choose.prices import TILE
from jaxfuse._graph.builder import entries, shape
from jaxfuse._graph.contraction import Contraction
from jaxfuse._graph.graph import Graph
from jaxfuse._graph.splice import can_splice
from jaxfuse._graph.storing import stored
from jaxfuse._rules.algebra import formula, indices
from jaxfuse._rules.algebra.formula import Evaluation, Label, Sum
from jaxfuse._rules.algebra.reading import Reader
from jaxfuse._rules.matching import Match
from jaxfuse._rules.named import Named

OPERATIONS = ["dot_general", "reduce_sum"]
# Of products. With fewer, the launches are most of the time.
LEAST_ENTRIES = 2**16
# Each is a few operations to compile. A longer axis fills a vector.
MOST_TERMS = 16


def match(graph: Graph, eqn: JaxprEqn) -> Match | None:
    is_dot = name_of(eqn) == "dot_general"
    size = Contraction.of(eqn).multiplications if is_dot else entries(eqn.invars[0])
    types = {aval(x).dtype.name for x in (*eqn.invars, *eqn.outvars)}
    if size < LEAST_ENTRIES or types not in ({"float32"}, {"float64"}):
        return None
    reader = Reader(graph, eqn)
    along = reader.summed if is_dot else indices.flat(reader.operands[0][1])[-1:]
    if len(along) != 1 or along[0].size > MOST_TERMS or eqn.params.get("out_sharding"):
        return None
    found = reader.read(written_out=along[0])
    if found is None or along[0].parts:
        return None
    # Whether it is made from far smaller arrays, and so need never be stored.
    is_made = all(TILE * entries(x) <= size for x in found.operands)
    is_looked_up = any(isinstance(x, formula.Rows) for x in found.total.factors)
    if not (_gains(graph, eqn, is_looked_up) if is_dot else is_made):
        return None
    label = reader.label_of(along[0])
    settings = {"total": found.total, "labels": found.labels, "sizes": shape(eqn.outvars[0])}
    # XLA would repeat the terms for each reader, such as each shift of a stencil.
    is_last = all(
        user is None or name_of(user) == "transpose" for user in graph.users[eqn.outvars[0]]
    )
    # Where storing takes a call, that may cost more than one plain product with a vector.
    is_plain = is_dot and not (is_looked_up or eqn.params["dimension_numbers"][1][0])
    if is_plain and xla_cpu.FUSES_ACROSS_BARRIERS and not is_last:
        return None
    settings |= {"stores": not is_last, "may_loop": can_splice(graph, eqn.invars)}
    return Match(_written_out, *found.operands, **settings, label=label)


def _gains(graph: Graph, dot: JaxprEqn, is_looked_up: bool) -> bool:
    op = Contraction.of(dot)
    lhs = op.operands[0]
    if is_looked_up:
        return op.has_a_vector
    # With two long sides, as in attention, a dot gains more than its operands' transposes cost.
    is_thin = any(math.prod(x.sizes(x.free)) <= TILE for x in op.operands)
    is_turned = is_thin and not all(x.is_in_order for x in op.operands)
    # Unless its result is transposed too, to end in a batch axis.
    user = graph.sole_user(op.result)
    if user and name_of(user) == "transpose":
        is_turned |= user.params["permutation"][-1] < len(lhs.batch)
    return math.prod(lhs.sizes(lhs.summed)) <= TILE and (op.has_a_vector or is_turned)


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
