"""The "unroll" rule: a very short scan with a convolution is written out, step by step.

Outside a loop, XLA:CPU runs a convolution fast in any order of axes, and several side by side. Nor
does it copy what each step stores for the backward pass.
"""

import functools
from collections.abc import Sequence

from jax.extend.core import JaxprEqn, Var
from jaxfuse._base.compat import name_of
from jaxfuse._cost.planner import Planner
from jaxfuse._cost.proposal import Proposal
from jaxfuse._cost.work import is_out_of_order, is_pointwise
from jaxfuse._graph import sharding
from jaxfuse._graph.bodies import WITH_BODIES
from jaxfuse._graph.builder import Builder
from jaxfuse._graph.contraction import Contraction
from jaxfuse._graph.graph import Refusal
from jaxfuse._graph.load import restacking
from jaxfuse._graph.loop import Loop, is_plain_scan
from jaxfuse._graph.splice import can_splice

# More would compile slowly. "convolution" and "hoist" serve a longer loop.
MOST_EQUATIONS = 64


def apply(loop: Loop, planner: Planner) -> None:
    if not planner.machine.is_cpu or loop.outer.is_nested or not is_plain_scan(loop.eqn):
        return

    def gains(op: Contraction) -> bool:
        stores_residuals = bool(loop.carries and loop.ys)
        return is_out_of_order(op) or (stores_residuals and not is_pointwise(op.eqn))

    convolutions = map(Contraction.of, loop.body.of_kind(["conv_general_dilated"]))
    is_short = isinstance(loop.steps, int) and loop.steps * len(loop.body.eqns) <= MOST_EQUATIONS
    is_plain = can_splice(loop.outer, list(loop.xs.values()), whole=(0,))
    if is_short and is_plain and any(map(gains, convolutions)):
        offer_to_unroll(loop, planner, "unroll")


def offer_to_unroll(
    loop: Loop, planner: Planner, rule: str, stacks: Sequence[JaxprEqn] = ()
) -> bool:
    """`stacks` join layers that are stored apart, and are then no longer needed."""
    graph = loop.outer
    offer = planner.choose(graph, rule, [[loop.eqn]], functools.partial(_propose, loop, stacks))
    if offer:
        added = graph.added_for(offer.proposal.replacements.values())
        loop.successors = [eqn for eqn in added if name_of(eqn) in WITH_BODIES]
        planner.carry_out(graph, offer)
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
    return Proposal(replacements, stacks, riskless=True, is_one_pass=True, is_reserved=bool(stacks))
