"""The driver of simple rules: those that are a match and a function in ordinary JAX.

Such a rule has `OPERATIONS`, the names of the primitives that it looks at, and `match(graph, eqn)`.
That sees only current operands of known sizes in a device's memory. It returns a `Match` or None,
or raises `Refusal` with a sentence for the report. All the rest is done here.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from types import ModuleType
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn, Var
from jaxfuse._base import failure
from jaxfuse._base.compat import Atom, aval
from jaxfuse._choose.planner import Planner
from jaxfuse._choose.proposal import Offer, Proposal
from jaxfuse._graph import sharding
from jaxfuse._graph.bodies import bodies_of
from jaxfuse._graph.builder import Builder, entries, shape
from jaxfuse._graph.graph import Graph, Refusal, explicit_spec
from jaxfuse._graph.primitives import is_contraction
from jaxfuse._graph.splice import Context, can_splice, splice_in

_WIDE = ("float64", "int64", "uint64", "complex128")


class Match:
    """`function(*operands, **settings)` gives the results of the equation that was matched."""

    def __init__(self, function: Callable[..., Any], *operands: Atom, **settings: Hashable) -> None:
        self.function, self.operands, self.settings = function, operands, settings


class Repair(Match):
    """It keeps the values that another rewrite would change, so no option can turn it down."""


def apply(name: str, rule: ModuleType, graph: Graph, planner: Planner) -> None:
    for eqn in graph.of_kind(rule.OPERATIONS):
        graph.refresh(eqn)
        if not _is_plain(graph, eqn):
            continue
        with failure.survivable(planner.options, failure.left_out(name)):
            try:
                found = rule.match(graph, eqn)
            except Refusal as refusal:
                if planner.uses(name):
                    planner.near_miss(graph, name, [eqn], *refusal.args)
                continue
            if isinstance(found, Repair):
                planner.insist(Offer(graph, name, [eqn], _propose(graph, found, [eqn])))
            elif found is not None and planner.uses(name):
                planner.rewrite(graph, name, [eqn], functools.partial(_propose, graph, found))


def _is_plain(graph: Graph, eqn: JaxprEqn) -> bool:
    """A precision that differs between operands, or names an algorithm, fits no other form."""
    precision = eqn.params["precision"] if is_contraction(eqn) else None
    is_even = precision is None or (isinstance(precision, tuple) and precision[0] == precision[1])
    arrays = [x for x in (*eqn.invars, *eqn.outvars) if shape(x)]
    return is_even and not eqn.effects and can_splice(graph, arrays, whole=())


def _propose(graph: Graph, found: Match, members: Sequence[JaxprEqn]) -> Proposal:
    (eqn,), operands = members, list(map(graph.current, found.operands))
    made = (graph.producer(x) for x in operands)
    covered = graph.ancestors(eqn.outvars, set(filter(None, made)))
    if not all(_is_plain(graph, each) for each in covered):
        raise Refusal("What leads to it has effects, symbolic sizes or an unusual precision.")
    # Products that were no dot were exact, and stay so on a platform that rounds a dot's operands.
    precisions = {each.params["precision"] for each in covered if is_contraction(each)}
    precision = precisions.pop() if len(precisions) == 1 else (lax.Precision.HIGHEST,) * 2
    types = (aval(x).dtype for each in covered for x in (*each.invars, *each.outvars))
    context = Context(any(dtype.name in _WIDE for dtype in types), precision)
    # The function may repeat the matched operation, and must not get its result.
    graph.withheld = members
    try:
        results = splice_in(context, Builder(graph, eqn), found.function, operands, found.settings)
    finally:
        graph.withheld = ()
    if len(results) != len(eqn.outvars):
        raise TypeError(f"It gives {len(results)} results in place of {len(eqn.outvars)}.")
    replacements = dict(zip(eqn.outvars, results))
    _check(graph, covered, replacements, context.has_64_bits and not jax.config.jax_enable_x64)
    return Proposal(replacements, _serving_only(graph, eqn, covered))


def _serving_only(graph: Graph, last: JaxprEqn, covered: Sequence[JaxprEqn]) -> list[JaxprEqn]:
    gone: dict[JaxprEqn | None, None] = {last: None}
    for eqn in reversed(covered):
        if all(user in gone for x in eqn.outvars for user in graph.users.get(x, [None])):
            gone[eqn] = None
    return [eqn for eqn in gone if eqn and eqn is not last]


def _check(
    graph: Graph,
    old_eqns: Sequence[JaxprEqn],
    replacements: dict[Var, Atom],
    has_forced_64_bits: bool,
) -> None:
    # The sizes of results that devices added up as written, and so may add up now.
    totals = [entries(e.outvars[0]) for e in old_eqns if sharding.adds_partial_sums(graph, e)]
    for eqn in graph.added_for(replacements.values()):
        if has_forced_64_bits and any(aval(x).dtype == "int64" for x in eqn.outvars):
            raise Refusal("Its other form has 64-bit indices, which JAX may not lower here.")
        varies = any(aval(x).manual_axis_type.varying for x in eqn.invars)
        if (
            totals
            and sharding.adds_partial_sums(graph, eqn)
            and entries(eqn.outvars[0]) <= totals.pop()
        ):
            continue
        if (varies and bodies_of(eqn)) or not sharding.stays_on_each_device(graph, eqn):
            raise Refusal("Its other form could move data between devices.")
    for old, new in replacements.items():
        pairs = zip(graph.spec(old) or (), graph.spec(new) or ())
        is_retyped = shape(old) == shape(new) and explicit_spec(old) != explicit_spec(new)
        if is_retyped or any(ours and ours != theirs for theirs, ours in pairs):
            raise Refusal("Its other form would be sharded differently.")
