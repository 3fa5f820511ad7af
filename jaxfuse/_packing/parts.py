"""A part of a model that is small enough to be copied for a race."""

import dataclasses
from collections.abc import Sequence

import jax
from jax.extend.core import JaxprEqn, Var
from jaxfuse._base import compat
from jaxfuse._engine.program import Program
from jaxfuse._graph.load import Loader
from jaxfuse._packing.layout import Leaf
from jaxfuse._transform.inspecting.capture import Captured

# The bytes of a part's inputs. That is far beyond a processor's cache, as the whole model is.
MOST_BYTES = 128 * 2**20


def small_enough(found: Captured, leaves: Sequence[Leaf]) -> tuple[Captured, Sequence[Leaf]]:
    """The model, or else its first layers, with the leaves that those read."""
    source = found.program.low.source
    if _bytes(source.invars) <= MOST_BYTES * found.setting.devices:
        return found, leaves
    jaxpr = Loader(found.options).as_written(source).to_jaxpr()
    taken: list[JaxprEqn] = []
    inputs: dict[Var, None] = {}
    made: set[Var] = set()
    room = MOST_BYTES
    for eqn in jaxpr.eqns if found.setting.devices == 1 else ():
        new = [x for x in eqn.invars if isinstance(x, Var) and x not in made and x not in inputs]
        # An embedding would leave no room for layers. What follows it gets made-up values.
        if 2 * _bytes(new) > MOST_BYTES:
            continue
        if (room := room - _bytes(new)) < 0:
            break
        taken.append(eqn)
        inputs |= dict.fromkeys(new)
        made.update(eqn.outvars)
    rest = set(jaxpr.eqns).difference(taken)
    used = (*(x for eqn in rest for x in eqn.invars), *jaxpr.outvars)
    wanted = {x for x in used if isinstance(x, Var)}
    outputs = [x for eqn in taken for x in eqn.outvars if x in wanted]
    own = zip(jaxpr.invars[found.first_argument :], leaves)
    weights = {var: leaf for var, leaf in own if var in inputs}
    variables = [*weights, *(x for x in inputs if x not in weights)]
    paths = [leaf.path for leaf in weights.values()] + [None] * (len(variables) - len(weights))
    part = Program(compat.rebuilt(jaxpr, variables, outputs, taken, frozenset()), paths)
    shapes = [jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in variables]
    changes = {"program": part, "operands": shapes, "first_argument": 0}
    return dataclasses.replace(found, **changes), list(weights.values())


def _bytes(values: Sequence[Var]) -> int:
    types = (compat.aval(x) for x in values if hasattr(x.aval, "dtype"))
    return sum(value.size * value.dtype.itemsize for value in types)
