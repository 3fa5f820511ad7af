"""The "hoist" rule: joins and dots of loop constants are done before the loop."""

from collections.abc import Sequence

from jax.extend.core import JaxprEqn
from jaxfuse._choose.planner import Planner
from jaxfuse._choose.proposal import Proposal
from jaxfuse._graph.loop import Loop


def apply(loop: Loop, planner: Planner) -> None:
    def propose(members: Sequence[JaxprEqn]) -> Proposal:
        results = [var for eqn in members for var in eqn.outvars]
        replacements = dict(zip(results, loop.before_loop(results)))
        others = set(loop.body.ancestors(results)).difference(members)
        inputs = sorted(others, key=loop.body.position.__getitem__)
        return Proposal(replacements, inputs, loop, is_same_work=True)

    members = loop.work_on_constants()
    if members and (offer := planner.choose(loop.outer, "hoist", [members], propose, loop.body)):
        for inner, value in offer.proposal.replacements.items():
            loop.feed(inner, value, sliced=False)
