"""Copy equations so that they work on a part of an axis that they all pass on."""

from collections.abc import Mapping, Sequence
from typing import Any

from jax.extend.core import JaxprEqn, Var
from jaxfuse._base.compat import Atom, Jaxpr, aval, name_of
from jaxfuse._base.sequences import with_item
from jaxfuse._graph.bodies import body_params
from jaxfuse._graph.builder import Builder, shape
from jaxfuse._graph.graph import Fact, Graph, unscoped
from jaxfuse._graph.predicates import members_of

# For each value that has the axis, its place.
Axes = Mapping[Var, int]


def cut_to(eqn: JaxprEqn, size: int, first: int | None, last: int | None) -> dict[str, Any]:
    """Its parameters, if this axis of its first operand and this of its result have this size."""
    axes: dict[str, int | None] = dict.fromkeys(("limit_indices", "slice_sizes"), first)
    if not name_of(eqn).startswith("random_"):
        axes |= dict.fromkeys(("shape", "new_sizes"), last)
    return {
        key: value if (axis := axes.get(key)) is None else with_item(value, axis, size)
        for key, value in eqn.params.items()
    }


def inputs_of(eqns: Sequence[JaxprEqn]) -> list[Var]:
    made = {x for eqn in eqns for x in eqn.outvars}
    used = (x for eqn in eqns for x in eqn.invars if isinstance(x, Var) and x not in made)
    return list(dict.fromkeys(used))


def results_of(graph: Graph, eqns: Sequence[JaxprEqn]) -> list[Var]:
    """What they make for the rest of the graph."""
    inside = set(eqns)
    return [x for eqn in eqns for x in eqn.outvars if not inside.issuperset(graph.users.get(x, ()))]


class Resizer:
    def __init__(self, axes: Axes, size: int, bodies: Mapping[JaxprEqn, Sequence[Graph]]) -> None:
        self.axes, self.size, self.bodies = axes, size, bodies

    def copied(
        self, like: Jaxpr, inputs: Sequence[Var], eqns: Sequence[JaxprEqn], outputs: Sequence[Atom]
    ) -> Graph:
        graph = Graph(like)
        values: dict[Var, Atom] = {x: graph.new_input(self._type(x), Fact()) for x in inputs}
        for eqn in eqns:
            operands = [values[x] if isinstance(x, Var) else x for x in eqn.invars]
            results = [Var(self._type(x)) for x in eqn.outvars]
            made = graph.add(eqn.replace(operands, results, params=self._params(eqn)))
            values.update(zip(eqn.outvars, made))
        graph.set_outputs(values[x] if isinstance(x, Var) else x for x in outputs)
        return graph

    def _params(self, eqn: JaxprEqn) -> dict[str, Any]:
        if eqn not in self.bodies:
            ends = (
                x[0] if x and isinstance(x[0], Var) else None for x in (eqn.invars, eqn.outvars)
            )
            return cut_to(eqn, self.size, *(x and self.axes.get(x) for x in ends))
        bodies = [self.copied(x.like, x.inputs, x.eqns, x.outputs) for x in self.bodies[eqn]]
        # With one member, a loop needs no choice between the old and the new values.
        if members_of(eqn) and shape(test := bodies[0].outputs[0]) == (1,):
            bodies[0].set_outputs([Builder(bodies[0], unscoped(eqn)).reshape(test, ())])
        return eqn.params | body_params(eqn, [body.to_jaxpr() for body in bodies])

    def _type(self, x: Var) -> Any:
        axis = self.axes.get(x)
        return (
            aval(x) if axis is None else aval(x).update(shape=with_item(shape(x), axis, self.size))
        )
