"""The "recompute" rule: one scan stores less for another, which works out the rest.

A gradient's forward loop stores every factor of its backward loop at every step: `s` and
`s * (1 - s)` alike, and even weights that never change. The cheapest set to store is a minimum cut.
"""

import functools
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Var
from jaxfuse._base import compat
from jaxfuse._base.compat import Atom, aval, name_of
from jaxfuse._base.platforms import Work, copying
from jaxfuse._choose.planner import Planner
from jaxfuse._graph.bodies import bodies_of
from jaxfuse._graph.graph import Fact, Graph
from jaxfuse._graph.loop import Loop, add_loop, has_movable_steps
from jaxfuse._graph.match import Match, Replacements
from jaxfuse._graph.primitives import ARITHMETIC, CONTRACTIONS, CUTS, ELEMENTWISE, VIEWS

# This rule only pays in a program that has a dot or a convolution.
OPERATIONS, NEEDS, TAKES_ANY_OPERANDS = ["scan"], CONTRACTIONS, True
# SciPy's capacities are 32-bit integers.
_ALL_COSTS, _UNCUTTABLE = 2**24, 2**26


class Choice(NamedTuple):
    # The stored arrays that only the reader uses, each with its value in the writer's body.
    passed: dict[Var, Atom]
    # The values that the reader gets, and the equations that it repeats.
    given: list[Var]
    repeated: list[JaxprEqn]


def match(graph: Graph, eqn: JaxprEqn, planner: Planner) -> Match | None:
    ys = eqn.outvars[compat.scan_counts(eqn)[1] :] if has_movable_steps(eqn) else ()
    readers = {y: x for y in ys if (x := graph.sole_user(y)) and _reads_slices(graph, x, y)}
    if not readers:
        return None
    writer, reader = Loop.opened(graph, eqn, planner.options), statistics.mode(readers.values())
    stored = zip(writer.ys, writer.body.outputs[len(writer.carries) :])
    choice = _choose(writer, planner, {y: x for y, x in stored if readers.get(y) is reader})
    if choice is None:
        return None
    # In a narrow type, XLA:CPU converts around each operation that is repeated.
    types = (aval(y).dtype for y in choice.passed)
    is_narrow = any(jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4 for dtype in types)
    both = functools.partial(_both_loops, writer, reader, choice, planner)
    return Match(both, [eqn, reader], is_same_work=not (is_narrow and planner.is_cpu))


def _reads_slices(graph: Graph, eqn: JaxprEqn, value: Var) -> bool:
    graph.refresh(eqn)
    return has_movable_steps(eqn) and bodies_of(eqn)[0].passing[eqn.invars.index(value)] == "sliced"


def _choose(writer: Loop, planner: Planner, passed: dict[Var, Atom]) -> Choice | None:
    body, invariant = writer.body, writer.invariants()
    # A processor takes longer over an exponential than over storing its result.
    cheap = (ARITHMETIC if planner.is_cpu else ELEMENTWISE) | VIEWS | CUTS | {"slice"}
    wanted = dict.fromkeys(x for x in passed.values() if isinstance(x, Var))
    needs: dict[Var, list[Var] | None] = {}
    pending = [x for x in wanted if x not in invariant]
    while pending:
        if (value := pending.pop()) not in needs:
            eqn = body.producer(value, *cheap)
            own = (
                [x for x in eqn.invars if isinstance(x, Var) and x not in invariant] if eqn else []
            )
            needs[value] = own if eqn else None
            pending += own
    outputs = zip(writer.ys, body.outputs[len(writer.carries) :])
    at_hand = {*writer.xs, *(x for y, x in outputs if y not in passed and isinstance(x, Var))}

    def cost(value: Var) -> float:
        entries = planner.entries(value) * aval(value).dtype.itemsize / 4
        seconds = planner.platform.seconds(Work(launches=1) + copying(entries))
        return seconds / 2 if value in at_hand else seconds

    given, made = _minimum_cut(needs, [x for x in wanted if x in needs], list(map(cost, needs)))
    if set(given) == set(wanted) and len(wanted) == len(passed):
        return None
    repeated = sorted({body.source(x) for x in made}, key=body.position.__getitem__)
    used = [*wanted, *(x for eqn in repeated for x in eqn.invars if isinstance(x, Var))]
    return Choice(passed, [*given, *dict.fromkeys(x for x in used if x in invariant)], repeated)


