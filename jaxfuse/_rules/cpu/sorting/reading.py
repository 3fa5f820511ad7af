"""What a program reads of a sort's results, and where its operands come from."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from jax import lax
from jax.extend.core import JaxprEqn, Var
from jaxfuse._base.compat import Atom, aval, name_of
from jaxfuse._base.sequences import inserted, with_item
from jaxfuse._graph.builder import Builder, entries, shape
from jaxfuse._graph.following import passing_axes
from jaxfuse._graph.graph import Graph
from jaxfuse._graph.primitives import ELEMENTWISE
from jaxfuse._graph.splice import splice

_FOLDS = {"reduce_or": lax.or_p, "reduce_and": lax.and_p}
# How far back from a sort its columns are looked for.
DEPTH = 8


def is_iota(graph: Graph, value: Atom, axis: int) -> bool:
    """Whether each entry is its own place along `axis`."""
    if (eqn := graph.producer(value, "iota", "broadcast_in_dim")) is None:
        return False
    if name_of(eqn) == "iota":
        is_wide = aval(value).dtype.kind in "iu" and aval(value).dtype.itemsize >= 4
        return eqn.params["dimension"] == axis and is_wide
    axes, inner = list(eqn.params["broadcast_dimensions"]), eqn.invars[0]
    is_kept = axis in axes and shape(inner)[axes.index(axis)] == shape(value)[axis]
    return is_kept and is_iota(graph, inner, axes.index(axis))


def span_read(graph: Graph, sort: JaxprEqn) -> tuple[int, int]:
    """The first rank that any slice reads, and the one after the last."""
    axis = sort.params["dimension"]
    count = shape(sort.invars[0])[axis]

    def spans(value: Var) -> Iterator[tuple[int, int]]:
        for user in graph.users.get(value, ()):
            name, params = (name_of(user), user.params) if user else ("", {})
            if name == "slice":
                yield params["start_indices"][axis], params["limit_indices"][axis]
            elif user and name == "rev" and axis in params["dimensions"]:
                yield from ((count - end, count - start) for start, end in spans(user.outvars[0]))
            elif user and name == "convert_element_type":
                yield from spans(user.outvars[0])
            else:
                yield 0, count

    starts, ends = zip(*(span for result in sort.outvars for span in spans(result)))
    return min(starts), max(ends)


class Pick(NamedTuple):
    """An equation that reads a few ranks of every row."""

    eqn: JaxprEqn
    # The axes of its result that are the array's other axes, in order.
    row_axes: list[int]
    per_row: int

    @property
    def _order(self) -> list[int]:
        others = (a for a in range(len(shape(self.eqn.outvars[0]))) if a not in self.row_axes)
        return [*others, *self.row_axes]

    def ranks(self, build: Builder, axis: int) -> list[Atom]:
        """It says itself what it reads, if it is given each entry's rank."""
        whole, params = shape(self.eqn.invars[0]), dict(self.eqn.params)
        (every,) = splice(build, lax.broadcasted_iota, dtype="int32", shape=whole, dimension=axis)
        read = build.emit(self.eqn.primitive, every, *self.eqn.invars[1:], **params)
        read = build.transpose(read, self._order)
        return build.unstack(build.reshape(read, (self.per_row, *with_item(whole, axis))), 0)

    def result(self, build: Builder, found: list[Atom]) -> Atom:
        sizes, order = shape(self.eqn.outvars[0]), self._order
        joined = build.reshape(build.stack(found, 0), [sizes[axis] for axis in order])
        return build.transpose(joined, list(map(order.index, range(len(order)))))


def picks_of(graph: Graph, sort: JaxprEqn) -> list[Pick] | None:
    """The readers of its first result, if each looks up ranks that do not depend on it."""
    axis, values, found = sort.params["dimension"], sort.outvars[0], []
    for user in dict.fromkeys(graph.users[values]):
        if user is None or name_of(user) not in ("slice", "dynamic_slice", "gather"):
            return None
        graph.refresh(user)
        labels, result = passing_axes(graph, user), user.outvars[0]
        may_fill = user.params.get("mode") == lax.GatherScatterMode.FILL_OR_DROP
        if not labels or may_fill or sort in graph.ancestors(user.invars[1:]):
            return None
        rows = with_item(labels[0], axis)
        if None in rows or not entries(result):
            return None
        count = entries(result) * shape(values)[axis] // entries(values)
        found.append(Pick(user, list(map(list(labels[-1]).index, rows)), count))
    return found


def columns_of(build: Builder, value: Atom, axis: int) -> list[Atom]:
    """Its slices along `axis`. If they were stacked, the stack is never made."""
    graph, count = build.graph, shape(value)[axis]

    @functools.cache
    def columns(x: Var, depth: int) -> list[Atom]:
        eqn = graph.producer(x) if depth else None
        name, params = (name_of(eqn), eqn.params) if eqn else ("", {})
        if eqn and name == "stack" and params["axis"] == axis:
            return list(eqn.invars)
        if eqn and name in ELEMENTWISE and name != "pvary":
            own = zip(*(spread(y, depth - 1) for y in eqn.invars))
            return [build.emit(eqn.primitive, *operands, **params) for operands in own]
        if eqn and name == "broadcast_in_dim" and (same := along_every_column(eqn, depth)):
            return [same] * shape(x)[axis]
        return build.unstack(x, axis)

    def spread(x: Atom, depth: int) -> list[Atom]:
        own = columns(x, depth) if isinstance(x, Var) and shape(x) else [x]
        return own * (count // len(own))

    def along_every_column(broadcast: JaxprEqn, depth: int) -> Atom | None:
        x, axes = broadcast.invars[0], list(broadcast.params["broadcast_dimensions"])
        sizes = shape(broadcast.outvars[0])
        if axis in axes:
            is_aligned = len(axes) == len(sizes) and axes == sorted(axes) and shape(x)[axis] == 1
            x = spread(x, depth - 1)[0] if is_aligned else None
        elif fold := graph.producer(x, *_FOLDS):
            # `median` asks whether any entry of a row is a NaN.
            is_of_rows = shape(fold.invars[0]) == inserted(with_item(sizes, axis), axis, count)
            if is_of_rows and tuple(fold.params["axes"]) == (axis,):
                combine = functools.partial(build.emit, _FOLDS[name_of(fold)])
                x = functools.reduce(combine, spread(fold.invars[0], depth - 1))
        others = [a - (a > axis) for a in axes if a != axis]
        return x and build.broadcast(x, with_item(sizes, axis), others)

    return spread(value, DEPTH)
