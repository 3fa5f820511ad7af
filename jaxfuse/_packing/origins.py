"""Follow weights through a rewritten jaxpr, to see how it joins and reads them."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from jax.extend.core import JaxprEqn, Var
from jaxfuse._base import compat
from jaxfuse._base.compat import Jaxpr, Shape, name_of
from jaxfuse._base.sequences import inserted, with_item
from jaxfuse._graph.bodies import bodies_of
from jaxfuse._graph.builder import shape
from jaxfuse._graph.primitives import CONTRACTIONS, ELEMENTWISE, IDENTITIES, JOINS


class Factor(NamedTuple):
    """All or part of one of a source's axes."""

    axis: int
    size: int


@dataclass(frozen=True)
class Join:
    """Leaves, each with the order of its axes, to be stored end to end along `axis`."""

    members: tuple[tuple[int, tuple[int, ...]], ...]
    axis: int
    stacked: bool
    shards: int


# The index of a leaf, or a join of leaves.
Source = int | Join
Axes = tuple[tuple[Factor, ...], ...]


@dataclass(frozen=True)
class Origin:
    """Says that a value is computed, entry by entry, from a source."""

    source: Source
    rank: int
    # What each of the value's axes runs over.
    axes: Axes
    # Whether only casts and views lie between, so that a change of order reaches the dot.
    direct: bool = True
    # Whether it is one step's slice, in a scan.
    is_sliced: bool = False

    @property
    def order(self) -> tuple[int, ...]:
        """The source's axes as the value has them. Those that a loop runs over come first."""
        seen = list(dict.fromkeys(factor.axis for axis in self.axes for factor in axis))
        return *(axis for axis in range(self.rank) if axis not in seen), *seen


class Use(NamedTuple):
    source: Source
    # None if the use is not a dot, or would gain nothing from another order.
    order: tuple[int, ...] | None
    is_dot: bool
    is_sliced: bool


def follow(jaxpr: Jaxpr, leaves: dict[Var, int]) -> dict[int, set[Use]]:
    """For each leaf, every way in which it is finally used."""
    walker = _Walker()
    walker.run(jaxpr, {var: (_whole(index, shape(var)),) for var, index in leaves.items()})
    return walker.uses


def _whole(source: Source, sizes: Shape) -> Origin:
    return Origin(source, len(sizes), tuple((Factor(*pair),) for pair in enumerate(sizes)))


class _Walker:
    def __init__(self) -> None:
        self.uses: dict[int, set[Use]] = defaultdict(set)

    def run(self, jaxpr: Jaxpr, origins: dict[Var, tuple[Origin, ...]]) -> None:
        jaxpr = compat.opened(jaxpr)
        for eqn in jaxpr.eqns:
            operands = [origins.get(x, ()) if isinstance(x, Var) else () for x in eqn.invars]
            if not any(operands):
                continue
            if name_of(eqn) != "shard_map" and bodies_of(eqn):
                self._enter(eqn, operands)
            elif result := _carried_through(eqn, operands):
                origins[eqn.outvars[0]] = result
            else:
                self._use([o for own in operands for o in own], name_of(eqn) in CONTRACTIONS)
        self._use(
            [o for x in jaxpr.outvars if isinstance(x, Var) for o in origins.get(x, ())], False
        )

    def _enter(self, eqn: JaxprEqn, operands: Sequence[tuple[Origin, ...]]) -> None:
        for body in bodies_of(eqn):
            inside = {}
            for var, index, how in zip(
                compat.opened(body.jaxpr).invars, body.operands, body.passing
            ):
                own = operands[index]
                leading = (
                    all([f.axis for f in o.axes[0]] == [0] for o in own)
                    if how == "sliced"
                    else True
                )
                if how == "carried" or not leading:
                    self._use(own, False)
                else:
                    inside[var] = tuple(map(_sliced, own)) if how == "sliced" else own
            self.run(body.jaxpr, inside)

    def _use(self, origins: Sequence[Origin], is_dot: bool) -> None:
        for origin in origins:
            source = origin.source
            order = origin.order if is_dot and origin.direct else None
            use = Use(source, order, is_dot, origin.is_sliced)
            for leaf in [source] if isinstance(source, int) else (m[0] for m in source.members):
                self.uses[leaf].add(use)


