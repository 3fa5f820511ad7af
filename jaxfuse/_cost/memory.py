"""How much more memory the rewrites may use than the program as written."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from jaxfuse._base.compat import Atom, Dim, aval, name_of
from jaxfuse._cost.lifetimes import Span
from jaxfuse._cost.work import MAPPED_BYTES, Meter
from jaxfuse._graph.graph import Graph
from jaxfuse._graph.primitives import LIGHT

# Below the 64 MiB or 25% that we promise, to cover the error in our guess at the peak.
FREE_BYTES = 56 * 2**20
FREE_SHARE = 0.2
# XLA may need this many times the bytes that we count.
LIKELY_ERROR = 4 / 3

# Bytes as a sum of terms: for each product of symbolic sizes, its factor.
Symbols = tuple[Dim, ...]
Bytes = dict[Symbols, float]
# For each graph, the bytes that have been added at each level.
Ledger = dict[tuple[Graph, Symbols, bool], np.ndarray]


class MemoryBudget:
    def __init__(self, meter: Meter, share: float, freed: float) -> None:
        self.size, self._maps = meter.size, "mapped_byte" in meter.machine.seconds
        self.peak = _peak(meter)
        # What the program as written holds beyond our guess, and the rewritten one does not.
        self.freed = freed
        self.limit = freed + share * max(FREE_BYTES, FREE_SHARE * total(self.peak, self.size))
        self._ledger: Ledger = {}
        self._spent: Bytes = defaultdict(float)

    def excess(self, spans: Sequence[Span]) -> float:
        """How far over the budget these would take the program, or 0."""
        return max(0, total(self._spent_with(self._entered(spans)), self.size) - self.limit)

    def size_of(self, spans: Sequence[Span]) -> float:
        """The bytes that these add, if all are held at once."""
        sizes = ((_entries(span.graph, span.like), span.bytes) for span in spans if span.bytes > 0)
        return sum(total({symbols: count * width}, self.size) for (symbols, count), width in sizes)

    def has_room_for(self, amount: float) -> bool:
        """Whether that many more bytes are within the budget, and cost no time."""
        amount += total(self._spent, self.size)
        is_mapped = self._maps and amount + total(self.peak, self.size) > MAPPED_BYTES
        return amount <= self.limit and not is_mapped

    def is_in_doubt(self, at_stake: float, has_charged_the_worst: bool) -> bool:
        """Whether the budget could be passed, if that many bytes were stored after all."""
        error = 1 if has_charged_the_worst else LIKELY_ERROR
        return max(at_stake, error * total(self._spent, self.size)) > self.limit

    def newly_mapped(self, spans: Sequence[Span]) -> float:
        """How many more bytes the system would have to map afresh at every call."""
        states = self._spent, self._spent_with(self._entered(spans))
        before, after = (total(self.peak, self.size) + total(each, self.size) for each in states)
        return after * (after > MAPPED_BYTES) - before * (before > MAPPED_BYTES)

    def spend(self, spans: Sequence[Span]) -> None:
        changed = self._entered(spans)
        self._spent = self._spent_with(changed)
        self._ledger |= changed

    @property
    def spent(self) -> Bytes:
        return {symbols: float(factor) for symbols, factor in self._spent.items() if factor > 0}

    def _entered(self, spans: Iterable[Span]) -> Ledger:
        """Copies of the rows of the ledger that `spans` change."""
        changed: Ledger = {}
        for span in spans:
            symbols, entries = _entries(span.graph, span.like)
            key = span.graph, symbols, span.is_hoisted
            row = changed[key] if key in changed else self._ledger.get(key, np.zeros(1)).copy()
            if len(row) <= span.last:
                row = np.concatenate([row, np.zeros(span.last + 1)])
            row[span.first : span.last + 1] += entries * span.bytes
            changed[key] = row
        return changed

    def _spent_with(self, changed: Ledger) -> Bytes:
        """A body may run while its caller is at any level, so their peaks add up."""
        spent = defaultdict(float, self._spent)
        for key, row in changed.items():
            before = self._ledger[key].max(initial=0) if key in self._ledger else 0
            spent[key[1]] += row.max(initial=0) - before
        return spent


def total(amount: Bytes, size: Callable[[Dim], Any]) -> Any:
    return sum(factor * math.prod(map(size, symbols)) for symbols, factor in amount.items())


def _entries(graph: Graph, value: Atom) -> tuple[Symbols, float]:
    """The entries on one device: the symbolic sizes, and the product of the others."""
    shape = getattr(aval(value), "shape", ())
    entries: float = math.prod(int(dim) for dim in shape if isinstance(dim, int | np.integer))
    if any(graph.spec(value) or ()):
        entries /= math.prod(graph.shards(value, axis) for axis in range(len(shape)))
    symbolic = (dim for dim in shape if not isinstance(dim, int | np.integer))
    return tuple(sorted(symbolic, key=str)), entries


def _peak(meter: Meter) -> Bytes:
    """A low guess: only the results of dots, loops and calls, since the rest may be fused away."""
    graph = meter.graph
    freed: dict[int, list[tuple[Symbols, float]]] = defaultdict(list)
    held: Bytes = defaultdict(float)
    peak: Bytes = {}
    for index, eqn in enumerate(graph.eqns):
        if name_of(eqn) not in LIGHT:
            for var in eqn.outvars:
                users = graph.users.get(var, ())
                if users and None not in users and hasattr(aval(var), "dtype"):
                    symbols, entries = _entries(graph, var)
                    held[symbols] += (size := entries * aval(var).dtype.itemsize)
                    freed[max(graph.position[u] for u in users if u)].append((symbols, size))
            if total(held, meter.size) > total(peak, meter.size):
                peak = dict(held)
        for symbols, size in freed.pop(index, ()):
            held[symbols] -= size
    return peak
