"""Convolutions of few channels, as products of shifted images. XLA:CPU has no kernel for them."""

import functools
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxfuse._graph.storing import stored
from jaxfuse._rules.cpu.convolutions import forms
from jaxfuse._rules.cpu.convolutions.geometry import (
    CHANNEL,
    FILTER,
    GROUP,
    ROW,
    Convolution,
    image,
    result,
    window,
)
from jaxfuse._rules.named import Name, Named

# For some axes, where a part starts. In a loop these are arrays.
Starts = Mapping[Name, Any]
# For some axes, how many entries a part has, and how far apart they are.
Spans = Mapping[Name, tuple[int, int]]


@dataclass(frozen=True)
class Shifts:
    """One product for each entry of the window and each channel, all added up."""

    # Whether products with padding are left out, so that an infinite weight gives no NaN there.
    masks: bool
    # How many products a step of its loop has. With None, it has no loop.
    unroll: int | None

    def __call__(self, conv: Convolution, x: Named, kernel: Named) -> Named:
        conv, kernel = forms.with_forward_windows(conv, kernel)
        axes = dict(enumerate(conv.axes))
        channel, *taps = _every_index(conv.channels, *(axis.window for axis in conv.axes))
        starts = _by_name({CHANNEL: channel}, (taps[i] * a.dilation for i, a in axes.items()))
        spans = {CHANNEL: (1, 1)} | {image(i): (a.result, a.stride) for i, a in axes.items()}
        weights = kernel.merged([CHANNEL, *map(window, axes)], [GROUP], [FILTER])
        times = _shifted_products(conv, x, spans, self.masks)
        names = x.renamed(CHANNEL, FILTER).names
        sizes = [conv.filters if n == CHANNEL else spans.get(n, [x.size(n)])[0] for n in x.names]

        def product(start: Starts, own: jax.Array) -> jax.Array:
            return times(start, Named(own, (GROUP, FILTER)).spread(names, sizes).array)

        if self.unroll is None:
            products = map(product, _one_by_one(starts), lax.unstack(weights))
            total = functools.reduce(lax.add, products)
        else:
            zeros, steps = jnp.zeros(sizes, x.array.dtype), (starts, weights)
            total, _ = lax.scan(
                lambda y, s: (y + product(*s), None), zeros, steps, unroll=self.unroll
            )
        renamed = {image(i): result(i) for i in axes}
        return Named(total, tuple(renamed.get(name, name) for name in names))


@dataclass(frozen=True)
class Sums:
    """One sum for each entry of a group's result, as for the gradient of a depthwise kernel."""

    masks: bool
    is_looped: bool

    def __call__(self, conv: Convolution, x: Named, kernel: Named) -> Named:
        conv, kernel = forms.with_forward_windows(conv, kernel)
        axes, counts = dict(enumerate(conv.axes)), [axis.result for axis in conv.axes]
        row, its_filter, *places = _every_index(conv.rows, conv.filters, *counts)
        corners = (places[i] * axis.stride for i, axis in axes.items())
        starts = _by_name({ROW: row, FILTER: its_filter}, corners)
        spans = {ROW: (1, 1)} | {image(i): (a.window, a.dilation) for i, a in axes.items()}
        like_x = {ROW: FILTER} | {image(i): window(i) for i in axes}
        kernel = kernel.in_order(like_x.get(name, name) for name in x.names)
        times = _shifted_products(conv, x, spans, self.masks)

        def total(start: Starts) -> jax.Array:
            product = times(start, _part(kernel, start, {FILTER: (1, 1)}).array)
            if self.is_looped and x.innermost == GROUP:
                # XLA adds up long rows three times as fast as short ones.
                length = conv.groups * conv.axes[-1].window
                return stored(product).reshape(-1, length).sum(0).reshape(-1, conv.groups).sum(0)
            return product.sum([axis for axis, name in enumerate(x.names) if name != GROUP])

        if self.is_looped:
            sums = lax.map(total, starts)
        else:
            sums = lax.stack(list(map(total, _one_by_one(starts))))
        whole = sums.reshape(conv.rows, conv.filters, *counts, conv.groups)
        return Named(whole, (ROW, FILTER, *map(result, axes), GROUP))


def _every_index(*sizes: int) -> np.ndarray:
    return np.indices(sizes, np.uint32).reshape(len(sizes), -1)


def _by_name(starts: Starts, of_the_image: Iterable[np.ndarray]) -> Starts:
    """The starts as an `OrderedDict`, since JAX would try to sort a plain dict's keys."""
    return OrderedDict([*starts.items(), *((image(i), x) for i, x in enumerate(of_the_image))])


def _one_by_one(starts: Starts) -> list[Starts]:
    return [dict(zip(starts, map(int, own))) for own in zip(*starts.values())]


def _shifted_products(
    conv: Convolution, x: Named, spans: Spans, masks: bool
) -> Callable[[Starts, jax.Array], jax.Array]:
    """A function that multiplies a part of the padded image by some factors."""
    padded, names = forms.padded(conv, x), tuple(map(image, range(len(conv.axes))))
    # XLA would otherwise compute the image again for each shift.
    padded = padded.holding(stored(padded.array))
    is_real = forms.padded(conv, Named(jnp.ones(list(map(x.size, names)), bool), names))

    def times(starts: Starts, factors: jax.Array) -> jax.Array:
        product = _part(padded, starts, spans).array * factors
        if not masks:
            return product
        mask = _part(is_real, starts, spans).spread(x.names, product.shape).array
        # Unlike `jnp.where`, this takes the product's sharding without an operation for that.
        mask &= lax.full_like(product, True, bool)
        return lax.select(mask, product, lax.full_like(product, 0))

    return times


def _part(x: Named, starts: Starts, spans: Spans) -> Named:
    counts, steps = np.array([spans.get(name, (x.size(name), 1)) for name in x.names]).T
    lengths, array = (counts - 1) * steps + 1, x.array
    corner = [starts[name] if name in spans else 0 for name in x.names]
    if not all(isinstance(start, int) for start in corner):
        array = lax.dynamic_slice(array, list(map(jnp.uint32, corner)), lengths.tolist())
        corner = [0] * len(corner)
    return x.holding(lax.slice(array, corner, (lengths + corner).tolist(), steps.tolist()))
