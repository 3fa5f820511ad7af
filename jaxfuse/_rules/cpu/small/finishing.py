"""Turn a region's new equations into real pairs, and store what takes longer to compute again."""

from collections.abc import Callable, Sequence

from jax.extend.core import JaxprEqn, Var
from jaxfuse._base.compat import Atom, name_of
from jaxfuse._base.platforms import CPU
from jaxfuse._graph.builder import Builder, entries
from jaxfuse._graph.graph import Graph
from jaxfuse._graph.primitives import ARITHMETIC, ELEMENTWISE, JOINS
from jaxfuse._graph.rereading import FUSED, worth_storing
from jaxfuse._graph.storing import stored_p
from jaxfuse._rules.cpu.small.pairs import on_parts
from jaxfuse._rules.cpu.small.regions import has_a_plain_type

# It gives an equation's results from new operands, or None to have it copied.
Change = Callable[[Builder, JaxprEqn, Sequence[Atom]], Sequence[Atom] | None]


def finished(graph: Graph, results: Sequence[Atom], untouched: set[JaxprEqn]) -> list[Atom]:
    """`results` anew. The equations that lead to them are changed, but for those `untouched`."""
    results = _replayed(graph, results, untouched, on_parts)
    eqns = graph.added_for(results)
    operations: dict[Atom, int] = {}
    for eqn in (eqn for eqn in eqns if name_of(eqn) in FUSED):
        own = (name_of(eqn) in ELEMENTWISE) * (1 if name_of(eqn) in ARITHMETIC else CPU.tile)
        own += sum(operations.get(x, 0) for x in eqn.invars if isinstance(x, Var))
        operations.update(dict.fromkeys(eqn.outvars, min(own, CPU.lanes)))

    def pays(eqn: JaxprEqn, times: float) -> bool:
        x, name = eqn.outvars[0], name_of(eqn)
        is_made = (name in ELEMENTWISE and name != "complex") or name in JOINS
        is_costly = operations[x] * (times - 1) >= CPU.tile
        return is_made and is_costly and has_a_plain_type(x) and _is_ours(eqn, untouched)

    kept = worth_storing(eqns, results, pays)

    def store(build: Builder, eqn: JaxprEqn, operands: Sequence[Atom]) -> list[Atom] | None:
        if eqn.outvars[0] not in kept:
            return None
        return [build.emit(stored_p, build.emit(eqn.primitive, *operands, **eqn.params))]

    return _replayed(graph, results, set(), store)


def _is_ours(eqn: JaxprEqn, untouched: set[JaxprEqn]) -> bool:
    """A tiny value may be stored wherever it is, since our new equations read it many times."""
    return eqn not in untouched or entries(eqn.outvars[0]) <= CPU.fused_matrix_entries


def _replayed(
    graph: Graph, results: Sequence[Atom], untouched: set[JaxprEqn], change: Change
) -> list[Atom]:
    values: dict[Var, Atom] = {}
    for eqn in graph.added_for(results):
        operands = [values.setdefault(x, x) if isinstance(x, Var) else x for x in eqn.invars]
        made = None if eqn in untouched else change(Builder(graph, eqn), eqn, operands)
        if made is not None:
            values.update(zip(eqn.outvars, made))
        elif any(new is not old for new, old in zip(operands, eqn.invars)):
            graph.replay([eqn], values)
            untouched.update([graph.source(values[eqn.outvars[0]])] * (eqn in untouched))
    return [values.get(x, x) if isinstance(x, Var) else x for x in results]
