"""The "recompute" rule: a scan that stores all the parts of an array stores that array instead."""

import functools
from collections.abc import Sequence

from jax.extend.core import JaxprEqn, Var
from jaxfuse._base.compat import name_of
from jaxfuse._choose.planner import Planner
from jaxfuse._choose.proposal import Proposal
from jaxfuse._graph.builder import shape
from jaxfuse._graph.loop import Loop, is_plain_scan


def apply(loop: Loop, planner: Planner) -> None:
    body = loop.body
    for eqn in body.of_kind(["concatenate", "split"]) if is_plain_scan(loop.eqn) else ():
        is_cut = name_of(eqn) == "split"
        (whole,), parts = (eqn.invars, eqn.outvars) if is_cut else (eqn.outvars, eqn.invars)
        outputs = zip(loop.ys, body.outputs[len(loop.carries) :])
        stored = {x: y for y, x in outputs if isinstance(x, Var)}
        ys = [stored[x] for x in parts if isinstance(x, Var) and x in stored]
        # Only where a dot reads them, which may then read them all at once.
        is_read = all(map(loop.outer.is_wanted, ys))
        if is_read and len(set(ys)) == len(parts) > 1 and not any(body.spec(whole) or ()):
            propose = functools.partial(_propose, loop, planner, ys)
            if offer := planner.choose(loop.outer, "recompute", [[eqn]], propose, body):
                loop.outer.redirect(offer.proposal.replacements)
                loop.drop_outputs(offer.proposal.replacements)


def _propose(loop: Loop, planner: Planner, ys: list[Var], members: Sequence[JaxprEqn]) -> Proposal:
    (eqn,), is_cut = members, name_of(members[0]) == "split"
    axis = 1 + eqn.params["axis" if is_cut else "dimension"]
    whole = loop.history(eqn.invars[0] if is_cut else eqn.outvars[0])
    pieces = loop.builder_outside(eqn).split(whole, [shape(y)[axis] for y in ys], axis)
    launches = (len(ys) - 1) * planner.sizes[0](loop.steps)
    # The whole is stored in place of its parts, so that copy is no new one.
    saved = launches * planner.prices.launch + planner.entries(*ys) * planner.prices.copy
    return Proposal(dict(zip(ys, pieces)), loop=loop, is_reserved=True, also_saved=saved)
