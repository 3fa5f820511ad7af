"""The "members" rule: a `while_loop` under `vmap` runs for one member of its batch at a time.

As written, every member takes as many steps as the slowest, and each step selects between the old
and the new value of every carry, which copies them all.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var
from jaxfuse._base import compat
from jaxfuse._base.compat import Atom, Jaxpr, name_of
from jaxfuse._base.platforms import Work, copying
from jaxfuse._choose.planner import Planner
from jaxfuse._graph.builder import Builder, entries, shape
from jaxfuse._graph.contraction import Contraction
from jaxfuse._graph.following import Nest, can_be_opened, passing_axes, values_of
from jaxfuse._graph.graph import unscoped
from jaxfuse._graph.loop import Loop, steps_of
from jaxfuse._graph.match import Match, Replacements, Stated
from jaxfuse._graph.predicates import members_of
from jaxfuse._graph.resizing import Axes, Resizer, inputs_of
from jaxfuse._graph.splice import splice
from jaxfuse._rules.cpu.small import prices

OPERATIONS = ["scatter", "dynamic_update_slice", "scatter-add"]


class Tie(NamedTuple):
    """Axes that an equation takes for one."""

    axes: list[tuple[Atom, int]]
    # Whether each entry along them is treated alone, and alike.
    may_be_cut: bool


def match(loop: Loop, planner: Planner) -> Iterator[Match]:
    eqn, graph, members = loop.eqn, loop.outer, members_of(loop.eqn)
    if len(members) != 1 or not can_be_opened(graph, eqn) or members[0] < 2:
        return
    nest = Nest(graph, [eqn], planner.options)
    if (axes := _followed(nest, eqn)) is None:
        return
    stated = _work(nest, axes, members[0])

    def replacements() -> Replacements:
        used, resizer = inputs_of([eqn]), Resizer(axes, 1, nest.bodies)
        body = resizer.copied(compat.opened(graph.like), used, [eqn], eqn.outvars).to_jaxpr()
        settings = {"body": body, "axes": tuple(map(axes.get, used))}
        made = splice(
            Builder(graph, unscoped(eqn)), _in_turn, *map(graph.current, used), **settings
        )
        return dict(zip(eqn.outvars, made))

    yield Match(replacements, [eqn], stated=stated)


def _work(nest: Nest, axes: Axes, members: int) -> Stated:
    """What they share, such as a matrix, is read for each, and each starts its own kernels."""
    copied = arithmetic = shared = kernels = 0.0
    for eqn, runs in nest.runs.items():
        own = [x for x in values_of(eqn) if isinstance(x, Var) and x in axes]
        if members_of(eqn):
            copied += runs * steps_of(eqn) * sum(map(entries, eqn.outvars))
        elif name_of(eqn) == "dot_general":
            arithmetic += runs * Contraction.of(eqn).multiplications
            shared += runs * sum(entries(x) for x in eqn.invars if x not in own)
        elif eqn not in nest.bodies:
            arithmetic += runs * prices.size_of(eqn)
            shared += runs * prices.size_of(eqn) * (not own)
        kernels += runs * prices.kernels_of(eqn)
    together, each = Work(elementwise=arithmetic), Work(reads=shared, kernels=kernels)
    return Stated(together + each + copying(copied), together + each * members)


def _followed(nest: Nest, loop: JaxprEqn) -> Axes | None:
    """None unless each operation treats each member alone."""
    ties: dict[tuple[Var, int], list[Tie]] = defaultdict(list)
    for eqn in nest.home:
        for tie in _ties(nest, eqn):
            for value, axis in tie.axes:
                if isinstance(value, Var):
                    ties[value, axis].append(tie)
    found: dict[Var, int] = {}
    pending: list[tuple[Atom, int]] = [(loop.outvars[0], 0)]
    while pending:
        value, axis = pending.pop()
        if not isinstance(value, Var) or found.setdefault(value, axis) != axis:
            return None
        for tie in ties.pop((value, axis), ()):
            if not tie.may_be_cut:
                return None
            pending += tie.axes
    return found


def _ties(nest: Nest, eqn: JaxprEqn) -> Iterator[Tie]:
    if eqn in nest.bodies:
        for ends in nest.links(eqn):
            rank = len(shape(ends[-1]))
            yield from (Tie([(x, len(shape(x)) - 1 - a) for x in ends], True) for a in range(rank))
            if len(shape(ends[0])) > rank:
                yield Tie([(ends[0], 0)], False)
        for axis in range(len(members_of(eqn))):
            yield Tie([(x, axis) for x in (nest.bodies[eqn][0].outputs[0], *eqn.outvars)], True)
        return
    values = values_of(eqn)
    labels = passing_axes(nest.home[eqn], eqn) or [[None] * len(shape(x)) for x in values]
    by_label: dict[Hashable, list[tuple[Atom, int]]] = defaultdict(list)
    for x, own in zip(values, labels):
        for axis, label in enumerate(own):
            by_label[label] += [(x, axis)] * (shape(x)[axis] != 1)
    for label, own in by_label.items():
        yield Tie(own, label is not None and label in labels[-1] and name_of(eqn) != "iota")


def _in_turn(*operands: jax.Array, body: Jaxpr, axes: tuple[int | None, ...]) -> list[jax.Array]:
    def step(own: list[jax.Array | None]) -> list[jax.Array]:
        given = (
            x if y is None else lax.expand_dims(y, [a or 0]) for x, y, a in zip(operands, own, axes)
        )
        return [lax.squeeze(x, [0]) for x in compat.evaluate(body, *given)]

    return lax.map(
        step, [None if a is None else jnp.moveaxis(x, a, 0) for x, a in zip(operands, axes)]
    )


def example_solvers_with_a_history(
    members: Any = (3, 2), size: Any = (1500, 5), kept: Any = (12, 3)
) -> Any:
    def relaxed(x: jax.Array, steps: jax.Array) -> jax.Array:
        def step(state: Any) -> Any:
            i, x, past = state
            x = (x + past[(i + 1) % kept]) / 2
            return i + 1, x.astype(past.dtype), past.at[i % kept].set(x.astype(past.dtype))

        start = jnp.int32(0), x, jnp.ones((kept, size), x.dtype)
        return lax.while_loop(lambda state: state[0] < steps, step, start)[1]

    return lambda x: jax.vmap(relaxed)(x, 9 + jnp.arange(members)), [(members, size)]
