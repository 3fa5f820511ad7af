"""How much more memory the rewrites may use than the program as written."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from jaxfuse._base.compat import Atom, Dim, aval, name_of
from jaxfuse._base.platforms import CPU, Platform
from jaxfuse._base.reports import display
from jaxfuse._choose.memory.lifetimes import Lifetimes, Span
from jaxfuse._choose.memory.worst_case import (
    WorstCase,
    bytes_in_branches,
    bytes_stored,
    bytes_touched,
    unpacked_bytes,
)
from jaxfuse._choose.offer import Offer
from jaxfuse._choose.sizes import Sizes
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
    """The memory that rewrites may add. `assumes_the_worst` charges each the most it could need."""

    def __init__(
        self, size: Sizes, platform: Platform, share: float, assumes_the_worst: bool
    ) -> None:
        self._size, self._fresh_byte, self.share = size, platform.prices.fresh_bytes, share
        self._lifetimes, self._worst = Lifetimes(), WorstCase() if assumes_the_worst else None
        self._ledger: Ledger = {}
        self._spent: Bytes = defaultdict(float)
        # Bytes that may or may not be held at the peak.
        self._unplaced = self._in_a_branch = 0
        # Whether a wrong guess at what XLA does could take the result past the bound.
        self.is_in_doubt = False

    def open(self, program: Graph) -> None:
        self.peak = _peak(program, self._size)
        # What the program as written holds beyond our guess, and the rewritten one does not.
        self.freed = unpacked_bytes(program) if self._worst else 0
        allowed = max(FREE_BYTES, FREE_SHARE * total(self.peak, self._size))
        self.limit = self.freed + self.share * allowed

    def close(self, graphs: Iterable[Graph]) -> None:
        """Settle the account, given every graph of a program that has changed."""
        likely = (1 if self._worst else LIKELY_ERROR) * total(self._spent, self._size)
        touched = sum(bytes_touched(graph, self._size) for graph in graphs)
        self.is_in_doubt = max(touched, likely + self._unplaced) + self._in_a_branch > self.limit

    def reserve(self, offer: Offer, saving: float | None) -> str | None:
        """Take what an offer needs, or say why not. A `saving` must pay for fresh memory."""
        if offer.match.is_reserved:
            return None
        if offer.match.is_counted_by_the_compiler:
            stored = list(bytes_stored(offer.added))
            if (excess := max(stored, default=0) - self.limit) > 0:
                return f"it needs more memory, and is {display.size(excess)} over the budget"
            self._unplaced += sum(stored)
            return None
        hidden = bytes_in_branches(offer.added)
        # A value is made from another, so two are held at once, and all of them may be.
        if (excess := sum(hidden if self._worst else hidden[-2:]) - self.limit) > 0:
            return f"it needs more memory, and is {display.size(excess)} over the budget"
        guessed = self._lifetimes.spans(offer)
        charged = self._worst.spans(offer, guessed) if self._worst else guessed
        changed = self._entered(charged)
        spent = self._spent_with(changed)
        if (excess := total(spent, self._size) - self.limit) > 0:
            needs = "could need" if self._worst else "needs"
            return f"it {needs} more memory, and is {display.size(excess)} over the budget"
        likely = self._spent_with(self._entered(guessed)) if self._worst else spent
        mapping = self._fresh_byte * (self._fresh(likely) - self._fresh(self._spent))
        if saving is not None and mapping > max(0, saving * offer.graph.runs):
            return "its temporary memory would cost more time than it saves"
        self._spent, self._in_a_branch = spent, max(self._in_a_branch, sum(hidden))
        self._ledger |= changed
        if self._worst:
            self._worst.note(offer.graph, charged)
        return None

    def needed_for(self, offer: Offer) -> float:
        """The bytes that it adds, if all are held at once."""
        added = (span for span in self._lifetimes.spans(offer) if span.bytes > 0)
        return sum(self._size.entries(span.graph, span.like) * span.bytes for span in added)

    def has_room_for(self, amount: float) -> bool:
        """Whether that many more bytes are within the budget, and cost no time."""
        fits = amount + total(self._spent, self._size) <= self.limit
        return fits and not self._fresh_byte * self._fresh(self._spent, amount)

    def _fresh(self, spent: Bytes, more: float = 0) -> float:
        """The bytes that the system would map afresh at every call."""
        held = total(self.peak, self._size) + total(spent, self._size) + more
        return held * (held > CPU.fresh_bytes)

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


def _peak(graph: Graph, sizes: Sizes) -> Bytes:
    """A low guess: only the results of dots, loops and calls, since the rest may be fused away."""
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
            if total(held, sizes) > total(peak, sizes):
                peak = dict(held)
        for symbols, size in freed.pop(index, ()):
            held[symbols] -= size
    return peak
