"""A convolution of any kind, by the names of its axes."""

import math
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn
from jaxfuse._base.compat import aval
from jaxfuse._graph.builder import at_least_float32, shape
from jaxfuse._rules.named import Name, Named

# The image has rows and channels, the kernel has channels and filters, and all have groups.
GROUP, ROW, CHANNEL, FILTER = "group", "row", "channel", "filter"


class Axis(NamedTuple):
    """Entry `i` of the image and `k` of the window meet in entry `o` of the result where
    `i * spacing + low == o * stride + k * dilation`. A negative step runs backward."""

    image: int
    window: int
    result: int
    spacing: int
    low: int
    stride: int
    dilation: int

    def flipped(self) -> "Axis":
        """This axis for a kernel that is stored in reverse."""
        low = self.low - (self.window - 1) * self.dilation
        return self._replace(low=low, dilation=-self.dilation)

    def exchanged(self) -> "Axis":
        """This axis with the kernel as the image, and the image as the kernel."""
        sign = 1 if self.dilation > 0 else -1
        steps = self.dilation, -self.low, -self.stride, self.spacing
        return Axis(self.window, self.image, self.result, *(sign * step for step in steps))

    def place(self, o: Any, k: Any) -> Any:
        """Where entry `k` of window `o` lies in the image, counting its holes."""
        return o * self.stride + k * self.dilation - self.low

    @property
    def reach(self) -> tuple[int, int]:
        """The first and the last place that any window covers."""
        ends = [self.place(o, k) for o in (0, self.result - 1) for k in (0, self.window - 1)]
        return min(ends), max(ends)

    @property
    def extent(self) -> int:
        return (self.image - 1) * self.spacing + 1

    @property
    def meets_padding(self) -> bool:
        steps = (self.stride, self.result), (self.dilation, self.window), (self.low, 2)
        has_holes = any(step % self.spacing for step, count in steps if count > 1)
        return has_holes or self.reach[0] < 0 or self.reach[1] >= self.extent

    def useful(self) -> tuple[range, range]:
        """The entries of the window and of the result that do not only meet the outer padding."""
        taps = _between(self.window, self.dilation, *self._room(self.result, self.stride))
        return taps, _between(self.result, self.stride, *self._room(self.window, self.dilation))

    def _room(self, count: int, step: int) -> tuple[int, int]:
        others = 0, (count - 1) * step
        return self.low - max(others), self.low + self.extent - 1 - min(others)

    def trimmed(self) -> "Axis":
        taps, results = self.useful()
        low = -self.place(results.start, taps.start)
        return self._replace(window=len(taps), result=len(results), low=low)


def _between(count: int, step: int, least: int, most: int) -> range:
    """The indices below `count` whose multiples of `step` lie within these bounds."""
    if step < 0:
        step, least, most = -step, -most, -least
    return range(max(0, -(-least // step)), min(count, most // step + 1))


def image(axis: int) -> Name:
    return "image", axis


def window(axis: int) -> Name:
    return "window", axis


def result(axis: int) -> Name:
    return "result", axis


class Convolution(NamedTuple):
    """A convolution's sizes. Rows, channels and filters are counted for one group."""

    axes: tuple[Axis, ...]
    groups: int
    rows: int
    channels: int
    filters: int
    # Whether the groups divide the image's rows, as in a kernel's gradient, and not its channels.
    has_groups_of_rows: bool
    # The axes of the image, the kernel and the result, as they are stored.
    names: tuple[tuple[Name, ...], ...]
    dtype: Any

    @staticmethod
    def of(eqn: JaxprEqn) -> "Convolution":
        params, values = eqn.params, (*eqn.invars, *eqn.outvars)
        numbers = params["dimension_numbers"]
        x, kernel, out = ([shape(v)[a] for a in own] for v, own in zip(values, numbers))
        lows = (low for low, _ in params["padding"])
        steps = params["lhs_dilation"], lows, params["window_strides"], params["rhs_dilation"]
        axes = (Axis(*map(int, own)) for own in zip(x[2:], kernel[2:], out[2:], *steps))
        roles = (ROW, CHANNEL, image), (FILTER, CHANNEL, window), (ROW, FILTER, result)
        names = (
            tuple(name for _, name in sorted(zip(own, [*pair, *map(spatial, range(len(x) - 2))])))
            for own, (*pair, spatial) in zip(numbers, roles)
        )
        groups = params["feature_group_count"] * params["batch_group_count"]
        counts = groups, out[0], kernel[1], out[1] // groups, params["batch_group_count"] > 1
        return Convolution(tuple(axes), *counts, tuple(names), aval(eqn.outvars[0]).dtype)

    def before(self, step: JaxprEqn) -> "Convolution | None":
        """The same, on what a `rev` of the window or a `transpose` makes its kernel from."""
        x, kernel, out = self.names
        if order := step.params.get("permutation"):
            kernel = tuple(kernel[order.index(axis)] for axis in range(len(kernel)))
        turned = [kernel[axis] for axis in step.params.get("dimensions", ())]
        if CHANNEL in turned or FILTER in turned:
            return None
        axes = (a.flipped() if window(i) in turned else a for i, a in enumerate(self.axes))
        return self._replace(axes=tuple(axes), names=(x, kernel, out))

    @property
    def pairs(self) -> int:
        """The multiplications for one entry of the window and one of the image."""
        return self.groups * self.rows * self.channels * self.filters

    @property
    def multiplications(self) -> int:
        """The multiplications, including those by padding and holes."""
        return self.count("window") * self.count("result") * self.pairs

    @property
    def has_holes(self) -> bool:
        """Whether zeros lie between the image's entries, as in a transposed convolution."""
        return any(axis.spacing > 1 for axis in self.axes)

    @property
    def meets_padding(self) -> bool:
        return any(axis.meets_padding for axis in self.axes)

    def count(self, field: str) -> int:
        """The product of a field of `Axis`, such as the entries of the "image"."""
        return math.prod(getattr(axis, field) for axis in self.axes)

    def trimmed(self) -> "Convolution":
        return self._replace(axes=tuple(axis.trimmed() for axis in self.axes))

    def exchanged(self) -> "Convolution":
        axes = tuple(axis.exchanged() for axis in self.axes)
        return self._replace(axes=axes, rows=self.filters, filters=self.rows)

    def operands(self, x: jax.Array, kernel: jax.Array) -> tuple[Named, Named]:
        """The operands of `trimmed()`, in at least 32 bits. Each has an axis for groups."""
        wide = at_least_float32(x.dtype, self.dtype)
        left, right = map(Named, (x, kernel), self.names)
        for index, axis in enumerate(self.axes):
            right = right.taken(window(index), axis.useful()[0])
        left = left.split(ROW if self.has_groups_of_rows else CHANNEL, GROUP, self.groups)
        right = right.split(FILTER, GROUP, self.groups)
        return left.holding(left.array.astype(wide)), right.holding(right.array.astype(wide))

    def finished(self, out: Named) -> jax.Array:
        """The whole result, from that of `trimmed()`."""
        for index, axis in enumerate(self.axes):
            useful = axis.useful()[1]
            out = out.padded(result(index), useful.start, axis.result - useful.stop)
        return out.joined(GROUP, FILTER).in_order(self.names[2]).array.astype(self.dtype)
