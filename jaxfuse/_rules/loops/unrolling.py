"""Write out a scan, step by step."""

import functools
from collections.abc import Sequence

from jax.extend.core import JaxprEqn, Var
from jaxfuse._base.compat import name_of
from jaxfuse._choose.planner import Planner
from jaxfuse._choose.proposal import Proposal
from jaxfuse._graph import sharding
from jaxfuse._graph.bodies import WITH_BODIES
from jaxfuse._graph.builder import Builder
from jaxfuse._graph.graph import Refusal
from jaxfuse._graph.load import restacking
from jaxfuse._graph.loop import Loop


def offer_to_unroll(
    loop: Loop, planner: Planner, rule: str, stacks: Sequence[JaxprEqn] = ()
) -> bool:
    """`stacks` join layers that are stored apart, and are then no longer needed."""
    graph = loop.outer
    offer = planner.choose(graph, rule, [[loop.eqn]], functools.partial(_propose, loop, stacks))
    if offer:
        loop.successors = [eqn for eqn in offer.added if name_of(eqn) in WITH_BODIES]
        planner.carry_out(offer)
    return offer is not None


def _propose(loop: Loop, stacks: Sequence[JaxprEqn], members: Sequence[JaxprEqn]) -> Proposal:
    (eqn,), graph, count = members, loop.outer, len(loop.carries)
    if loop.recomputes:
        raise Refusal("Unrolling it would store what `checkpoint` is meant to save.")
    build = Builder(graph, eqn)
    slices = {
        inner: stack.invars if (stack := restacking(graph, x)) else build.unstack(x, 0)
        for inner, x in loop.xs.items()
        if loop.body.users.get(inner)
    }
    carried, stored = list(loop.initial.values()), {}
    for step in sorted(range(loop.steps), reverse=eqn.params["reverse"]):
        values = loop.consts | dict(zip(loop.initial, carried))
        values |= {inner: own[step] for inner, own in slices.items()}
        graph.replay(map(loop.moved_out, loop.body.eqns), values)
        outputs = [values[x] if isinstance(x, Var) else x for x in loop.body.outputs]
        carried, stored[step] = outputs[:count], outputs[count:]
    for added in graph.added_for(x for column in stored.values() for x in column):
        if graph.mesh is not None:
            sharding.propagate_forward(graph, added)
    ys = [build.stack(column, 0) for column in zip(*(stored[step] for step in sorted(stored)))]
    replacements = dict(zip(eqn.outvars, [*carried, *ys]))
    return Proposal(replacements, stacks, is_reserved=bool(stacks))
