"""The "last" rule: a carry that no step reads is computed once, after the loop.

A sampler carries its log-density along, though each step only needs the gradient.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.core
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal, Var, jaxprs_in_params
from jaxfuse._base import compat
from jaxfuse._base.compat import Atom, Jaxpr, name_of
from jaxfuse._base.platforms import copying
from jaxfuse._choose.planner import Planner
from jaxfuse._graph.builder import Builder, entries, is_on_device, shape
from jaxfuse._graph.graph import Graph, unscoped
from jaxfuse._graph.loop import Carry, Loop
from jaxfuse._graph.match import Match, Replacements
from jaxfuse._graph.primitives import ARITHMETIC, CONTRACTIONS, ELEMENTWISE, REDUCTIONS
from jaxfuse._graph.splice import can_splice, splice

OPERATIONS = CONTRACTIONS | REDUCTIONS
# Work on fewer entries is mostly launches, and XLA may have fused those.
LEAST_ENTRIES = 2**10


def match(loop: Loop, planner: Planner) -> Iterator[Match]:
    if not isinstance(loop.steps, int) or not all(map(is_on_device, loop.eqn.invars)):
        return
    for carry in list(loop.carries):
        loop.body.settle()
        if _is_unread(loop, carry) and (own := _serving_only(loop.body, _next(loop, carry))):
            yield from _after_the_loop(loop, planner, carry, own)


def _next(loop: Loop, carry: Carry) -> Atom:
    return loop.body.outputs[loop.carries.index(carry)]


def _is_unread(loop: Loop, carry: Carry) -> bool:
    if loop.body.users.get(carry.inner) or not loop.outer.users.get(carry.final):
        return False
    if loop.is_scan:
        return True
    condition = compat.opened(loop.eqn.params["cond_jaxpr"])
    var = condition.invars[loop.eqn.params["cond_nconsts"] + loop.carries.index(carry)]
    read = (*condition.outvars, *(x for eqn in condition.eqns for x in eqn.invars))
    return not any(x is var for x in read)


def _serving_only(body: Graph, value: Atom) -> list[JaxprEqn]:
    """The equations that nothing but this output needs, if they are enough work to matter."""
    if not isinstance(value, Var) or body.users[value] != [None]:
        return []
    found: dict[JaxprEqn | None, None] = {}
    for eqn in reversed(body.ancestors([value])):
        users = (user for x in eqn.outvars if x is not value for user in body.users.get(x, ()))
        if all(user in found for user in users):
            found[eqn] = None
    own = [eqn for eqn in found if eqn]
    is_large = any(entries(x) >= LEAST_ENTRIES for eqn in own for x in eqn.invars)
    return own if is_large else []


def _after_the_loop(
    loop: Loop, planner: Planner, carry: Carry, own: Sequence[JaxprEqn]
) -> Iterator[Match]:
    body, outer, value = loop.body, loop.outer, _next(loop, carry)
    # The other carries are at hand after the loop, as the last step left them.
    finals = ((_next(loop, c), c.final) for c in loop.carries if body.users.get(c.inner))
    known: dict[Var, Atom] = {
        x: final for x, final in finals if isinstance(x, Var) and body.producer(x)
    }
    makers = filter(None, map(body.producer, known))
    steps = body.ancestors([value], {eqn for eqn in makers if len(eqn.outvars) == 1})
    used = {x for eqn in steps for x in eqn.invars if isinstance(x, Var) and x not in known}
    earlier = {c: Var(c.final.aval) for c in loop.carries if c.inner in used}
    slices = {x: whole for x, whole in loop.xs.items() if x in used}
    made = {x for eqn in steps for x in eqn.outvars}
    read = (x for eqn in steps for x in eqn.invars if isinstance(x, Var) and x not in made)
    inputs, ran = list(dict.fromkeys(read)), Var(_type_of_condition(loop))
    may_move = can_splice(outer, [*slices.values()], whole=(0,)) and all(map(_is_pure, steps))
    may_branch = can_splice(outer, [carry.final]) and can_splice(body, inputs)
    if not may_move or not (loop.is_scan or may_branch):
        return

    def once() -> Replacements:
        build = loop.builder_outside(own[0])
        outer.specs.update({var: outer.spec(c.final) for c, var in earlier.items()})
        outer.specs[ran] = ((),) * len(shape(ran))
        values = loop.consts | known | {c.inner: var for c, var in earlier.items()}
        last = 0 if loop.eqn.params.get("reverse") else loop.steps - 1
        for x, whole in slices.items():
            (values[x],) = splice(build, _row, whole, index=last)
        if loop.is_scan:
            outer.replay(map(loop.moved_out, steps), values)
            return {carry.final: values[value]}  # pyright: ignore[reportArgumentType]
        step = compat.rebuilt(compat.opened(body.like), inputs, [value], steps, frozenset())
        # Each equation brings its own named scopes along.
        build, operands = loop.builder_outside(unscoped(own[0])), (values[x] for x in inputs)
        (result,) = splice(build, _where_it_ran, ran, carry.initial, *operands, step=step)
        return {carry.final: result}

    def carry_what_it_needs() -> None:
        for each, var in earlier.items():
            loop.add_carry(each.initial, each.inner, var)
        if not loop.is_scan:
            builders = loop.builder_outside(own[0]), Builder(body, own[0])
            no, yes = (_flags(build, ran, x) for build, x in zip(builders, (False, True)))
            loop.add_carry(no, yes, ran)

    # The estimate takes any elementwise operation for one instruction.
    slow = (eqn.outvars[0] for eqn in own if name_of(eqn) in ELEMENTWISE - ARITHMETIC)
    # A value with a second reader is stored for both, which costs a pass too.
    read = {x for eqn in own for x in eqn.invars if isinstance(x, Var)}
    shared = (x for x in read if body.producer(x, *ELEMENTWISE) not in (None, *own))
    avoids = copying(planner.entries(*slow, *shared) - planner.entries(*earlier.values()))
    settings = {"leaves_the_loop": True, "if_accepted": carry_what_it_needs}
    yield Match(once, own[:1], own, avoids=avoids * loop.steps, **settings)


def _type_of_condition(loop: Loop) -> Any:
    """Under `vmap`, a `while` has a condition for each member, and each carry leads with those."""
    if loop.is_scan:
        return jax.core.ShapedArray((), np.bool_)
    return compat.opened(loop.eqn.params["cond_jaxpr"]).outvars[0].aval


def _flags(build: Builder, like: Var, value: bool) -> Atom:
    flag = Literal(np.bool_(value), jax.core.ShapedArray((), np.bool_))
    return build.broadcast(flag, shape(like)) if shape(like) else flag


def _where_it_ran(
    ran: jax.Array, initial: jax.Array, *operands: jax.Array, step: Jaxpr
) -> jax.Array:
    """The last step's work, in a branch, so that a loop of no steps still costs nothing."""

    def computed() -> jax.Array:
        (result,) = compat.evaluate(step, *operands)
        return lax.select(lax.broadcast_in_dim(ran, result.shape, range(ran.ndim)), result, initial)

    return lax.cond(ran.any(), computed, lambda: initial)


def _row(x: jax.Array, *, index: int) -> jax.Array:
    return lax.index_in_dim(x, index, keepdims=False)


def _is_pure(eqn: JaxprEqn) -> bool:
    has_body = any(True for _ in jaxprs_in_params(eqn.params))
    is_opaque = not name_of(eqn) or (has_body and "scatter" not in name_of(eqn))
    return not (eqn.effects or is_opaque)
