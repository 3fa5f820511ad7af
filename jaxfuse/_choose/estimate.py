"""The time of what a rewrite removes and adds, by the prices in its platform's record."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jax.extend.core import JaxprEqn, Var
from jaxfuse._base import compat
from jaxfuse._base.compat import Atom, Jaxpr, aval, name_of, xla_cpu
from jaxfuse._base.options import Options
from jaxfuse._base.platforms import CPU, Platform
from jaxfuse._choose.offer import Offer
from jaxfuse._choose.sizes import Sizes
from jaxfuse._graph.bodies import bodies_of
from jaxfuse._graph.builder import shape
from jaxfuse._graph.contraction import Contraction, Operand
from jaxfuse._graph.graph import Fact, Graph
from jaxfuse._graph.load import Loader
from jaxfuse._graph.loop import steps_of
from jaxfuse._graph.primitives import CONTRACTIONS, CUTS, ELEMENTWISE, JOINS, LIGHT, REDUCTIONS

FREE = ("reshape", "squeeze", "broadcast_in_dim", "optimization_barrier")
# To write a slice in one of these types, XLA:CPU converts the whole array.
NO_UPDATE_IN_PLACE = ("float8", "float4", *["bfloat16"] * xla_cpu.WIDENS_BFLOAT16_STACKS)


class Estimate(NamedTuple):
    seconds_before: float
    seconds_after: float
    copied_bytes: int
    margin: float
    # The seconds that are lost when ordinary data trips its guard.
    wasted: float = 0.0

    @property
    def speedup(self) -> float:
        if not self.seconds_after:
            return math.inf if self.seconds_before else 1.0
        return self.seconds_before / self.seconds_after

    @property
    def saving(self) -> float:
        return self.seconds_before - self.seconds_after


@dataclass(frozen=True)
class Estimator:
    platform: Platform
    size: Sizes

    @property
    def is_cpu(self) -> bool:
        return self.platform is CPU

    def estimate(self, offer: Offer) -> Estimate:
        match, guard, priced = offer.match, offer.match.guard, self.platform.seconds
        margin = 1 if match.is_same_work else self.platform.margin
        if match.stated:
            before, after = map(priced, match.stated[:2])
            found = Estimate(before, after + (priced(guard.work) if guard else 0), 0, margin)
        else:
            found = self._from_equations(offer, margin)
        if guard is None or guard.is_rare:
            return found
        return found._replace(wasted=found.seconds_after if guard.is_after else priced(guard.work))

    def _from_equations(self, offer: Offer, margin: float) -> Estimate:
        graph, steps = offer.graph, self.size(offer.steps)
        before = steps * sum(self.seconds(offer.home, eqn) for eqn in offer.removed)
        # Work on a loop's constants is done once for all steps, and on packed weights never.
        after = sum(self.seconds(graph, eqn) / graph.reuse_of(eqn.invars) for eqn in offer.added)
        written, read = _stored(offer)
        after += self._copy(graph, read) + self._slices_written(graph, written, steps)
        moves = [eqn for eqn in offer.added if name_of(eqn) in (*JOINS, "transpose")]
        copies = (eqn.outvars[0] for eqn in moves if not graph.is_packed(eqn.invars))
        copied = self.size.bytes(graph, [*copies, *written, *read])
        largest = max(moves, key=lambda eqn: self.size.bytes(graph, eqn.outvars), default=None)
        # On a CPU, a wider weight may get a slower kernel, however rarely it is joined.
        is_free = not largest or (graph.reuse_of(largest.invars) > 1 and not self.is_cpu)
        margin = 1 if is_free and offer.rule in ("shared", "sum", "stack") else margin
        is_untuned = self.is_cpu and margin > 1 and any(map(_is_untuned, offer.added))
        margin = self.platform.unsure_margin if is_untuned or offer.match.is_unsure else margin
        return Estimate(before + self.platform.seconds(offer.match.avoids), after, copied, margin)

    def seconds(self, graph: Graph, eqn: JaxprEqn, is_fused: bool = False) -> float:
        """The time of one equation. With `is_fused`, a light one is part of another's kernel."""
        name, prices = name_of(eqn), self.platform.prices
        if name in CONTRACTIONS:
            return self._contraction(graph, Contraction.of(eqn))
        if name in FREE or (name == "transpose" and _moves_nothing(eqn)):
            return 0
        if bodies := bodies_of(eqn):
            return self._call(graph, eqn, bodies[-1].jaxpr)
        # The pieces of a cut are read in place by whatever uses them, unless that is a dot.
        launch = 0 if name in CUTS or (is_fused and name in LIGHT) else prices.launches
        if name == "stack" and not self.is_cpu:
            # An accelerator would have fused the work that makes each part into that part's dot.
            launch *= 1 + sum(graph.producer(x, *ELEMENTWISE) is not None for x in eqn.invars)
        if name in JOINS or name in ("transpose", "gather"):
            return launch + self._copy(graph, eqn.outvars)
        if name == "dynamic_update_slice":
            return launch + self._copy(graph, eqn.invars[1:2])
        values = eqn.invars if name in REDUCTIONS else eqn.outvars
        return launch + prices.elementwise * sum(self.size.entries(graph, x) for x in values)

    def seconds_in(self, jaxpr: Jaxpr) -> float:
        body = Loader(Options()).load(jaxpr, [Fact()] * len(compat.opened(jaxpr).invars), None)
        return self.platform.prices.launches + sum(
            self.seconds(body, eqn, is_fused=True) for eqn in body.eqns
        )

    def _call(self, graph: Graph, eqn: JaxprEqn, body: Jaxpr) -> float:
        """The time of a loop or a call. A rule's `cond` counts as its last branch."""
        steps = self.size(steps_of(eqn)) if name_of(eqn) in ("scan", "while") else 1
        seconds = steps * self.seconds_in(body)
        if name_of(eqn) == "scan":
            consts, carried = compat.scan_counts(eqn)
            xs, ys = eqn.invars[consts + carried :], eqn.outvars[carried:]
            seconds += steps * (carried + len(xs) + len(ys)) * self.platform.prices.launches
            seconds += self._copy(graph, xs) + self._slices_written(graph, ys, steps)
        return seconds

    def _contraction(self, graph: Graph, op: Contraction) -> float:
        prices, (lhs, rhs) = self.platform.prices, op.operands
        left, right, results = (self.size.entries(graph, x) for x in (*op.eqn.invars, op.result))
        count, columns = self._extent(graph, lhs, lhs.batch), self._extent(graph, rhs, rhs.free)
        rows, depth = results // (count * columns or 1), right // (count * columns or 1)
        seconds = prices.waits * _needs_other_devices(graph, op)
        has_a_vector = op.is_dot and 1 in (rows, columns)
        most = self.platform.fused_matrix_entries
        if has_a_vector:
            is_fusable = columns == 1 or xla_cpu.FUSES_A_ROW_TIMES_A_TINY_MATRIX
            may_fuse = not self.is_cpu or (graph.runs > 1 and is_fusable)
            is_small = may_fuse and max(left, right) <= most
        else:
            # XLA:CPU makes one kernel of a whole loop of tiny arrays.
            is_small = self.is_cpu and graph.runs > 1 and left + right + results <= most // 2
        if depth == 1 or rows == columns == 1 or is_small:
            return seconds + prices.elementwise * results * depth
        seconds += self._copy(
            graph, (x.value for x in op.operands if self._is_copied(graph, op, x))
        )
        if not (self.is_cpu and graph.is_only_reduced(op.result)):
            seconds += prices.writes * results
        if not self.is_cpu:
            # A dot is often two kernels: partial sums, and their total.
            seconds += 1.5 * prices.launches + prices.reads * (left + right)
            return seconds + prices.multiplications * results * depth
        if has_a_vector:
            is_threaded = results * depth >= CPU.threaded_entries
            launch = prices.waits if is_threaded else prices.launches
            return seconds + launch + prices.reads * results * depth
        # A kernel first packs its right operand, and a convolution's windows for each panel.
        packed = right + self._windows(graph, op, rows * depth, left) * max(1, columns / CPU.panel)
        multiplications = count * rows * depth * (columns + -columns % CPU.tile)
        seconds += 2 * prices.launches + 3 * prices.reads * packed
        price = prices.writes if _is_untuned(op.eqn) else prices.multiplications
        return seconds + price * multiplications

    def _windows(self, graph: Graph, op: Contraction, entries: int, image: int) -> float:
        """The time to gather overlapping windows: at least a tile for each run of channels."""
        if op.is_dot or entries <= image:
            return 0
        channels = self._extent(graph, op.operands[1], op.operands[1].summed)
        return entries * max(1, CPU.tile / channels)

    def _is_copied(self, graph: Graph, op: Contraction, operand: Operand) -> bool:
        """A dot needs its own copy of a piece; on a CPU, also of a broadcast or of mixed axes."""
        value, source = operand.value, graph.viewed(operand.value)
        if self.is_cpu and op.is_dot and not operand.is_in_order:
            return True
        is_piece = graph.producer(source, *CUTS, "slice", "dynamic_slice") is not None
        is_spread = self.size.entries(graph, source) < self.size.entries(graph, value)
        return (is_piece or (is_spread and self.is_cpu)) and graph.reuse_of([value]) == 1

    def _copy(self, graph: Graph, values: Iterable[Atom]) -> float:
        """XLA:CPU converts a type below 32 bits on the way in, and again on the way out."""
        entries = (
            self.size.entries(graph, x) * (3 if self.is_cpu and _is_narrow(x) else 1)
            for x in values
        )
        return (self.platform.prices.reads + self.platform.prices.writes) * sum(entries)

    def _slices_written(self, graph: Graph, arrays: Sequence[Atom], steps: int) -> float:
        whole = [x for x in arrays if str(aval(x).dtype).startswith(NO_UPDATE_IN_PLACE)]
        return self._copy(graph, arrays) + self.is_cpu * steps * self._copy(graph, whole)

    def _extent(self, graph: Graph, operand: Operand, axes: Sequence[int]) -> int:
        sizes = self.size.shape(graph, operand.value)
        return math.prod(sizes[axis] for axis in axes)


