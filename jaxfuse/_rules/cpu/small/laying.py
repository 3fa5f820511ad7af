"""Add the equations of some regions to their graphs, with each lane last."""

from collections.abc import Collection, Mapping, Sequence, Set
from typing import Any

from jax.extend.core import JaxprEqn, Var
from jaxfuse._base.compat import Atom, Jaxpr, aval, name_of
from jaxfuse._graph.bodies import bodies_of, body_params
from jaxfuse._graph.builder import Builder, shape
from jaxfuse._graph.following import Nest, passing_axes, values_of
from jaxfuse._graph.graph import Fact, Graph, unscoped
from jaxfuse._graph.match import Replacements
from jaxfuse._graph.relabelling import Order, reordered, with_last
from jaxfuse._graph.resizing import results_of
from jaxfuse._graph.splice import splice_in
from jaxfuse._graph.storing import stored_p
from jaxfuse._rules.cpu.small.finishing import finished
from jaxfuse._rules.cpu.small.regions import Region, Step, is_moved, lane_of
from jaxfuse._rules.cpu.small.writing import written_out


def laid_out(nest: Nest, regions: Collection[Region], eqns: Sequence[JaxprEqn]) -> Replacements:
    """New values for the results of `eqns`, which are among the outermost of the nest."""
    graph = nest.graph
    withheld, graph.withheld = graph.withheld, set(eqns)
    try:
        steps = {eqn: step for region in regions for eqn, step in region.steps.items()}
        layer = _Layer(nest, steps, {x for region in regions for x in region.linked}, graph)
        for eqn in eqns:
            graph.refresh(eqn)
            layer.add(eqn)
        ends = results_of(graph, eqns)
        results = [layer.get(x, None, graph.definition[x]) for x in ends]
        return dict(zip(ends, finished(graph, results, layer.untouched)))
    finally:
        graph.withheld = withheld


