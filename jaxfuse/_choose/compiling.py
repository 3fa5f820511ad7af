"""The budget for compiling: the rewrites may add about as much as the program takes as written.

A first pass spends it in order. If that runs out, a second pass puts a price on compiling, so that
the budget goes to the rewrites, and to the forms of them, that save most for their cost.
"""

import bisect
import functools
import math
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from jax.extend.core import JaxprEqn, jaxprs_in_params
from jaxfuse._base import compat
from jaxfuse._base.compat import Jaxpr, aval, name_of
from jaxfuse._base.platforms import Platform
from jaxfuse._choose.offer import Offer
from jaxfuse._graph.builder import shape
from jaxfuse._graph.load import is_restacking, is_unpacking
from jaxfuse._graph.primitives import CUTS, JOINS

# Below the second and the 100% that we promise, to cover our own time and the estimate's error.
FREE_SECONDS, FREE_SHARE = 0.7, 0.9
# The operations that JAX or XLA expands these into.
EXPANDED = {"scan": 20, "while": 10, "cond": 10, "random_bits": 140, "stored": 10}
# Each piece of a cut is read at another place, so no two share a kernel.
OPERATIONS_IN_A_KERNEL = 5


class Size(NamedTuple):
    """Counts of operations: those compiled each time, and those compiled once for all repeats."""

    repeated: float
    once: float


class Option(NamedTuple):
    # Seconds of one call.
    saving: float
    size: Size


class CompileBudget:
    """The operations that rewrites may add. With no `source`, there is no limit."""

    def __init__(self, platform: Platform, source: Jaxpr | None = None) -> None:
        self._platform, self._source = platform, source
        # The seconds of a call that a second of compiling must save. None in the first pass.
        self._price: float | None = None
        # What has gone to options that were not worth that price.
        self._spent = 0.0
        self._asked: Counter[tuple[Option, ...]] = Counter()
        self._turned_down: set[tuple[JaxprEqn, ...]] = set()

    def affordable(self, offers: Mapping[Offer, Option]) -> dict[Offer, float]:
        """The rival offers that fit the budget, best first, with what each would spend."""
        options, members = tuple(offers.values()), tuple(next(iter(offers)).members)
        if self._price is None:
            # What was turned down is asked for again by a later rule, but needs only one rewrite.
            self._asked[options] += members not in self._turned_down
            most = self._most_repeats(members)
            costs = {x: self._cost(x, most) for x in options}
            worth = {x: x.saving for x in options}
        else:
            granted = self._granted(options, self._price)
            costs = {x: max(0, self._cost(x, self._asked[options]) - granted) for x in options}
            worth = {
                x: x.saving - self._price * self._cost(x, self._asked[options]) for x in options
            }
        ranked = sorted(offers.items(), key=lambda pair: -worth[pair[1]])
        found = {offer: costs[x] for offer, x in ranked if self._fits(self._spent + costs[x])}
        if len(found) < len(offers):
            self._turned_down.add(members)
        return found

    def spend(self, seconds: float) -> None:
        self._spent += seconds

    def asks_for_a_second_pass(self, rewritten: Jaxpr) -> bool:
        """After the first pass. If so, it is now ready for that."""
        if not self._turned_down and (
            self._fits(self._total(0)) or self._fits(self._seconds(rewritten) - self._as_written)
        ):
            return False
        prices = [2 ** (step / 4) for step in range(-160, 80)]
        place = bisect.bisect(prices, False, key=lambda price: self._fits(self._total(price)))
        self._price = prices[min(place, len(prices) - 1)]
        self._spent = self._total(self._price)
        return self._spent > 0 or rewritten is not self._source

    def _fits(self, seconds: float) -> bool:
        return seconds <= FREE_SECONDS or seconds <= FREE_SECONDS + FREE_SHARE * self._as_written

    def _most_repeats(self, members: Sequence[JaxprEqn]) -> float:
        """How often a rewrite could recur at most. A split costs nothing if a join undoes it."""
        if len(members) == 1 and (alike := self._kinds[_kind_of(members[0])]):
            return alike
        total = self._operations.total()
        return math.inf if self._operations.keys() & JOINS else total / len(members)

    @functools.cached_property
    def _kinds(self) -> Counter[Hashable]:
        """A body counts once for each place that calls it."""

        @functools.cache
        def count(jaxpr: Jaxpr) -> Counter[Hashable]:
            found = Counter(map(_kind_of, jaxpr.eqns))
            for body in (body for eqn in jaxpr.eqns for body in jaxprs_in_params(eqn.params)):
                found.update(count(body))
            return found

        return Counter() if self._source is None else count(compat.opened(self._source))

    @functools.cached_property
    def _operations(self) -> Counter[str]:
        return Counter(map(name_of, () if self._source is None else compat.all_eqns(self._source)))

    @functools.cached_property
    def _as_written(self) -> float:
        """Packed weights lift the limit, since they are only fast with all their rewrites."""
        is_free = self._source is None or compat.contains(
            self._source, lambda eqn: is_unpacking(eqn) or is_restacking(eqn)
        )
        return math.inf if is_free else self._seconds(self._source)

    def _total(self, price: float) -> float:
        return sum(count * self._granted(options, price) for options, count in self._asked.items())

    def _granted(self, options: tuple[Option, ...], price: float) -> float:
        """The cost of the option that is best at this price, or 0 if none is worth it."""
        costs = [self._cost(option, self._asked[options]) for option in options]
        gains = [(x.saving - price * cost, cost) for x, cost in zip(options, costs)]
        _, cost = max([(0, 0), *gains])
        return cost

    def _cost(self, option: Option, repeats: float) -> float:
        repeated, once = option.size
        anew = once * self._platform.compiling_anew / max(1, repeats)
        return max(0, repeated * self._platform.compiling + anew)

    def _seconds(self, jaxpr: Jaxpr) -> float:
        repeated, once = size_of(compat.opened(jaxpr).eqns)
        return repeated * self._platform.compiling + once * self._platform.compiling_anew


def _kind_of(eqn: JaxprEqn) -> Hashable:
    return name_of(eqn), *map(shape, eqn.invars)


def added_size(offer: Offer) -> Size:
    if offer.match.stated and (count := offer.match.stated.operations) is not None:
        # About half of a form's operations have types of their own.
        return Size(count, count / 2)
    added, removed = size_of(offer.added), size_of(offer.removed)
    return Size(added.repeated - removed.repeated, added.once - removed.once)


def size_of(eqns: Iterable[JaxprEqn]) -> Size:
    """XLA compiles equal kernels once, so an operation counts in full only for new types."""
    kinds: dict[Hashable, float] = {}

    def count(eqns: Iterable[JaxprEqn]) -> float:
        total = 0.0
        for eqn in eqns:
            name = name_of(eqn)
            own = len(eqn.outvars) if name in CUTS else EXPANDED.get(name, 1)
            kind = name, eqn.params.get("start_indices"), *map(aval, (*eqn.invars, *eqn.outvars))
            kinds[kind] = own * (OPERATIONS_IN_A_KERNEL if name in CUTS else 1)
            inside = sum(map(in_body, jaxprs_in_params(eqn.params)))
            total += own + inside * (eqn.params["unroll"] or 1 if name == "scan" else 1)
        return total

    in_body = functools.cache(lambda body: count(body.eqns))
    return Size(count(eqns), sum(kinds.values()))
