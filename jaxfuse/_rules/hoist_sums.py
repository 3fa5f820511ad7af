"""The "hoist" rule: dots that are summed step by step become one, after the loop."""

import math
from collections.abc import Sequence

from jax import lax
from jax.extend.core import JaxprEqn, Var
from jaxfuse._base.compat import Atom, aval, name_of
from jaxfuse._cost.planner import Planner
from jaxfuse._cost.proposal import Proposal
from jaxfuse._graph.builder import Builder, shape
from jaxfuse._graph.contraction import Contraction, Operand
from jaxfuse._graph.graph import Graph
from jaxfuse._graph.loop import Carry, Loop
from jaxfuse._rules import joining
from jaxfuse._rules import sum as sum_rule
from jaxfuse._rules.terms import SUMS, Term, dot_behind, read_sum, write_sum


def apply(loop: Loop, planner: Planner) -> None:
    if not loop.is_scan or loop.recomputes:
        return
    loop.body.settle()
    for carry, after in list(zip(loop.carries, loop.body.outputs)):
        _sink(loop, planner, carry, after)


def _sink(loop: Loop, planner: Planner, carry: Carry, after: Atom) -> None:
    body, outer = loop.body, loop.outer
    body.settle()
    root = body.producer(after, *SUMS)
    if root is None or body.users[root.outvars[0]] != [None] or not body.sole_user(carry.inner):
        return
    found = read_sum(body, root)
    terms = [term for term in found.terms if term.value is not carry.inner or term.negative]
    cut, piece = _accumulated_cut(body, terms), terms[0].value if terms else None
    if cut is not None:
        terms = [Term(cut.invars[0], terms[0].negative, *dot_behind(body, cut.invars[0]))]
    members = [term.op.eqn for term in terms if term.op and term.op.is_dot]
    if len(terms) == len(found.terms) or not members:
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

    if offer := planner.choose(
        outer, "hoist", [members], propose, body, question=f"sink {id(carry)}"
    ):
        outer.redirect(offer.proposal.replacements)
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
