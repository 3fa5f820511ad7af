"""Part of the "sort" rule: `x[argsort(x)]`, as in `unique`, is what the sort made of its key."""

from typing import Any

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Literal
from jaxfuse._base.compat import Atom, aval, name_of
from jaxfuse._base.platforms import Work
from jaxfuse._base.sequences import with_item
from jaxfuse._choose.planner import Planner
from jaxfuse._graph.builder import Builder, entries, shape
from jaxfuse._graph.following import passing_axes
from jaxfuse._graph.graph import Graph
from jaxfuse._graph.match import Match, Stated
from jaxfuse._graph.splice import can_splice
from jaxfuse._rules.cpu.sorting import reading
from jaxfuse._rules.cpu.sorting.keys import TYPES

OPERATIONS, NEEDS = ["gather"], ["sort"]


def match(graph: Graph, eqn: JaxprEqn, planner: Planner) -> Match | None:
    (table, indices), (result,) = eqn.invars, eqn.outvars
    places = _before_wrapping(graph, _before_views(graph, _before_a_cast(graph, indices)))
    if (sort := graph.producer(places, "sort")) is None or not can_splice(graph, [table]):
        return None
    axis, key = sort.params["dimension"], sort.invars[0]
    is_of_the_key = _before_views(graph, table) is _before_views(graph, key)
    is_by_place = reading.is_iota(graph, sort.invars[sort.outvars.index(places)], axis)  # pyright: ignore
    # An unstable sort might put ties elsewhere if it had no places to move.
    if not (is_of_the_key and is_by_place and sort.params["is_stable"]):
        return None
    if (
        aval(key).dtype.name not in TYPES
        or shape(table) != shape(key)
        or not _is_along(graph, eqn, axis)
    ):
        return None
    stated = Stated(Work(gathered=entries(result)), Work(), 0)
    return Match(
        lambda: {result: Builder(graph, eqn).reshape(sort.outvars[0], shape(result))}, stated=stated
    )


def _is_along(graph: Graph, gather: JaxprEqn, axis: int) -> bool:
    """Whether each row is looked up by its own row of indices."""
    (table, indices), labels = gather.invars, passing_axes(graph, gather)
    if labels is None or shape(indices) != (*shape(table), 1):
        return False
    is_by_row = list(with_item(labels[0], axis)) == list(with_item(labels[1], axis))[:-1]
    is_of_entries = shape(gather.outvars[0]) == shape(table)
    return is_by_row and is_of_entries and gather.params["dimension_numbers"][2] == (axis,)


def _before_views(graph: Graph, value: Atom) -> Atom:
    """The first array that has the same entries in the same order."""
    views = "reshape", "squeeze", "broadcast_in_dim", "unstack", "slice", "transpose", "rev"
    while (eqn := graph.producer(value, *views)) and entries(eqn.invars[0]) == entries(value):
        sizes, params = shape(eqn.invars[0]), eqn.params
        order = params.get("permutation") or params.get("dimensions") or ()
        order = [axis for axis in order if sizes[axis] > 1]
        placed = params.get("broadcast_dimensions", ())
        if (name_of(eqn) == "rev" and order) or any(list(x) != sorted(x) for x in (order, placed)):
            break
        value = eqn.invars[0]
    return value


def _before_a_cast(graph: Graph, indices: Atom) -> Atom:
    """With 64 bits enabled, `jax.numpy` narrows the places again."""
    cast = graph.producer(_before_views(graph, indices), "convert_element_type")
    return cast.invars[0] if cast and aval(indices).dtype.itemsize >= 4 else indices


def _before_wrapping(graph: Graph, indices: Atom) -> Atom:
    """`jax.numpy` changes negative indices, and places are never negative."""
    choice = graph.producer(indices, "select_n")
    test = choice and graph.producer(choice.invars[0], "lt")
    if not (choice and test and test.invars[0] is choice.invars[1]):
        return indices
    limit = test.invars[1]
    return (
        test.invars[0]
        if isinstance(limit, Literal) and not jnp.shape(limit.val) and limit.val == 0
        else indices
    )


def example_sorted_by_lookup(rows: Any = (16, 4), count: Any = (2000, 21)) -> Any:
    return lambda x: jnp.take_along_axis(x, jnp.argsort(x), 1), [(rows, count)]
