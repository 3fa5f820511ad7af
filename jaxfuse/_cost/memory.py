"""How much more memory merges may use than the program as written."""

from collections import defaultdict

from jaxfuse._cost.proposal import Estimate
from jaxfuse._cost.work import Meter
from jaxfuse._graph.primitives import LIGHT

# Below the 64 MiB or 25% that we promise, to cover the error in our guess at the peak.
FREE_BYTES = 56 * 2**20
FREE_SHARE = 0.2


class MemoryBudget:
    def __init__(self, meter: Meter) -> None:
        self.left = max(FREE_BYTES, FREE_SHARE * _peak_bytes(meter))

    def allows(self, estimate: Estimate) -> bool:
        return estimate.brief_bytes + estimate.lasting_bytes <= self.left

    def spend(self, estimate: Estimate) -> None:
        self.left = max(0, self.left - estimate.lasting_bytes)


def _peak_bytes(meter: Meter) -> int:
    """A low guess: only the results of dots, loops and calls, since the rest may be fused away."""
    graph = meter.graph
    freed: dict[int, int] = defaultdict(int)
    held = peak = 0
    for index, eqn in enumerate(graph.eqns):
        for var in () if eqn.primitive.name in LIGHT else eqn.outvars:
            users = graph.users.get(var, ())
            if users and None not in users:
                size = meter.bytes([var])
                held += size
                freed[max(graph.position[user] for user in users if user)] += size
        peak = max(peak, held)
        held -= freed.pop(index, 0)
    return peak
