"""The "unstack" rule: a scan over layers that `prepack` has stored apart is unrolled.

Each step then reads its own arrays, where a scan would copy its slice of every weight.
"""

from collections.abc import Iterator

from jax.extend.core import Var
from jaxfuse._base.compat import Atom, aval
from jaxfuse._base.platforms import Work
from jaxfuse._choose.planner import Planner
from jaxfuse._graph.builder import Builder
from jaxfuse._graph.graph import Fact
from jaxfuse._graph.load import restacking
from jaxfuse._graph.loop import Loop, has_movable_steps
from jaxfuse._graph.match import Match
from jaxfuse._rules.loops.unrolling import unrolled


def match(loop: Loop, planner: Planner) -> Iterator[Match]:
    graph = loop.outer
    stacks = [stack for x in loop.xs.values() if (stack := restacking(graph, x))]
    stacks = list(dict.fromkeys(stacks))
    if stacks and has_movable_steps(loop.eqn):
        yield unrolled(loop, Work(), stacks)
    # The scan over layers may be inside this loop, as in decoding.
    for inner, value in list(loop.consts.items()):
        if (stack := restacking(graph, value)) and loop.body.users.get(inner):
            layers = [_as_constant(loop, x) for x in stack.invars]
            loop.body.redirect({inner: Builder(loop.body, stack).stack(layers, 0)})
            loop.body.changed = True


def _as_constant(loop: Loop, value: Atom) -> Var:
    outside = loop.outer.fact(value)
    inner = loop.body.new_input(aval(value), Fact(outside.path, 1, outside.spec))
    loop.consts[inner] = value
    return inner
