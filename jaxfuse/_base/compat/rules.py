"""JAX's tables of rules for calls, other than those of the usual transformations."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

from jax.experimental import checkify
from jax.experimental.key_reuse import _core as key_reuse
from jax.extend import core

Rules = dict[Any, Any]
# Since JAX 0.11: gives a primitive every rule that a call needs, whichever those are by then.
register_call_rules: Callable[..., None] | None = getattr(
    core, "register_call_primitive_rules", None
)


def checkify_rules() -> Rules:
    """`checkify` has no other way to look inside a call."""
    return checkify.checkify.__globals__["error_checks"]


def key_reuse_rule(jaxpr_of: Callable[[Any], Any]) -> tuple[Rules, Any]:
    """The table, and an entry by which an equation consumes the keys that `jaxpr_of` it does."""
    entry = key_reuse.dynamic_key_reuse_signature(
        lambda eqn: key_reuse.jaxpr_type_signature(jaxpr_of(eqn))
    )
    return key_reuse.key_reuse_signatures, entry


def reading_rules() -> Iterator[Rules]:
    """Tables of the tools that have been imported, whose rules only read a call's `jaxpr`."""
    if estimate := getattr(sys.modules.get("jax.experimental.pallas"), "estimate_cost", None):
        yield estimate.__globals__["_cost_rules"]