class _Layer:
    """The new values of one graph."""

    def __init__(
        self, nest: Nest, steps: Mapping[JaxprEqn, Step], linked: Set[Var], graph: Graph
    ) -> None:
        self.nest, self.steps, self.linked, self.graph = nest, steps, linked, graph
        # For each old value, its copies, by the axis that is last in them.
        self.made: dict[Var, dict[int | None, Atom]] = {}
        # The copies of equations that are in no region.
        self.untouched: set[JaxprEqn] = set()

    def get(self, value: Atom, lane: int | None, user: JaxprEqn) -> Atom:
        rank, build = len(shape(value)), Builder(self.graph, user)
        if not isinstance(value, Var):
            return build.transpose(value, with_last(lane, rank))
        copies = self.made.setdefault(value, {None: value})
        if lane not in copies:
            had, copy = next(iter(copies.items()))
            crosses = is_moved(value, lane) or is_moved(value, had)
            order = list(map(with_last(had, rank).index, with_last(lane, rank)))
            # Fused with the transpose, the arithmetic would run in the slow order.
            if crosses and had is not None and not self.graph.producer(copy, "stored"):
                copy = build.emit(stored_p, copy)
            sizes = [shape(copy)[axis] for axis in order]
            # XLA would give even a transpose that moves nothing a layout of its own.
            copies[lane] = build.transpose(copy, order) if crosses else build.reshape(copy, sizes)
        return copies[lane]

    def add(self, eqn: JaxprEqn) -> None:
        values, count = values_of(eqn), len(eqn.invars)
        step = self.steps.get(eqn)
        if eqn in self.nest.bodies:
            lanes = self._lanes_at_the_border(eqn)
        else:
            lanes = step.lanes if step else [None] * len(values)
        operands = [self.get(x, lane, eqn) for x, lane in zip(eqn.invars, lanes)]
        orders = [with_last(lane, len(shape(x))) for x, lane in zip(values, lanes)]
        if step and step.writing:
            results = self._written(eqn, step, operands, orders)
        elif step and name_of(eqn) == "dot_general":
            results = [self._dot(eqn, step, operands, orders)]
        else:
            params = eqn.params
            if step:
                operands, params = reordered(eqn, operands, orders)
            elif eqn in self.nest.bodies:
                bodies = [self._body(x, eqn, lanes[count:]) for x in self.nest.bodies[eqn]]
                params = params | body_params(eqn, bodies)
            made = [Var(_type(x, lane)) for x, lane in zip(eqn.outvars, lanes[count:])]
            results = self.graph.add(eqn.replace(list(operands), made, params=params))
            self.untouched.update(map(self.graph.source, () if step else results))
        for old, lane, new in zip(eqn.outvars, lanes[count:], results):
            self.made[old] = {lane: new}

    def _lanes_at_the_border(self, eqn: JaxprEqn) -> list[int | None]:
        """Those of the operands and the results of an equation with bodies."""
        lanes: list[int | None] = [None] * len(eqn.invars)
        for graph, body in zip(self.nest.bodies[eqn], bodies_of(eqn)):
            for inner, index, how in zip(graph.inputs, body.operands, body.passing):
                if (lane := self._linked_lane(inner)) is not None:
                    lanes[index] = lane + (how == "sliced")
        for result, inner in zip(eqn.outvars, self.nest.bodies[eqn][-1].outputs):
            lane, is_stacked = lane_of(inner), len(shape(result)) > len(shape(inner))
            is_laid = lane is not None and is_moved(inner, lane) and result in self.linked
            lanes.append((lane or 0) + is_stacked if is_laid else None)
        return lanes

    def _linked_lane(self, value: Var) -> int | None:
        return lane_of(value) if value in self.linked else None

    def _written(
        self, eqn: JaxprEqn, step: Step, operands: Sequence[Atom], orders: Sequence[Order]
    ) -> Sequence[Atom]:
        assert step.writing
        function, settings, names, *_ = step.writing
        names = tuple(tuple(own[axis] for axis in order) for own, order in zip(names, orders))
        static = {"function": function, "settings": settings, "names": names}
        is_wide = any(aval(x).dtype.name.endswith(("t64", "128")) for x in operands)
        return splice_in(Builder(self.graph, eqn), written_out, operands, static, is_wide)

    def _dot(
        self, eqn: JaxprEqn, step: Step, operands: Sequence[Atom], orders: Sequence[Order]
    ) -> Atom:
        build, params = Builder(self.graph, eqn), reordered(eqn, operands, orders)[1]
        # The result ends in the free axes of the right operand.
        sides = (1, 0) if step.lanes[1] is None else (0, 1)
        numbers = tuple(tuple(role[side] for side in sides) for role in params["dimension_numbers"])
        params["dimension_numbers"] = numbers
        result = build.emit(eqn.primitive, *(operands[side] for side in sides), **params)
        old, new = (passing_axes(self.graph, x) or [] for x in (eqn, self.graph.source(result)))
        same = {old[side][a]: x for side, own in zip(sides, new) for a, x in zip(orders[side], own)}
        return build.transpose(result, [new[2].index(same[old[2][axis]]) for axis in orders[2]])

    def _body(self, old: Graph, eqn: JaxprEqn, lanes: Sequence[int | None]) -> Jaxpr:
        """`lanes` are those of the results of `eqn`."""
        graph = Graph(old.like)
        graph.traces = self.graph.traces
        layer = _Layer(self.nest, self.steps, self.linked, graph)
        for x in old.inputs:
            lane = self._linked_lane(x)
            layer.made[x] = {lane: graph.new_input(_type(x, lane), Fact())}
        for each in old.eqns:
            layer.add(each)
        is_a_test = name_of(eqn) == "while" and old is self.nest.bodies[eqn][0]
        outputs = [
            layer.get(x, None if lane is None or is_a_test else lane_of(x), unscoped(eqn))
            for x, lane in zip(old.outputs, lanes)
        ]
        graph.set_outputs(finished(graph, outputs, layer.untouched))
        return graph.to_jaxpr()


def _type(value: Atom, lane: int | None) -> Any:
    if lane is None:
        return aval(value)
    sizes = shape(value)
    return aval(value).update(shape=tuple(sizes[axis] for axis in with_last(lane, len(sizes))))
