"""The "slices" rule: a loop over layers cuts out each weight only when its dot needs it.

XLA:CPU copies all of a layer's weights at the start of a step, so they have left the cache again
before they are read. For some narrow types it also widens every layer's, before the loop.
"""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var
from jaxfuse._base import compat
from jaxfuse._base.compat import Atom, aval, name_of
from jaxfuse._base.platforms import CPU, Work, copying
from jaxfuse._choose.memory.lifetimes import Lifetimes
from jaxfuse._choose.planner import Planner
from jaxfuse._graph.builder import Builder, entries, shape
from jaxfuse._graph.contraction import Contraction
from jaxfuse._graph.graph import Fact
from jaxfuse._graph.loop import Loop
from jaxfuse._graph.match import Match, Replacements, Stated
from jaxfuse._graph.splice import can_splice, splice
from jaxfuse._graph.weights import is_turned_for_a_vector, way_back
from jaxfuse._rules import along
from jaxfuse._rules.cpu import confining, widening

# A smaller layer stays in the cache, and threads copy its weights side by side.
LEAST_LAYER_ENTRIES = 2**21
# With more dots that can start together, XLA keeps every thread busy as the loop is written.
MOST_SIDE_BY_SIDE = 4
# A weight is this many times the size of its dot's other arrays.
LEAST_RATIO = 2


class Reading(NamedTuple):
    # A slice that the loop hands its body, or a constant that the body cuts.
    stored: Var
    # The equations from the slice to the dot, or to the branch that "narrow" has put the dot in.
    eqns: list[JaxprEqn]
    witness: Atom
    entries: int


def match(loop: Loop, planner: Planner) -> Iterator[Match]:
    body = loop.body
    if body.mesh is not None:
        return
    found = (_reading(loop, eqn) for eqn in body.of_kind(["dot_general", "cond"]))
    readings = list(filter(None, found))
    is_large = _leaves_the_cache(loop, readings)
    index = functools.cache(functools.partial(_index, loop))
    # Branches run one after another, where small dots would have run side by side.
    threaded = (each.stored for each in readings if each.entries >= CPU.threaded_entries)
    widened = set(filter(widening.is_widened_whole, threaded))
    sources = loop.consts | loop.xs
    if sum(4 * entries(sources[stored]) for stored in widened) <= CPU.cache_bytes:
        widened.clear()
    for reading in readings:
        if (is_large and not _is_read_in_its_stack(reading)) or reading.stored in widened:
            # As written, the copy is read back from memory.
            dot = copying(reading.entries) + Work(multiplications=reading.entries * CPU.tile)
            stated = Stated(dot + Work(reads=reading.entries), dot + Work(launches=1))
            replaced = functools.partial(_replaced, loop, reading, index)
            yield Match(replaced, reading.eqns[-1:], stated=stated, is_same_work=True)


def _leaves_the_cache(loop: Loop, readings: Sequence[Reading]) -> bool:
    """Whether a layer is large enough to make up for the threads that its branches lose."""
    level = functools.partial(Lifetimes().level, loop.body)
    crowd = max(Counter(level(each.eqns[-1]) for each in readings).values(), default=0)
    if crowd <= MOST_SIDE_BY_SIDE:
        return len(readings) > 1 and sum(each.entries for each in readings) >= LEAST_LAYER_ENTRIES
    threaded = (each.entries for each in readings if each.entries >= CPU.threaded_entries)
    return sum(threaded) >= 2 * LEAST_LAYER_ENTRIES


def _reading(loop: Loop, reader: JaxprEqn) -> Reading | None:
    body = loop.body
    inside = list(map(name_of, body.confined.get(reader, ())))
    # With the cut fused into them, the strips of "narrow", which end in a barrier, get no vectors.
    if name_of(reader) == "cond" and (not inside or "optimization_barrier" in inside):
        return None
    weight = max(reader.invars, key=entries)
    stored, steps = way_back(body, weight)
    # Under `vmap`, a slice at one index is a gather.
    cut = body.producer(stored, "dynamic_slice", "gather")
    if cut and len(shape(cut.invars[1])) > 1:
        return None
    if cut:
        stored, steps = cut.invars[0], [cut, *steps]
    if not isinstance(stored, Var) or stored not in (loop.consts if cut else loop.xs):
        return None
    values = [*([] if cut else [stored]), *(step.outvars[0] for step in steps)]
    is_worth_it = all(map(body.sole_user, values)) and entries(weight) >= CPU.cached_entries
    # A branch stores what enters and leaves it, where XLA might have fused it with other work.
    others = sum(entries(x) for x in (*reader.invars, *reader.outvars) if x is not weight)
    is_worth_it &= LEAST_RATIO * others <= entries(weight)
    is_static = can_splice(loop.outer, [loop.outer.current((loop.consts | loop.xs)[stored])])
    # XLA knows that an integer equals itself, and would take the work out of its branch.
    floats = (x for x in reader.invars if jnp.issubdtype(aval(x).dtype, jnp.inexact))
    witness = next((x for x in floats if x is not weight and shape(x)), weight)
    if is_worth_it and is_static and witness is not weight and can_splice(body, reader.outvars):
        return Reading(stored, [*steps, reader], witness, entries(weight))
    return None


def _index(loop: Loop) -> Var:
    """The number of the slice that a step reads. A loop drops an input that nothing uses."""
    (numbers,) = splice(Builder(loop.outer, loop.eqn), _numbers, count=loop.steps)
    inner = loop.body.new_input(compat.with_leading_axes(aval(numbers), (), dropped=1), Fact())
    loop.xs[inner] = numbers
    return inner


def _replaced(loop: Loop, reading: Reading, index: Callable[[], Var]) -> Replacements:
    body, (stored, eqns, witness, _) = loop.body, reading
    # Nested branches do not share memory, so one that "narrow" has made is opened.
    result, eqns = eqns[-1].outvars[0], [*eqns[:-1], *body.confined.get(eqns[-1], eqns[-1:])]
    for eqn in eqns:
        body.refresh(eqn)
    chain = eqns
    if stored in loop.xs:
        whole = body.new_input(aval(loop.xs[stored]), Fact())
        loop.consts[whole] = loop.xs[stored]
        (own,) = splice(Builder(body, eqns[0]), _layer, whole, index())
        values: dict[Var, Atom] = {x: x for eqn in eqns for x in eqn.invars if isinstance(x, Var)}
        values[stored] = own
        body.replay(eqns, values)
        chain = [*body.added_for([own]), *(body.source(values[eqn.outvars[0]]) for eqn in eqns)]
    return {result: confining.in_a_branch(body, chain, witness)}


def _is_read_in_its_stack(reading: Reading) -> bool:
    *steps, reader = reading.eqns
    is_dot = name_of(reader) == "dot_general"
    return is_dot and is_turned_for_a_vector(Contraction.of(reader).operands[0], steps)


def _numbers(*, count: int) -> jax.Array:
    return lax.iota(np.int32, count)


def _layer(stack: jax.Array, index: jax.Array) -> jax.Array:
    return lax.squeeze(along.window(stack, index, size=1, axis=0), [0])
