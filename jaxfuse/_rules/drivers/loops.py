"""The driver for loops.

Its rule has `match(loop, planner)`, which yields any number of matches for a `scan` or a `while`.
Each is decided before the next is asked for. A match replaces the whole loop, if that is its
member; or some of the body's operations; or moves those out, with `leaves_the_loop`.
"""

from collections.abc import Iterator
from types import ModuleType

from jax.extend.core import JaxprEqn
from jaxfuse._base import failure
from jaxfuse._choose.offer import Offer
from jaxfuse._choose.planner import Planner
from jaxfuse._graph.loop import Loop
from jaxfuse._graph.match import Match


def run(name: str, rule: ModuleType, loop: Loop, planner: Planner) -> list[JaxprEqn] | None:
    """The equations that have taken the loop's place, if any have."""
    for offer in offers(name, rule, loop, planner):
        decision = planner.decide([offer])
        decision.report_refusal(planner.record)
        if decision.accepted and loop.eqn in offer.members:
            return offer.added
    return None


def offers(name: str, rule: ModuleType, loop: Loop, planner: Planner) -> Iterator[Offer]:
    # An error of the caller's is not raised in here, so only the rule's own are dropped.
    with failure.survivable(planner.options, failure.left_out(name)):
        match: Match
        for match in rule.match(loop, planner):
            if not match.members:
                raise TypeError("A loop rule's match must name its members: Match(form, [eqn]).")
            home = loop.outer if loop.eqn in match.members else loop.body
            yield Offer(
                home, (*match.rules, name)[0], match, loop if match.leaves_the_loop else None
            )
