"""Run the rules over a jaxpr and over the bodies in it."""

import importlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import Any

import jax
from jax.extend.core import JaxprEqn
from jaxfuse._base import compat
from jaxfuse._base.compat import Jaxpr, Spec, name_of
from jaxfuse._base.options import Options
from jaxfuse._base.rules import TABLE, Rule
from jaxfuse._choose.planner import Planner
from jaxfuse._engine.packed_operands import unpack_inside
from jaxfuse._graph import sharding
from jaxfuse._graph.bodies import CALLS, LOOPS, WITH_BODIES, Body, bodies_of, body_params
from jaxfuse._graph.graph import Fact, Graph
from jaxfuse._graph.load import Loader
from jaxfuse._graph.loop import Loop, steps_of
from jaxfuse._graph.mapping import with_each_eqn
from jaxfuse._graph.pinning import as_written_if_exact
from jaxfuse._graph.primitives import CONTRACTIONS
from jaxfuse._rules.cpu.convolutions import paths
from jaxfuse._rules.drivers import groups, loops, operations

RULES = [(rule, importlib.import_module(f"jaxfuse._rules.{rule.module}")) for rule in TABLE]


@dataclass(frozen=True)
class Setting:
    """What is known about a program's inputs and about the devices that it will run on."""

    facts: tuple[Fact, ...]
    # The mesh axes that the compiler partitions over, or None if it does not partition.
    mesh: tuple[tuple[str, int], ...] | None = None
    output_specs: tuple[Spec | None, ...] = ()
    # How many devices the program spans. Only races read this.
    devices: int = field(default=1, compare=False)
    platforms: tuple[str, ...] = field(default_factory=lambda: (jax.default_backend(),))
    # For a program on one device: a device of its platform to compile for, at hand or not.
    compiler: Any = field(default=None, compare=False)


def is_of_interest(jaxpr: Jaxpr) -> bool:
    """Whether it holds, at any depth, an operation that some rule looks at."""
    names = frozenset().union(*(_operations(module) for _, module in RULES))
    return compat.contains(jaxpr, lambda eqn: name_of(eqn) in names)


def _operations(rule: ModuleType) -> frozenset[str]:
    return frozenset(getattr(rule, "NEEDS", getattr(rule, "OPERATIONS", CONTRACTIONS)))


def rewrite(
    jaxpr: Jaxpr, setting: Setting, planner: Planner, always_normalise: bool = False
) -> Jaxpr:
    """A faster jaxpr with the same inputs and outputs, or `jaxpr` itself if nothing merges."""
    recomputes = planner.options.checkpointed or _checkpoints_a_loop(jaxpr, differentiated=True)
    loader = Loader(planner.options, rounds_matrices=setting.platforms != ("cpu",))
    rewriter = _Rewriter(planner, loader, recomputes)
    mesh = None if setting.mesh is None else dict(setting.mesh)
    graph = loader.load(jaxpr, setting.facts, mesh)
    sharding.propagate(graph, setting.output_specs)
    planner.budget.open(graph)
    rewriter.improve(graph)
    if graph.changed:
        planner.budget.close([graph, *rewriter.bodies])
    if not (graph.changed or always_normalise):
        return jaxpr
    rewritten = graph.to_jaxpr()
    return with_each_eqn(rewritten, as_written_if_exact) if loader.rounds_matrices else rewritten