def _stored(offer: Offer) -> tuple[list[Atom], list[Atom]]:
    """What a loop would newly write a slice of at every step, and what it would read one of."""
    loop, replacements = offer.loop, offer.replacements
    if loop is None:
        return [], []
    used = {x: None for eqn in offer.added for x in eqn.invars if isinstance(x, Var)}
    fed = [new for old, new in replacements.items() if len(shape(new)) > len(shape(old))]
    return [x for x in used if x in loop.histories], fed


def _is_untuned(eqn: JaxprEqn) -> bool:
    """XLA:CPU's kernels take floats, complex dots, and bytes that are summed in 32 bits."""
    if name_of(eqn) not in CONTRACTIONS:
        return False
    types = [aval(x).dtype for x in (*eqn.invars, *eqn.outvars)]
    kinds = "iub" if name_of(eqn) == "dot_general" else "iubc"
    return types[-1].kind in kinds and types != ["int8", "int8", "int32"]


def _is_narrow(value: Atom) -> bool:
    return hasattr(aval(value), "dtype") and aval(value).dtype.itemsize < 4


def _moves_nothing(transpose: JaxprEqn) -> bool:
    moved = [a for a in transpose.params["permutation"] if shape(transpose.invars[0])[a] != 1]
    return moved == sorted(moved)


def _needs_other_devices(graph: Graph, op: Contraction) -> bool:
    """A sharded sum needs a reduction or a gather, and so does a mesh axis that is lost."""
    kept = {name for names in graph.spec(op.result) or () for name in names}
    return any(
        names and (axis in operand.summed or not kept.issuperset(names))
        for operand in op.operands
        for axis, names in enumerate(graph.spec(operand.value) or ())
    )
