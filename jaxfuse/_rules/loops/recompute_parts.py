"""The "recompute" rule: a scan that stores all the parts of an array stores that array instead."""

import functools
from collections.abc import Iterator, Sequence

from jax.extend.core import JaxprEqn, Var
from jaxfuse._base.compat import Atom, name_of
from jaxfuse._base.platforms import Work, copying
from jaxfuse._choose.planner import Planner
from jaxfuse._graph.builder import shape
from jaxfuse._graph.loop import Loop, has_movable_steps
from jaxfuse._graph.match import Match, Replacements


def match(loop: Loop, planner: Planner) -> Iterator[Match]:
    body = loop.body
    for eqn in body.of_kind(["concatenate", "split"]) if has_movable_steps(loop.eqn) else ():
        (whole,), parts = (eqn.invars, eqn.outvars)[:: 1 if name_of(eqn) == "split" else -1]
        outputs = zip(loop.ys, body.outputs[len(loop.carries) :])
        stored = {x: y for y, x in outputs if isinstance(x, Var)}
        ys = [stored[x] for x in parts if isinstance(x, Var) and x in stored]
        # Only where a dot reads them, which may then read them all at once.
        is_read = all(map(loop.outer.is_wanted, ys))
        if is_read and len(set(ys)) == len(parts) > 1 and not any(body.spec(whole) or ()):
            # The whole is stored in place of its parts, so that copy is no new one.
            launches = Work(launches=(len(ys) - 1) * planner.sizes[0](loop.steps))
            avoids = launches + copying(planner.entries(*ys))
            pieces = functools.partial(_cut_afterwards, loop, eqn, whole, ys)
            yield Match(pieces, [eqn], avoids=avoids, leaves_the_loop=True, is_reserved=True)


def _cut_afterwards(loop: Loop, eqn: JaxprEqn, whole: Atom, ys: Sequence[Var]) -> Replacements:
    axis = 1 + eqn.params["axis" if name_of(eqn) == "split" else "dimension"]
    sizes = [shape(y)[axis] for y in ys]
    return dict(zip(ys, loop.builder_outside(eqn).split(loop.history(whole), sizes, axis)))