class _Rewriter:
    def __init__(self, planner: Planner, loader: Loader, recomputes: bool) -> None:
        self.planner = planner
        # For each turn of each file: its first line in the table, the file, and its names in use.
        self.rules: list[tuple[Rule, ModuleType, list[str]]] = []
        for module, lines in itertools.groupby(RULES, key=lambda pair: pair[1]):
            here = (rule for rule, _ in lines if planner.is_cpu or not rule.is_for_cpu)
            if used := [rule for rule in here if planner.uses(rule.name) or rule.repairs]:
                self.rules.append((used[0], module, [rule.name for rule in used]))
        self.loader = loader
        self.recomputes = recomputes
        self.bodies: list[Graph] = []
        self.done: dict[tuple, tuple[Jaxpr, int, int]] = {}

    def improve(self, graph: Graph) -> None:
        self._run("first", graph)
        for eqn in graph.of_kind(WITH_BODIES):
            self._enter(graph, eqn)
        self._run("graph", graph)

    def _run(self, turn: str, graph: Graph) -> None:
        for rule, module, names in self.rules:
            if rule.turn == turn:
                sharding.propagate(graph)
                if rule.is_merge:
                    groups.run(rule.name, module, graph, self.planner)
                else:
                    operations.run(names, module, graph, self.planner)

    def _run_on(self, turn: str, loop: Loop) -> list[JaxprEqn] | None:
        """The equations that have taken the loop's place, if any have."""
        for rule, module, _ in self.rules:
            if rule.turn == turn and loop.holds(_operations(module)):
                successors = loops.run(rule.name, module, loop, self.planner)
                if successors is not None:
                    return successors
        return None

    def _enter(self, graph: Graph, eqn: JaxprEqn) -> None:
        graph.refresh(eqn)
        if not any(is_of_interest(body.jaxpr) for body in bodies_of(eqn)):
            return
        unpack_inside(graph, eqn, self.loader)
        bodies = bodies_of(eqn)
        if _is_open_loop(eqn) and not (self.planner.is_cpu and paths.must_stay_in(graph, eqn)):
            self._enter_loop(graph, eqn, bodies)
            return
        new = [self._rewritten(graph, eqn, body) for body in bodies]
        if any(jaxpr is not body.jaxpr for jaxpr, body in zip(new, bodies)):
            graph.substitute(eqn, eqn.invars, **body_params(eqn, new))

    def _enter_loop(self, graph: Graph, eqn: JaxprEqn, bodies: Sequence[Body]) -> None:
        for test in bodies[:-1]:
            if (condition := self._rewritten(graph, eqn, test)) is not test.jaxpr:
                graph.substitute(eqn, eqn.invars, cond_jaxpr=condition)
        inside = self._inside(graph, eqn, bodies[-1], hoisting=True)
        body = self._load(graph, eqn, bodies[-1].jaxpr, *inside)
        loop = Loop(graph, eqn, bodies[-1], body, self.recomputes)
        if (successors := self._run_on("instead", loop)) is not None:
            graph.settle()
            sharding.propagate(graph)
            for successor in successors:
                self._enter(graph, successor)
            return
        self._run_on("before", loop)
        self.improve(body)
        loop.lift_added_work()
        self._run_on("after", loop)
        self._run("last", body)
        if body.changed:
            loop.close()

    def _rewritten(self, graph: Graph, eqn: JaxprEqn, body: Body) -> Jaxpr:
        """A body that is called again is rewritten once, and reported each time."""
        facts, mesh = self._inside(graph, eqn, body, hoisting=False)
        key = (
            body.jaxpr,
            mesh is None,
            graph.is_nested,
            name_of(eqn),
            *((fact.reuse, fact.spec) for fact in facts),
        )
        recorded = self.planner.record.groups
        if key in self.done:
            jaxpr, start, end = self.done[key]
            recorded += recorded[start:end]
            return jaxpr
        start, inner = len(recorded), self._load(graph, eqn, body.jaxpr, facts, mesh)
        self.improve(inner)
        self._run("last", inner)
        self.done[key] = inner.to_jaxpr() if inner.changed else body.jaxpr, start, len(recorded)
        return self.done[key][0]

    def _load(
        self,
        outer: Graph,
        eqn: JaxprEqn,
        jaxpr: Jaxpr,
        facts: Sequence[Fact],
        mesh: Mapping[str, int] | None,
    ) -> Graph:
        graph = self.loader.load(jaxpr, facts, mesh)
        graph.is_nested = outer.is_nested or name_of(eqn) not in CALLS
        graph.callers, graph.program = (*outer.callers, eqn), outer.program
        steps = self.planner.sizes[0](steps_of(eqn)) if name_of(eqn) in LOOPS else 1
        graph.runs = outer.runs * max(1, steps)
        sharding.propagate(graph)
        self.bodies.append(graph)
        return graph

    def _inside(
        self, graph: Graph, eqn: JaxprEqn, body: Body, hoisting: bool
    ) -> tuple[list[Fact], Mapping[str, int] | None]:
        """The facts about a body's inputs, and the mesh axes that the compiler partitions there."""
        facts = []
        for index, how in zip(body.operands, body.passing):
            outside = graph.fact(eqn.invars[index])
            if how == "whole" and hoisting:
                reuse = outside.reuse * self.planner.sizes[0](steps_of(eqn))
            else:
                # Only work on packed weights can leave any other kind of body.
                is_packed = outside.is_packed and outside.path and how != "carried"
                reuse = outside.reuse if is_packed else 1
            spec = outside.spec and outside.spec[how == "sliced" :]
            facts.append(Fact(outside.path, reuse, spec, how == "sliced"))
        return sharding.inside_call(eqn, facts, graph.mesh, self.planner.options.forced)


def _is_open_loop(eqn: JaxprEqn) -> bool:
    """Whether it is a loop that work can move in and out of."""
    has_steps = name_of(eqn) in LOOPS and steps_of(eqn) not in (0, 1)
    return has_steps and not any(map(compat.is_state, eqn.effects))


def for_derivatives(jaxpr: Jaxpr, options: Options) -> Options:
    """A forward pass that is split from its backward pass no longer shows its checkpoints."""
    recomputes = _checkpoints_a_loop(jaxpr, differentiated=False)
    return replace(options, checkpointed=True) if recomputes else options


def _checkpoints_a_loop(jaxpr: Jaxpr, differentiated: bool) -> bool:
    """Whether a loop recomputes values to save memory, or will once it is differentiated."""

    def is_checkpoint(eqn: JaxprEqn) -> bool:
        if name_of(eqn) == "remat2":
            return eqn.params["differentiated"] >= differentiated
        # Under `jax_remat3` it is a high-level operation, and leaves only a scope's name behind.
        is_high = type(eqn.params.get("_prim")).__name__ == "RematTraced"
        return is_high or "rematted_computation" in str(eqn.source_info.name_stack)

    def in_loop(eqn: JaxprEqn) -> bool:
        return name_of(eqn) == "scan" and compat.contains(eqn.params["jaxpr"], is_checkpoint)

    return compat.contains(jaxpr, in_loop)
