"""The "pieces" rule: a huge value between two dots is made and used up a piece at a time.

Attention's scores are such a value. Whole, they need memory that the system maps at every call.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var
from jaxfuse._base import compat
from jaxfuse._base.compat import Atom, Jaxpr, aval, name_of
from jaxfuse._base.platforms import CPU, Work, copying
from jaxfuse._base.sequences import with_item
from jaxfuse._choose.planner import Planner
from jaxfuse._graph.builder import Builder, entries, shape
from jaxfuse._graph.contraction import Contraction
from jaxfuse._graph.graph import Fact, Graph, unscoped
from jaxfuse._graph.match import Match, Replacements, Stated
from jaxfuse._graph.primitives import REDUCTIONS
from jaxfuse._graph.splice import can_splice, splice
from jaxfuse._rules import along
from jaxfuse._rules.cpu.widening import is_widened_whole

OPERATIONS = ["dot_general"]
# A smaller value may not be mapped afresh, and a piece should stay in the cache.
LEAST_BYTES, PIECE_BYTES = 40 * 2**20, 10 * 2**20
# The last dot's result is at most this part of the huge value.
LEAST_SHRINKING = 4


class Chain(NamedTuple):
    # The equations in order. Only the last makes a value that is used elsewhere.
    region: along.Region
    pieces: int


def match(graph: Graph, last: JaxprEqn, planner: Planner) -> Match | None:
    huge, least = max(last.invars, key=_bytes), LEAST_SHRINKING * _bytes(last.outvars[0])
    # A loop's temporary memory is mapped once for all its steps.
    if graph.runs > 1 or _bytes(huge) < max(LEAST_BYTES, least):
        return None
    chains = (_chain(graph, last, huge, axis) for axis in range(len(shape(last.outvars[0]))))
    if (chain := next(filter(None, chains), None)) is None:
        return None
    dots = [eqn for eqn in chain.region if name_of(eqn) == "dot_general"]
    if _is_one_kernel_already(chain, dots):
        return None
    products = Work(multiplications=sum(Contraction.of(dot).multiplications for dot in dots))
    # Every piece copies the operands that are not cut into its dots' kernels again.
    uncut = (x for dot in dots for x, axis in zip(dot.invars, chain.region[dot][1]) if axis is None)
    repeated = (Work(waits=1) + copying(sum(map(entries, uncut)))) * chain.pieces
    stated = Stated(products + Work(fresh_bytes=_bytes(huge)), products + repeated)
    return Match(functools.partial(_replaced, graph, chain), dots, [*chain.region], stated=stated)


def _is_one_kernel_already(chain: Chain, dots: Sequence[JaxprEqn]) -> bool:
    """YNNPACK takes two dots with a softmax between them as one kernel, which works in tiles.

    A mask ends that kernel, and so do the reshapes by which XLA drops a batch axis of size 1.
    """
    names, operands = set(map(name_of, chain.region)), (Contraction.of(x).operands[0] for x in dots)
    is_cut = "select_n" in names or any(1 in x.sizes(x.batch) for x in operands)
    return not (names.isdisjoint(REDUCTIONS) or is_cut)


def _bytes(value: Atom) -> int:
    return entries(value) * max(CPU.working_bytes, aval(value).dtype.itemsize)


def _chain(graph: Graph, last: JaxprEqn, huge: Atom, axis: int) -> Chain | None:
    """All that makes the huge operand of `last` from smaller values, cut along a result's axis."""
    size = shape(last.outvars[0])[axis]
    most = size if isinstance(size, int) else 0
    counts = (n for n in range(2, most + 1) if size % n == 0 and _bytes(huge) <= n * PIECE_BYTES)
    count = next(counts, None)

    def enters(eqn: JaxprEqn) -> bool:
        is_large = LEAST_SHRINKING * max(map(_bytes, (*eqn.invars, *eqn.outvars))) > _bytes(huge)
        return is_large or name_of(eqn) != "dot_general"

    if count is None or not isinstance(huge, Var):
        return None
    region = dict(reversed(along.region(graph, last.outvars[0], axis, enters).items()))
    made = {eqn.outvars[0] for eqn in region}
    inputs = [x for eqn in region for x in eqn.invars if isinstance(x, Var) and x not in made]
    has_huge_input = any(LEAST_SHRINKING * _bytes(x) > _bytes(huge) for x in inputs)
    has_first_dot = sum(name_of(eqn) == "dot_general" for eqn in region) > 1
    # Each piece would convert the whole of such a result, to write its own part.
    fits = can_splice(graph, [*inputs, *made]) and not is_widened_whole(last.outvars[0])
    return Chain(region, count) if has_first_dot and fits and not has_huge_input else None


def _replaced(graph: Graph, chain: Chain) -> Replacements:
    last, (axis, _) = list(chain.region.items())[-1]
    size, piece = shape(last.outvars[0])[axis] // chain.pieces, Graph(compat.opened(graph.like))
    inputs: dict[tuple[Atom, int | None], Var] = {}

    def cut(value: Atom, axis: int | None) -> Atom:
        if isinstance(value, Var) and (value, axis) not in inputs:
            sizes = shape(value) if axis is None else with_item(shape(value), axis, size)
            inputs[value, axis] = piece.new_input(aval(value).update(shape=sizes), Fact())
        return inputs[value, axis] if isinstance(value, Var) else value

    piece.set_outputs([along.on_a_part(piece, chain.region, size, cut)[last.outvars[0]]])
    piece.effects = frozenset()
    operands = (graph.current(value) for value, _ in inputs)
    static = {"piece": piece.to_jaxpr(), "axes": tuple(axis for _, axis in inputs)}
    static |= {"axis": axis, "count": chain.pieces}
    (result,) = splice(Builder(graph, unscoped(last)), _in_pieces, *operands, **static)
    return {last.outvars[0]: result}


def _in_pieces(
    *operands: jax.Array, piece: Jaxpr, axes: Sequence[int | None], axis: int, count: int
) -> jax.Array:
    (part,) = (var.aval for var in piece.outvars)

    def step(carry: tuple[Any, jax.Array], _: None) -> tuple[tuple[Any, jax.Array], None]:
        (start, whole), size = carry, part.shape[axis]
        cut = functools.partial(along.window, start=start, size=size)
        parts = (x if a is None else cut(x, axis=a) for x, a in zip(operands, axes))
        (result,) = compat.evaluate(piece, *parts)
        whole = lax.dynamic_update_slice_in_dim(whole, result, start, axis)
        return (lax.add(start, np.int32(size)), whole), None

    whole = lax.full(with_item(part.shape, axis, count * part.shape[axis]), 0, part.dtype)
    return lax.scan(step, (np.int32(0), whole), length=count)[0][1]
