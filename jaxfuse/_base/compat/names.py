"""Tell JAX's own primitives from others that have taken their names."""

from jax import lax
from jax.extend.core import JaxprEqn, Primitive, primitives
from jax.interpreters import ad
from jax.interpreters import partial_eval as pe

# JAX does not export these primitives. In its tables, they come before any namesake.
_ONLY_IN_TABLES = {
    *("pvary", "shard_map", "closed_call", "eval_jaxpr", "xla_metadata_value"),
    *("layout_constraint", "relayout", "random_wrap", "random_unwrap"),
}
_exported = [x for module in (lax, lax.linalg, primitives) for x in vars(module).values()]
_in_tables = {p.name: p for p in [*ad.primitive_jvps, *pe.dce_rules][::-1]}
NAMES: dict[Primitive, str] = {
    primitive: primitive.name
    for primitive in (*_exported, *map(_in_tables.get, _ONLY_IN_TABLES))
    if isinstance(primitive, Primitive)
}


def name_of(eqn: JaxprEqn) -> str:
    """The name of its primitive, or "" for one that is not known to be JAX's or ours."""
    return NAMES.get(eqn.primitive, "")
