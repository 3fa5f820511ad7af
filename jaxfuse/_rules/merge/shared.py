"""The "shared" rule: dots or convolutions with an operand in common become one, plus a split."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from jax.extend.core import JaxprEqn
from jaxfuse._base.compat import Atom, aval
from jaxfuse._choose.planner import Planner
from jaxfuse._graph.builder import Builder, shape
from jaxfuse._graph.contraction import Contraction, Operand, contractions, swapped_order
from jaxfuse._graph.graph import Graph, Refusal
from jaxfuse._graph.match import Match, Replacements, refused
from jaxfuse._graph.primitives import ELEMENTWISE
from jaxfuse._graph.schedule import Cohort
from jaxfuse._rules.drivers.groups import GroupRule
from jaxfuse._rules.merge import joining
from jaxfuse._rules.merge.epilogue import sweep_with_epilogues

# Where XLA itself would join dots, it fuses its join into the dot. That is worth more than merging
# the epilogues of fewer than this.
LEAST_TAKEN_FROM_XLA = 4


class Key(NamedTuple):
    operand: Atom
    axes: Hashable
    settings: Hashable
    types: Hashable
    tags: Hashable
    sharding: Hashable
    layout: Hashable


DIFFERENCES = {
    "axes": "they sum or batch over different axes of it",
    "settings": "they differ in kind, precision, stride, padding or dilation",
    "types": "their other operands or their results differ in dtype",
    "tags": "they are tagged differently for the compiler",
    "sharding": "their other operands or their results are sharded differently",
    "layout": "their other operands differ in layout or window size",
}
ACCIDENTS = ("settings", "types", "tags")


class Merger(GroupRule):
    def __init__(self, name: str, graph: Graph, planner: Planner) -> None:
        super().__init__(name, graph, planner)
        # For each dot and key, the side of the operand that it shares.
        self.sides: dict[tuple[JaxprEqn, Key], int] = {}
        self.waves: dict[Key, list[Sequence[JaxprEqn]]] = defaultdict(list)
        self.merged: set[JaxprEqn] = set()

    def keys(self) -> Iterable[tuple[JaxprEqn, Hashable]]:
        for op in contractions(self.graph):
            for side in 1, 0:
                if self.graph.sole_user(op.eqn.invars[side]) is None:
                    self.sides[op.eqn, _key(self.graph, op, side)] = side
        return self.sides

    def match(self, key: Key, members: Sequence[JaxprEqn]) -> Match:
        graph, own = self.graph, {eqn: [self._own(key, eqn)] for eqn in members}

        def joined() -> Replacements:
            ordered = joining.joining_order(graph, own)
            ops = [(Contraction.of(eqn), self.sides[eqn, key]) for eqn in ordered]
            return _join(Builder(graph, members[0]), ops)

        if not self._is_joined_by_xla(key, members):
            return Match(joined, members)
        is_invariant = graph.reuse_of(x for eqn in members for x in eqn.invars) > 1
        if len(members) < LEAST_TAKEN_FROM_XLA or is_invariant:
            return refused(
                members, "XLA joins these itself, and too few operations follow to merge."
            )
        purpose = "XLA would join these too. Doing it here lets what follows be merged."
        return Match(joined, members, prepares=purpose)

    def weight(self, key: Key, eqn: JaxprEqn) -> int:
        return self.planner.entries(self._own(key, eqn))

    def price_key(self, key: Key, members: Sequence[JaxprEqn]) -> Hashable:
        """Equal in repeated layers, where each has inputs of its own for weights."""
        graph, shared, own = self.graph, key.operand, {x: self._own(key, x) for x in members}
        are_inputs = all(graph.sole_user(x) and not graph.producer(x) for x in own.values())
        is_computed = graph.viewed(shared) is shared and graph.producer(shared, *ELEMENTWISE)
        if not are_inputs or not is_computed or graph.mesh is not None:
            return None
        kinds = (
            (self.sides[eqn, key], aval(x), graph.reuse_of([x]), *eqn.params.values())
            for eqn, x in own.items()
        )
        return aval(shared), graph.reuse_of([shared]), *key[1:], *kinds

    def sweep(self, cohorts: Mapping[JaxprEqn, Sequence[Cohort]]) -> None:
        sweep_with_epilogues(self.graph, self.planner, cohorts)

    def merge(self, key: Key, ready: Sequence[JaxprEqn]) -> Sequence[JaxprEqn]:
        self.waves[key].append(ready)
        self.merged.update(merged := super().merge(key, ready))
        return merged

    def finish(self, is_first_pass: bool) -> bool:
        if is_first_pass and self.planner.record.explaining:
            self._explain_misses()
        # Only dots that shared both their operands can leave merged dots that share one.
        return len(self.merged) > 2 and len(self.sides) > len({eqn for eqn, _ in self.sides})

    def _own(self, key: Key, eqn: JaxprEqn) -> Atom:
        return eqn.invars[1 - self.sides[eqn, key]]

    def _is_joined_by_xla(self, key: Key, members: Sequence[JaxprEqn]) -> bool:
        planner, most = self.planner, self.planner.platform.joined_dot_bytes
        if not most or planner.options.forced or not Contraction.of(members[0]).is_dot:
            return False
        sizes = (4 * planner.entries(*eqn.invars, *eqn.outvars) for eqn in members)
        return max(sizes) <= most and not self.graph.is_packed(self._own(key, x) for x in members)

    def _explain_misses(self) -> None:
        kinds: dict[Atom, dict[Key, JaxprEqn]] = defaultdict(dict)
        for eqn, key in self.sides:
            kinds[key.operand].setdefault(key, eqn)
        for examples in kinds.values():
            keys, eqns = list(examples), list(dict.fromkeys(examples.values()))
            if len(eqns) > 1 and not self.merged.issuperset(eqns):
                field = next(f for f in DIFFERENCES if len({getattr(k, f) for k in keys}) > 1)
                reason = f"They share an operand, but {DIFFERENCES[field]}."
                advice = "If that is an accident, make them alike." * (field in ACCIDENTS)
                self.planner.near_miss(self.graph, "shared", eqns, reason, advice)
        for waves in self.waves.values():
            if len(waves) > 1 and any(len(w) == 1 and w[0] not in self.merged for w in waves):
                reason = "They share an operand, but one depends on a result that needs another."
                self.planner.near_miss(self.graph, "shared", [wave[0] for wave in waves], reason)


def _key(graph: Graph, op: Contraction, side: int) -> Key:
    shared, own = op.operands[side], op.operands[1 - side]
    if not op.is_dot:
        layout: Hashable = side, op.window(1 - side, "free")
    elif op.is_sharded(graph):
        layout = side, own.roles
    else:
        layout = None if op.is_symmetric else side
    return Key(
        shared.value,
        (shared.batch, tuple(sorted(shared.summed))),
        op.settings,
        joining.types(own.value, op.result),
        op.eqn.ctx,
        joining.placement(graph, own.value, op.result),
        layout,
    )


def _join(build: Builder, members: Sequence[tuple[Contraction, int]]) -> Replacements:
    graph = build.graph
    first, side = members[0]
    if first.groups[1] > 1 or (first.groups[0] > 1 and side == 0):
        raise Refusal("Joining grouped convolutions would hand filters to the wrong group.")
    shared = first.operands[side]
    parts = [_paired_like(shared, op.operands[at], op.operands[1 - at]) for op, at in members]

    def merged(own: Operand) -> tuple[Atom, Contraction]:
        lhs, rhs = (own, shared) if side else (shared, own)
        result = first.emit(build, lhs, rhs, new_axis=len(lhs.batch) + (not side) * len(lhs.free))
        return result, Contraction.of(graph.source(result))

    if all(not part.free and part.roles == parts[0].roles for part in parts):
        stacked = build.stack([part.value for part in parts], 0)
        result, op = merged(parts[0].with_new_axis(stacked, "free"))
        pieces = build.unstack(result, op.result_axis(1 - side, 0))
    else:
        index = joining.joinable_index(graph, parts, "free")
        aligned = parts if index is not None else joining.flattened(build, parts, "free")
        axis = aligned[0].free[index or 0]
        shards = graph.shards(aligned[0].value, axis)
        if index is not None:
            shards = max(shards, graph.shards(first.result, first.result_axis(1 - side, axis)))
        joined = build.join([part.value for part in aligned], axis, shards)
        result, op = merged(aligned[0].holding(joined))
        widths = [shape(part.value)[axis] for part in aligned]
        pieces = build.split(result, widths, op.result_axis(1 - side, axis), shards)

    replacements = {}
    for (op, at), part, piece in zip(members, parts, pieces):
        free = [shared.sizes(shared.free), part.sizes(part.free)][:: -1 if side else 1]
        if op.is_dot:
            piece = build.reshape(piece, (*shared.sizes(shared.batch), *free[0], *free[1]))
        if at != side:
            piece = build.transpose(piece, swapped_order(len(shared.batch), *map(len, free)))
        replacements[op.result] = piece
    return replacements


def _paired_like(pattern: Operand, shared: Operand, own: Operand) -> Operand:
    """`own`, with its summed axes listed to pair up with those of `pattern`."""
    partner = dict(zip(shared.summed, own.summed))
    return own._replace(summed=tuple(partner[axis] for axis in pattern.summed))
