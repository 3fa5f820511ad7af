"""The bucketed axes of one call, and the sizes that stay fixed while those vary."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from jax.extend.core import Var
from jaxfuse._base.buckets import BucketedAxis
from jaxfuse._base.compat import Dim, Jaxpr


@dataclass(frozen=True)
class Bucketed:
    """It iterates over `axes`.

    A program that a transformation derives inherits it, since the inputs of such a program no
    longer tell which of their axes come from a bucketed one.
    """

    axes: tuple[tuple[BucketedAxis, Dim], ...] = ()
    # The shapes of the call's inputs without the bucketed axes, then the size of each `vmap`.
    fixed: tuple[str, ...] = ()

    def __iter__(self) -> Iterator[tuple[BucketedAxis, Dim]]:
        return iter(self.axes)

    def __len__(self) -> int:
        return len(self.axes)

    def mapped(self, size: Dim) -> "Bucketed":
        return replace(self, fixed=(*self.fixed, f"vmap {size}")) if self.axes else self


Axes = Bucketed | Sequence[tuple[BucketedAxis, Dim]]


def of_call(source: Jaxpr, paths: Sequence[str | None], axes: Axes) -> Bucketed:
    if isinstance(axes, Bucketed):
        return axes
    if not axes:
        return Bucketed()
    used = {x for eqn in source.eqns for x in eqn.invars if isinstance(x, Var)}
    shapes = []
    for var, path in zip(source.invars, paths):
        shape: list[Dim | None] = list(getattr(var.aval, "shape", ()))
        for axis, size in axes:
            name, index = axis.argument, axis.axis
            is_own = path is not None and f"{path}.".startswith((f"{name}.", f"{name}["))
            if is_own and -len(shape) <= index < len(shape) and shape[index] == size:
                shape[index] = None
        if var in used:
            shapes.append(f"{path} {shape}")
    return Bucketed(tuple(axes), tuple(sorted(shapes)))
