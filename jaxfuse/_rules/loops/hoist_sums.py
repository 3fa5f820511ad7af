"""The "hoist" rule: dots and sums that are added up step by step become one, after the loop."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from jax import lax
from jax.extend.core import JaxprEqn, Var
from jaxfuse._base.compat import Atom, aval, name_of
from jaxfuse._base.platforms import copying
from jaxfuse._base.sequences import with_item
from jaxfuse._choose.planner import Planner
from jaxfuse._graph.builder import Builder, shape
from jaxfuse._graph.contraction import Contraction, Operand
from jaxfuse._graph.loop import Carry, Loop
from jaxfuse._graph.match import Match, Replacements, refused
from jaxfuse._rules.merge import sum as sum_rule
from jaxfuse._rules.merge.terms import SUMS, Term, dot_behind, read_sum, write_sum


class RunningSum(NamedTuple):
    carry: Carry
    # What a step adds, and the equations that add it.
    terms: list[Term]
    additions: list[JaxprEqn]
    # The carry's part of the terms' sum over all steps.
    own_part: Callable[[Builder, Atom], Atom]


def match(loop: Loop, planner: Planner) -> Iterator[Match]:
    if not loop.is_scan or loop.recomputes:
        return
    # Dots go first, since the sums can often use what is stored for them.
    for sink, carry in itertools.product([_sink_dots, _sink_reduction], list(loop.carries)):
        if carry in loop.carries and (found := _running_sum(loop, carry)):
            yield from filter(None, [sink(loop, planner, found)])


def _running_sum(loop: Loop, carry: Carry) -> RunningSum | None:
    body = loop.body
    body.settle()
    root = body.producer(body.outputs[loop.carries.index(carry)], *SUMS)
    if root is None or body.users[root.outvars[0]] != [None] or not body.sole_user(carry.inner):
        return None
    found = read_sum(body, root)
    terms = [term for term in found.terms if term.value is not carry.inner or term.negative]
    if len(terms) in (0, len(found.terms)):
        return None
    # A weight that is joined in the loop has its gradient split, into a running sum for each part.
    cut = body.producer(terms[0].value, "split") if len(terms) == 1 else None
    users = (user for piece in (cut.outvars if cut else ()) for user in body.users.get(piece, ()))
    is_summed = (u and name_of(u) in SUMS and body.users[u.outvars[0]] == [None] for u in users)
    if cut is None or not all(is_summed):
        return RunningSum(carry, terms, found.additions, lambda _, value: value)
    whole, index = cut.invars[0], [x is terms[0].value for x in cut.outvars].index(True)

    def own_part(build: Builder, value: Atom) -> Atom:
        return build.emit_all(cut.primitive, [value], **cut.params)[index]

    term = Term(whole, terms[0].negative, *dot_behind(body, whole))
    return RunningSum(carry, [term], found.additions, own_part)


def _sink_dots(loop: Loop, planner: Planner, found: RunningSum) -> Match | None:
    body, terms = loop.body, found.terms
    members = [term.op.eqn for term in terms if term.op and _can_sink(term.op, terms)]
    if not members:
        return None
    if len(members) < len(terms) or len({sum_rule.key(body, term) for term in terms}) > 1:
        reason = "Its running sum has other terms too, and reordering them could lose accuracy."
        return refused(members, reason)

    def total(build: Builder, is_whole_sum: bool) -> Atom:
        sum_rule.refuse_differences(planner, terms)
        return terms[0].finish(build, _for_all_steps(loop, build, terms), is_whole_sum)

    return _sink(loop, planner, found, members, total)


def _can_sink(op: Contraction, terms: Sequence[Term]) -> bool:
    return op.is_dot or (op.groups == (1, 1) and len(terms) == 1)


def _sink_reduction(loop: Loop, planner: Planner, found: RunningSum) -> Match | None:
    """Sum after the loop, as for a bias's gradient. A narrow type would round differently."""
    body, (term, *others) = loop.body, found.terms
    eqn = body.producer(body.viewed(term.value), "reduce_sum")
    if eqn is None or others or aval(term.value).dtype.itemsize < 4:
        return None
    views = body.ancestors([term.value], {eqn})
    is_reshaped = all(name_of(view) in ("reshape", "squeeze") for view in views)
    is_bare = eqn.params.get("out_sharding") is None and len(found.additions) == 1
    fits = shape(found.additions[0].invars[0]) == shape(found.additions[0].invars[-1])
    if not (is_reshaped and is_bare and fits) or loop.stored(eqn.invars[0]) is None:
        return None

    def total(build: Builder, _: bool) -> Atom:
        params = eqn.params | {"axes": (0, *(axis + 1 for axis in eqn.params["axes"]))}
        summed = build.emit(eqn.primitive, loop.history(eqn.invars[0]), **params)
        return build.reshape(summed, shape(term.value))

    return _sink(loop, planner, found, [eqn], total)


