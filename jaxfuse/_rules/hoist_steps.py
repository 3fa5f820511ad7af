"""The "hoist" rule, second part: a dot that no carry feeds is done for all steps at once."""

import functools
from collections.abc import Sequence

from jax.extend.core import JaxprEqn, Var
from jaxfuse._base.compat import Atom, name_of
from jaxfuse._cost.planner import Planner
from jaxfuse._cost.proposal import Proposal
from jaxfuse._graph.builder import Builder, shape
from jaxfuse._graph.contraction import Contraction
from jaxfuse._graph.graph import Graph
from jaxfuse._graph.loop import Carry, Loop
from jaxfuse._graph.primitives import LIGHT


def apply(loop: Loop, planner: Planner) -> None:
    if not loop.is_scan:
        return
    if loop.recomputes:
        reason = "Doing all steps at once would store what `checkpoint` is meant to save."
        if dots := loop.body.of_kind(["dot_general"]):
            planner.near_miss(loop.body, "hoist", dots, reason)
        return
    invariant, counters = loop.invariants(), _counters(loop)
    foreseeable = {*invariant, *loop.xs, *(carry.inner for carry in counters)}
    all_steps = functools.cache(functools.partial(_for_all_steps, loop, counters))

    def propose(members: Sequence[JaxprEqn]) -> Proposal:
        op, build = Contraction.of(members[0]), Builder(loop.outer, members[0])
        fixed = [operand.value in invariant for operand in op.operands]
        role = "free" if any(fixed) else "batch"
        lhs, rhs = (
            x.holding(*loop.before_loop([x.value]))
            if same
            else x.with_new_axis(all_steps(x.value), role)
            for x, same in zip(op.operands, fixed)
        )
        axis = 0 if role == "batch" else len(lhs.batch) + fixed[0] * len(lhs.free)
        result = build.move_axis(op.emit(build, lhs, rhs, new_axis=axis), axis, 0)
        return Proposal({op.result: result}, loop=loop)

    for eqn in loop.body.of_kind(LIGHT | {"dot_general"}):
        loop.body.refresh(eqn)
        if eqn.outvars[0] in invariant:
            continue
        if not all(x in foreseeable or x in loop.xs for x in eqn.invars if isinstance(x, Var)):
            continue
        if name_of(eqn) in LIGHT:
            foreseeable.update(eqn.outvars)
        elif Contraction.of(eqn).mergeable:
            offer = planner.choose(loop.outer, "hoist", [[eqn]], propose, loop.body)
            for inner, value in offer.proposal.replacements.items() if offer else ():
                loop.feed(inner, value, sliced=True)


def _counters(loop: Loop) -> dict[Carry, Atom]:
    """Scalar carries that follow from nothing but themselves, like the index of a `fori_loop`."""
    pairs = [(c, after) for c, after in zip(loop.carries, loop.body.outputs) if not shape(c.inner)]
    counters = {}
    for carry, after in pairs:
        step = loop.body.producer(after, "add", "sub")
        if step and all(
            x is carry.inner or x in loop.consts for x in step.invars if isinstance(x, Var)
        ):
            counters[carry] = after
    return counters


def _for_all_steps(loop: Loop, counters: dict[Carry, Atom], value: Var) -> Atom:
    """Every step's `value`: an input of the loop, or the result of a light loop before it."""
    if value in loop.xs:
        return loop.outer.current(loop.xs[value])
    eqns = loop.body.ancestors([*counters.values(), value])
    used = {x for eqn in eqns for x in eqn.invars if isinstance(x, Var)}
    consts, xs = ({x: a for x, a in d.items() if x in used} for d in (loop.consts, loop.xs))
    prelude = Graph(loop.body.like)
    prelude.inputs = [*consts, *(carry.inner for carry in counters), *xs]
    values: dict[Var, Atom] = {var: var for var in prelude.inputs}
    prelude.replay(eqns, values)
    prelude.set_outputs(values[x] for x in (*counters.values(), value) if isinstance(x, Var))
    prelude.effects = frozenset()
    params = loop.eqn.params | loop.scan_params(prelude, len(consts), len(counters))
    operands = [*consts.values(), *(carry.initial for carry in counters), *xs.values()]
    results = [*(Var(carry.final.aval) for carry in counters), loop.for_all_steps(value)]
    eqn = loop.eqn.replace(operands, results, params=params, effects=frozenset())
    return loop.outer.add(eqn)[-1]
