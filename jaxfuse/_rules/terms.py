"""A tree of additions and subtractions, read as a flat list of terms."""

import functools
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var
from jaxfuse._base.compat import Atom, aval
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

    def finish(self, build: Builder, lhs_rhs: Sequence[Operand]) -> Atom:
        """The term's dot on other operands, then its steps.

        A dot that is cast to a wider type is summed in that type, as its separate terms were.
        """
        assert self.op is not None
        dtypes = [aval(x).dtype for x in (self.op.result, *(eqn.outvars[0] for eqn in self.steps))]
        widest = functools.reduce(_common_type, dtypes)
        value = self.op.emit(build, *lhs_rhs, dtype=None if widest == dtypes[0] else widest)
        for eqn in self.steps:
            if not _is_cast(eqn):
                scales = [build.cast(scale, widest) for scale in _scales(eqn)]
                value = build.emit(eqn.primitive, value, *scales, **eqn.params)
        return build.cast(value, dtypes[-1])


def is_inner(graph: Graph, eqn: JaxprEqn) -> bool:
    """Whether a sum is only a part of a larger one."""
    (result,) = eqn.outvars
    user = graph.sole_user(result)
    if user is None or user.primitive.name not in SUMS:
        return False
    return user.ctx is eqn.ctx and shape(user.outvars[0]) == shape(result)


def read_sum(graph: Graph, root: JaxprEqn) -> tuple[list[Term], list[JaxprEqn]]:
    """The terms, left to right, and the equations that add them up."""
    terms: list[Term] = []
    additions: list[JaxprEqn] = []
    pending: list[tuple[Atom, bool]] = [(root.outvars[0], False)]
    while pending:
        value, negative = pending.pop()
        eqn = graph.producer(value, *SUMS)
        if eqn is not None and (eqn is root or (eqn in graph.position and is_inner(graph, eqn))):
            additions.append(eqn)
            flips = eqn.primitive.name in ("sub", "neg")
            pending.append((eqn.invars[-1], negative ^ flips))
            pending += [(operand, negative) for operand in eqn.invars[:-1]]
        elif shape(value) == shape(root.outvars[0]):
            terms.append(Term(value, negative, *_dot_behind(graph, value)))
        else:
            terms.append(Term(value, negative))
    return terms, additions


def write_sum(build: Builder, terms: Iterable[Term]) -> Atom:
    total: Atom | None = None
    for term in terms:
        if total is None:
            total = build.apply(lax.neg, term.value) if term.negative else term.value
        else:
            total = build.apply(lax.sub if term.negative else lax.add, total, term.value)
    assert total is not None
    return total


def _dot_behind(graph: Graph, value: Atom) -> tuple[Contraction | None, list[JaxprEqn]]:
    steps: list[JaxprEqn] = []
    while graph.sole_user(value) is not None and (eqn := graph.producer(value)):
        if eqn.primitive.name in CONTRACTIONS:
            op = Contraction.of(eqn)
            return (op, steps[::-1]) if op.mergeable else (None, [])
        # Rounding on the way, as in simulated low precision, is part of the function.
        rounds_early = _is_cast(eqn) and _narrows(eqn) and any(map(_is_cast, steps))
        if rounds_early or not _is_linear(eqn):
            break
        steps.append(eqn)
        value = next(x for x in eqn.invars if x not in _scales(eqn))
    return None, []


def _common_type(a: Any, b: Any) -> Any:
    with jax.numpy_dtype_promotion("standard"):
        return a if a == b else jnp.promote_types(a, b)


def _is_cast(eqn: JaxprEqn) -> bool:
    return eqn.primitive is lax.convert_element_type_p


def _narrows(eqn: JaxprEqn) -> bool:
    old, new = aval(eqn.invars[0]).dtype, aval(eqn.outvars[0]).dtype
    return old != new and new.itemsize <= old.itemsize


def _is_linear(eqn: JaxprEqn) -> bool:
    name = eqn.primitive.name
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
    if eqn.primitive.name not in ("mul", "div") or not shape(eqn.outvars[0]):
        return []
    candidates = eqn.invars if eqn.primitive.name == "mul" else eqn.invars[1:]
    return [x for x in candidates if not shape(x) and not isinstance(x, Var)][:1]
