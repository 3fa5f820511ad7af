"""Array operations that add equations to a graph, and cancel those that undo each other."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.core
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal, Primitive
from jaxfuse._base import compat
from jaxfuse._base.compat import Atom, Dim, Shape, Spec, aval
from jaxfuse._base.sequences import inserted, with_item
from jaxfuse._graph import sharding
from jaxfuse._graph.graph import Graph, Refusal, explicit_spec, identity, new_eqn, partition_spec


def shape(atom: Atom) -> Shape:
    return getattr(atom.aval, "shape", ())


def entries(atom: Atom, symbolic: int = 0) -> int:
    """The number of entries, with each symbolic size taken to be `symbolic`."""
    return math.prod(dim if isinstance(dim, int) else symbolic for dim in shape(atom))


def is_on_device(atom: Atom) -> bool:
    """Whether a value is in a device's memory, and has not been offloaded to the host's."""
    return getattr(atom.aval, "memory_space", jax.memory.Space.Device) == jax.memory.Space.Device


def at_least_float32(*dtypes: Any) -> np.dtype:
    """A type to compute in. Narrow ones are left out, since JAX refuses to promote float8."""
    return np.result_type(np.float32, *(x for x in dtypes if np.dtype(x).itemsize >= 4))


def zero_for(like: Atom) -> Literal:
    """A scalar of the same type."""
    dtype = aval(like).dtype
    return Literal(np.zeros((), dtype), jax.core.ShapedArray((), dtype))


def named_sharding(like: Atom, spec: Spec) -> Any:
    """`spec` on the mesh of `like`, as an equation's parameter."""
    mesh = aval(like).sharding.mesh
    return jax.NamedSharding(mesh, partition_spec(spec)) if any(spec) else None


