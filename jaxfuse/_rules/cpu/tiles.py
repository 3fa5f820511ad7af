"""The "tile" rule: before a reshape that joins axes, a small operand is tiled along the new axis.

XLA:CPU fuses the reshape with a broadcast before it, and finds each entry's place by a division.
"""

import functools
import math
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Var
from jaxfuse._base.compat import Atom, Shape, aval
from jaxfuse._base.platforms import CPU, Work, copying
from jaxfuse._choose.planner import Planner
from jaxfuse._graph.builder import Builder, entries, shape
from jaxfuse._graph.graph import Graph
from jaxfuse._graph.match import Match, Replacements, Stated
from jaxfuse._graph.primitives import ELEMENTWISE
from jaxfuse._graph.splice import can_splice
from jaxfuse._graph.storing import stored_p

OPERATIONS = ["reshape"]


def match(graph: Graph, eqn: JaxprEqn, planner: Planner) -> Match | None:
    (x,), (result,) = eqn.invars, eqn.outvars
    old, new = shape(x), shape(result)
    kept = len(new) - 1
    joins_the_last_axes = 0 < kept < len(old) - 1 and old[:kept] == new[:kept]
    if not joins_the_last_axes or eqn.params["dimensions"] or entries(x) < CPU.least_products:
        return None
    region = _region(graph, eqn)
    made = {each.outvars[0] for each in region}
    operands = {y for each in region for y in each.invars if shape(y) and y not in made}
    tiled = [y for y in operands if shape(y)[kept:] != old[kept:] and max(shape(y)[kept:]) > 1]
    size = sum(math.prod(shape(y)[:kept]) * new[-1] for y in tiled)
    if not tiled or CPU.tile * size > entries(x) or not can_splice(graph, [x, *tiled]):
        return None
    # A transpose would still be indexed by division.
    if any(graph.producer(y, "transpose") for y in operands if y not in tiled):
        return None
    # XLA would recompute a narrow type's value in float32, with no rounding in between.
    if any(aval(y).dtype.itemsize < CPU.working_bytes for y in tiled):
        return None
    stated = Stated(
        Work(fused_products=entries(x)), Work(window_entries=entries(x), launches=2) + copying(size)
    )
    return Match(functools.partial(_joined_first, graph, eqn, region), [eqn], region, stated=stated)


def _region(graph: Graph, reshape: JaxprEqn) -> list[JaxprEqn]:
    """The elementwise work at full size that serves it alone, from the last to the first."""
    found, whole = [reshape], shape(reshape.invars[0])
    for user in found:
        for x in user.invars:
            eqn = graph.producer(x, *ELEMENTWISE - {"pvary"})
            is_new = eqn and eqn not in found and shape(x) == whole and isinstance(x, Var)
            if eqn and is_new and all(each in found for each in graph.users.get(x, [None])):  # pyright: ignore
                found.append(eqn)
    return found[1:]


def _joined_first(graph: Graph, reshape: JaxprEqn, region: list[JaxprEqn]) -> Replacements:
    old, new = shape(reshape.invars[0]), shape(reshape.outvars[0])
    kept, made = len(new) - 1, dict[Atom, Atom]()

    def joined(build: Builder, x: Atom) -> Atom:
        if not isinstance(x, Var) or not shape(x) or x in made:
            return made.get(x, x) if isinstance(x, Var) else x
        rows: Shape = shape(x)[:kept]
        if shape(x)[kept:] == old[kept:] or max(shape(x)[kept:]) == 1:
            return build.reshape(x, (*rows, math.prod(shape(x)[kept:])))
        spread = build.emit(stored_p, build.broadcast(x, (*rows, *old[kept:])))
        return build.reshape(spread, (*rows, new[-1]))

    for eqn in reversed(region):
        build = Builder(graph, eqn)
        operands = [joined(build, x) for x in eqn.invars]
        made[eqn.outvars[0]] = build.emit(eqn.primitive, *operands, **eqn.params)
    return {reshape.outvars[0]: made[reshape.invars[0]]}


def example_flattened(batch: Any = (512, 9), size: Any = (8, 3), channels: Any = (16, 2)) -> Any:
    def flattened(bias: jax.Array, x: jax.Array) -> jax.Array:
        return jax.nn.relu(x + bias).reshape(batch, -1)

    return flattened, [(channels,), (batch, size, size, channels)]
