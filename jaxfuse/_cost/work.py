"""Count the work in an equation, in a few physical units, for one device."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from jax.extend.core import JaxprEqn
from jaxfuse._base import compat
from jaxfuse._base.buckets import Range
from jaxfuse._base.compat import Atom, Dim, aval
from jaxfuse._cost.machines import Machine
from jaxfuse._graph.builder import shape
from jaxfuse._graph.contraction import Contraction, Operand
from jaxfuse._graph.graph import Graph
from jaxfuse._graph.primitives import CONTRACTIONS, CUTS, JOINS, REPEATABLE

Work = dict[str, float]
# A kernel computes this many rows and columns at once, whether or not they exist.
TILE = 8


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


# A merge must pay at both ends of what a symbolic size may be.
ANY_SIZES = (Sizes({}, 1), Sizes({}, 4096))


@dataclass(frozen=True)
class Meter:
    graph: Graph
    size: Sizes
    machine: Machine
    # Repeated layers ask the same questions.
    _seconds: dict[Hashable, float] = field(default_factory=dict)

    def within(self, graph: Graph) -> "Meter":
        return Meter(graph, self.size, self.machine, self._seconds)

    def seconds(self, eqn: JaxprEqn) -> float:
        values = (*eqn.invars, *eqn.outvars)
        key: Hashable = None
        if eqn.primitive.name in REPEATABLE and self.graph.mesh is None:
            is_dot = eqn.primitive.name in CONTRACTIONS
            cuts = tuple(map(self._is_cut_out, eqn.invars)) if is_dot else ()
            key = eqn.primitive, cuts, *map(aval, values), *eqn.params.values()
        if key is None or key not in self._seconds:
            self._seconds[key] = self.machine.time(self.work(eqn))
        return self._seconds[key]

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
            return {"kernel": 1, "copy": elements}
        if name in CUTS:
            # The pieces are read in place by whatever uses them, unless that is a dot.
            return {"elementwise": elements}
        if name == "transpose":
            moved = [axis for axis in eqn.params["permutation"] if shape(eqn.invars[0])[axis] != 1]
            return {} if moved == sorted(moved) else {"kernel": 1, "transpose": elements}
        if name == "scan":
            return {"kernel": self.size(eqn.params["length"]), "copy": elements}
        return {"kernel": 1, "elementwise": elements}

    def _contraction(self, op: Contraction) -> Work:
        lhs, rhs = op.operands
        results = self.elements(op.result)
        depth, columns = self._extent(rhs, rhs.summed), self._extent(rhs, rhs.free)
        work: Work = {"dot": 1, "result": results, "collective": self._collectives(op)}
        work["copy"] = sum(self.elements(x) for x in op.eqn.invars if self._is_cut_out(x))
        if not op.is_dot and (
            math.prod(op.groups) > 1 or self.elements(rhs.value) > depth * columns
        ):
            patches = results // columns * (self.elements(rhs.value) // columns)
            kernel = {"right": self.elements(rhs.value), "patch": patches * math.prod(op.groups)}
            return work | kernel | {"conv_multiply": patches * _padded(columns)}
        # XLA makes a dot of a convolution whose window is one point.
        count = self._extent(lhs, lhs.batch)
        rows = results // (count * columns)
        if depth == 1 or rows == columns == 1:
            # A plain product, which is fused with whatever uses it.
            return {"elementwise": results * depth, "collective": work["collective"]}
        if rows == 1 or columns == 1:
            along_rows = columns == 1 and lhs.storage_order[-1] == "summed"
            return work | {
                "stream": results * depth,
                "stream_across": results * depth * (not along_rows),
            }
        left = count * rows * depth
        return work | {
            "multiply": count * depth * (_padded(rows) if rows > TILE else rows) * _padded(columns),
            "left": left,
            "left_transposed": left * (lhs.storage_order[-1] != "summed"),
            "right": count * depth * columns,
        }

    def _extent(self, operand: Operand, axes: Sequence[int]) -> int:
        sizes = self.shape(operand.value)
        return math.prod(sizes[axis] for axis in axes)

    def _is_cut_out(self, atom: Atom) -> bool:
        """A dot needs its own copy of a piece, unless that is made once, before a loop."""
        is_piece = self.graph.producer(self.graph.viewed(atom), *CUTS) is not None
        return is_piece and self.graph.reuse_of([atom]) == 1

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