def _minimum_cut(
    needs: dict[Var, list[Var] | None], wanted: Sequence[Var], costs: Sequence[float]
) -> tuple[list[Var], list[Var]]:
    """The cheapest values to store, as late as can be, and those that then follow from them.

    `needs` has None for a value that cannot be computed again.
    """
    # Importing SciPy at the top would add a tenth of a second to every program's first call.
    from scipy.sparse import csgraph, csr_array

    # Each value is an edge from an even node to the next. The flow runs against the computation.
    node = {value: 2 * index + 2 for index, value in enumerate(needs)}
    edges = {(0, node[value]): _UNCUTTABLE for value in wanted}
    scale = _ALL_COSTS / (sum(costs) or 1)
    for (value, operands), cost in zip(needs.items(), costs):
        edges[node[value], node[value] + 1] = 1 + int(cost * scale)
        ends = [1] if operands is None else map(node.__getitem__, operands)
        edges |= {(node[value] + 1, end): _UNCUTTABLE for end in ends}
    size, places = 2 * len(node) + 2, np.array(list(edges), np.int32).reshape(-1, 2).T
    network = csr_array((np.array(list(edges.values()), np.int32), tuple(places)), (size, size))
    spare = (network - csgraph.maximum_flow(network, 0, 1).flow) > 0
    reached = set(csgraph.breadth_first_order(spare, 0, return_predecessors=False))
    made = [value for value in needs if node[value] + 1 in reached]
    return [x for x in needs if node[x] in reached and node[x] + 1 not in reached], made


def _both_loops(writer: Loop, eqn: JaxprEqn, choice: Choice, planner: Planner) -> Replacements:
    graph, invariant, count = writer.outer, writer.invariants(), len(writer.carries)
    reader = Loop.opened(graph, eqn, planner.options)
    results = list(zip(writer.eqn.outvars, writer.body.outputs))
    kept = [(old, x) for old, x in results if old not in choice.passed]
    stored = [x for _, x in kept[count:]]
    stored += [x for x in choice.given if x not in (*invariant, *writer.xs, *stored)]
    writer.body.set_outputs([*writer.body.outputs[:count], *stored])
    written = add_loop(graph, writer.eqn, writer.body, writer.consts, writer.initial, writer.xs)
    arrays = {x: y for x, y in zip(stored, written[count:]) if isinstance(x, Var)} | writer.xs

    body = reader.body
    xs = {inner: atom for inner, atom in reader.xs.items() if atom not in choice.passed}
    values: dict[Var, Atom] = {}
    for value in choice.given:
        values[value] = inner = body.new_input(value.aval, Fact())
        if value in invariant:
            (reader.consts[inner],) = writer.before_loop([value])
        else:
            xs[inner] = arrays[value]
    _repeat(body, choice.repeated, values)
    for inner in reader.xs.keys() - xs.keys():
        value = choice.passed[reader.xs[inner]]  # pyright: ignore[reportArgumentType]
        body.redirect({inner: values[value] if isinstance(value, Var) else value})
    read = add_loop(graph, reader.eqn, body, reader.consts, reader.initial, xs)
    return dict(zip((old for old, _ in kept), written)) | dict(zip(eqn.outvars, read))


def _repeat(body: Graph, eqns: Sequence[JaxprEqn], values: dict[Var, Atom]) -> None:
    """One piece of a split may be stored while another is cut again."""
    for eqn in eqns:
        given = {x: values[x] for x in eqn.outvars if name_of(eqn) in CUTS and x in values}
        body.replay([eqn], values)
        values.update(given)
