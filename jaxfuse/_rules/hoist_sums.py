"""The "hoist" rule: dots and sums that are added up step by step become one, after the loop."""

import math
from collections.abc import Sequence

from jax import lax
from jax.extend.core import JaxprEqn, Var
from jaxfuse._base.compat import Atom, aval, name_of
from jaxfuse._cost.planner import Planner, Propose
from jaxfuse._cost.proposal import Proposal
from jaxfuse._graph.builder import Builder, shape
from jaxfuse._graph.contraction import Contraction, Operand
from jaxfuse._graph.graph import Graph
from jaxfuse._graph.loop import Carry, Loop
from jaxfuse._rules import joining
from jaxfuse._rules import sum as sum_rule
from jaxfuse._rules.terms import SUMS, Sum, Term, dot_behind, read_sum, write_sum


def apply(loop: Loop, planner: Planner) -> None:
    if not loop.is_scan or loop.recomputes:
        return
    # Dots go first, since the sums can often use what is stored for them.
    for sink in _sink_dots, _sink_reduction:
        for carry in list(loop.carries):
            loop.body.settle()
            root = loop.body.producer(loop.body.outputs[loop.carries.index(carry)], *SUMS)
            if (
                root
                and loop.body.users[root.outvars[0]] == [None]
                and loop.body.sole_user(carry.inner)
            ):
                found = read_sum(loop.body, root)
                terms = [t for t in found.terms if t.value is not carry.inner or t.negative]
                if len(terms) < len(found.terms):
                    sink(loop, planner, carry, Sum(terms, found.additions))


def _sink_reduction(loop: Loop, planner: Planner, carry: Carry, found: Sum) -> None:
    """As for a bias's gradient. A narrow type would not hold the whole sum as the steps did."""
    body, term = loop.body, found.terms[0]
    eqn = body.producer(body.viewed(term.value), "reduce_sum") if len(found.terms) == 1 else None
    dtype = aval(carry.final).dtype
    if eqn is None or dtype.itemsize < 4 or eqn.params.get("out_sharding") is not None:
        return
    views = body.ancestors([term.value], {eqn})
    is_reshaped = all(name_of(view) in ("reshape", "squeeze") for view in views)
    is_stored = loop.stored(eqn.invars[0]) is not None
    if not (is_stored and is_reshaped and shape(term.value) == shape(carry.final)):
        return

    def propose(members: Sequence[JaxprEqn]) -> Proposal:
        build, axes = Builder(loop.outer, eqn), (0, *(axis + 1 for axis in eqn.params["axes"]))
        value = build.emit(
            eqn.primitive, loop.history(eqn.invars[0]), **eqn.params | {"axes": axes}
        )
        whole = Term(build.reshape(value, shape(term.value)), term.negative)
        total = write_sum(build, [Term(carry.initial, False), whole], dtype)
        return Proposal({carry.final: total}, found.additions, loop)

    _decide(loop, planner, carry, [eqn], propose)


def _sink_dots(loop: Loop, planner: Planner, carry: Carry, found: Sum) -> None:
    body, outer, terms, root = loop.body, loop.outer, found.terms, found.additions[0]
    cut, piece = _accumulated_cut(body, terms), terms[0].value if terms else None
    if cut is not None:
        terms = [Term(cut.invars[0], terms[0].negative, *dot_behind(body, cut.invars[0]))]
    members = [term.op.eqn for term in terms if term.op and term.op.is_dot]
    if not members:
        return
    if len(members) < len(terms) or len({sum_rule.key(body, term) for term in terms}) > 1:
        reason = "Its running sum has terms of another kind too, which may be there to cancel it."
        planner.near_miss(body, "hoist", members, reason)
        return

    def propose(members: Sequence[JaxprEqn]) -> Proposal:
        build, first = Builder(outer, members[0]), terms[0]
        operands = _for_all_steps(loop, build, terms)
        start = [] if _is_zero(loop, carry.initial) else [Term(carry.initial, False)]
        value = first.finish(build, operands, is_whole_sum=not start)
        if cut is not None:
            value = build.emit_all(cut.primitive, [value], **cut.params)[cut.outvars.index(piece)]
        dots = Term(value, first.negative)
        total = write_sum(Builder(outer, root), [*start, dots], aval(carry.final).dtype)
        entries = joining.elements(planner, first.value) * planner.sizes[0](loop.steps)
        credit = planner.machine.time({"accumulate": entries})
        return Proposal({carry.final: total}, found.additions, loop, credit=credit)

    _decide(loop, planner, carry, members, propose)


def _decide(
    loop: Loop, planner: Planner, carry: Carry, members: Sequence[JaxprEqn], propose: Propose
) -> None:
    question = f"sink {id(carry)}"
    if offer := planner.choose(loop.outer, "hoist", [members], propose, loop.body, question):
        loop.outer.redirect(offer.proposal.replacements)
        loop.drop(carry)


def _accumulated_cut(body: Graph, terms: Sequence[Term]) -> JaxprEqn | None:
    """The split that hands each running sum its piece, as for a weight that is joined in a loop."""
    cut = body.producer(terms[0].value, "split") if len(terms) == 1 else None
    users = (user for piece in (cut.outvars if cut else ()) for user in body.users.get(piece, ()))
    is_summed = (u and name_of(u) in SUMS and body.users[u.outvars[0]] == [None] for u in users)
    return cut if all(is_summed) else None


def _for_all_steps(loop: Loop, build: Builder, terms: Sequence[Term]) -> list[Operand]:
    """The operands of one dot, in which the terms of each step stay side by side."""
    pairs = []
    for term in terms:
        assert term.op is not None
        pair = [
            x.with_new_axis(loop.history(x.value), "summed")
            for x in Contraction.of(term.op.eqn).operands
        ]
        if term.negative != terms[0].negative:
            pair[0] = pair[0].holding(build.apply(lax.neg, pair[0].value))
        pairs.append(pair)
    if len(pairs) == 1:
        return pairs[0]
    return [_side_by_side(build, column) for column in zip(*pairs)]


def _side_by_side(build: Builder, column: Sequence[Operand]) -> Operand:
    """With one axis for the steps, and one for all else that the operands sum over."""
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
