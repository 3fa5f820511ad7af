"""Complex values as pairs of real ones. XLA:CPU interleaves the parts, and cannot vectorise."""

from collections.abc import Sequence

import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal
from jaxfuse._base.compat import Atom, aval, name_of
from jaxfuse._graph.builder import Builder, shape, zero_for
from jaxfuse._graph.primitives import CUTS, JOINS, VIEWS

# These treat the real parts and the imaginary parts alike, and apart.
_PART_BY_PART = VIEWS | JOINS | CUTS | {"add", "add_any", "sub", "neg", "select_n", "reduce_sum"}
_PART_BY_PART |= {"slice", "pad", "rev", "dynamic_slice", "stored", "copy"}


def is_complex(x: Atom) -> bool:
    return getattr(getattr(aval(x), "dtype", None), "kind", "") == "c"


def on_parts(build: Builder, eqn: JaxprEqn, operands: Sequence[Atom]) -> list[Atom] | None:
    """Its results from real operations, or None if it has no such form."""
    name, do = name_of(eqn), build.apply
    if not any(map(is_complex, (*operands, *eqn.outvars))):
        return None
    if name == "convert_element_type" and not is_complex(operands[0]):
        real = build.cast(operands[0], np.finfo(eqn.params["new_dtype"]).dtype)
        return [do(lax.complex, real, build.broadcast(zero_for(real), shape(real)))]
    if name not in _PART_BY_PART and name not in ("real", "imag", "conj", "mul", "dot_general"):
        return None
    if (
        name in ("mul", "dot_general", "conj")
        and len({aval(x).dtype for x in (*operands, *eqn.outvars)}) > 1
    ):
        return None
    re, im = zip(*(_parts(build, x) if is_complex(x) else (x, x) for x in operands))
    if name in ("real", "imag"):
        return [re[0] if name == "real" else im[0]]
    if name == "conj":
        return [do(lax.complex, re[0], do(lax.neg, im[0]))]
    params = {k: None if k == "preferred_element_type" else v for k, v in eqn.params.items()}
    if name in _PART_BY_PART:
        made = zip(*(build.emit_all(eqn.primitive, own, **params) for own in (re, im)))
        return [do(lax.complex, *pair) for pair in made]
    (rr, ri), (ir, ii) = (
        [build.emit(eqn.primitive, a, b, **params) for b in (re[1], im[1])] for a in (re[0], im[0])
    )
    return [do(lax.complex, do(lax.sub, rr, ii), do(lax.add, ri, ir))]


def _parts(build: Builder, x: Atom) -> Sequence[Atom]:
    if isinstance(x, Literal) and not shape(x):
        parts = np.asarray(x.val, aval(x).dtype)
        real = aval(x).update(dtype=parts.real.dtype)
        return Literal(parts.real, real), Literal(parts.imag, real)
    if joined := build.graph.producer(x, "complex"):
        return [build.broadcast(part, shape(x)) for part in joined.invars]
    return build.emit(lax.real_p, x), build.emit(lax.imag_p, x)
