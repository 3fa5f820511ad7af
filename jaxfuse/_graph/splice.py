"""Add the equations of an ordinary JAX function to a graph."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax.extend.core import Var
from jaxfuse._base import compat
from jaxfuse._base.compat import Atom, Jaxpr, aval
from jaxfuse._graph.builder import Builder
from jaxfuse._graph.graph import Graph


def splice(
    build: Builder, fn: Callable[..., Any], *operands: Atom, **static: Hashable
) -> list[Atom]:
    """The results of `fn(*operands, **static)`. Only `lax` keeps them free of nested calls."""
    types = tuple(map(aval, operands))
    jaxpr = _traced(fn, types, build.like.ctx, jax.config.jax_enable_x64, **static)
    values: dict[Var, Atom] = dict(zip(jaxpr.invars, operands))
    eqns = (eqn.replace(source_info=build.like.source_info) for eqn in jaxpr.eqns)
    build.graph.replay(eqns, values)
    return [values[x] if isinstance(x, Var) else x for x in jaxpr.outvars]


def can_splice(graph: Graph, values: Sequence[Atom]) -> bool:
    """Whether each lies whole on one device, and has sizes that Python can count with."""
    return graph.mesh is None and all(
        isinstance(x, Var)
        and not any(graph.spec(x) or ())
        and not aval(x).manual_axis_type.varying
        and all(isinstance(dim, int) and dim > 0 for dim in aval(x).shape)
        for x in values
    )


@functools.lru_cache(maxsize=256)
def _traced(
    fn: Callable[..., Any], types: tuple[Any, ...], context: Any, _x64: bool, **static: Hashable
) -> Jaxpr:
    """Repeated layers ask for the same trace."""
    with context.manager, jax.numpy_dtype_promotion("standard"):
        return compat.trace_closed(functools.partial(fn, **static), types)
