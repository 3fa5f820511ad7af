"""How often XLA:CPU would compute each value, which it does afresh wherever it fuses a reader."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence

from jax.extend.core import JaxprEqn, Var
from jaxfuse._base.compat import Atom, name_of
from jaxfuse._graph.builder import entries
from jaxfuse._graph.primitives import ELEMENTWISE, JOINS, LIGHT, REDUCTIONS

FUSED = LIGHT - REDUCTIONS | {"copy"}
# More are counted as one, so that the time of this stays linear.
MOST_WAYS = 16


def worth_storing(
    eqns: Sequence[JaxprEqn], results: Iterable[Atom], pays: Callable[[JaxprEqn, float], bool]
) -> dict[Var, float]:
    """The values to store, each with the times that it would be computed otherwise.

    `pays` is asked about an equation and those times, from the last equation to the first.
    """
    # For each value, how often each way to reach it reads an entry. One kernel shares equal ways.
    ways: dict[Var, dict[Hashable, float]] = defaultdict(dict)
    for x in results:
        if isinstance(x, Var):
            ways[x][x] = 1
    found: dict[Var, float] = {}
    for eqn in reversed(eqns):
        name = name_of(eqn)
        for result in eqn.outvars:
            own = ways.pop(result, {})
            times = sum(own.values())
            if name in FUSED and pays(eqn, times):
                found[result] = times
            if result in found or name not in FUSED:
                own = {eqn: 1.0}
            elif len(own) > MOST_WAYS:
                own = {result: times}
            for place, x in enumerate(eqn.invars):
                if not isinstance(x, Var):
                    continue
                is_spread = name in FUSED - JOINS - {"pad"}
                share = entries(result) / max(1, entries(x)) if is_spread else 1
                is_in_place = name in ELEMENTWISE and share == 1
                for way, count in own.items():
                    ways[x][way if is_in_place else hash((way, result, place))] = count * share
    return found