def _sink(
    loop: Loop,
    planner: Planner,
    found: RunningSum,
    members: Sequence[JaxprEqn],
    total: Callable[[Builder, bool], Atom],
) -> Match:
    carry, first = found.carry, found.terms[0]

    def after_the_loop() -> Replacements:
        build = loop.builder_outside(members[0])
        start = [] if _is_zero(loop, carry.initial) else [Term(carry.initial, False)]
        added = Term(found.own_part(build, total(build, not start)), first.negative)
        build = loop.builder_outside(found.additions[0])
        return {carry.final: write_sum(build, [*start, added], aval(carry.final).dtype)}

    # On a CPU, each step also reads and writes the whole running total.
    avoids = copying(planner.sizes[0](loop.steps) * planner.entries(first.value) * planner.is_cpu)
    return Match(after_the_loop, members, found.additions, avoids=avoids, leaves_the_loop=True)


def _for_all_steps(loop: Loop, build: Builder, terms: Sequence[Term]) -> list[Operand]:
    """The operands of one dot, in which the terms of each step stay side by side."""
    pairs = []
    for term in terms:
        assert term.op is not None
        if not term.op.is_dot:
            return [_as_channels(loop, build, x) for x in Contraction.of(term.op.eqn).operands]
        pair = [
            x.with_new_axis(loop.history(x.value), "summed")
            for x in Contraction.of(term.op.eqn).operands
        ]
        if term.negative != terms[0].negative:
            pair[0] = pair[0].holding(build.apply(lax.neg, pair[0].value))
        pairs.append(pair)
    pair = pairs[0] if len(pairs) == 1 else [_side_by_side(build, column) for column in zip(*pairs)]
    is_whole = all(build.graph.shards(x.value, axis) == 1 for x in pair for axis in x.summed)
    # XLA may copy an operand that is summed over several axes.
    return [x.arranged(build, x.storage_order, ["summed"]) if is_whole else x for x in pair]


def _as_channels(loop: Loop, build: Builder, x: Operand) -> Operand:
    """A convolution sums over one axis only, which for a kernel's gradient is the batch."""
    (axis,), sizes = x.summed, shape(x.value)
    steps = build.move_axis(loop.history(x.value), 0, axis)
    return x.holding(build.reshape(steps, with_item(sizes, axis, loop.steps * sizes[axis])))


def _side_by_side(build: Builder, column: Sequence[Operand]) -> Operand:
    """Join operands into one axis for the steps, and one for all else that they sum over."""
    parts = []
    for x in column:
        moved = build.transpose(x.value, [*x.batch, *x.summed, *x.free])
        (steps, *inner), batch, free = x.sizes(x.summed), x.sizes(x.batch), x.sizes(x.free)
        parts.append(build.reshape(moved, (*batch, steps, math.prod(inner), *free)))
    first, axes = len(column[0].batch), tuple(range(len(shape(parts[0]))))
    joined = build.join(parts, first + 1)
    return Operand(joined, axes[:first], axes[first : first + 2], axes[first + 2 :])


def _is_zero(loop: Loop, atom: Atom) -> bool:
    while eqn := loop.outer.producer(atom, "broadcast_in_dim", "pvary"):
        atom = eqn.invars[0]
    return not isinstance(atom, Var) and not shape(atom) and bool(atom.val == 0)
