"""The time that XLA:CPU may hide, by running a loop's dots side by side.

Whether it does depends on how many kernels are ready at once, and on which of them reuse each
other's memory. A rewrite of any part of the loop can change both.
"""

from collections import defaultdict

from jaxfuse._base.compat import aval
from jaxfuse._cost.lifetimes import Lifetimes
from jaxfuse._cost.work import Meter
from jaxfuse._graph.contraction import Contraction
from jaxfuse._graph.primitives import CONTRACTIONS
from jaxfuse._graph.weights import has_bfloat16_kernel

# A longer dot is shared between threads anyway.
SHORT_SECONDS = 2e-4
# XLA calls on another thread only when many kernels are ready.
LEAST_DOTS = 3
# A narrow dot that runs in float32 takes this many times its price, with its conversions.
CONVERTED_FACTOR = 3


def overlap_seconds(meter: Meter) -> float:
    """Over all steps: of the short dots that can start together, all but the longest."""
    graph, lifetimes = meter.graph, Lifetimes()
    levels: dict[int, list[float]] = defaultdict(list)
    for eqn in graph.of_kind(CONTRACTIONS) if graph.runs > 1 else ():
        if (seconds := meter.seconds(eqn)) < SHORT_SECONDS:
            levels[lifetimes.level(graph, eqn)].append(seconds * _factor(Contraction.of(eqn)))
    crowds = (each for each in levels.values() if len(each) >= LEAST_DOTS)
    return graph.runs * sum(sum(each) - max(each) for each in crowds)


def _factor(op: Contraction) -> int:
    is_narrow = aval(op.eqn.invars[0]).dtype.itemsize < 4
    return CONVERTED_FACTOR if is_narrow and not has_bfloat16_kernel(op, op.has_a_vector) else 1
