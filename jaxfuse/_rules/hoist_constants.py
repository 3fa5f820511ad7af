"""The "hoist" rule, first part: joins and dots of loop constants are done before the loop."""

from collections.abc import Sequence

from jax.extend.core import JaxprEqn
from jaxfuse._cost.planner import Planner
from jaxfuse._cost.proposal import Proposal
from jaxfuse._graph.loop import Loop
from jaxfuse._graph.primitives import CONTRACTIONS, CUTS, JOINS


def apply(loop: Loop, planner: Planner) -> None:
    invariant = loop.invariants()
    # Elementwise work stays: inside the loop it is fused, and may read a narrower type.
    costly = loop.body.of_kind(JOINS | CUTS | CONTRACTIONS | {"transpose"})
    members = [eqn for eqn in costly if eqn.outvars[0] in invariant]
    if not members:
        return

    def propose(members: Sequence[JaxprEqn]) -> Proposal:
        results = [var for eqn in members for var in eqn.outvars]
        replacements = dict(zip(results, loop.before_loop(results)))
        others = set(loop.body.ancestors(results)).difference(members)
        inputs = sorted(others, key=loop.body.position.__getitem__)
        return Proposal(replacements, inputs, loop, riskless=True)

    if offer := planner.choose(loop.outer, "hoist", [members], propose, loop.body):
        for inner, value in offer.proposal.replacements.items():
            loop.feed(inner, value, sliced=False)
