"""Put a form in the place of an operation, with its precision, its types and its guard."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn, Var
from jaxfuse._base import compat
from jaxfuse._base.compat import Atom, Jaxpr, aval
from jaxfuse._graph import sharding
from jaxfuse._graph.builder import Builder, entries, shape
from jaxfuse._graph.graph import Graph, Refusal, identity, unscoped
from jaxfuse._graph.mapping import with_each_eqn
from jaxfuse._graph.match import Form, Guard, Replacements
from jaxfuse._graph.primitives import is_contraction
from jaxfuse._graph.splice import can_splice, splice_in

_WIDE = ("float64", "int64", "uint64", "complex128")


def can_replace(graph: Graph, eqn: JaxprEqn) -> bool:
    """A precision that differs between operands, or names an algorithm, fits no other form."""
    if eqn in graph.replaceable:
        return True
    precision = eqn.params["precision"] if is_contraction(eqn) else None
    is_even = precision is None or (isinstance(precision, tuple) and precision[0] == precision[1])
    arrays = [x for x in (*eqn.invars, *eqn.outvars) if shape(x)]
    if is_even and not eqn.effects and can_splice(graph, arrays, whole=()):
        graph.replaceable.add(eqn)
    return eqn in graph.replaceable


def covered_by(graph: Graph, eqn: JaxprEqn, form: Form) -> list[JaxprEqn]:
    """The equations that lead from the form's operands to the results of `eqn`."""
    makers = (graph.producer(graph.current(x)) for x in form.operands)
    return graph.ancestors(eqn.outvars, set(filter(None, makers)))


def built(graph: Graph, eqn: JaxprEqn, form: Form, guard: Guard | None) -> Replacements:
    operands, covered = list(map(graph.current, form.operands)), covered_by(graph, eqn, form)
    if not all(can_replace(graph, each) for each in covered):
        raise Refusal("What leads to it has effects, symbolic sizes or an unusual precision.")
    # Products that were no dot were exact, and stay so on a platform that rounds a dot's operands.
    precisions = {each.params["precision"] for each in covered if is_contraction(each)}
    precision = precisions.pop() if len(precisions) == 1 else (lax.Precision.HIGHEST,) * 2
    values = [x for each in covered for x in (*each.invars, *each.outvars)]
    has_64_bits = any(aval(x).dtype.name in _WIDE for x in values)
    function = form.function
    if precision is not None:
        function = _AtPrecision(function, precision, type(precision))
    if guard:
        if not can_splice(graph, [x for x in values if shape(x)]):
            raise Refusal("Its guard would make devices wait for each other.")
        written = _as_written(graph, operands, covered)
        function = _Guarded(function, guard.holds, guard.is_after, *written)
    # The function may repeat the matched operation, and must not get its result.
    withheld, graph.withheld = graph.withheld, [eqn]
    try:
        results = splice_in(Builder(graph, eqn), function, operands, form.settings, has_64_bits)
    finally:
        graph.withheld = withheld
    if len(results) != len(eqn.outvars):
        raise TypeError(f"It gives {len(results)} results in place of {len(eqn.outvars)}.")
    added = graph.added_for(results)
    has_long_indices = any(aval(x).dtype == "int64" for each in added for x in each.outvars)
    if has_long_indices and has_64_bits and not jax.config.jax_enable_x64:
        raise Refusal("Its other form has 64-bit indices, which JAX may not lower here.")
    _refuse_communication(graph, covered, added)
    return dict(zip(eqn.outvars, results))


@dataclass(frozen=True)
class _AtPrecision:
    """A form in which every dot and convolution gets one precision."""

    function: Callable[..., Any]
    precision: Any
    # A precision that we pinned is equal to one that the user wrote, but is undone later.
    kind: type

    def __call__(self, *operands: jax.Array, **settings: Hashable) -> Any:
        def changed(eqn: JaxprEqn) -> JaxprEqn:
            params = eqn.params | {"precision": self.precision}
            return eqn.replace(params=params) if is_contraction(eqn) else eqn

        form = functools.partial(self.function, **settings)
        jaxpr = compat.trace_closed(form, list(map(jax.typeof, operands)))
        results = compat.evaluate(with_each_eqn(jaxpr, changed), *operands)
        return results[0] if len(results) == 1 else results


@dataclass(frozen=True)
class _Guarded:
    """A form under its guard. It is equal in repeated layers, which then share one trace."""

    function: Callable[..., Any]
    holds: Callable[..., Any]
    is_after: bool
    as_written: Jaxpr = field(compare=False)
    structure: Hashable

    def __call__(self, *operands: jax.Array, **settings: Hashable) -> Any:
        form = functools.partial(self.function, *operands, **settings)

        def as_written() -> jax.Array:
            return compat.evaluate(self.as_written, *operands)[0]

        if not self.is_after:
            return lax.cond(self.holds(*operands, **settings), form, as_written)
        made = jax.tree.leaves(form())
        return lax.cond(self.holds(*made, *operands, **settings), lambda: made[0], as_written)


def _as_written(
    graph: Graph, operands: Sequence[Atom], covered: Sequence[JaxprEqn]
) -> tuple[Jaxpr, Hashable]:
    """The covered equations as a function of the operands, and a key for what they compute."""
    inputs = [x if isinstance(x, Var) else Var(x.aval) for x in operands]
    made = (var for eqn in covered for var in eqn.outvars)
    places: dict[Hashable, int] = {x: place for place, x in enumerate([*inputs, *made])}
    structure = tuple(
        (eqn.primitive, *eqn.params.items(), *(places.get(x, x) for x in map(identity, eqn.invars)))
        for eqn in covered
    )
    like, eqns = compat.opened(graph.like), list(map(unscoped, covered))
    return compat.rebuilt(like, inputs, covered[-1].outvars, eqns, frozenset()), structure


def _refuse_communication(graph: Graph, old: Sequence[JaxprEqn], new: Sequence[JaxprEqn]) -> None:
    # The sizes of results that devices added up as written, and so may add up now.
    totals = [entries(eqn.outvars[0]) for eqn in old if sharding.adds_partial_sums(graph, eqn)]
    for eqn in new:
        is_total = totals and sharding.adds_partial_sums(graph, eqn)
        if is_total and entries(eqn.outvars[0]) <= totals.pop():
            continue
        if not sharding.stays_on_each_device(graph, eqn):
            raise Refusal("Its other form could move data between devices.")
