"""Count the work in an equation, in a few physical units, for one device."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from jax.extend.core import JaxprEqn

from jaxfuse._base import compat
from jaxfuse._base.buckets import Range
from jaxfuse._base.compat import Atom, Dim, aval
from jaxfuse._graph.contraction import Contraction, Operand
from jaxfuse._graph.graph import Graph
from jaxfuse._graph.primitives import CONTRACTIONS, CUTS, JOINS

Work = dict[str, float]
# A kernel computes this many columns at once, whether or not they exist.
TILE = 16


@dataclass(frozen=True)
class Sizes:
    """One guess at the symbolic sizes."""

    known: Mapping[str, int]
    otherwise: int
    # The buckets that this guess stands for.
    ranges: tuple[tuple[str, int, Range], ...] = ()

    def __call__(self, dim: Dim) -> int:
        if not (names := compat.symbols(dim)):
            return int(dim)
        values = {name: self.known.get(name, self.otherwise) for name in names}
        return max(1, compat.evaluate_dim(dim, values))


# A merge must pay at both ends of what a symbolic size may be.
ANY_SIZES = (Sizes({}, 1), Sizes({}, 4096))


@dataclass(frozen=True)
class Meter:
    graph: Graph
    size: Sizes

    def shape(self, atom: Atom) -> list[int]:
        sizes = [self.size(dim) for dim in getattr(aval(atom), "shape", ())]
        if any(self.graph.spec(atom) or ()):
            return [-(-size // self.graph.shards(atom, axis)) for axis, size in enumerate(sizes)]
        return sizes

    def elements(self, atom: Atom) -> int:
        return math.prod(self.shape(atom))

    def bytes(self, atoms: Iterable[Atom]) -> int:
        return sum(self.elements(atom) * aval(atom).dtype.itemsize for atom in atoms)

    def work(self, eqn: JaxprEqn) -> Work:
        name = eqn.primitive.name
        if name in CONTRACTIONS:
            return self._contraction(Contraction.of(eqn))
        if name in ("reshape", "squeeze", "broadcast_in_dim", "optimization_barrier"):
            return {}
        elements = sum(map(self.elements, eqn.outvars))
        if name in JOINS:
            axis = eqn.params["axis" if name == "stack" else "dimension"]
            runs = len(eqn.invars) * math.prod(self.shape(eqn.outvars[0])[:axis])
            return {"kernel": 1, "copy": elements, "run": runs}
        if name in CUTS:
            # The pieces are read in place by whatever uses them, unless that is a dot.
            return {"elementwise": elements}
        if name == "transpose":
            return {"kernel": 1, "transpose": elements}
        if name == "scan":
            return {"kernel": self.size(eqn.params["length"]), "copy": elements}
        return {"kernel": 1, "elementwise": elements}

    def _contraction(self, op: Contraction) -> Work:
        lhs, rhs = op.operands
        results = self.elements(op.result)
        depth = self._extent(rhs, rhs.summed)
        work: Work = {"dot": 1, "result": results, "collective": self._collectives(op)}
        work["copy"] = sum(self.elements(x) for x in op.eqn.invars if self._is_cut_out(x))
        if not op.is_dot:
            filters = self._extent(rhs, rhs.free)
            patches = results // filters * (self.elements(rhs.value) // filters)
            kernel = {"right": self.elements(rhs.value), "patch": patches * math.prod(op.groups)}
            return work | kernel | {"conv_multiply": patches * _padded(filters)}
        count = self._extent(lhs, lhs.batch)
        rows, columns = self._extent(lhs, lhs.free), self._extent(rhs, rhs.free)
        if rows == 1 or columns == 1:
            return work | {"stream": count * rows * columns * depth}
        left = count * rows * depth
        return work | {
            "multiply": left * _padded(columns),
            "left": left,
            "left_transposed": left * (lhs.storage_order[-1] != "summed"),
            "right": count * depth * columns,
        }

    def _extent(self, operand: Operand, axes: Sequence[int]) -> int:
        sizes = self.shape(operand.value)
        return math.prod(sizes[axis] for axis in axes)

    def _is_cut_out(self, atom: Atom) -> bool:
        return self.graph.producer(self.graph.viewed(atom), *CUTS) is not None

    def _collectives(self, op: Contraction) -> int:
        """A sharded sum needs a reduction or a gather, and so does a mesh axis that is lost."""
        kept = {name for names in self.graph.spec(op.result) or () for name in names}
        for operand in op.operands:
            for axis, names in enumerate(self.graph.spec(operand.value) or ()):
                if names and (axis in operand.summed or not kept.issuperset(names)):
                    return 1
        return 0


def _padded(columns: int) -> int:
    return -(-columns // TILE) * TILE