def _sliced(origin: Origin) -> Origin:
    return replace(origin, axes=origin.axes[1:], is_sliced=True)


def _carried_through(eqn: JaxprEqn, operands: Sequence[tuple[Origin, ...]]) -> tuple[Origin, ...]:
    """The origins of an equation's result, if it is still a function of weights alone."""
    name, params = name_of(eqn), eqn.params
    if not all(own or not getattr(x.aval, "shape", ()) for own, x in zip(operands, eqn.invars)):
        return ()
    sizes = shape(eqn.outvars[0]) if len(eqn.outvars) == 1 else ()
    if name == "convert_element_type" or name in IDENTITIES:
        return operands[0]
    if name in ELEMENTWISE:
        whole = (o for own in operands for o in own)
        return tuple(replace(o, direct=False, axes=o.axes or ((),) * len(sizes)) for o in whole)
    if name in JOINS:
        if len(set(map(len, operands))) > 1:
            return ()
        axis = params["axis" if name == "stack" else "dimension"]
        joined = [_joined(column, axis, name == "stack") for column in zip(*operands)]
        return tuple(filter(None, joined))
    moved: list[Axes | None] = []
    for axes in (origin.axes for origin in operands[0]):
        if name == "transpose":
            moved.append(tuple(axes[axis] for axis in params["permutation"]))
        elif name == "broadcast_in_dim":
            places = dict(zip(params["broadcast_dimensions"], axes))
            moved.append(tuple(places.get(axis, ()) for axis in range(len(sizes))))
        elif name == "squeeze" or (name == "reshape" and params["dimensions"] is None):
            moved.append(_regrouped(axes, sizes))
        else:
            return ()
    return tuple(replace(o, axes=axes) for o, axes in zip(operands[0], moved) if axes is not None)


def _regrouped(axes: Axes, sizes: Shape) -> Axes | None:
    factors = [factor for axis in axes for factor in axis][::-1]
    if math.prod(factor.size for factor in factors) != math.prod(sizes):
        return None
    result = []
    for size in sizes:
        own: list[Factor] = []
        while factors and (size > 1 or (not own and factors[-1].size == 1)):
            axis, extent = factors.pop()
            if size % extent and extent % size:
                return None
            own.append(Factor(axis, min(size, extent)))
            if extent > size:
                factors.append(Factor(axis, extent // size))
            size //= own[-1].size
        result.append((*own, *factors[::-1]) if len(result) == len(sizes) - 1 else tuple(own))
    return tuple(result)


def _joined(parts: Sequence[Origin], axis: int, stacked: bool) -> Origin | None:
    leaves = [part.source for part in parts if isinstance(part.source, int)]
    first = parts[0]
    if len(set(leaves)) < len(parts) or not (stacked or all(part.axes[axis] for part in parts)):
        return None
    # The join's own axes are those of its members, in the order in which the value has them.
    renumbered = [
        tuple(tuple(Factor(part.order.index(a), n) for a, n in own) for own in part.axes)
        for part in parts
    ]
    axes = renumbered[0]
    if len({tuple(tuple(f.axis for f in own) for own in each) for each in renumbered}) > 1:
        return None
    members = tuple(zip(leaves, (part.order for part in parts)))
    flags = all(part.direct for part in parts), all(part.is_sliced for part in parts)
    if stacked:
        later = [factor.axis for own in axes[axis:] for factor in own]
        place = min(later, default=first.rank)
        shifted = tuple(tuple(Factor(a + (a >= place), n) for a, n in own) for own in axes)
        new_axes = inserted(shifted, axis, (Factor(place, len(parts)),))
        return Origin(Join(members, place, True, 1), first.rank + 1, new_axes, *flags)
    along = axes[axis][0].axis
    shards = math.prod(n for own in axes[:axis] for a, n in own if a == along)
    total = Factor(along, sum(each[axis][0].size for each in renumbered))
    new_axes = with_item(axes, axis, (total, *axes[axis][1:]))
    return Origin(Join(members, along, False, shards), first.rank, new_axes, *flags)
