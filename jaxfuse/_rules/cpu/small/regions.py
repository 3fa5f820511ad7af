"""Find the regions in which a long axis could lie last, with small operations written out.

A value's lane is its last long axis. An equation that passes that axis on joins its values into one
region, and so does a loop or a branch that hands a value to its body.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var
from jaxfuse._base.compat import Atom, aval, name_of, xla_cpu
from jaxfuse._base.platforms import CPU
from jaxfuse._graph import forms
from jaxfuse._graph.builder import entries, shape
from jaxfuse._graph.following import Nest, passing_axes, values_of
from jaxfuse._graph.graph import Graph
from jaxfuse._graph.primitives import FACTORISATIONS, REDUCTIONS, SCATTERS
from jaxfuse._graph.relabelling import REORDERABLE
from jaxfuse._rules.cpu.small.writing import Writing, way_to_write


class Step(NamedTuple):
    """What becomes of one equation."""

    # For each operand and each result, the axis that goes last, if any.
    lanes: Sequence[int | None]
    writing: Writing | None


@dataclass(eq=False)
class Region:
    steps: dict[JaxprEqn, Step] = field(default_factory=dict)
    # The values whose lane is not last as written, and those of them that bodies hand on.
    values: dict[Var, None] = field(default_factory=dict)
    linked: set[Var] = field(default_factory=set)


def regions_of(nest: Nest) -> list[Region]:
    leaders: dict[object, object] = {}

    def leader(item: object) -> object:
        while (above := leaders.setdefault(item, item)) is not item:
            leaders[item], item = leaders[above], above
        return item

    def join(items: Iterable[object]) -> None:
        first, *others = map(leader, items)
        leaders.update(dict.fromkeys(others, first))

    steps: dict[JaxprEqn, Step] = {}
    linked: set[Var] = set()
    for eqn, graph in nest.home.items():
        if eqn in nest.bodies:
            for own in filter(None, map(_moved_ends, nest.links(eqn))):
                join(own)
                linked.update(own)
        elif step := _step(graph, eqn):
            steps[eqn] = step
            moved = (x for x, lane in zip(values_of(eqn), step.lanes) if is_moved(x, lane))
            join([eqn, *(x for x in moved if isinstance(x, Var))])
    found: dict[object, Region] = {}
    for item in list(leaders):
        region = found.setdefault(leader(item), Region())
        if isinstance(item, JaxprEqn):
            region.steps[item] = steps[item]
        elif isinstance(item, Var):
            region.values[item] = None
            region.linked.update({item} & linked)
    return [region for region in found.values() if region.steps and not _is_of_pairs(region)]


def _is_of_pairs(region: Region) -> bool:
    """Whether it makes values with two long axes from far smaller ones. XLA need never store those.

    "short" has a form for them that keeps it so.
    """
    made = {x for eqn in region.steps for x in eqn.outvars} - region.linked
    given = (x for eqn in region.steps for x in eqn.invars if isinstance(x, Var) and x not in made)
    most = CPU.lanes * max(map(entries, given), default=0)
    large = (x for x in region.values.keys() - region.linked if entries(x) > most)
    return any(sum(size >= CPU.panel for size in shape(x)) > 1 for x in large)


def lane_of(value: Atom) -> int | None:
    sizes = shape(value)
    # Beside a far longer axis, one that leaves a dot's panel partly empty is short too.
    least = CPU.panel if max(sizes, default=0) >= CPU.panel * CPU.lanes else CPU.lanes
    return next((a for a in reversed(range(len(sizes))) if sizes[a] >= least), None)


def is_moved(value: Atom, axis: int | None) -> bool:
    """Whether it takes a copy to put this axis last."""
    return axis is not None and shape(value)[axis] > 1 < max(shape(value)[axis + 1 :], default=1)


def _moved_ends(ends: Sequence[Atom]) -> list[Var]:
    inner = ends[-1]
    is_wanted = len(ends) > 1 and is_moved(inner, lane_of(inner)) and has_a_plain_type(inner)
    return [x for x in ends if is_wanted and isinstance(x, Var)]


def _step(graph: Graph, eqn: JaxprEqn) -> Step | None:
    name, values = name_of(eqn), values_of(eqn)
    may_be_written = name in FACTORISATIONS or name in REDUCTIONS or name == "dot_general"
    may_move = name in REORDERABLE and any(is_moved(x, lane_of(x)) for x in values)
    if not (may_be_written or may_move) or not all(map(has_a_plain_type, values)):
        return None
    if name == "dot_general" and not forms.can_replace(graph, eqn):
        return None
    if (labels := passing_axes(graph, eqn)) is None:
        return None
    writing = way_to_write(eqn, labels)
    lanes = _lanes(values, writing.names if writing else labels)
    if any(map(is_moved, values, lanes)) and (writing or _takes_them_last(eqn, lanes)):
        return Step(lanes, writing)
    return Step([None] * len(values), writing) if writing and may_be_written else None


def _lanes(values: Sequence[Atom], labels: Sequence[Sequence[Hashable]]) -> list[int | None]:
    """The lane of the largest value, in each that has that axis, if they all take it for theirs."""
    laned = [(x, own[a]) for x, own in zip(values, labels) if (a := lane_of(x)) is not None]
    _, label = max(laned, key=lambda pair: entries(pair[0]), default=(None, None))
    lanes = [own.index(label) if label is not None and label in own else None for own in labels]
    agree = all(a in (None, lane_of(x)) or shape(x)[a] == 1 for x, a in zip(values, lanes))
    return lanes if agree else [None] * len(values)


def _takes_them_last(eqn: JaxprEqn, lanes: Sequence[int | None]) -> bool:
    """XLA would move the batch axis of a dot, or of a lookup's indices, back to the front."""
    name = name_of(eqn)
    if name == "gather" or name in SCATTERS:
        return lanes[1] is None and None not in (lanes[0], lanes[2])
    if name == "reshape":
        return None not in lanes
    return None in lanes if name == "dot_general" else name in REORDERABLE


def has_a_plain_type(value: Atom) -> bool:
    """A narrow float would be rounded wherever it is stored, and a key has axes of its own."""
    kind = getattr(getattr(aval(value), "dtype", None), "kind", "?")
    if xla_cpu.SATURATES_BYTES and kind in "iu" and aval(value).dtype.itemsize == 1:
        return False
    return kind in "biufc" and not is_narrow_float(value)


def is_narrow_float(value: Atom) -> bool:
    dtype = aval(value).dtype
    return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < CPU.working_bytes
