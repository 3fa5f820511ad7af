"""The "small" and "lanes" rules for a loop, which is priced with everything in it.

XLA:CPU compiles a loop as one kernel, unless something in it calls a library. So writing out a small
matrix gains little until the last such call is gone.
"""

import functools
from collections.abc import Iterator, Sequence

from jaxfuse._base.compat import xla_cpu
from jaxfuse._base.platforms import CPU, Work
from jaxfuse._choose.planner import Planner
from jaxfuse._graph.following import Nest, can_be_opened
from jaxfuse._graph.loop import Loop
from jaxfuse._graph.match import Match, Stated
from jaxfuse._graph.predicates import with_one_predicate
from jaxfuse._rules.cpu.small import in_graphs, prices
from jaxfuse._rules.cpu.small.laying import laid_out
from jaxfuse._rules.cpu.small.regions import Region, regions_of

OPERATIONS = in_graphs.OPERATIONS


def match(loop: Loop, planner: Planner) -> Iterator[Match]:
    eqn, graph = loop.eqn, loop.outer
    if not can_be_opened(graph, eqn):
        return
    nest = Nest(graph, [eqn], planner.options, with_one_predicate)
    regions = [x for x in regions_of(nest) if planner.uses(in_graphs.rule_for(x))]
    seconds = {region: prices.of_region(nest, region) for region in regions}
    calls = {x for x in nest.home if x not in nest.bodies and prices.calls_a_library(x)}
    written = {
        x
        for region in regions
        for x, step in region.steps.items()
        if step.writing and step.writing.is_inline
    }
    doubtful = set(filter(prices.may_call_a_library, written))
    may_be_one = xla_cpu.MAKES_LARGE_LOOPS_ONE_KERNEL and calls <= written

    def time_with(chosen: Sequence[Region]) -> float:
        steps = {x: step for region in chosen for x, step in region.steps.items()}
        is_one = may_be_one and (not calls or doubtful <= steps.keys())
        launches = 0 if is_one else prices.of_launches(nest, steps)
        return launches + sum(own[region in chosen] for region, own in seconds.items())

    gaining = [region for region in regions if _gains(*seconds[region])]
    plans = [gaining]
    if may_be_one and calls:
        plans.append([x for x in regions if x in gaining or not doubtful.isdisjoint(x.steps)])
    if not (best := min(filter(None, plans), key=time_with, default=None)):
        return
    rest = prices.of_the_rest(nest, nest.home.keys() - {x for own in regions for x in own.steps})
    yield Match(
        functools.partial(laid_out, nest, best, nest.eqns),
        [eqn],
        rules=[max(map(in_graphs.rule_for, best), key="small".__eq__)],
        is_counted_by_the_compiler=True,
        stated=Stated(*(Work(seconds=rest + time_with(own)) for own in ([], best))),
    )


def _gains(before: float, after: float) -> bool:
    return before > CPU.margin * after
