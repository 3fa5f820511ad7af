"""The "small" and "lanes" rules for a loop, which is priced with everything in it.

XLA:CPU compiles a loop as one kernel, unless something in it calls a library. So writing out a
small matrix gains little until the last such call is gone.
"""

from collections.abc import Iterator, Sequence, Set

from jaxfuse._base import compat
from jaxfuse._base.compat import name_of, xla_cpu
from jaxfuse._base.platforms import CPU, Work
from jaxfuse._choose.planner import Planner
from jaxfuse._graph.bodies import bodies_of
from jaxfuse._graph.following import Nest, can_be_opened
from jaxfuse._graph.graph import Graph
from jaxfuse._graph.load import is_unpacking
from jaxfuse._graph.loop import Loop
from jaxfuse._graph.match import Match, Replacements, Stated
from jaxfuse._graph.predicates import with_one_predicate
from jaxfuse._graph.primitives import FACTORISATIONS
from jaxfuse._rules.cpu.small import in_graphs, prices
from jaxfuse._rules.cpu.small.laying import laid_out
from jaxfuse._rules.cpu.small.regions import Region, regions_of

OPERATIONS = in_graphs.OPERATIONS


def match(loop: Loop, planner: Planner) -> Iterator[Match]:
    eqn, graph = loop.eqn, loop.outer
    if loop.body.like in planner.laid_out or not can_be_opened(graph, eqn):
        return
    if planner.once(_has_packed_weights, graph.program):
        return
    nest = Nest(graph, [eqn], planner.options, with_one_predicate)
    regions = [x for x in regions_of(nest) if planner.uses(in_graphs.rule_for(x))]
    seconds = {region: prices.of_region(nest, region) for region in regions}
    is_joined = xla_cpu.MAKES_LARGE_LOOPS_ONE_KERNEL and planner.uses("kernel")
    share = prices.SHARE_IN_A_KERNEL if is_joined else 1
    added = {region: share * prices.of_added_launches(nest, region) for region in regions}
    needed = _needed_for_one_kernel(nest, regions)
    launches = prices.of_launches(nest, nest.home)

    def time_with(chosen: Set[Region]) -> float:
        is_one_kernel = needed is not None and needed <= chosen
        starting = 0 if is_one_kernel else launches + sum(map(added.__getitem__, chosen))
        return starting + sum(own[region in chosen] for region, own in seconds.items())

    gaining = {x for x, (before, after) in seconds.items() if _gains(before, after + added[x])}
    best = min(filter(None, [gaining, gaining | (needed or set())]), key=time_with, default=None)
    if best is None:
        return
    # A solver's loops take far more steps than a `while_loop` is taken to have.
    is_a_solver = any(name_of(x) in FACTORISATIONS for region in best for x in region.steps)
    if not (is_a_solver or in_graphs.is_worth_it(graph, time_with(set()) - time_with(best))):
        return
    others = nest.home.keys() - {x for region in regions for x in region.steps}
    rest = prices.of_the_rest(nest, others, planner.estimators[0])

    def replacements() -> Replacements:
        found = laid_out(nest, best, nest.eqns)
        new = (x for x in graph.added_for(found.values()) if x.primitive is eqn.primitive)
        planner.laid_out.update(bodies_of(x)[-1].jaxpr for x in new)
        return found

    yield Match(
        replacements,
        [eqn],
        rules=["small" if "small" in map(in_graphs.rule_for, best) else "lanes"],
        # Each region that gains by itself has had to reach the margin already.
        is_same_work=is_a_solver and best == gaining,
        is_counted_by_the_compiler=True,
        stated=Stated(Work(seconds=rest + time_with(set())), Work(seconds=rest + time_with(best))),
    )


def _needed_for_one_kernel(nest: Nest, regions: Sequence[Region]) -> set[Region] | None:
    """None if no choice of regions would do."""
    calls = {x for x in nest.home if x not in nest.bodies and prices.calls_a_library(x)}
    inline = {
        eqn: region
        for region in regions
        for eqn, step in region.steps.items()
        if step.writing and step.writing.is_inline
    }
    if not (xla_cpu.MAKES_LARGE_LOOPS_ONE_KERNEL and calls <= inline.keys()):
        return None
    return {region for x, region in inline.items() if calls and prices.may_call_a_library(x)}


def _has_packed_weights(program: Graph) -> bool:
    """Those have been stored for the dots that read them."""
    return compat.contains(program.like, is_unpacking)


def _gains(before: float, after: float) -> bool:
    return before > CPU.margin * after