class Builder:
    """New equations take the source line and the compiler tags of `like`."""

    def __init__(self, graph: Graph, like: JaxprEqn) -> None:
        self.graph = graph
        self.like = like

    def emit_all(self, primitive: Primitive, operands: Sequence[Atom], **params: Any) -> list[Atom]:
        eqn = new_eqn(self.like, primitive, operands, params)
        results = self.graph.add(eqn)
        if self.graph.mesh is not None and results is eqn.outvars:
            sharding.propagate_forward(self.graph, eqn)
        return list(results)

    def emit(self, primitive: Primitive, *operands: Atom, **params: Any) -> Atom:
        return self.emit_all(primitive, operands, **params)[0]

    def apply(self, fn: Callable[..., Any], *operands: Atom) -> Atom:
        """A one-primitive function of `lax`, such as `lax.neg`."""
        primitive = getattr(lax, f"{fn.__name__}_p")
        return self.emit(primitive, *operands, **compat.default_params(fn, len(operands)))

    def cast(self, x: Atom, dtype: Any) -> Atom:
        if aval(x).dtype == dtype:
            return x
        return self.emit(
            lax.convert_element_type_p, x, new_dtype=dtype, weak_type=False, sharding=None
        )

    def transpose(self, x: Atom, order: Sequence[int]) -> Atom:
        if inner := self.graph.producer(x, "transpose"):
            x, order = inner.invars[0], [inner.params["permutation"][axis] for axis in order]
        if list(order) == sorted(order):
            return x
        return self.emit(lax.transpose_p, x, permutation=tuple(order))

    def move_axis(self, x: Atom, source: int, target: int) -> Atom:
        return self.transpose(x, inserted(with_item(range(len(shape(x))), source), target, source))

    def reshape(self, x: Atom, new_shape: Sequence[Dim]) -> Atom:
        new_shape = tuple(new_shape)
        if shape(x) == new_shape:
            return x
        spec = self.graph.spec(x)
        if spec and sharding.reshaped(spec, shape(x), new_shape, self.graph, x) is None:
            raise Refusal("Merging would reshape across a sharded axis.")
        typed = sharding.reshaped(explicit_spec(x), shape(x), new_shape, self.graph, x) or ()
        placement = named_sharding(x, typed)
        inner = self.graph.producer(x, "reshape")
        if inner and inner.params["dimensions"] is None:
            x = inner.invars[0]
        if shape(x) == new_shape:
            return x
        return self.emit(lax.reshape_p, x, new_sizes=new_shape, dimensions=None, sharding=placement)

    def broadcast(
        self, x: Atom, new_shape: Sequence[Dim], axes: Sequence[int] | None = None
    ) -> Atom:
        """`axes` says where the axes of `x` go; by default they stay."""
        if shape(x) == tuple(new_shape):
            return x
        axes = tuple(range(len(shape(x))) if axes is None else axes)
        spec = dict(zip(axes, explicit_spec(x)))
        placement = named_sharding(x, tuple(spec.get(i, ()) for i in range(len(new_shape))))
        params = {"shape": tuple(new_shape), "broadcast_dimensions": axes, "sharding": placement}
        return self.emit(lax.broadcast_in_dim_p, x, **params)

    def column(self, x: Atom, index: int) -> Atom:
        """`x[..., index]`."""
        *rows, _ = shape(x)
        bounds = {"start_indices": (*[0] * len(rows), index), "limit_indices": (*rows, index + 1)}
        return self.reshape(self.emit(lax.slice_p, x, strides=None, **bounds), rows)

    def join(self, parts: Sequence[Atom], axis: int, shards: int = 1) -> Atom:
        """Concatenate. With `shards`, do it shard by shard, so that no data changes device."""
        if shards > 1:
            whole = self.join([self._by_shard(part, axis, shards) for part in parts], axis + 1)
            return self._fold(whole, axis)
        if len(parts) == 1:
            return parts[0]
        if (whole := self.undo_join(parts, axis)) is not None:
            return whole
        if (whole := self._join_before_view(parts, axis)) is not None:
            return whole
        self._check_alike(parts)
        if self.graph.shards(parts[0], axis) > 1:
            raise Refusal("Joining along a sharded axis would move data between devices.")
        return self.emit(lax.concatenate_p, *parts, dimension=axis)

    def split(self, x: Atom, sizes: Sequence[Dim], axis: int, shards: int = 1) -> list[Atom]:
        """The inverse of `join`."""
        if shards == 1:
            return self.emit_all(lax.split_p, [x], sizes=tuple(sizes), axis=axis)
        local = [size // shards for size in sizes]
        pieces = self.split(self._by_shard(x, axis, shards), local, axis + 1)
        return [self._fold(piece, axis) for piece in pieces]

    def stack(self, parts: Sequence[Atom], axis: int) -> Atom:
        if (whole := self.undo_stack(parts, axis)) is not None:
            return whole
        rank = len(shape(parts[0]))
        new_shape = inserted(shape(parts[0]), axis, len(parts))
        if len(set(map(identity, parts))) == 1:
            return self.broadcast(parts[0], new_shape, with_item(range(rank + 1), axis))
        views = self._all_made_by(parts, "broadcast_in_dim")
        if views and len({shape(view.invars[0]) for view in views}) == 1:
            axes = [a + (a >= axis) for a in views[0].params["broadcast_dimensions"]]
            place = sum(a < axis for a in axes)
            inner = self.stack([view.invars[0] for view in views], place)
            return self.broadcast(inner, new_shape, inserted(axes, place, axis))
        self._check_alike(parts)
        return self.emit(lax.stack_p, *parts, axis=axis)

    def unstack(self, x: Atom, axis: int) -> list[Atom]:
        return self.emit_all(lax.unstack_p, [x], axis=axis)

    def undo(self, join: JaxprEqn) -> Atom | None:
        """A `concatenate` or a `stack` with no copy, if its parts were cut from one array."""
        if join.primitive is lax.stack_p:
            return self.undo_stack(join.invars, join.params["axis"])
        parts: list[Atom] = []
        for atom in join.invars:
            # `jnp.concatenate` joins a long list in stages.
            inner = self.graph.producer(atom, "concatenate")
            staged = inner and inner.params == join.params and len(inner.invars) <= 16
            parts += inner.invars if inner and staged else [atom]
        axis = join.params["dimension"]
        views = self._all_made_by(parts, "transpose")
        if not views:
            return self.undo_join(parts, axis)
        order = views[0].params["permutation"]
        whole = self.undo_join([view.invars[0] for view in views], order[axis])
        return None if whole is None else self.transpose(whole, order)

    def undo_stack(self, parts: Sequence[Atom], axis: int) -> Atom | None:
        """`stack(parts)` as a view of the array that they were cut from, if they were."""
        cut = self._cut_into(parts)
        if cut is None:
            return None
        whole, source = cut.invars[0], cut.params["axis"]
        if cut.primitive is lax.split_p:
            widths = (len(parts), shape(parts[0])[source])
            whole = self.reshape(whole, with_item(shape(whole), source, *widths))
        return self.move_axis(whole, source, axis)

    def undo_join(self, parts: Sequence[Atom], axis: int) -> Atom | None:
        """`join(parts)` as a view of the array that they were cut from, if they were."""
        cut = self._cut_into(parts)
        if cut is None:
            return None
        if cut.primitive is lax.split_p and cut.params["axis"] == axis:
            return cut.invars[0]
        stacked = self.undo_stack(parts, axis)
        return None if stacked is None else self._fold(stacked, axis)

    def _cut_into(self, parts: Sequence[Atom]) -> JaxprEqn | None:
        cut = self.graph.producer(parts[0], "split", "unstack")
        return cut if cut is not None and list(parts) == list(cut.outvars) else None

    def _join_before_view(self, parts: Sequence[Atom], axis: int) -> Atom | None:
        """Join what the parts are views or widening casts of: it is smaller, or was never apart."""
        size = sum(shape(part)[axis] for part in parts)
        new_shape = with_item(shape(parts[0]), axis, size)
        views = self._all_made_by(parts, "broadcast_in_dim", "transpose", "convert_element_type")
        if not views:
            return None
        sources, params = [view.invars[0] for view in views], views[0].params
        if len({aval(source).dtype for source in sources}) > 1:
            return None
        if "permutation" in params:
            order = params["permutation"]
            return self.transpose(self.join(sources, order[axis]), order)
        if "new_dtype" in params:
            widens = aval(sources[0]).dtype.itemsize <= params["new_dtype"].itemsize
            if params["sharding"] is None and (widens or self._cut_into(sources)):
                return self.emit(views[0].primitive, self.join(sources, axis), **params)
            return None
        axes = params["broadcast_dimensions"]
        if axis not in axes:
            same = len(set(map(identity, sources))) == 1
            return self.broadcast(sources[0], new_shape, axes) if same else None
        inner = axes.index(axis)
        fits = all(shape(s)[inner] == shape(part)[axis] for s, part in zip(sources, parts))
        if fits and len({with_item(shape(source), inner) for source in sources}) == 1:
            return self.broadcast(self.join(sources, inner), new_shape, axes)
        return None

    def _all_made_by(self, parts: Sequence[Atom], *names: str) -> list[JaxprEqn]:
        """The producers of `parts`, if they do the same thing up to shapes and no data moves."""
        eqns: list[JaxprEqn] = []
        for part in parts:
            eqn = self.graph.producer(part, *names)
            if eqn is None or eqn.ctx is not self.like.ctx or any(explicit_spec(part)):
                return []
            eqns.append(eqn)
        kinds = {(e.primitive, *(v for k, v in e.params.items() if k != "shape")) for e in eqns}
        return eqns if len(kinds) == 1 else []

    def _check_alike(self, parts: Sequence[Atom]) -> None:
        specs = {self.graph.spec(part) for part in parts}
        if None in specs:
            raise Refusal(
                "The operands' sharding is not visible, so a merge might add communication.",
                "Decorate the function that jax.jit is applied to.",
            )
        kinds = {(aval(part).manual_axis_type, aval(part).memory_space) for part in parts}
        if len(specs) > 1 or len(kinds) > 1:
            raise Refusal("The operands are sharded differently.")

    def _by_shard(self, x: Atom, axis: int, shards: int) -> Atom:
        size = shape(x)[axis]
        if size % shards != 0:
            raise Refusal("A sharded axis does not divide evenly among its devices.")
        return self.reshape(x, with_item(shape(x), axis, shards, size // shards))

    def _fold(self, x: Atom, axis: int) -> Atom:
        """Make one axis of `axis` and the next."""
        outer, inner = shape(x)[axis : axis + 2]
        return self.reshape(x, (*shape(x)[:axis], outer * inner, *shape(x)[axis + 2 :]))
