"""The "blocks" rule: a long scan becomes a scan over blocks of steps.

"hoist" then moves work out of each block, and stores one block's values instead of every step's.
"""

import functools
from collections.abc import Sequence
from typing import Any

from jax import lax
from jax.extend.core import JaxprEqn, Var
from jaxfuse._base.compat import Atom, aval, with_leading_axes
from jaxfuse._cost.planner import Planner
from jaxfuse._cost.proposal import Proposal
from jaxfuse._graph.builder import Builder, shape
from jaxfuse._graph.graph import Fact, Graph, Refusal
from jaxfuse._graph.loop import Loop, add_scan, is_plain_scan
from jaxfuse._rules import hoist_steps, hoist_sums, hoist_tails, joining

LEAST_STEPS = 4


def apply(loop: Loop, planner: Planner) -> None:
    steps = loop.steps
    if not is_plain_scan(loop.eqn) or not isinstance(steps, int) or loop.eqn.params["unroll"] != 1:
        return
    with planner.scouting() as scouted:
        for rule in hoist_sums, hoist_steps, hoist_tails:
            rule.apply(loop, planner)
    needed, least = sum(needs for _, needs in scouted.values()), planner.machine.block_bytes
    # Every block reads all the weights, so large ones need more steps to pay for that.
    weights = 4 * joining.elements(planner, *loop.consts)
    block_bytes = max(least, min(2 * weights, 4 * least))
    if needed <= block_bytes or planner.budget.has_room_for(needed):
        return
    most = int(steps * block_bytes / needed)
    if most >= LEAST_STEPS:
        size = next((n for n in range(most, most // 2, -1) if steps % n == 0), most)
        credit = sum(saving for saving, _ in scouted.values())
        propose = functools.partial(_propose, loop, planner, size, credit)
        if offer := planner.choose(loop.outer, "blocks", [[loop.eqn]], propose):
            added = loop.outer.added_for(offer.proposal.replacements.values())
            loop.successors = [eqn for eqn in added if eqn.primitive is lax.scan_p]
            planner.carry_out(loop.outer, offer)


def _propose(
    whole: Loop, planner: Planner, size: int, credit: float, members: Sequence[JaxprEqn]
) -> Proposal:
    (eqn,), graph = members, whole.outer
    loop, build = Loop.opened(graph, eqn, planner.options), Builder(graph, eqn)
    specs = [graph.spec(x) for x in (*loop.xs.values(), *loop.ys)]
    if any(spec and spec[0] for spec in specs):
        raise Refusal("Its steps are sharded.")
    rest, count = loop.steps % size, len(loop.carries)
    lengths = [loop.steps - rest, rest] if rest else [loop.steps]
    pieces = {x: build.split(a, lengths, 0) if rest else [a] for x, a in loop.xs.items()}
    carried, parts = list(loop.initial.values()), {}
    for index in sorted(range(len(lengths)), reverse=eqn.params["reverse"]):
        initial, xs = dict(zip(loop.initial, carried)), {x: p[index] for x, p in pieces.items()}
        if index == 0:
            results = _in_blocks(loop, initial, xs, lengths[0] // size, size)
        else:
            results = add_scan(graph, eqn, loop.body, loop.consts, initial, xs, length=rest)
        graph.specs |= {new: graph.spec(old) for new, old in zip(results, eqn.outvars)}
        carried, parts[index] = results[:count], results[count:]
    ys = [build.join(column, 0) for column in zip(*(parts[index] for index in sorted(parts)))]
    return Proposal(dict(zip(eqn.outvars, [*carried, *ys])), riskless=True, credit=credit)


def _in_blocks(
    loop: Loop, initial: dict[Var, Atom], xs: dict[Var, Atom], count: int, size: int
) -> list[Any]:
    block, build = Graph(loop.body.like), Builder(loop.outer, loop.eqn)
    consts, carries, slices = (
        {
            x: block.new_input(with_leading_axes(aval(x), axes) if axes else x.aval, Fact())
            for x in own
        }
        for own, axes in [(loop.consts, ()), (initial, ()), (xs, (size,))]
    )
    block.set_outputs(add_scan(block, loop.eqn, loop.body, consts, carries, slices, length=size))
    results = add_scan(
        loop.outer,
        loop.eqn,
        block,
        {consts[x]: atom for x, atom in loop.consts.items()},
        {carries[x]: atom for x, atom in initial.items()},
        {slices[x]: build.reshape(atom, (count, size, *shape(x))) for x, atom in xs.items()},
        length=count,
    )
    ys = (build.reshape(y, (count * size, *shape(y)[2:])) for y in results[len(initial) :])
    return [*results[: len(initial)], *ys]
