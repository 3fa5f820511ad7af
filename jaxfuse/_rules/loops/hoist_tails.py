"""The "hoist" rule: a dot that feeds no carry, such as an output head, moves after the loop."""

import functools
from collections.abc import Iterator, Sequence

import jax
from jax.extend.core import JaxprEqn, Var
from jaxfuse._base import compat
from jaxfuse._base.compat import Jaxpr, name_of
from jaxfuse._choose.planner import Planner
from jaxfuse._graph.contraction import Contraction
from jaxfuse._graph.graph import unscoped
from jaxfuse._graph.loop import Loop, has_movable_steps
from jaxfuse._graph.match import Match, Replacements
from jaxfuse._graph.primitives import LIGHT
from jaxfuse._graph.splice import can_splice, splice

# What `vmap` does for all steps at no more cost.
MOVABLE = LIGHT | {"dot_general", "argmax", "argmin"}


def match(loop: Loop, planner: Planner) -> Iterator[Match]:
    if not has_movable_steps(loop.eqn) or loop.recomputes or not isinstance(loop.steps, int):
        return
    body, count, invariant = loop.body, len(loop.carries), loop.invariants()
    staying = set(body.ancestors(body.outputs[:count]))
    staying.update(body.in_order((e for e in body.eqns if name_of(e) not in MOVABLE), staying))
    # The dots that need a carry, and what follows them. Any other is done before the loop.
    from_carry, from_dots, dots = {*loop.initial}, set(), []
    for eqn in body.eqns:
        operands = [x for x in eqn.invars if isinstance(x, Var)]
        if not from_carry.isdisjoint(operands):
            from_carry.update(eqn.outvars)
            dots += [eqn] if _sums(eqn) and eqn not in staying else []
            if eqn in dots[-1:] or not from_dots.isdisjoint(operands):
                from_dots.update(eqn.outvars)
    stored = zip(loop.ys, body.outputs[count:])
    moved = {y: x for y, x in stored if isinstance(x, Var) and x in from_dots}
    eqns = [e for e in body.ancestors(moved.values(), staying) if e.outvars[0] not in invariant]
    made = {x for eqn in eqns for x in eqn.outvars}
    used = (x for eqn in eqns for x in eqn.invars if isinstance(x, Var) and x not in made)
    inputs = list(dict.fromkeys(used))
    if not dots or not can_splice(body, inputs, whole=()):
        return

    def after_the_loop() -> Replacements:
        tail = compat.rebuilt(
            compat.opened(body.like), inputs, [*moved.values()], eqns, frozenset()
        )
        axes = tuple(None if x in invariant else 0 for x in inputs)
        operands = (loop.before_loop([x])[0] if x in invariant else loop.history(x) for x in inputs)
        # Each equation brings its own named scopes along.
        build = loop.builder_outside(unscoped(dots[0]))
        return dict(zip(moved, splice(build, _for_all_steps, *operands, tail=tail, axes=axes)))

    yield Match(after_the_loop, dots, leaves_the_loop=True)


def _sums(eqn: JaxprEqn) -> bool:
    """XLA makes a plain product of a dot over one entry, and fuses that wherever it is."""
    return name_of(eqn) == "dot_general" and not Contraction.of(eqn).is_outer_product


def _for_all_steps(
    *operands: jax.Array, tail: Jaxpr, axes: Sequence[int | None]
) -> list[jax.Array]:
    return jax.vmap(functools.partial(compat.evaluate, tail), axes)(*operands)
