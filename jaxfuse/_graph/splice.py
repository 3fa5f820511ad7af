"""Add the equations of an ordinary JAX function to a graph."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
from jax.extend.core import Var
from jaxfuse._base import compat
from jaxfuse._base.compat import Atom, Jaxpr, aval
from jaxfuse._base.options import Options
from jaxfuse._graph import sharding
from jaxfuse._graph.bodies import bodies_of
from jaxfuse._graph.builder import Builder, is_on_device
from jaxfuse._graph.graph import Graph, Refusal, refusing_to_reshard, within
from jaxfuse._graph.load import Loader


def splice(
    build: Builder, fn: Callable[..., Any], *operands: Atom, **static: Hashable
) -> list[Atom]:
    """The results of `fn(*operands, **static)`, which spells out every type and precision."""
    return splice_in(build, fn, operands, static, has_64_bits=True)


def splice_in(
    build: Builder,
    fn: Callable[..., Any],
    operands: Sequence[Atom],
    static: Mapping[str, Hashable],
    has_64_bits: bool,
) -> list[Atom]:
    graph, types = build.graph, tuple(map(aval, operands))
    # JAX tracks the mesh axes that a value varies over only while it traces a `shard_map`.
    kinds = (x.manual_axis_type for x in types)
    varying: Any = max(kinds, key=lambda kind: len(kind.varying), default=None)
    types = tuple(map(compat.unvarying, types))
    key = fn, types, build.like.ctx, has_64_bits, *static.items()
    if key not in graph.traces:
        with refusing_to_reshard(), build.like.ctx.manager:
            graph.traces[key] = _traced(functools.partial(fn, **static), types, has_64_bits)
    jaxpr = graph.traces[key]
    if varying and varying.varying and any(map(bodies_of, jaxpr.eqns)):
        raise Refusal("Its other form has a loop or a branch, and its values differ by device.")
    values: dict[Var, Atom] = dict(zip(jaxpr.invars, operands))

    def vary(x: Atom) -> Atom:
        if aval(x).manual_axis_type == varying:
            return x
        return graph.add(compat.made_to_vary(build.like, x, varying))[0]

    for traced in jaxpr.eqns:
        eqn = within(build.like, traced)
        eqn.source_info = eqn.source_info.replace(traceback=build.like.source_info.traceback)
        # An `iota` has no operand to vary, so its readers make it vary.
        if varying and varying.varying and eqn.invars:
            own = (values[x] if isinstance(x, Var) else x for x in eqn.invars)
            results = Builder(graph, eqn).emit_all(eqn.primitive, [*map(vary, own)], **eqn.params)
            values.update(zip(eqn.outvars, results))
            continue
        graph.replay([eqn], values)
        if graph.mesh is not None and values[eqn.outvars[0]] not in graph.specs:
            sharding.propagate_forward(graph, graph.source(values[eqn.outvars[0]]))
    return [values[x] if isinstance(x, Var) else x for x in jaxpr.outvars]


def can_splice(graph: Graph, values: Sequence[Atom], whole: Sequence[int] | None = None) -> bool:
    """Whether each is in a device's memory, has known sizes, and is not sharded along `whole`.

    By default each must be the same on every device, so that anything may be done with it, in a
    branch or a loop too.
    """

    def fits(x: Atom) -> bool:
        spec = graph.spec(x)
        if not isinstance(x, Var) or spec is None or not is_on_device(x):
            return False
        spread = [*spec, aval(x).manual_axis_type.varying]
        is_whole = not any(spread if whole is None else [spec[axis] for axis in whole])
        return is_whole and all(isinstance(dim, int) and dim > 0 for dim in aval(x).shape)

    return all(map(fits, values))


def _traced(fn: Callable[..., Any], types: Sequence[Any], has_64_bits: bool) -> Jaxpr:
    # The program was traced under settings of its own, so those of the moment do not count.
    with (
        jax.enable_x64(has_64_bits),
        jax.default_matmul_precision(None),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        jaxpr = compat.trace_closed(fn, types)
    if compat.observable(jaxpr.effects):
        raise TypeError("A replacement must have no effects.")
    # Most of `jax.numpy` comes in calls, which other rules would not see through.
    return Loader(Options()).as_written(jaxpr).to_jaxpr()
