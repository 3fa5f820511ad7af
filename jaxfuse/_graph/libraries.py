"""The primitives of Equinox and Lineax that only steer transformations, and then run plain JAX."""

import functools
import sys
from typing import Any

from jax.extend.core import JaxprEqn, Primitive
from jaxfuse._base import compat
from jaxfuse._base.compat import Jaxpr, aval

# Each of these is lowered by tracing its implementation.
_BY_MODULE = {
    "equinox._unvmap": ("unvmap_all", "unvmap_any", "unvmap_max"),
    "equinox.internal._nontraceable": (
        "nontraceable",
        "nondifferentiable_backward",
        "nonbatchable",
    ),
    "equinox.internal._loop.common": ("select_if_vmap", "maybe_set"),
    "equinox.internal._primitive": ("vprim",),
    "lineax._solve": ("linear_solve",),
}
_MODULES = {name: module for module, names in _BY_MODULE.items() for name in names}


def is_known(eqn: JaxprEqn) -> bool:
    name = eqn.primitive.name
    module = sys.modules.get(_MODULES.get(name, ""))
    return module is not None and any(
        vars(module).get(key) is eqn.primitive for key in (f"{name}_p", f"_{name}_p")
    )


def body_of(eqn: JaxprEqn) -> Jaxpr | None:
    if not is_known(eqn) or eqn.effects:
        return None
    with eqn.ctx.manager:
        body = _traced(eqn.primitive, tuple(map(aval, eqn.invars)), eqn.params)
    fits = [compat.aval(x).strip_weak_type() for x in body.outvars] == [
        aval(x).strip_weak_type() for x in eqn.outvars
    ]
    return body if fits and not body.effects else None


def _traced(primitive: Primitive, types: tuple[Any, ...], params: dict[str, Any]) -> Jaxpr:
    return compat.trace_closed(functools.partial(primitive.impl, **params), types)
