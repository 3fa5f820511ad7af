"""Follow an axis through the dataflow: through each equation, and in and out of bodies."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var
from jaxfuse._base import compat
from jaxfuse._base.compat import Atom, Shape, aval, name_of
from jaxfuse._base.options import Options
from jaxfuse._graph.bodies import LOOPS, bodies_of
from jaxfuse._graph.builder import is_on_device, shape
from jaxfuse._graph.graph import Graph, explicit_spec
from jaxfuse._graph.load import Loader
from jaxfuse._graph.loop import steps_of
from jaxfuse._graph.primitives import CUMULATIVE, ELEMENTWISE, FACTORISATIONS, REDUCTIONS, SCATTERS
from jaxfuse._graph.sharding import Labels, axis_labels

# Their operands and results all start with the same axes, and treat each entry of those alone.
_LEADING = ("random_bits", "random_split", "random_fold_in", "random_seed", "bitcast_convert_type")
_LEADING += ("random_wrap", "random_unwrap", "random_clone")


def values_of(eqn: JaxprEqn) -> list[Atom]:
    return [*eqn.invars, *eqn.outvars]


def is_on_one_device(values: Iterable[Atom]) -> bool:
    return not any(
        not is_on_device(x)
        or any(explicit_spec(x))
        or not all(isinstance(size, int) for size in shape(x))
        or (hasattr(aval(x), "manual_axis_type") and aval(x).manual_axis_type.varying)
        for x in values
    )


def matrices_of(factorisation: JaxprEqn) -> tuple[Shape, Shape]:
    """The sizes of its batch, and of each matrix."""
    sizes, order = shape(factorisation.invars[0]), factorisation.params.get("permutation_size")
    return (sizes[:-2], sizes[-2:]) if order is None else (sizes[:-1], (order, sizes[-1]))


def passing_axes(graph: Graph, eqn: JaxprEqn) -> Labels | None:
    """A label for each axis of each value, or None for an axis along which entries are moved.

    Where labels are equal, an entry of a result needs only the same entry of an operand. A label
    that no result has is reduced. An axis of size 1 may stand for a longer one with its label.
    """
    name, params, shapes = name_of(eqn), eqn.params, list(map(shape, values_of(eqn)))
    whole = [range(len(sizes)) for sizes in shapes]
    if name in ELEMENTWISE or name in ("iota", "threefry2x32", "stop_gradient"):
        return list(whole)
    if name in ("broadcast_in_dim", "dot_general"):
        return axis_labels(graph, eqn)
    if name == "gather" or name in SCATTERS:
        labels = _indexed(params["dimension_numbers"], shapes)
    elif name in FACTORISATIONS:
        labels = _without(whole, range(len(matrices_of(eqn)[0]), max(map(len, shapes))))
    elif name in _LEADING:
        # Other kinds of key draw all of a batch's numbers from its first key.
        if {str(aval(x).dtype) for x in values_of(eqn) if _is_a_key(x)} - {"key<fry>"}:
            return None
        labels = _without(whole, range(min(map(len, shapes)), max(map(len, shapes))))
    elif name in CUMULATIVE or name == "sort":
        labels = _without(whole, [params.get("axis", params.get("dimension"))])
    elif (labels := axis_labels(graph, eqn)) is None or name.startswith(("conv", "reduce_window")):
        return None
    elif name in ("rev", "pad"):
        padded = [axis for axis, edges in enumerate(params.get("padding_config", ())) if any(edges)]
        labels = _without(labels, params.get("dimensions", padded))
    sizes: dict[Hashable, Any] = {}
    pairs = (pair for own in zip(labels, shapes) for pair in zip(*own))
    resized = {x for x, size in pairs if sizes.setdefault(x, size) != size}
    # The first operand and the results must all have an axis, and so must an update.
    needed = [labels[0], *labels[len(eqn.invars) :]]
    needed += labels[1:2] * (name == "dynamic_update_slice") + labels[2:3] * (name in SCATTERS)
    if name == "gather":
        needed[0] = [*labels[0], *labels[1]]
    is_reduced = name in REDUCTIONS or name in ("argmax", "argmin")
    partial = {x for x in sizes if not (is_reduced or all(x in own for own in needed))}
    return _without(labels, resized | partial)


def _is_a_key(value: Atom) -> bool:
    return jnp.issubdtype(aval(value).dtype, jax.dtypes.prng_key)


def _without(labels: Sequence[Sequence[Hashable]], dropped: Any) -> Labels:
    return [[None if label in dropped else label for label in own] for own in labels]


def _indexed(numbers: Any, shapes: Sequence[Shape]) -> Labels:
    """A gather's result and a scatter's updates both hold a window of the table for each index."""
    window, collapsed, looked_up, table_batch, index_batch = numbers
    table, indices, windows = shapes[:3]
    own: list[Hashable] = [None if a in looked_up else ("table", a) for a in range(len(table))]
    for axis, index_axis in zip(table_batch, index_batch):
        own[axis] = int(index_axis)
    kept = (x for a, x in enumerate(own) if a not in (*collapsed, *table_batch))
    index_axes = iter(range(len(indices)))
    cut = [next(kept if axis in window else index_axes) for axis in range(len(windows))]
    return [own, [*range(len(indices) - 1), None], cut, *[own] * (len(shapes) - 3)]


def can_be_opened(graph: Graph, loop: JaxprEqn) -> bool:
    """Whether it has no effects, and all that is in it has known sizes and lies on one device."""
    if graph.mesh is not None or loop.effects:
        return False
    inside = [loop, *(eqn for body in bodies_of(loop) for eqn in compat.all_eqns(body.jaxpr))]
    is_counted = all(isinstance(steps_of(eqn), int) for eqn in inside if name_of(eqn) in LOOPS)
    return is_counted and all(is_on_one_device(values_of(eqn)) for eqn in inside)


class Nest:
    """Some equations of a graph, with a copy of each body in them, at any depth."""

    def __init__(
        self,
        graph: Graph,
        eqns: Sequence[JaxprEqn],
        options: Options | None = None,
        prepared: Callable[[JaxprEqn], JaxprEqn] = lambda eqn: eqn,
    ) -> None:
        """Without `options`, no body is opened. An equation with bodies is `prepared` first."""
        self._loader = options and Loader(options, opens_every_call=True)
        self._prepared = prepared
        self.bodies: dict[JaxprEqn, list[Graph]] = {}
        # For each equation: its graph, and how often it runs when the outermost ones run once.
        self.home: dict[JaxprEqn, Graph] = {}
        self.runs: dict[JaxprEqn, float] = {}
        # The body that each value belongs to.
        self.owner: dict[Var, Graph] = {}
        for eqn in eqns:
            graph.refresh(eqn)
        self.graph, self.eqns = graph, list(map(prepared, eqns))
        self._open(graph, self.eqns, 1)

    def _open(self, graph: Graph, eqns: Sequence[JaxprEqn], runs: float) -> None:
        for eqn in eqns:
            self.home[eqn], self.runs[eqn] = graph, runs
            name = name_of(eqn)
            has_refs = any(map(compat.is_state, eqn.effects))
            if not self._loader or name not in (*LOOPS, "cond", "remat2") or has_refs:
                continue
            if (new := self._prepared(eqn)) is not eqn:
                graph.substitute(eqn, new.invars, **new.params)
                graph.settle()
            self.bodies[eqn] = bodies = [self._loader.afresh(x.jaxpr, eqn) for x in bodies_of(eqn)]
            times = steps_of(eqn) if name in LOOPS else 1 / len(bodies)
            for body in bodies:
                self.owner.update(dict.fromkeys([*body.inputs, *body.definition], body))
                self._open(body, body.eqns, runs * times)

    def links(self, eqn: JaxprEqn) -> Iterator[list[Atom]]:
        """For each array that enters or leaves its bodies, the values that stand for it.

        The first is outside, and may hold the array of every step.
        """
        graphs, bodies = self.bodies[eqn], bodies_of(eqn)
        entering: list[list[Atom]] = [[x] for x in eqn.invars]
        for graph, body in zip(graphs, bodies):
            for inner, index in zip(graph.inputs, body.operands):
                entering[index].append(inner)
        last = bodies[-1]
        carried = [index for index, how in zip(last.operands, last.passing) if how == "carried"]
        for place, result in enumerate(eqn.outvars):
            made = [x.outputs[place] for x in (graphs[-1:] if name_of(eqn) in LOOPS else graphs)]
            if place < len(carried):
                entering[carried[place]] += [result, *made]
            else:
                yield [result, *made]
        yield from entering
