"""The "remainder" rule: `%` on floats is exact with no call to the C library for each entry."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Primitive
from jaxfuse._base.compat import Atom, aval, name_of
from jaxfuse._base.platforms import Work, copying
from jaxfuse._choose.planner import Planner
from jaxfuse._graph.builder import entries, shape
from jaxfuse._graph.following import values_of
from jaxfuse._graph.graph import Graph
from jaxfuse._graph.match import Form, Guard, Match, Stated
from jaxfuse._graph.primitives import ARITHMETIC
from jaxfuse._rules.cpu.small.regions import is_narrow_float

OPERATIONS = ["rem"]
# A quotient of this many bits times half of a float64, or a whole float32, is exact in float64.
QUOTIENT_BITS = 25
LONGEST = 12
_CHEAP = ARITHMETIC - {"pvary"}


class Step(NamedTuple):
    """An equation, whose operands are places among a form's operands and the earlier results."""

    primitive: Primitive
    params: tuple[tuple[str, Any], ...]
    places: tuple[int, ...]


def match(graph: Graph, eqn: JaxprEqn, planner: Planner) -> Match | None:
    count = entries(eqn.outvars[0])
    if aval(eqn.outvars[0]).dtype.name not in ("float32", "float64"):
        return None
    guard = Guard(_is_in_range, Work(window_entries=count, launches=2))
    stated = Stated(Work(sines=1.5 * count), copying(2 * count) + Work(waits=1), operations=60)
    # The arithmetic around it goes into its branch. Outside, each side would take a pass.
    region = [*_head(graph, eqn), *_with_its_tail(graph, eqn)]
    operands = [x for each in region for x in each.invars if graph.producer(x) not in region]
    values = [*operands, *(each.outvars[0] for each in region)]
    places = {id(x): place for place, x in enumerate(values)}
    steps = tuple(
        Step(each.primitive, tuple(each.params.items()), tuple(places[id(x)] for x in each.invars))
        for each in region
    )
    form, others = Form(_form, *operands, steps=steps), [x for x in region if x is not eqn]
    return Match({region[-1]: form}, [eqn], others, guard=guard, stated=stated)


def _large_operands(eqn: JaxprEqn) -> list[Atom]:
    return [x for x in eqn.invars if entries(x) == entries(eqn.outvars[0])]


def _head(graph: Graph, rem: JaxprEqn) -> list[JaxprEqn]:
    """The arithmetic that makes its dividend from one array, and serves nothing else."""
    found, x = [], rem.invars[0]
    while len(found) < LONGEST and graph.sole_user(x) and (eqn := graph.producer(x, *_CHEAP)):
        if len(large := _large_operands(eqn)) != 1 or _is_narrow(eqn):
            break
        found, x = [eqn, *found], large[0]
    return found


def _with_its_tail(graph: Graph, rem: JaxprEqn) -> list[JaxprEqn]:
    """The arithmetic after it, as far as that reads no other array and ends in one value."""
    region, best = [rem], 1

    def waiting(eqns: list[JaxprEqn]) -> set[JaxprEqn | None]:
        return {user for each in eqns for user in graph.users[each.outvars[0]]} - {*region}

    while len(region) < LONGEST and None not in (users := waiting(region)):
        user = min(filter(None, users), key=graph.position.__getitem__)
        if name_of(user) not in _CHEAP:
            break
        graph.refresh(user)
        is_alone = all(graph.producer(x) in region for x in _large_operands(user))
        is_alike = shape(user.outvars[0]) == shape(rem.outvars[0]) and not _is_narrow(user)
        if not (is_alone and is_alike):
            break
        region.append(user)
        best = best if waiting(region[:-1]) else len(region)
    return region[:best]


def _is_narrow(eqn: JaxprEqn) -> bool:
    """A narrow float is rounded at the border of a branch, and may not be in a fused loop."""
    return any(map(is_narrow_float, values_of(eqn)))


def _values(operands: Sequence[jax.Array], steps: Sequence[Step]) -> list[jax.Array]:
    values = list(operands)
    for primitive, params, places in steps:
        run = _remainder if primitive is lax.rem_p else primitive.bind
        values.append(run(*(values[place] for place in places), **dict(params)))
    return values


def _form(*operands: jax.Array, steps: Sequence[Step]) -> jax.Array:
    return _values(operands, steps)[-1]


def _is_in_range(*operands: jax.Array, steps: Sequence[Step]) -> jax.Array:
    """No quotient is too long, and no step overflows or is flushed to zero."""
    (rem,) = (step for step in steps if step.primitive is lax.rem_p)
    x, y = map(_values(operands, steps[: steps.index(rem)]).__getitem__, rem.places)
    limits, least, most = np.finfo(x.dtype), jnp.abs(y).min(), jnp.abs(y).max()
    is_ordinary = (least > limits.tiny / limits.eps**2) & (most < limits.max * limits.eps**2)
    return is_ordinary & (jnp.abs(x).max() < least * 2**QUOTIENT_BITS)


def _remainder(x: jax.Array, y: jax.Array) -> jax.Array:
    with jax.enable_x64(True):
        size, period = jnp.abs(x).astype(np.float64), jnp.abs(y).astype(np.float64)
        # The nearest quotient leaves a remainder that is exact, however the division is rounded.
        quotient = lax.round(size * (1 / period), lax.RoundingMethod.TO_NEAREST_EVEN)
        if x.dtype == np.float32:
            left = size - quotient * period
        else:
            bits = lax.bitcast_convert_type(period, np.uint64) >> 27 << 27
            high = lax.bitcast_convert_type(bits, np.float64)
            left = (size - quotient * high) - quotient * (period - high)
        left = jnp.where(left < 0, left + period, left).astype(x.dtype)
    return jnp.where(jnp.abs(x) < jnp.abs(y), x, jnp.copysign(left, x))


def example_wrapped(rows: Any = (256, 4), columns: Any = (300, 5)) -> Any:
    return lambda x, y: (x % 0.003, jnp.fmod(x, y)), [(rows, columns), (columns,)]
