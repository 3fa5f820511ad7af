"""The "hoist" rule: joins and dots of loop constants are done before the loop."""

import functools
from collections.abc import Sequence

from jax.extend.core import JaxprEqn
from jaxfuse._cost.planner import Offer, Planner
from jaxfuse._cost.proposal import Proposal
from jaxfuse._graph.loop import Loop
from jaxfuse._graph.primitives import CONTRACTIONS, CUTS, JOINS
from jaxfuse._graph.weights import is_turned_before_the_loop


def apply(loop: Loop, planner: Planner) -> None:
    invariant = loop.invariants()
    # Elementwise work stays: inside the loop it is fused, and may read a narrower type.
    costly = loop.body.of_kind(JOINS | CUTS | CONTRACTIONS | {"transpose"})
    members = [eqn for eqn in costly if eqn.outvars[0] in invariant]
    members = [eqn for eqn in members if not is_turned_before_the_loop(loop.body, eqn)]
    if not members:
        return

    def propose(is_reserved: bool, members: Sequence[JaxprEqn]) -> Proposal:
        results = [var for eqn in members for var in eqn.outvars]
        replacements = dict(zip(results, loop.before_loop(results)))
        others = set(loop.body.ancestors(results)).difference(members)
        inputs = sorted(others, key=loop.body.position.__getitem__)
        return Proposal(replacements, inputs, loop, riskless=True, is_reserved=is_reserved)

    def choose(members: Sequence[JaxprEqn], is_reserved: bool) -> Offer | None:
        offering = functools.partial(propose, is_reserved)
        return planner.choose(loop.outer, "hoist", [members], offering, loop.body, f"{is_reserved}")

    offer = choose(members, False)
    # Other rewrites were priced on the promise that what they add to constants leaves the loop.
    promised = [eqn for eqn in members if any(map(loop.body.is_wanted, eqn.outvars))]
    if offer is None and promised and not planner.options.forced:
        offer = choose(promised, True)
    for inner, value in offer.proposal.replacements.items() if offer else ():
        loop.feed(inner, value, sliced=False)
