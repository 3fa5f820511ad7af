"""The calls, branches and loops that we look inside. Any other is left as it is."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn
from jaxfuse._base import compat
from jaxfuse._base.compat import Jaxpr, name_of

CALLS = ("jit", "remat2", "shard_map")
LOOPS = ("scan", "while")
WITH_BODIES = (*CALLS, *LOOPS, "cond")


class Body(NamedTuple):
    jaxpr: Jaxpr
    # For each input, the operand that it gets and how: "whole", "carried" or "sliced".
    operands: Sequence[int]
    passing: Sequence[str]


def bodies_of(eqn: JaxprEqn) -> list[Body]:
    """A loop's own body comes last."""
    name, params, count = name_of(eqn), eqn.params, len(eqn.invars)
    if name in CALLS:
        return [Body(params["jaxpr"], range(count), ["whole"] * count)]
    if name == "cond":
        return [Body(b, range(1, count), ["whole"] * (count - 1)) for b in params["branches"]]
    if name == "scan":
        consts, carried = compat.scan_counts(eqn)
        passing = (
            ["whole"] * consts + ["carried"] * carried + ["sliced"] * (count - consts - carried)
        )
        return [Body(params["jaxpr"], range(count), passing)]
    if name == "while":
        middle = params["cond_nconsts"]
        carry = range(middle + params["body_nconsts"], count)
        parts = [("cond_jaxpr", range(middle)), ("body_jaxpr", range(middle, carry.start))]
        return [
            Body(params[key], [*own, *carry], ["whole"] * len(own) + ["carried"] * len(carry))
            for key, own in parts
        ]
    return []


def input_behind(jaxpr: Jaxpr, output: int) -> int | None:
    """The input that an output is, if calls, branches and loops only hand it on or turn it."""
    body = compat.opened(jaxpr)
    value = body.outvars[output]
    for eqn in reversed(body.eqns):
        place = next((i for i, var in enumerate(eqn.outvars) if var is value), None)
        if place is None:
            continue
        inner = bodies_of(eqn)[-1:] if name_of(eqn) in LOOPS else bodies_of(eqn)
        operands = {0} if name_of(eqn) == "transpose" else {_handed_on(x, place) for x in inner}
        if len(operands) != 1 or (operand := operands.pop()) is None:
            return None
        value = eqn.invars[operand]
    return next((i for i, var in enumerate(body.invars) if var is value), None)


def _handed_on(body: Body, output: int) -> int | None:
    if (index := input_behind(body.jaxpr, output)) is None:
        return None
    # A carry must come back to its own place.
    is_moved = body.passing[index] == "carried" and index - body.passing.index("carried") != output
    return None if is_moved else body.operands[index]


def body_params(eqn: JaxprEqn, jaxprs: Sequence[Jaxpr]) -> dict[str, Any]:
    """The parameters that put `jaxprs` in the places that `bodies_of` lists."""
    if name_of(eqn) == "cond":
        return {"branches": tuple(jaxprs)}
    names = ["cond_jaxpr", "body_jaxpr"] if name_of(eqn) == "while" else ["jaxpr"]
    return dict(zip(names, jaxprs, strict=True))
