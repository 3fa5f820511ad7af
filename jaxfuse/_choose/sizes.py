"""The sizes of arrays on one device, with a guess for each symbolic size."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from jaxfuse._base import compat
from jaxfuse._base.buckets import Range
from jaxfuse._base.compat import Atom, Dim, aval
from jaxfuse._graph.builder import shape
from jaxfuse._graph.graph import Graph


@dataclass(frozen=True)
class Sizes:
    """One guess at the symbolic sizes."""

    known: Mapping[str, int]
    otherwise: int
    # The buckets that this guess stands for.
    ranges: tuple[tuple[str, int, Range], ...] = ()

    def __call__(self, dim: Dim) -> int:
        if type(dim) is int or not (names := compat.symbols(dim)):
            return int(dim)
        values = {name: self.known.get(name, self.otherwise) for name in names}
        return max(1, compat.evaluate_dim(dim, values))

    def shape(self, graph: Graph, atom: Atom) -> list[int]:
        sizes = list(map(self, shape(atom)))
        if any(graph.spec(atom) or ()):
            return [-(-size // graph.shards(atom, axis)) for axis, size in enumerate(sizes)]
        return sizes

    def entries(self, graph: Graph, atom: Atom) -> int:
        return math.prod(self.shape(graph, atom))

    def bytes(self, graph: Graph, atoms: Iterable[Atom]) -> int:
        arrays = (atom for atom in atoms if hasattr(aval(atom), "dtype"))
        return sum(self.entries(graph, atom) * aval(atom).dtype.itemsize for atom in arrays)


# A rewrite must pay at both ends of what a symbolic size may be.
ANY_SIZES = (Sizes({}, 1), Sizes({}, 4096))
