"""The bucketed axes of one call, and the sizes that stay fixed while those vary."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

from jax.extend.core import Var
from jaxfuse._base.buckets import BucketedAxis
from jaxfuse._base.compat import Dim, Jaxpr
from jaxfuse._base.options import Options
from jaxfuse._graph.builder import shape
from jaxfuse._graph.graph import Fact, Graph
from jaxfuse._graph.load import Loader
from jaxfuse._graph.sharding import axis_labels

Axis = tuple[Var, int]


@dataclass(frozen=True)
class Bucketed:
    """The axes that have size ranges. Iterating gives `axes`.

    A program that a transformation derives inherits it, since the inputs of such a program no
    longer tell which of their axes come from a bucketed one.
    """

    axes: tuple[tuple[BucketedAxis, Dim], ...] = ()
    # The shapes of the call's inputs without the bucketed axes, then the size of each `vmap`.
    fixed: tuple[str, ...] = ()

    def __iter__(self) -> Iterator[tuple[BucketedAxis, Dim]]:
        return iter(self.axes)

    def __len__(self) -> int:
        return len(self.axes)

    def mapped(self, size: Dim) -> "Bucketed":
        return replace(self, fixed=(*self.fixed, f"vmap {size}")) if self.axes else self


Axes = Bucketed | Sequence[tuple[BucketedAxis, Dim]]


def of_call(source: Jaxpr, paths: Sequence[str | None], axes: Axes) -> Bucketed:
    if isinstance(axes, Bucketed):
        return axes
    if not axes:
        return Bucketed()
    graph = Loader(Options()).load(source, [Fact()] * len(paths), None)
    named = [
        (var, axis.axis % len(shape(var)))
        for var, path in zip(graph.inputs, paths)
        for axis, size in axes
        if f"{path}.".startswith((f"{axis.argument}.", f"{axis.argument}["))
        and -len(shape(var)) <= axis.axis < len(shape(var))
        and shape(var)[axis.axis] == size
    ]
    varying = _bound_to(graph, named)
    shapes = [
        f"{path} {[None if (var, a) in varying else size for a, size in enumerate(shape(var))]}"
        for var, path in zip(graph.inputs, paths)
        if any(graph.users.get(var, ()))
    ]
    return Bucketed(tuple(axes), tuple(sorted(shapes)))


def _bound_to(graph: Graph, axes: Sequence[Axis]) -> set[Axis]:
    """The axes that the program makes as long as `axes`, as it does those of a batch's labels."""
    meetings: dict[Hashable, list[Axis]] = defaultdict(list)
    places: dict[Axis, list[Hashable]] = defaultdict(list)
    for eqn in graph.eqns:
        for value, labels in zip([*eqn.invars, *eqn.outvars], axis_labels(graph, eqn) or ()):
            for index, label in enumerate(labels):
                if isinstance(value, Var) and label is not None:
                    meetings[place := (eqn, label, shape(value)[index])].append((value, index))
                    places[value, index].append(place)
    found, pending = set(axes), list(axes)
    while pending:
        met = {axis for place in places[pending.pop()] for axis in meetings.pop(place, ())} - found
        found |= met
        pending += met
    return found
