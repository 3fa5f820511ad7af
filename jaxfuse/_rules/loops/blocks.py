"""The "blocks" rule: a long scan becomes a scan over blocks of steps.

"hoist" then moves work out of each block, and stores one block's values instead of every step's.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var
from jaxfuse._base.compat import Atom, aval, made_to_vary, with_leading_axes
from jaxfuse._base.platforms import Work
from jaxfuse._choose.planner import Planner
from jaxfuse._graph.builder import Builder, shape
from jaxfuse._graph.graph import Fact, Graph, Refusal, unscoped
from jaxfuse._graph.loop import Loop, add_loop, has_movable_steps
from jaxfuse._graph.match import Match, Replacements
from jaxfuse._graph.splice import can_splice, splice
from jaxfuse._rules import along
from jaxfuse._rules.drivers import loops
from jaxfuse._rules.loops import hoist_steps, hoist_sums, hoist_tails

LEAST_STEPS = 4
# A block's hoists gain less than those of the whole loop, and may then not be made.
SURE_SHARE = 0.6


def match(loop: Loop, planner: Planner) -> Iterator[Match]:
    steps = loop.steps
    if (
        not has_movable_steps(loop.eqn)
        or not isinstance(steps, int)
        or loop.eqn.params["unroll"] != 1
    ):
        return
    if loop.eqn.params["jaxpr"] in planner.blocks:
        return
    # Around two nested loops and a remainder, XLA may keep two more widened copies of each.
    narrow = (x for x in loop.consts if getattr(aval(x), "dtype", np.dtype("f4")).itemsize < 4)
    if 2 * 4 * planner.entries(*narrow) > planner.budget.limit:
        return
    gains: dict[JaxprEqn, tuple[float, float]] = {}
    for rule in hoist_sums, hoist_steps, hoist_tails:
        for offer in loops.offers("hoist", rule, loop, planner):
            if gain := planner.gain_of(offer):
                gains.setdefault(offer.members[0], (gain.saving, planner.budget.needed_for(offer)))
    needed = sum(needs for _, needs in gains.values())
    # Every block reads all the weights, so large ones need more steps to pay for that.
    weights = 4 * planner.entries(*loop.consts)
    least = planner.platform.block_bytes
    block_bytes = max(least, min(2 * weights, 4 * least))
    if needed <= block_bytes or planner.budget.has_room_for(needed):
        return
    sliced = 4 * planner.entries(*loop.xs.values(), *loop.ys)
    most = int(steps * block_bytes / max(needed, sliced))
    if most >= LEAST_STEPS:
        size = next((n for n in range(most, most // 2, -1) if steps % n == 0), most)
        yield Match(
            functools.partial(_blocked, loop, planner, size),
            [loop.eqn],
            avoids=Work(seconds=SURE_SHARE * sum(saving for saving, _ in gains.values())),
            is_same_work=True,
            # The new loop holds one small block at a time.
            is_reserved=True,
            prepares="It lets work leave the loop within the bound on memory.",
        )


def _blocked(whole: Loop, planner: Planner, size: int) -> Replacements:
    eqn, graph = whole.eqn, whole.outer
    loop, build = Loop.opened(graph, eqn, planner.options), Builder(graph, eqn)
    specs = [graph.spec(x) for x in (*loop.xs.values(), *loop.ys)]
    if any(spec and spec[0] for spec in specs):
        raise Refusal("Its steps are sharded.")
    if not can_splice(graph, [*loop.xs.values()], whole=()):
        raise Refusal("Its inputs have symbolic sizes, or their sharding is not visible.")
    rest, is_reversed = loop.steps % size, eqn.params["reverse"]
    # The remainder runs first: after the blocks, XLA might copy the whole output to add it.
    parts = [(is_reversed * (loop.steps - rest), 1, rest)] * bool(rest)
    parts += [(0 if is_reversed else rest, loop.steps // size, size)]
    results = [*loop.initial.values(), *(_buffer(build, y) for y in loop.ys)]
    for first, count, steps in parts:
        (starts,) = splice(build, _starts, first=first, count=count, size=steps)
        results = _in_blocks(loop, planner, results, starts, steps)
        graph.specs |= {new: graph.spec(old) for new, old in zip(results, eqn.outvars)}
    return dict(zip(eqn.outvars, results))


def _in_blocks(
    loop: Loop, planner: Planner, operands: Sequence[Atom], starts: Atom, size: int
) -> list[Any]:
    """Each block reads and writes its steps in place: XLA would copy an array that is reshaped.

    `operands` are the carries, then the arrays for the stored outputs.
    """
    block = Graph(loop.body.like)
    inside, count = Builder(block, unscoped(loop.eqn)), len(loop.carries)
    outside = loop.consts | loop.xs
    given = {x: block.new_input(aval(atom), Fact()) for x, atom in outside.items()}
    carried = [block.new_input(aval(x), Fact()) for x in (*loop.initial, *operands[count:])]
    start = block.new_input(with_leading_axes(aval(starts), (), dropped=1), Fact())
    consts, initial = {x: given[x] for x in loop.consts}, dict(zip(loop.initial, carried))
    xs = {x: splice(inside, along.window, given[x], start, size=size, axis=0)[0] for x in loop.xs}
    made = add_loop(block, inside.like, loop.body, consts, initial, xs, length=size)
    planner.blocks.add(block.source(made[0]).params["jaxpr"])
    ys = (splice(inside, _write, *pair, start)[0] for pair in zip(carried[count:], made[count:]))
    block.set_outputs([*made[:count], *ys])
    inputs = {given[x]: atom for x, atom in outside.items()}, dict(zip(carried, operands))
    return list(
        add_loop(loop.outer, loop.eqn, block, *inputs, {start: starts}, length=shape(starts)[0])
    )


def _buffer(build: Builder, like: Var) -> Atom:
    (zeros,) = splice(build, _zeros, like=aval(like))
    manual = aval(like).manual_axis_type
    return build.graph.add(made_to_vary(build.like, zeros, manual))[0] if manual.varying else zeros


def _zeros(*, like: Any) -> jax.Array:
    return lax.full(
        like.shape, 0, like.dtype, sharding=like.sharding if any(like.sharding.spec) else None
    )


def _starts(*, first: int, count: int, size: int) -> jax.Array:
    return lax.add(lax.mul(lax.iota(np.int32, count), np.int32(size)), np.int32(first))


def _write(whole: jax.Array, part: jax.Array, start: jax.Array) -> jax.Array:
    return lax.dynamic_update_slice_in_dim(whole, part, start, 0, allow_negative_indices=False)
