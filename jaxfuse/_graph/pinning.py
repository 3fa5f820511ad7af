"""Spell out what an operation means, where XLA would read it differently once it has moved."""

import contextlib

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn
from jaxfuse._base.compat import aval, name_of
from jaxfuse._graph.builder import Builder, shape, zero_for
from jaxfuse._graph.contraction import Contraction
from jaxfuse._graph.graph import Graph, Refusal

_ROUNDED = tuple(map(np.dtype, ["float32", "complex64", "float16"]))


class _Exact(tuple[lax.Precision, lax.Precision]):
    """The highest precision, in place of the one that was `written`."""

    written: object


def keep_exact(eqn: JaxprEqn) -> None:
    """A GPU or a TPU rounds the operands of a product of matrices, but no others.

    A merge or a hoist can make matrices of vectors. Every rule carries a dot's precision along.
    """
    if name_of(eqn) != "dot_general" or not _has_no_matrices(eqn):
        return
    written, highest = eqn.params["precision"], (lax.Precision.HIGHEST,) * 2
    names_no_algorithm = written is None or isinstance(written, tuple)
    if (
        names_no_algorithm
        and written != highest
        and any(aval(x).dtype in _ROUNDED for x in eqn.invars)
    ):
        exact = _Exact(highest)
        exact.written = written
        eqn.params = eqn.params | {"precision": exact}


def as_written_if_exact(eqn: JaxprEqn) -> JaxprEqn:
    """Undo `keep_exact` for a dot that has stayed one of vectors, so that it keeps its kernel."""
    if isinstance(eqn.params.get("precision"), _Exact) and _has_no_matrices(eqn):
        return eqn.replace(params=eqn.params | {"precision": written_precision(eqn)})
    return eqn


def written_precision(dot: JaxprEqn) -> object:
    precision = dot.params["precision"]
    return precision.written if isinstance(precision, _Exact) else precision


def _has_no_matrices(eqn: JaxprEqn) -> bool:
    op = Contraction.of(eqn)
    return op.has_a_vector or op.is_outer_product


def crop_first(graph: Graph, eqn: JaxprEqn) -> None:
    """XLA:CPU's fast kernel misreads a convolution's negative padding at the start of an axis.

    Its naive loop, which a loop or a branch may get, does not.
    """
    if name_of(eqn) != "conv_general_dilated":
        return
    image, padding = eqn.invars[0], list(eqn.params["padding"])
    crops = [(0, 0, 0)] * len(shape(image))
    for index, axis in enumerate(eqn.params["dimension_numbers"].lhs_spec[2:]):
        (low, high), size = padding[index], shape(image)[axis]
        is_known = not jax.export.is_symbolic_dim(low)
        if is_known and low < 0 and eqn.params["lhs_dilation"][index] == 1:
            # Something must be left of it.
            extra = max(0, 1 - low - size) if isinstance(size, int) else 0
            crops[axis], padding[index] = (low, extra, 0), (0, high - extra)
    if any(map(any, crops)):
        with contextlib.suppress(Refusal):
            eqn.invars[0] = Builder(graph, eqn).emit(
                lax.pad_p, image, zero_for(image), padding_config=tuple(crops)
            )
            eqn.params = eqn.params | {"padding": tuple(padding)}
