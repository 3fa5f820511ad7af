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


def body_params(eqn: JaxprEqn, jaxprs: Sequence[Jaxpr]) -> dict[str, Any]:
    """The parameters that put `jaxprs` in the places that `bodies_of` lists."""
    if name_of(eqn) == "cond":
        return {"branches": tuple(jaxprs)}
    names = ["cond_jaxpr", "body_jaxpr"] if name_of(eqn) == "while" else ["jaxpr"]
    return dict(zip(names, jaxprs, strict=True))
