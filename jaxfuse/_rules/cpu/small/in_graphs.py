"""The "small" and "lanes" rules, for the operations of one function or body.

XLA:CPU runs its vector instructions along the last axis, so a batch of 3-vectors fills three lanes.
And it calls LAPACK once for each matrix of a batch, however small.
"""

import functools

from jax.extend.core import JaxprEqn
from jaxfuse._base.compat import name_of
from jaxfuse._base.platforms import CPU, Work
from jaxfuse._choose.planner import Planner
from jaxfuse._graph.following import Nest, is_on_one_device, values_of
from jaxfuse._graph.graph import Graph
from jaxfuse._graph.match import Match, Stated
from jaxfuse._graph.primitives import FACTORISATIONS, JOINS, REDUCTIONS
from jaxfuse._rules.cpu.small import prices
from jaxfuse._rules.cpu.small.laying import laid_out
from jaxfuse._rules.cpu.small.regions import Region, regions_of

OPERATIONS = FACTORISATIONS | JOINS | REDUCTIONS | {"dot_general"}


def match(graph: Graph, eqn: JaxprEqn, planner: Planner) -> Match | None:
    nest, by_first = planner.once(_regions, graph)
    if (region := by_first.get(eqn)) is None:
        return None
    before, after = prices.of_region(nest, region)
    after += prices.of_added_launches(nest, region)
    if not is_worth_it(graph, before - after):
        return None
    eqns = sorted(region.steps, key=graph.position.__getitem__)
    return Match(
        functools.partial(laid_out, nest, [region], eqns),
        [eqn],
        [x for x in eqns if x is not eqn],
        rules=[rule_for(region)],
        is_counted_by_the_compiler=True,
        stated=Stated(Work(seconds=before), Work(seconds=after)),
    )


def is_worth_it(graph: Graph, saving: float) -> bool:
    """A smaller saving is lost in the time that any call takes."""
    return graph.runs * saving >= CPU.prices.waits


def rule_for(region: Region) -> str:
    has_matrices = any(name_of(eqn) in FACTORISATIONS for eqn in region.steps)
    return "small" if has_matrices or not region.values else "lanes"


def _regions(graph: Graph) -> tuple[Nest, dict[JaxprEqn, Region]]:
    """Each under the first of its operations that this rule is asked about."""
    graph.settle()
    eqns = graph.eqns if graph.mesh is None else ()
    nest = Nest(graph, [eqn for eqn in eqns if is_on_one_device(values_of(eqn))])
    found = {}
    for region in regions_of(nest):
        asked = (eqn for eqn in region.steps if name_of(eqn) in OPERATIONS)
        found[min(asked, key=graph.position.__getitem__, default=None)] = region
    return nest, found
