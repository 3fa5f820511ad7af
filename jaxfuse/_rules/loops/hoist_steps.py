"""The "hoist" rule: a dot that no carry feeds is done for all steps at once."""

import functools
import itertools
from collections.abc import Callable, Iterator

from jax import lax
from jax.extend.core import JaxprEqn, Var
from jaxfuse._base.compat import Atom, aval, name_of
from jaxfuse._base.platforms import Work
from jaxfuse._choose.planner import Planner
from jaxfuse._graph.builder import Builder, shape
from jaxfuse._graph.contraction import Contraction
from jaxfuse._graph.graph import Graph, Refusal
from jaxfuse._graph.loop import Carry, Loop, add_loop
from jaxfuse._graph.match import Match, Replacements, refused
from jaxfuse._graph.primitives import LIGHT


def match(loop: Loop, planner: Planner) -> Iterator[Match]:
    if not loop.is_scan:
        return
    if loop.recomputes:
        if dots := loop.body.of_kind(["dot_general"]):
            reason = "Doing all steps at once would store what `checkpoint` is meant to save."
            yield refused(dots, reason)
        return
    invariant, counters = loop.invariants(), _counters(loop)
    foreseeable = {*invariant, *loop.xs, *(carry.inner for carry in counters)}
    all_steps = functools.cache(functools.partial(_for_all_steps, loop, counters))

    def before_the_loop(dot: JaxprEqn) -> Replacements:
        op, build = Contraction.of(dot), loop.builder_outside(dot)
        fixed = [operand.value in invariant for operand in op.operands]
        role = "free" if any(fixed) else "batch"
        lhs, rhs = (
            x.holding(*loop.before_loop([x.value]))
            if same
            else x.with_new_axis(all_steps(x.value), role)
            for x, same in zip(op.operands, fixed)
        )
        axis = 0 if role == "batch" else len(lhs.batch) + fixed[0] * len(lhs.free)
        return {op.result: build.move_axis(op.emit(build, lhs, rhs, new_axis=axis), axis, 0)}

    def is_foreseeable(x: Atom) -> bool:
        return not isinstance(x, Var) or x in foreseeable or x in loop.xs

    for eqn in loop.body.of_kind(LIGHT | {"dot_general"}):
        loop.body.refresh(eqn)
        if eqn.outvars[0] in invariant:
            continue
        if name_of(eqn) in LIGHT:
            foreseeable.update(eqn.outvars if all(map(is_foreseeable, eqn.invars)) else ())
        elif not Contraction.of(eqn).mergeable:
            continue
        elif all(map(is_foreseeable, eqn.invars)):
            yield Match(functools.partial(before_the_loop, eqn), [eqn], leaves_the_loop=True)
        elif halves := _halves(loop.body, Contraction.of(eqn), is_foreseeable, invariant):
            early, late, total = halves
            # A dot stays in the loop, so a step saves only the difference between it and the whole.
            seconds = functools.partial(planner.estimators[0].seconds, loop.body)
            excess = Work(seconds=seconds(eqn) - seconds(early) - seconds(late))
            yield Match(
                functools.partial(before_the_loop, early),
                [early],
                avoids=excess * planner.sizes[0](loop.steps),
                leaves_the_loop=True,
                if_accepted=functools.partial(loop.body.redirect, {eqn.outvars[0]: total}),
            )


def _halves(
    body: Graph, op: Contraction, is_foreseeable: Callable[[Atom], bool], invariant: set[Var]
) -> tuple[JaxprEqn, JaxprEqn, Atom] | None:
    """Cut `concatenate([x, h]) @ w` into a dot on `x`, one on `h`, and the sum of the two."""
    build, dtype = Builder(body, op.eqn), aval(op.result).dtype
    # The halves are added in the type of the result.
    is_whole = all(body.shards(x.value, axis) == 1 for x in op.operands for axis in x.summed)
    if dtype.itemsize < 4 or not op.is_symmetric or not is_whole:
        return None
    for side, (rows, weight) in enumerate([op.operands, op.operands[::-1]]):
        join = body.producer(rows.value, "concatenate")
        if not join or weight.value not in invariant or (join.params["dimension"],) != rows.summed:
            continue
        runs = [list(run) for _, run in itertools.groupby(join.invars, is_foreseeable)]
        # A half that is the same at every step is no work for all steps.
        is_fixed = any(all(x in invariant for x in run if isinstance(x, Var)) for run in runs)
        if len(runs) != 2 or is_fixed:
            continue
        try:
            parts = [build.join(run, *rows.summed) for run in runs]
        except Refusal:
            return None
        blocks = build.split(
            weight.value, [shape(x)[rows.summed[0]] for x in parts], *weight.summed
        )
        pairs = zip(map(rows.holding, parts), map(weight.holding, blocks))
        products = [op.emit(build, w, x) if side else op.emit(build, x, w) for x, w in pairs]
        invariant.update(x for x in blocks if isinstance(x, Var))
        early, late = map(body.source, products if is_foreseeable(runs[0][0]) else products[::-1])
        return early, late, build.apply(lax.add, *products)
    return None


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
    initial = {carry.inner: carry.initial for carry in counters}
    prelude = Graph(loop.body.like)
    values: dict[Var, Atom] = {var: var for var in (*loop.consts, *initial, *loop.xs)}
    prelude.replay(eqns, values)
    prelude.set_outputs(values[x] for x in (*counters.values(), value) if isinstance(x, Var))
    prelude.effects = frozenset()
    result = add_loop(loop.outer, loop.eqn, prelude, loop.consts, initial, loop.xs)[-1]
    loop.outer.specs[result] = loop.outer.specs[loop.for_all_steps(value)]
    return result
