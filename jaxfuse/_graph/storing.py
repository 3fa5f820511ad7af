"""Make XLA:CPU store a value. It would otherwise repeat the work for each reader that it fuses."""

import jax
from jax import lax
from jax.experimental import xla_metadata
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jaxfuse._base.compat import NAMES, Atom, name_of, xla_cpu
from jaxfuse._base.jitted import jit
from jaxfuse._graph.graph import Graph
from jaxfuse._graph.primitives import LIGHT, REDUCTIONS

stored_p = Primitive("stored")
NAMES[stored_p] = stored_p.name


def stored(x: jax.Array) -> jax.Array:
    """Have XLA store `x`. Only rules may call this, since it cannot be transformed."""
    return stored_p.bind(x)


def is_fusable(graph: Graph, value: Atom) -> bool:
    """Whether XLA may compute it afresh wherever it is read."""
    eqn = graph.producer(graph.viewed(value))
    return eqn is not None and name_of(eqn) in LIGHT - REDUCTIONS


def _barrier(x: jax.Array) -> jax.Array:
    if not xla_cpu.FUSES_ACROSS_BARRIERS:
        return lax.optimization_barrier(x)
    with xla_metadata.set_xla_metadata(inlineable="false"):
        return jit(lambda x: x)(x)


stored_p.def_impl(lambda x: x)
stored_p.def_abstract_eval(lambda x: x)
mlir.register_lowering(stored_p, mlir.lower_fun(_barrier, multiple_results=False))
