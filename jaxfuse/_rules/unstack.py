"""The "unstack" rule: a scan over layers that `prepack` has stored apart is unrolled.

Each step then reads its own arrays, where a scan would copy its slice of every weight.
"""

import functools
from collections.abc import Sequence

from jax.extend.core import JaxprEqn, Var
from jaxfuse._base.compat import Atom, aval, name_of
from jaxfuse._cost.planner import Planner
from jaxfuse._cost.proposal import Proposal
from jaxfuse._graph.bodies import WITH_BODIES
from jaxfuse._graph.builder import Builder
from jaxfuse._graph.graph import Fact, Refusal
from jaxfuse._graph.load import restacking
from jaxfuse._graph.loop import Loop, is_plain_scan


def apply(loop: Loop, planner: Planner) -> None:
    graph = loop.outer
    stacks = [stack for x in loop.xs.values() if (stack := restacking(graph, x))]
    if stacks and is_plain_scan(loop.eqn):
        propose = functools.partial(_propose, loop, list(dict.fromkeys(stacks)))
        if offer := planner.choose(graph, "unstack", [[loop.eqn]], propose):
            added = graph.added_for(offer.proposal.replacements.values())
            loop.successors = [eqn for eqn in added if name_of(eqn) in WITH_BODIES]
            planner.carry_out(graph, offer)
            return
    # The scan over layers may be inside this loop, as in decoding.
    for inner, value in list(loop.consts.items()):
        if (stack := restacking(graph, value)) and loop.body.users.get(inner):
            layers = [_as_constant(loop, x) for x in stack.invars]
            loop.body.redirect({inner: Builder(loop.body, stack).stack(layers, 0)})
            loop.body.changed = True


def _as_constant(loop: Loop, value: Atom) -> Var:
    outside = loop.outer.fact(value)
    inner = loop.body.new_input(aval(value), Fact(outside.path, 1, outside.spec))
    loop.consts[inner] = value
    return inner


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
        graph.replay(loop.body.eqns, values)
        outputs = [values[x] if isinstance(x, Var) else x for x in loop.body.outputs]
        carried, stored[step] = outputs[:count], outputs[count:]
    ys = [build.stack(column, 0) for column in zip(*(stored[step] for step in sorted(stored)))]
    replacements = dict(zip(eqn.outvars, [*carried, *ys]))
    return Proposal(replacements, stacks, riskless=True, is_one_pass=True, is_reserved=True)
