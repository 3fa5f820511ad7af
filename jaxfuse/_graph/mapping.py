"""Change the equations of a jaxpr, at any depth."""

from collections.abc import Callable
from typing import Any

from jax.extend import core
from jaxfuse._base import compat
from jaxfuse._base.compat import Jaxpr


def with_each_eqn(
    jaxpr: Jaxpr,
    change: Callable[[core.JaxprEqn], core.JaxprEqn],
    change_constant: Callable[[Any], Any] = lambda constant: constant,
) -> Jaxpr:
    """`change` gets each equation after those inside it."""
    copies: dict[Jaxpr, Jaxpr] = {}

    def changed(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(changed, value))
        if not isinstance(compat.opened(value), core.Jaxpr):
            return value
        if value not in copies:
            eqns = (
                eqn.replace(params={name: changed(x) for name, x in eqn.params.items()})
                for eqn in compat.opened(value).eqns
            )
            copies[value] = compat.with_eqns(value, list(map(change, eqns)))
            if constants := getattr(value, "consts", ()):
                copies[value] = copies[value].replace(consts=list(map(change_constant, constants)))
        return copies[value]

    return changed(jaxpr)
