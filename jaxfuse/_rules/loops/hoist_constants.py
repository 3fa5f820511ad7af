"""The "hoist" rule: joins and dots of loop constants are done before the loop."""

from collections.abc import Iterator

from jaxfuse._choose.planner import Planner
from jaxfuse._graph.loop import Loop
from jaxfuse._graph.match import Match


def match(loop: Loop, planner: Planner) -> Iterator[Match]:
    if members := loop.work_on_constants():
        results = [var for eqn in members for var in eqn.outvars]
        yield Match(
            lambda: dict(zip(results, loop.before_loop(results))),
            members,
            loop.body.ancestors(results),
            leaves_the_loop=True,
            is_same_work=True,
        )
