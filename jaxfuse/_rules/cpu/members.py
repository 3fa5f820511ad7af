"""The "members" rule: a `while_loop` under `vmap` runs for one member of its batch at a time.

As written, every member takes as many steps as the slowest, and each step selects between the old
and the new value of every carry, which copies them all.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var
from jaxfuse._base import compat
from jaxfuse._base.compat import Atom, Jaxpr, aval, name_of
from jaxfuse._base.platforms import CPU, Work, copying
from jaxfuse._base.sequences import with_item
from jaxfuse._choose.planner import Planner
from jaxfuse._graph.bodies import body_params
from jaxfuse._graph.builder import Builder, entries, shape
from jaxfuse._graph.following import Nest, is_on_one_device, passing_axes, values_of
from jaxfuse._graph.graph import Fact, Graph, unscoped
from jaxfuse._graph.loop import Loop
from jaxfuse._graph.match import Match, Replacements, Stated
from jaxfuse._graph.predicates import members_of
from jaxfuse._graph.primitives import CONTRACTIONS
from jaxfuse._graph.resizing import Axes, Resizer, inputs_of
from jaxfuse._graph.splice import splice

OPERATIONS = ["scatter", "dynamic_update_slice", "scatter-add"]


def match(loop: Loop, planner: Planner) -> Iterator[Match]:
    eqn, graph, members = loop.eqn, loop.outer, members_of(loop.eqn)
    if len(members) != 1 or graph.mesh is not None or compat.observable(eqn.effects):
        return
    inside = (x for each in (eqn, *compat.all_eqns(loop.body.like)) for x in values_of(each))
    if not is_on_one_device(inside) or members[0] < 2:
        return
    nest = Nest(graph, [eqn], planner.options)
    if (axes := _followed(nest, eqn)) is None:
        return
    # What one member does alone is small, so its operations take as long to start as to run.
    together = alone = Work()
    for each, runs in nest.runs.items():
        size = sum(map(entries, each.outvars))
        if members_of(each):
            together += copying(size) * (runs * loop.steps)
        elif each not in nest.bodies:
            is_shared = not any(x in axes for x in values_of(each) if isinstance(x, Var))
            if name_of(each) in CONTRACTIONS and not all(x in axes for x in each.invars):
                # A matrix that they share is read once for all of them.
                alone += Work(reads=members[0] * sum(map(entries, each.invars))) * runs
            size = entries(each.invars[2 if "scatter" in name_of(each) else 1]) if name_of(each) in OPERATIONS else size
            together += Work(elementwise=size, kernels=1 / CPU.tile) * runs
            alone += Work(elementwise=size * members[0] ** is_shared, kernels=members[0] / CPU.tile) * runs

    def replacements() -> Replacements:
        used, resizer = inputs_of([eqn]), Resizer(axes, 1, nest.bodies)
        body = resizer.copied(compat.opened(graph.like), used, [eqn], eqn.outvars).to_jaxpr()
        settings = {"body": body, "axes": tuple(map(axes.get, used))}
        made = splice(Builder(graph, unscoped(eqn)), _in_turn, *map(graph.current, used), **settings)
        return dict(zip(eqn.outvars, made))

    yield Match(replacements, [eqn], stated=Stated(together, alone))


def _followed(nest: Nest, loop: JaxprEqn) -> Axes | None:
    """None unless each operation treats each member alone."""
    groups: list[list[tuple[Var, int]]] = []
    # Axes that no member's own work may have: it would see those of the others.
    barred: set[tuple[Var, int]] = set()
    for eqn, graph in nest.home.items():
        if eqn in nest.bodies:
            for ends in nest.links(eqn):
                rank = len(shape(ends[-1]))
                groups += ([(x, len(shape(x)) - a) for x in ends] for a in range(1, rank + 1))
                barred.update((x, 0) for x in ends[:1] if isinstance(x, Var) and len(shape(x)) > rank)
            if members_of(eqn):
                groups.append([(x, 0) for x in (nest.bodies[eqn][0].outputs[0], *eqn.outvars)])
            continue
        labels = passing_axes(graph, eqn) or [[None] * len(shape(x)) for x in values_of(eqn)]
        by_label: dict[object, list[tuple[Var, int]]] = {}
        for x, own in zip(values_of(eqn), labels):
            for axis, label in enumerate(own):
                if shape(x)[axis] != 1:
                    by_label.setdefault(label, []).append((x, axis))
        for label, own in by_label.items():
            is_kept = label is not None and label in labels[-1] and name_of(eqn) != "iota"
            (groups.append if is_kept else barred.update)(own)
    neighbours: dict[tuple[Var, int], list[list[tuple[Var, int]]]] = {}
    for group in groups:
        for item in group:
            neighbours.setdefault(item, []).append(group)
    found: dict[Var, int] = {}
    pending = [(loop.outvars[0], 0)]
    while pending:
        item = value, axis = pending.pop()
        if item in barred or not isinstance(value, Var) or found.setdefault(value, axis) != axis:
            return None
        pending += (other for group in neighbours.pop(item, ()) for other in group)
    return found


def _in_turn(*operands: jax.Array, body: Jaxpr, axes: tuple[int | None, ...]) -> list[jax.Array]:
    def step(own: list[jax.Array | None]) -> list[jax.Array]:
        given = (x if y is None else lax.expand_dims(y, [a or 0]) for x, y, a in zip(operands, own, axes))
        return [lax.squeeze(x, [0]) for x in compat.evaluate(body, *given)]

    return lax.map(step, [None if a is None else jnp.moveaxis(x, a, 0) for x, a in zip(operands, axes)])


def example_solvers_with_a_history(members: Any = (3, 2), size: Any = (1500, 5), kept: Any = (12, 3)) -> Any:
    def relaxed(x: jax.Array, steps: jax.Array) -> jax.Array:
        def step(state: Any) -> Any:
            i, x, past = state
            x = (x + past[(i + 1) % kept]) / 2
            return i + 1, x.astype(past.dtype), past.at[i % kept].set(x.astype(past.dtype))

        start = jnp.int32(0), x, jnp.ones((kept, size), x.dtype)
        return lax.while_loop(lambda state: state[0] < steps, step, start)[1]

    return lambda x: jax.vmap(relaxed)(x, 9 + jnp.arange(members)), [(members, size)]
