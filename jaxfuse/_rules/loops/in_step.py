"""The "loops" rule: independent scans of one length become one, whose dots can then be merged."""

import functools
from collections.abc import Hashable, Iterator, Sequence

from jax import lax
from jax.extend.core import JaxprEqn, Var
from jaxfuse._base import compat
from jaxfuse._base.compat import Atom
from jaxfuse._choose.planner import Planner
from jaxfuse._graph.builder import Builder
from jaxfuse._graph.graph import Fact, Graph, Refusal, unscoped
from jaxfuse._graph.loop import Loop, add_loop, has_movable_steps
from jaxfuse._graph.match import Match, Replacements
from jaxfuse._graph.primitives import is_contraction
from jaxfuse._rules.drivers.groups import GroupRule


class Merger(GroupRule):
    def keys(self) -> Iterator[tuple[JaxprEqn, Hashable]]:
        for eqn in filter(has_movable_steps, self.graph.of_kind(["scan"])):
            if compat.contains(eqn.params["jaxpr"], is_contraction):
                yield eqn, (eqn.params["length"], eqn.params["unroll"], eqn.ctx)

    def match(self, key: Hashable, members: Sequence[JaxprEqn]) -> Match:
        joined = functools.partial(_joined, self.graph, self.planner, members)
        # A CPU may run two loops side by side, or make one kernel of each. Joined, it does neither.
        is_cpu = self.planner.is_cpu
        return Match(joined, members, is_same_work=not is_cpu, is_unsure=is_cpu)


def _joined(graph: Graph, planner: Planner, members: Sequence[JaxprEqn]) -> Replacements:
    first, body = members[0], Graph(members[0].params["jaxpr"])
    body.effects = frozenset().union(*(eqn.params["jaxpr"].effects for eqn in members))
    inputs: dict[str, dict[Var, Atom]] = {"consts": {}, "initial": {}, "xs": {}}
    # An operand that two loops share becomes one input, so that their dots share it too.
    known: dict[Hashable, Var] = {}
    carried: dict[Var, Atom] = {}
    stored: dict[Var, Atom] = {}

    def in_step(eqn: JaxprEqn, x: Atom) -> Atom:
        """A loop that runs the other way round has its inputs and outputs reversed."""
        if eqn.params["reverse"] == first.params["reverse"]:
            return x
        if graph.shards(x, 0) > 1:
            raise Refusal("Reversing a sharded axis would move data between devices.")
        earlier = graph.producer(x, "rev")
        if earlier and tuple(earlier.params["dimensions"]) == (0,):
            return earlier.invars[0]
        return Builder(graph, eqn).emit(lax.rev_p, x, dimensions=(0,))

    for eqn in members:
        loop, values = Loop.opened(graph, eqn, planner.options), {}
        for kind, own in inputs.items():
            for inner, atom in getattr(loop, kind).items():
                atom = in_step(eqn, atom) if kind == "xs" else atom
                key = (kind, atom, inner.aval) if kind != "initial" and isinstance(atom, Var) else 0
                if not key or key not in known:
                    known[key] = body.new_input(inner.aval, Fact())
                values[inner], own[known[key]] = known[key], atom
        body.replay(map(loop.moved_out, loop.body.eqns), values)
        outputs = [values[x] if isinstance(x, Var) else x for x in loop.body.outputs]
        carried.update(zip(eqn.outvars[: len(loop.carries)], outputs))
        stored.update(zip(loop.ys, outputs[len(loop.carries) :]))
    body.set_outputs([*carried.values(), *stored.values()])
    results: dict[Var, Atom] = dict(
        zip([*carried, *stored], add_loop(graph, unscoped(first), body, **inputs))
    )
    return results | {y: in_step(graph.source(y), results[y]) for y in stored}
