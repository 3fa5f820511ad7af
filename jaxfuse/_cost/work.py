"""Count the work in an equation, in a few physical units, for one device."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn
from jaxfuse._base import compat
from jaxfuse._base.buckets import Range
from jaxfuse._base.compat import Atom, Dim, Jaxpr, aval, name_of
from jaxfuse._base.options import Options
from jaxfuse._cost.machines import Machine
from jaxfuse._cost.widening import widened_weight
from jaxfuse._graph.bodies import bodies_of
from jaxfuse._graph.builder import shape
from jaxfuse._graph.contraction import Contraction, Operand
from jaxfuse._graph.graph import Fact, Graph
from jaxfuse._graph.load import Loader
from jaxfuse._graph.loop import steps_of
from jaxfuse._graph.primitives import CONTRACTIONS, CUTS, ELEMENTWISE, JOINS, LIGHT, REPEATABLE
from jaxfuse._graph.weights import is_turned_before_the_loop

Work = dict[str, float]
# A kernel computes this many rows and columns at once, whether or not they exist.
TILE = 8
# With this many output channels, a kernel's gradient spends its time on multiplying.
WIDE_KERNEL = 32
# XLA:CPU walks down the columns of a right operand where it lies, if it serves this few rows and is
# not transposed. Any other it repacks. The walk is slow unless the operand is narrow.
IN_PLACE_ROWS, NARROW = 60, 64
# From this size, XLA:CPU shares a product of a matrix and a vector between threads.
THREADED_ELEMENTS = 2**17
LAST_CACHE_BYTES = 16 * 2**20
# From 32 MiB, glibc maps a block afresh each time. We allow for the error in our guess at its size.
MAPPED_BYTES = 30 * 2**20
# In a loop, a vector times a matrix of up to this size needs no launch to speak of.
TINY_LEFT, TINY_RIGHT = (4096, 256) if compat.VERSION >= (0, 11) else (64, 0)
# On an accelerator, a vector times a matrix of up to this size is fused with its neighbours.
FUSED_ON_ACCELERATORS = 256
# With more channels than this in a group, a convolution is worth XLA's general kernel.
DEPTHWISE_CHANNELS = 4
# To write a slice in one of these types, XLA:CPU widens the whole array and narrows it again.
NO_UPDATE_IN_PLACE = ("float8", "float4", *["bfloat16"] * (compat.VERSION < (0, 11)))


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
    # The whole program, of which `graph` may be a body.
    program: Graph
    # Repeated layers ask the same questions.
    _seconds: dict[Hashable, float] = field(default_factory=dict)
    _footprints: dict[Hashable, int] = field(default_factory=dict)

    def within(self, graph: Graph) -> "Meter":
        return Meter(graph, self.size, self.machine, self.program, self._seconds, self._footprints)

    def forget(self, graph: Graph) -> None:
        """For a graph that has taken in the dots of a loop."""
        self._footprints.pop(("widened", graph), None)

    def seconds(self, eqn: JaxprEqn) -> float:
        if self.machine.is_cpu and is_turned_before_the_loop(self.graph, eqn):
            return 0
        values = (*eqn.invars, *eqn.outvars)
        key: Hashable = None
        if name_of(eqn) in REPEATABLE and name_of(eqn) != "stack" and self.graph.mesh is None:
            is_dot = name_of(eqn) in CONTRACTIONS
            origins: list[Hashable] = [
                (self._is_cut_out(x), self.is_cached(x)) for x in eqn.invars if is_dot
            ]
            origins += (
                [self._widening(eqn), self.graph.is_nested, self.graph.runs > 1] if is_dot else []
            )
            key = eqn.primitive, *origins, *map(aval, values), *eqn.params.values()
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
        arrays = (atom for atom in atoms if hasattr(aval(atom), "dtype"))
        return sum(self.elements(atom) * aval(atom).dtype.itemsize for atom in arrays)

    def is_cached(self, atom: Atom) -> bool:
        """Whether all that is read between two uses of a value fits in the processor's cache."""
        graph = self.graph if 1 < self.graph.reuse_of([atom]) < math.inf else self.program
        if graph not in self._footprints:
            self._footprints[graph] = self.within(graph).bytes(graph.inputs)
        return self._footprints[graph] <= LAST_CACHE_BYTES

    def rows(self, dot: JaxprEqn) -> int:
        lhs = Contraction.of(dot).operands[0]
        return self._extent(lhs, lhs.free)

    def gathers_cheaply(self, gradient: JaxprEqn) -> bool:
        """Whether gathering the windows is a small part of a kernel's gradient."""
        rhs = Contraction.of(gradient).operands[1]
        # Its batch is gathered in whole vectors once it fills one.
        return self._extent(rhs, rhs.free) >= WIDE_KERNEL or self._extent(rhs, rhs.summed) >= TILE

    def is_kernel_gradient(self, eqn: JaxprEqn) -> bool:
        """Whether it is a convolution with a whole image for a window."""
        if name_of(eqn) != "conv_general_dilated":
            return False
        op = Contraction.of(eqn)
        image, window = (math.prod(map(self.size, _spatial(op, side))) for side in (0, 1))
        return window >= image

    def work(self, eqn: JaxprEqn) -> Work:
        name = name_of(eqn)
        if name in CONTRACTIONS:
            return self._contraction(Contraction.of(eqn)) | dict(self._widening(eqn))
        if name in ("reshape", "squeeze", "broadcast_in_dim", "optimization_barrier"):
            return {}
        elements = sum(map(self.elements, eqn.outvars))
        if name in JOINS:
            # An accelerator would have fused the work that makes each part into that part's dot.
            parts = eqn.invars if name == "stack" and not self.machine.is_cpu else ()
            unfused = sum(self.graph.producer(x, *ELEMENTWISE) is not None for x in parts)
            return {"kernel": 1 + unfused, "copy": elements}
        if name in CUTS:
            # The pieces are read in place by whatever uses them, unless that is a dot.
            return {"elementwise": elements}
        if name == "dynamic_update_slice":
            recast = self.recast_by_updates(eqn.outvars)
            return {"kernel": 1, "copy": self.elements(eqn.invars[1]), "recast": recast}
        if name == "transpose":
            return self._transpose(eqn.invars[0], eqn.params["permutation"])
        if name == "cond":
            # Only rules make the branches that get priced, and they expect the last to be taken.
            return self._body(eqn.params["branches"][-1], 1, is_fused=True)
        if name == "scan":
            return self._scan(eqn)
        if bodies := bodies_of(eqn):
            runs = steps_of(eqn) if name == "while" else 1
            return self._body(bodies[-1].jaxpr, runs, is_fused=True)
        return {"kernel": 1, "elementwise": elements}

    def recast_by_updates(self, arrays: Iterable[Atom]) -> int:
        """The entries that are converted when one slice is written to each array."""
        types = ((x, str(getattr(aval(x), "dtype", None))) for x in arrays)
        return sum(self.elements(x) for x, name in types if name.startswith(NO_UPDATE_IN_PLACE))

    def whole(self, jaxpr: Jaxpr) -> Work:
        return self._body(jaxpr, 1, is_fused=True, is_nested=False)

    def _scan(self, eqn: JaxprEqn) -> Work:
        """Light operations are fused into the kernels that store a carry or a slice."""
        steps, (consts, carried) = self.size(eqn.params["length"]), compat.scan_counts(eqn)
        work = self._body(eqn.params["jaxpr"], steps, is_fused=True)
        sliced = [*eqn.invars[consts + carried :], *eqn.outvars[carried:]]
        work["kernel"] += steps * (carried + len(sliced))
        work["copy"] += sum(map(self.elements, sliced))
        work["recast"] += steps * self.recast_by_updates(eqn.outvars[carried:])
        return work

    def _body(
        self, jaxpr: Jaxpr, runs: int, is_fused: bool = False, is_nested: bool = True
    ) -> Work:
        facts = [Fact()] * len(compat.opened(jaxpr).invars)
        body = Loader(Options()).load(jaxpr, facts, None)
        body.is_nested = is_nested
        total: Work = defaultdict(float, kernel=runs)
        meter = self.within(body)
        for eqn in body.eqns:
            for kind, amount in meter.work(eqn).items():
                if kind != "kernel" or not (is_fused and name_of(eqn) in LIGHT):
                    total[kind] += runs * amount
        return total

    def _widening(self, eqn: JaxprEqn) -> tuple[tuple[str, float], ...]:
        """XLA widens all the narrow weights of a graph before it runs any of its dots."""
        weight = widened_weight(self.graph, Contraction.of(eqn))
        if weight is None:
            return ()
        if (key := ("widened", self.graph)) not in self._footprints:
            ops = (
                Contraction.of(each) for each in self.graph.eqns if name_of(each) in CONTRACTIONS
            )
            weights = filter(None, (widened_weight(self.graph, op) for op in ops))
            self._footprints[key] = sum(4 * each.elements // each.readers for each in weights)
        share, footprint = weight.elements / weight.readers, self._footprints[key]
        if footprint <= LAST_CACHE_BYTES and 1 < self.graph.reuse_of([weight.stored]) < math.inf:
            # XLA may widen and turn a loop's constant once, and then it stays in the cache.
            return (("turned_stream", 0),)
        # A loop's temporary memory is mapped once for all its steps.
        is_mapped = footprint > MAPPED_BYTES and not self.graph.is_nested
        return (
            ("widen", share),
            ("uncached_widen", share * (footprint > LAST_CACHE_BYTES)),
            ("mapped_byte", 4 * share * is_mapped),
        )

    def _transpose(self, x: Atom, order: Sequence[int]) -> Work:
        sizes = self.shape(x)
        moved = [axis for axis in order if sizes[axis] != 1]
        if moved == sorted(moved):
            return {}
        # With a short last axis on either side, few cache lines are in use at once.
        is_wide = moved[-1] != max(moved) and min(sizes[moved[-1]], sizes[max(moved)]) > NARROW
        return {"kernel": 1, "wide_transpose" if is_wide else "transpose": math.prod(sizes)}

    def _contraction(self, op: Contraction) -> Work:
        lhs, rhs = op.operands
        left, right, results = map(self.elements, (lhs.value, rhs.value, op.result))
        count, columns = self._extent(lhs, lhs.batch), self._extent(rhs, rhs.free)
        rows, depth = results // (count * columns), right // (count * columns)
        work: Work = {"collective": self._collectives(op)}
        is_small = 1 in (rows, columns) and max(left, right) <= FUSED_ON_ACCELERATORS
        if depth == 1 or rows == columns == 1 or (is_small and not self.machine.is_cpu):
            # A plain product, which is fused with whatever uses it.
            return work | {"elementwise": results * depth}
        is_tiny = (rows == 1 and right <= TINY_RIGHT) or (columns == 1 and left <= TINY_LEFT)
        if is_tiny and op.is_dot and self.machine.is_cpu and self.graph.runs > 1:
            return work | {"tiny_dot": 1, "stream": results * depth}
        work |= {"dot": 1, "read": left + right, "result": results}
        work["copy"] = sum(self.elements(x) for x in op.eqn.invars if self._is_cut_out(x))
        multiplies = count * depth * (_padded(rows) if rows > TILE else rows) * _padded(columns)
        channels = self._extent(rhs, rhs.summed)
        if is_depthwise(op) or (self.graph.is_nested and is_out_of_order(op)):
            # A plain loop skips the part of a window that lies in the padding.
            sides = zip(*(map(self.size, _spatial(op, side)) for side in (0, 1)))
            work["plain_multiply"] = results * channels * math.prod(map(min, sides))
        # XLA makes a dot of a convolution whose window is one point.
        if not op.is_dot and (math.prod(op.groups) > 1 or depth > channels):
            # Windows that overlap are gathered, one run of channels at a time.
            gathered = rows * depth * math.prod(op.groups) * (rows * depth > left)
            # A kernel's gradient has a batch for channels, and a whole image for a window.
            slow = multiplies * (channels < TILE) * math.log2(max(1, columns / NARROW))
            if "plain_multiply" in work and not is_depthwise(op):
                return work
            return work | {
                "multiply": multiplies,
                "repack": right,
                "patch": gathered,
                "patch_run": gathered / channels,
                "thin_multiply": slow,
            }
        turned = (self.elements(x.value) for x in op.operands if op.is_dot and not x.is_in_order)
        work["operand_transpose"] = sum(turned) + right * (op.turns_its_right and rows >= TILE)
        is_turned = rhs.storage_order[-1] == "summed"
        if rows == 1 or columns == 1:
            return work | {
                "vector_dot": op.has_a_vector,
                "handover": results * depth >= THREADED_ELEMENTS,
                "stream": results * depth,
                "turned_stream": right * (rows == count == 1 and is_turned),
                "uncached_stream": right * (rows == 1 and not self.is_cached(rhs.value)),
            }
        if op.is_dot and _lacks_an_integer_kernel(op):
            work["plain_multiply"] = results * depth
        is_wide, is_repacked = columns > NARROW, is_turned or rows > IN_PLACE_ROWS
        return work | {
            "multiply": multiplies,
            "strided_multiply": multiplies * (is_wide and not is_repacked),
            "repack" if is_repacked else "walk": right,
            "uncached": right * (is_wide and not self.is_cached(rhs.value)),
            "turned_left": left * (lhs.storage_order[-1] != "summed"),
        }

    def _extent(self, operand: Operand, axes: Sequence[int]) -> int:
        sizes = self.shape(operand.value)
        return math.prod(sizes[axis] for axis in axes)

    def _is_cut_out(self, atom: Atom) -> bool:
        """A dot needs its own copy of a piece or a broadcast, unless that is made before a loop."""
        source = self.graph.viewed(atom)
        is_piece = self.graph.producer(source, *CUTS, "slice", "dynamic_slice") is not None
        is_spread = self.machine.is_cpu and self.elements(source) < self.elements(atom)
        return (is_piece or is_spread) and self.graph.reuse_of([atom]) == 1

    def _collectives(self, op: Contraction) -> int:
        """A sharded sum needs a reduction or a gather, and so does a mesh axis that is lost."""
        kept = {name for names in self.graph.spec(op.result) or () for name in names}
        for operand in op.operands:
            for axis, names in enumerate(self.graph.spec(operand.value) or ()):
                if names and (axis in operand.summed or not kept.issuperset(names)):
                    return 1
        return 0


def is_depthwise(op: Contraction) -> bool:
    """Whether a convolution, or a gradient of one, has groups of only a few channels."""
    if op.is_dot or op.groups == (1, 1):
        return False
    lhs, rhs = op.operands
    (ours,), (theirs,) = (
        lhs.sizes(lhs.free if op.groups[1] > 1 else lhs.summed),
        rhs.sizes(rhs.free),
    )
    counts = [size // max(op.groups) for size in (ours, theirs)]
    return all(isinstance(count, int) and count <= DEPTHWISE_CHANNELS for count in counts)


def is_pointwise(eqn: JaxprEqn) -> bool:
    """Whether it is a convolution whose window is one point, or the gradient of such a kernel."""
    if name_of(eqn) != "conv_general_dilated":
        return False
    op = Contraction.of(eqn)
    return {1} in (set(_spatial(op, 1)), set(_spatial(op, 2)))


def _spatial(op: Contraction, side: int) -> list[Dim]:
    """Of the image, the kernel or the result."""
    sizes = shape((*op.eqn.invars, op.result)[side])
    return [sizes[axis] for axis in op.eqn.params["dimension_numbers"][side][2:]]


def fast_order(rank: int) -> lax.ConvDimensionNumbers:
    """Channels last, and a kernel with its window first."""
    image = (0, rank - 1, *range(1, rank - 1))
    return lax.ConvDimensionNumbers(image, (rank - 1, rank - 2, *range(rank - 2)), image)


def is_out_of_order(op: Contraction) -> bool:
    """Whether only the order of its axes keeps a convolution from XLA's fast kernel."""
    if op.is_dot or op.groups != (1, 1):
        return False
    rank = len(shape(op.result))
    has_kernel = 3 <= rank <= 5 and aval(op.result).dtype in ("float32", "float16", "bfloat16")
    return has_kernel and op.eqn.params["dimension_numbers"] != fast_order(rank)


def _lacks_an_integer_kernel(op: Contraction) -> bool:
    *operands, result = (aval(x).dtype for x in (*op.eqn.invars, op.result))
    has_kernel = all(dtype == jnp.int8 for dtype in operands) and result == jnp.int32
    return not has_kernel and not jnp.issubdtype(result, jnp.inexact)


def _padded(columns: int) -> int:
    return -(-columns // TILE) * TILE
