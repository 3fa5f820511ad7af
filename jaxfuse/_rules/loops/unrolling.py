"""Write out a scan, step by step."""

import functools
from collections.abc import Sequence

from jax.extend.core import JaxprEqn, Var
from jaxfuse._base.platforms import Work
from jaxfuse._graph import sharding
from jaxfuse._graph.builder import Builder
from jaxfuse._graph.graph import Refusal
from jaxfuse._graph.load import restacking
from jaxfuse._graph.loop import Loop
from jaxfuse._graph.match import Match, Replacements


def unrolled(loop: Loop, avoids: Work, stacks: Sequence[JaxprEqn] = ()) -> Match:
    """`stacks` join layers that are stored apart, and are then no longer needed."""
    steps, is_reserved = functools.partial(_steps, loop), bool(stacks)
    return Match(
        steps, [loop.eqn], stacks, avoids=avoids, is_same_work=True, is_reserved=is_reserved
    )


def _steps(loop: Loop) -> Replacements:
    eqn, graph, count = loop.eqn, loop.outer, len(loop.carries)
    if loop.recomputes:
        raise Refusal("Unrolling it would store what `checkpoint` is meant to save.")
    build = Builder(graph, eqn)
    slices = {
        inner: stack.invars if (stack := restacking(graph, x)) else build.unstack(x, 0)
        for inner, x in loop.xs.items()
        if loop.body.users.get(inner)
    }
    carried, stored = list(loop.initial.values()), {}
    for step in sorted(range(loop.steps), reverse=eqn.params["reverse"]):
        values = loop.consts | dict(zip(loop.initial, carried))
        values |= {inner: own[step] for inner, own in slices.items()}
        graph.replay(map(loop.moved_out, loop.body.eqns), values)
        outputs = [values[x] if isinstance(x, Var) else x for x in loop.body.outputs]
        carried, stored[step] = outputs[:count], outputs[count:]
    for added in graph.added_for(x for column in stored.values() for x in column):
        if graph.mesh is not None:
            sharding.propagate_forward(graph, added)
    ys = [build.stack(column, 0) for column in zip(*(stored[step] for step in sorted(stored)))]
    return dict(zip(eqn.outvars, [*carried, *ys]))
