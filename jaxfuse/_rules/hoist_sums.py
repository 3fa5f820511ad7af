"""The "hoist" rule, third part: dots that are summed step by step become one, after the loop."""

import functools
from collections.abc import Sequence

from jax.extend.core import JaxprEqn, Var
from jaxfuse._base.compat import Atom
from jaxfuse._cost.planner import Planner
from jaxfuse._cost.proposal import Proposal
from jaxfuse._graph.builder import Builder, shape
from jaxfuse._graph.contraction import Contraction
from jaxfuse._graph.loop import Carry, Loop
from jaxfuse._rules.terms import SUMS, Term, read_sum, write_sum


def apply(loop: Loop, planner: Planner) -> None:
    _Sinker(loop, planner).run()


class _Sinker:
    def __init__(self, loop: Loop, planner: Planner) -> None:
        self.loop, self.planner = loop, planner
        self.history = functools.cache(self._history)
        self.saved: dict[Atom, Atom] = {}

    def run(self) -> None:
        loop, body = self.loop, self.loop.body
        body.settle()
        outputs = body.outputs
        kept = [pair for c, after in zip(loop.carries, outputs) if (pair := self._sink(c, after))]
        slices = [*outputs[len(loop.carries) :], *self.saved]
        loop.carries = [carry for carry, _ in kept]
        loop.ys += [var for var in self.saved.values() if isinstance(var, Var)]
        body.set_outputs([*(after for _, after in kept), *slices])

    def _sink(self, carry: Carry, after: Atom) -> tuple[Carry, Atom] | None:
        """What is left of a carry and its next value once its dots have gone, if anything."""
        loop, body = self.loop, self.loop.body
        root = body.producer(after, *SUMS)
        if root is None or body.users[root.outvars[0]] != [None] or not body.sole_user(carry.inner):
            return carry, after
        terms, additions = read_sum(body, root)
        if not any(term.value is carry.inner and not term.negative for term in terms):
            return carry, after
        totals = [self._total(term, carry, additions[0]) for term in terms]
        sunk = [Term(total, t.negative) for t, total in zip(terms, totals) if total is not None]
        if not sunk:
            return carry, after
        left = [term for term, total in zip(terms, totals) if total is None]
        rest = Carry(carry.inner, carry.initial, Var(carry.final.aval)) if len(left) > 1 else None
        if rest:
            sunk.insert(0, Term(rest.final, False))
        elif not self._is_zero(carry.initial):
            sunk.insert(0, Term(carry.initial, False))
        loop.outer.redirect({carry.final: write_sum(Builder(loop.outer, root), sunk)})
        body.changed = True
        return rest and (rest, write_sum(Builder(body, root), left))

    def _total(self, term: Term, carry: Carry, addition: JaxprEqn) -> Atom | None:
        if term.op is None or not term.op.is_dot:
            return None
        loop, op = self.loop, Contraction.of(term.op.eqn)
        unsaved = [
            x.value for x in op.operands if x.value not in loop.xs and x.value not in self.saved
        ]

        def propose(members: Sequence[JaxprEqn]) -> Proposal:
            operands = [x.with_new_axis(self.history(x.value), "summed") for x in op.operands]
            total = term.finish(Builder(loop.outer, members[0]), operands)
            stored = [self.history(value) for value in unsaved]
            return Proposal({carry.final: total}, [addition], loop.body, loop.steps, stored)

        offer = self.planner.choose(loop.outer, "hoist", [[op.eqn]], propose, loop.body)
        if offer is None:
            return None
        self.saved.update((value, self.history(value)) for value in unsaved)
        return offer.proposal.replacements[carry.final]

    def _history(self, value: Var) -> Atom:
        loop = self.loop
        return loop.outer.current(loop.xs[value]) if value in loop.xs else loop.for_all_steps(value)

    def _is_zero(self, atom: Atom) -> bool:
        while eqn := self.loop.outer.producer(atom, "broadcast_in_dim", "pvary"):
            atom = eqn.invars[0]
        return not isinstance(atom, Var) and not shape(atom) and bool(atom.val == 0)
