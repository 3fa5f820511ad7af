"""Guess how the compiler will shard each value, where types do not say.

Like the compiler, we pass each mesh axis along array axes that correspond, forward and then
backward. After an operation that we do not know, the sharding of a sharded value is unknown.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

import jax
from jax.extend.core import JaxprEqn, Var, jaxprs_in_params
from jaxfuse._base import compat
from jaxfuse._base.compat import Atom, Shape, Spec, aval, name_of
from jaxfuse._graph.graph import Fact, Graph, explicit_spec, spec_of
from jaxfuse._graph.primitives import ELEMENTWISE, IDENTITIES, REDUCTIONS, is_contraction

# For each operand and then each result, a label per axis. Equal labels mark axes that correspond.
Labels = list[Sequence[Hashable]]
CUTS_AND_COPIES = {"concatenate", "split", "slice", "rev", "pad", "copy", "stored"}
SAME_AXES = ELEMENTWISE | IDENTITIES | CUTS_AND_COPIES


def propagate(graph: Graph, outputs: Sequence[Spec | None] = ()) -> None:
    """Fill in `graph.specs`. `outputs` are the shardings asked of the results."""
    if graph.mesh is None:
        return
    graph.settle()
    for eqn in graph.eqns:
        if not all(var in graph.specs for var in eqn.outvars):
            propagate_forward(graph, eqn)
    for atom, spec in zip(graph.outputs, outputs):
        if spec is not None:
            _refine(graph, atom, spec)
    for eqn in reversed(graph.eqns):
        _pass_along(graph, eqn, eqn.invars)
    for eqn in graph.eqns:
        _pass_along(graph, eqn, eqn.outvars)


def propagate_forward(graph: Graph, eqn: JaxprEqn) -> None:
    specs = [graph.spec(atom) for atom in eqn.invars]
    asked = _asked_for(graph, eqn)
    whole = all(spec is not None and not any(spec) for spec in specs)
    opaque = any(True for _ in jaxprs_in_params(eqn.params))
    known = None not in specs and axis_labels(graph, eqn) is not None
    for index, var in enumerate(eqn.outvars):
        if asked is not None:
            graph.specs[var] = asked[index]
        elif known or (whole and not opaque):
            graph.specs[var] = explicit_spec(var)
        else:
            graph.specs[var] = _like_an_operand(graph, eqn, var)
    if asked is None:
        _pass_along(graph, eqn, eqn.outvars)


def reshaped(spec: Spec, old: Shape, new: Shape, graph: Graph, atom: Atom) -> Spec | None:
    """The sharding after a reshape that leaves all data on its device, or None if it cannot."""
    result: list[tuple[str, ...]] = [()] * len(new)
    starts = _starts(new)
    for axis, start in enumerate(_starts(old)):
        if spec[axis]:
            if start is None or start not in starts:
                return None
            target = starts.index(start)
            if new[target] % graph.shards(atom, axis) != 0:
                return None
            result[target] = spec[axis]
    return tuple(result)


def stays_on_each_device(graph: Graph, eqn: JaxprEqn) -> bool:
    """Whether each sharded axis of its operands passes through it untouched, into every result."""
    specs = [graph.spec(x) for x in (*eqn.invars, *eqn.outvars)]
    if None not in specs and not any(map(any, filter(None, specs))):
        return True
    if None in specs or (labels := axis_labels(graph, eqn)) is None:
        return False
    name, params = name_of(eqn), eqn.params
    shifted = params["dimensions"] if name == "rev" else ()
    shifted = [*shifted, *(a for a, pad in enumerate(params.get("padding_config", ())) if any(pad))]
    # A reshape has no labels unless it keeps its shards, and then their axis may change in size.
    sizes = (
        (None,) * len(own) if name == "reshape" else aval(x).shape
        for x, own in zip([*eqn.invars, *eqn.outvars], labels)
    )
    sharded = [
        {axis for axis in zip(own, size, spec or ()) if axis[2]}
        for own, size, spec in zip(labels, sizes, specs)
    ]
    given = set().union(*sharded[: len(eqn.invars)])
    is_in_place = all(label is not None and label not in shifted for label, *_ in given)
    return is_in_place and all(given <= own for own in sharded[len(eqn.invars) :])


def adds_partial_sums(graph: Graph, eqn: JaxprEqn) -> bool:
    """Whether it is a contraction of operands that are sharded alike, along summed axes only."""
    specs = [graph.spec(x) for x in eqn.invars]
    if not is_contraction(eqn) or None in specs:
        return False
    *operands, result = axis_labels(graph, eqn) or []
    left, right = (
        {axis for axis in zip(own, spec or ()) if axis[1]} for own, spec in zip(operands, specs)
    )
    return bool(left) and left == right and all(x is not None and x not in result for x, _ in left)


def _starts(shape: Shape) -> list[Hashable]:
    """A reshape keeps an axis outermost where the sizes before it have the same product."""
    return [None if size == 1 else math.prod(shape[:axis]) for axis, size in enumerate(shape)]


def _asked_for(graph: Graph, eqn: JaxprEqn) -> list[Spec | None] | None:
    name = name_of(eqn)
    if name == "shard_map":
        asked = eqn.params["out_specs"]
    elif name == "sharding_constraint":
        asked = [getattr(eqn.params["sharding"], "spec", None)]
    else:
        return None
    specs = [None if p is None else spec_of(p, aval(v).ndim) for p, v in zip(asked, eqn.outvars)]
    mesh = graph.mesh or {}
    return [s if s is None or all(n in mesh for axis in s for n in axis) else None for s in specs]


def _like_an_operand(graph: Graph, eqn: JaxprEqn, result: Var) -> Spec | None:
    """Carries and updated buffers keep their sharding: go by the operands of the same shape."""
    size = getattr(aval(result), "shape", None)
    if size == ():
        return ()
    alike = {graph.spec(x) for x in eqn.invars if getattr(aval(x), "shape", None) == size}
    sharded = {spec for spec in alike if spec is None or any(spec)}
    return sharded.pop() if len(sharded) == 1 else None


def _pass_along(graph: Graph, eqn: JaxprEqn, targets: Sequence[Atom]) -> None:
    labels = axis_labels(graph, eqn)
    if labels is None:
        return
    values = list(zip([*eqn.invars, *eqn.outvars], labels))
    names: dict[Hashable, tuple[str, ...]] = {}
    for atom, own in values:
        for label, axes in zip(own, graph.spec(atom) or ()):
            if axes and label is not None:
                names.setdefault(label, axes)
    for atom, own in values[: len(targets)] if targets is eqn.invars else values[-len(targets) :]:
        _refine(graph, atom, tuple(names.get(label, ()) for label in own))


def _refine(graph: Graph, atom: Atom, proposed: Spec) -> None:
    """Shard more axes of a computed value. A mesh axis serves one array axis, the first to ask."""
    spec = graph.spec(atom)
    if spec is None or not isinstance(atom, Var) or graph.producer(atom) is None:
        return
    refined = list(spec)
    for axis, names in enumerate(proposed):
        taken = {name for used in refined for name in used}
        if not refined[axis] and taken.isdisjoint(names) and aval(atom).shape[axis] != 1:
            refined[axis] = names
    graph.specs[atom] = tuple(refined)


def axis_labels(graph: Graph, eqn: JaxprEqn) -> Labels | None:
    name, params = name_of(eqn), eqn.params
    shapes = [getattr(compat.aval(x), "shape", ()) for x in (*eqn.invars, *eqn.outvars)]
    if not eqn.invars or not eqn.outvars:
        return None
    first, last = range(len(shapes[0])), range(len(shapes[-1]))
    is_one_barrier = name == "optimization_barrier" and len(eqn.invars) == 1
    if name in SAME_AXES or name == "sharding_constraint" or is_one_barrier:
        return [range(len(shape)) for shape in shapes]
    if name in ("dynamic_slice", "dynamic_update_slice"):
        return [[a if n == shapes[0][a] else None for a, n in enumerate(s)] for s in shapes]
    if name == "transpose":
        return [first, params["permutation"]]
    if name == "broadcast_in_dim":
        return [params["broadcast_dimensions"], last]
    if name in REDUCTIONS or name in ("argmax", "argmin"):
        return [first, [axis for axis in first if axis not in params["axes"]]]
    if name == "squeeze" or (name == "reshape" and params["dimensions"] is None):
        spec = graph.spec(eqn.invars[0])
        moves = spec and reshaped(spec, shapes[0], shapes[1], graph, eqn.invars[0]) is None
        return None if moves else [_starts(shape) for shape in shapes]
    if name == "stack":
        return [*[[a for a in last if a != params["axis"]]] * len(eqn.invars), last]
    if name == "unstack":
        return [first, *[[a for a in first if a != params["axis"]]] * len(eqn.outvars)]
    if name == "dot_general":
        return _dot_labels(params["dimension_numbers"], shapes)
    if name == "conv_general_dilated":
        roles = [("rows", "in"), ("out", "in"), ("rows", "out")]
        orders = zip(params["dimension_numbers"], roles)
        return [[dict(zip(order, role)).get(a) for a in last] for order, role in orders]
    if name.startswith("reduce_window_") or name == "select_and_scatter_add":
        axes = enumerate(zip(params["window_dimensions"], *shapes))
        kept = [a if n == 1 == len(set(sizes)) else None for a, (n, *sizes) in axes]
        return [kept for _ in shapes]
    if name == "gather":
        return _gather_labels(params, shapes)
    return None


def _dot_labels(numbers: Sequence[Sequence[Sequence[int]]], shapes: Sequence[Shape]) -> Labels:
    operands: list[list[tuple[str, int]]] = []
    for side, (summed, batch) in enumerate(zip(*numbers)):
        paired = {a: ("summed", i) for i, a in enumerate(summed)}
        paired |= {a: ("batch", i) for i, a in enumerate(batch)}
        operands.append([paired.get(a, (f"free{side}", a)) for a in range(len(shapes[side]))])
    free = [label for labels in operands for label in labels if label[0].startswith("free")]
    return [*operands, [*(("batch", i) for i in range(len(numbers[1][0]))), *free]]


def _gather_labels(params: dict, shapes: Sequence[Shape]) -> Labels:
    """The axes of the indices, and those of the table that are taken whole, reach the result."""
    numbers, (table, indices, result) = params["dimension_numbers"], shapes
    dropped = {*numbers.collapsed_slice_dims, *numbers.operand_batching_dims}
    kept = (axis for axis in range(len(table)) if axis not in dropped)
    index_axes = iter(range(len(indices)))
    whole = [("table", a) if params["slice_sizes"][a] == n else None for a, n in enumerate(table)]
    out = [
        whole[next(kept)] if axis in numbers.offset_dims else next(index_axes)
        for axis in range(len(result))
    ]
    return [whole, range(len(indices)), out]


def inside_call(
    eqn: JaxprEqn, facts: Sequence[Fact], mesh: Mapping[str, int] | None, forced: bool
) -> tuple[list[Fact], Mapping[str, int] | None]:
    """Adjust the facts and the mesh for a body whose equation places its operands itself."""
    if mesh is not None and name_of(eqn) == "shard_map":
        body_mesh = (
            compat.opened(eqn.params["jaxpr"]).invars[0].aval.sharding.mesh if facts else None
        )
        if body_mesh is not None and not body_mesh.auto_axes:
            return [replace(fact, spec=None) for fact in facts], None
        specs = [((),) * aval(x).ndim if forced else None for x in eqn.invars]
        return [replace(fact, spec=spec) for fact, spec in zip(facts, specs)], mesh
    facts = list(facts)
    for index, placed in enumerate(eqn.params.get("in_shardings", ())):
        if isinstance(placed, jax.NamedSharding):
            mesh = {**(mesh or {}), **placed.mesh.shape} if mesh is not None else None
            facts[index] = replace(
                facts[index], spec=spec_of(placed.spec, aval(eqn.invars[index]).ndim)
            )
    return facts, mesh
