"""A tree of additions and subtractions, read as a running total of terms.

Brackets are opened only where that cannot part terms that cancel: along the running total itself,
and around dots alone. Any other bracket is one term, and a sum of its own.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var
from jaxfuse._base.compat import Atom, aval, name_of
from jaxfuse._graph.builder import Builder, shape
from jaxfuse._graph.contraction import Contraction, Operand
from jaxfuse._graph.graph import Graph, identity
from jaxfuse._graph.primitives import CONTRACTIONS

SUMS = ("add", "add_any", "sub", "neg")


@dataclass(frozen=True)
class Term:
    value: Atom
    negative: bool
    # The dot that only this term uses, and the linear steps that lead from it to `value`.
    op: Contraction | None = None
    steps: Sequence[JaxprEqn] = ()

    @property
    def steps_key(self) -> Hashable:
        return tuple(
            (eqn.primitive, eqn.ctx, *eqn.params.items(), *map(identity, _scales(eqn)))
            for eqn in self.steps
        )

    def finish(self, build: Builder, lhs_rhs: Sequence[Operand], is_whole_sum: bool) -> Atom:
        """The term's dot on other operands, then its steps. `write_sum` gives it the sum's type.

        A dot that is cast to a wider type is summed in that type, as its separate terms were. A
        part of a sum may overflow float16 where the running total never did.
        """
        assert self.op is not None
        dtypes = [aval(x).dtype for x in (self.op.result, *(eqn.outvars[0] for eqn in self.steps))]
        widest = functools.reduce(_common_type, dtypes)
        if widest == jnp.float16 and not is_whole_sum:
            widest = jnp.dtype(jnp.float32)
        value = self.op.emit(build, *lhs_rhs, dtype=None if widest == dtypes[0] else widest)
        for eqn in self.steps:
            if not _is_cast(eqn):
                scales = [build.cast(scale, widest) for scale in _scales(eqn)]
                value = build.emit(eqn.primitive, value, *scales, **eqn.params)
        return value


@dataclass(frozen=True)
class Sum:
    """The terms in the order in which they are added up, and the equations that do that."""

    terms: list[Term]
    additions: list[JaxprEqn]


def read_sum(graph: Graph, root: JaxprEqn) -> Sum:
    def part(value: Atom) -> JaxprEqn | None:
        """The addition that makes `value`, if it serves nothing but this sum."""
        eqn = graph.producer(value, *SUMS)
        is_inner = eqn in graph.position and graph.sole_user(value) is not None
        return eqn if eqn and is_inner and eqn.ctx is root.ctx and shape(value) == size else None

    def term(value: Atom, negative: bool) -> Term:
        op, steps = dot_behind(graph, value) if shape(value) == size else (None, [])
        return Term(value, negative, op, steps)

    def signed(eqn: JaxprEqn, negative: bool) -> list[tuple[Atom, bool]]:
        flips = name_of(eqn) in ("sub", "neg")
        return [*((x, negative) for x in eqn.invars[:-1]), (eqn.invars[-1], negative ^ flips)]

    def bracket(value: Atom, negative: bool) -> Sum | None:
        """One term, or any number of dots. None for a bracket that holds more than that."""
        found, pending = Sum([], []), [(value, negative)]
        while pending:
            if eqn := part(pending[-1][0]):
                found.additions.append(eqn)
                pending += signed(eqn, pending.pop()[1])
            else:
                found.terms.append(last := term(*pending.pop()))
                if last.op is None and (pending or len(found.terms) > 1):
                    return None
        return found

    size = shape(root.outvars[0])
    # The terms are found from the last to the first.
    terms: list[Term] = []
    additions: list[JaxprEqn] = []
    eqn, negative = root, False
    while eqn:
        additions.append(eqn)
        total, *last = signed(eqn, negative)
        if last:
            closed = bracket(*last[0])
            is_foreign = closed is not None and closed.terms[0].op is None
            # `a + b` is `b + a`: the running total may be on the right, or start there.
            if (closed is None or (is_foreign and not part(total[0]))) and (
                left := bracket(*total)
            ):
                closed, total = left, last[0]
            terms += closed.terms if closed else [Term(*last[0])]
            additions += closed.additions if closed else []
        eqn, negative = part(total[0]), total[1]
        if eqn is None:
            terms.append(term(*total))
    return Sum(terms[::-1], additions)


def runs(terms: Sequence[Term], key: Callable[[Term], Hashable]) -> list[list[Term]]:
    """Dots with equal `key` that follow each other. A term between two may be there to cancel.

    So may one that a dot is subtracted from, or that is subtracted from it: those two stay a pair.
    """
    keys = [key(term) for term in terms]
    for index, (before, term) in enumerate(itertools.pairwise(terms), 1):
        if term.op and before.op is None and before.negative != term.negative:
            keys[index] = index
    groups = itertools.groupby(zip(keys, terms), lambda pair: pair[0])
    return [[term for _, term in run] for found, run in groups if found is not None]


def write_sum(build: Builder, terms: Iterable[Term], dtype: Any) -> Atom:
    """A term that is wider than `dtype` is added in its own type."""
    total: Atom | None = None
    for term in terms:
        if total is None:
            total = build.apply(lax.neg, term.value) if term.negative else term.value
            continue
        common = _common_type(aval(total).dtype, aval(term.value).dtype)
        pair = (build.cast(x, common) for x in (total, term.value))
        total = build.apply(lax.sub if term.negative else lax.add, *pair)
    assert total is not None
    return build.cast(total, dtype)


def dot_behind(graph: Graph, value: Atom) -> tuple[Contraction | None, list[JaxprEqn]]:
    steps: list[JaxprEqn] = []
    while graph.sole_user(value) is not None and (eqn := graph.producer(value)):
        if name_of(eqn) in CONTRACTIONS:
            op = Contraction.of(eqn)
            return (op, steps[::-1]) if op.mergeable and _has_room(op) else (None, [])
        # Rounding on the way, as in simulated low precision, is part of the function.
        rounds_early = _is_cast(eqn) and _narrows(eqn) and any(map(_is_cast, steps))
        if rounds_early or not _is_linear(eqn):
            break
        steps.append(eqn)
        value = next(x for x in eqn.invars if x not in _scales(eqn))
    return None, []


def _has_room(op: Contraction) -> bool:
    """Whether the dot's own running total can hold a whole sum, as the program's did."""
    result = aval(op.result).dtype
    if not jnp.issubdtype(result, jnp.inexact):
        return True
    asked = getattr(op.eqn.params["precision"], "accumulation_type", None)
    least = max(32, jnp.finfo(result).bits)
    return result.itemsize > 1 and (asked is None or 8 * jnp.dtype(asked).itemsize >= least)


def _common_type(a: Any, b: Any) -> Any:
    with jax.numpy_dtype_promotion("standard"):
        return a if a == b else jnp.promote_types(a, b)


def _is_cast(eqn: JaxprEqn) -> bool:
    return eqn.primitive is lax.convert_element_type_p


def _narrows(eqn: JaxprEqn) -> bool:
    old, new = aval(eqn.invars[0]).dtype, aval(eqn.outvars[0]).dtype
    return old != new and new.itemsize <= old.itemsize


def _is_linear(eqn: JaxprEqn) -> bool:
    name = name_of(eqn)
    if name in ("transpose", "reshape", "squeeze"):
        return True
    if name != "convert_element_type" and not _scales(eqn):
        return False
    # An integer wraps around before it is cast, and a narrow float overflows before it is scaled.
    dtypes = [aval(x).dtype for x in (*eqn.invars, *eqn.outvars)]
    roomy = name == "convert_element_type" or dtypes[0] != jnp.float16
    plain = eqn.params.get("sharding") is None and eqn.params.get("out_dtype") is None
    return (
        roomy and plain and all(jnp.issubdtype(d, jnp.floating) and d.itemsize > 1 for d in dtypes)
    )


def _scales(eqn: JaxprEqn) -> Sequence[Atom]:
    """The scalar that an array is multiplied or divided by, if that is what `eqn` does."""
    if name_of(eqn) not in ("mul", "div") or not shape(eqn.outvars[0]):
        return []
    candidates = eqn.invars if name_of(eqn) == "mul" else eqn.invars[1:]
    return [x for x in candidates if not shape(x) and not isinstance(x, Var)][:1]
