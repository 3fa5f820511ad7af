"""The "depthwise" rule: a convolution with few channels in each group becomes shifted products.

XLA:CPU has no fast kernel for such a convolution, or for its gradients. It fuses the products into
one pass over the image.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn
from jaxfuse._base.compat import Shape, aval
from jaxfuse._base.sequences import inserted, with_item
from jaxfuse._graph.builder import shape
from jaxfuse._graph.contraction import Contraction
from jaxfuse._graph.graph import Graph, Refusal
from jaxfuse._graph.storing import is_fusable, stored
from jaxfuse._rules.cpu.convolutions import paths
from jaxfuse._rules.cpu.convolutions.geometry import Convolution
from jaxfuse._rules.matching import Match

OPERATIONS = ["conv_general_dilated"]
# With more channels than this in a group, a convolution is worth XLA's general kernel.
MOST_CHANNELS = 4
# Each is several operations to compile.
MOST_PRODUCTS = 81


class Geometry(NamedTuple):
    numbers: Any
    strides: Sequence[int]
    padding: Sequence[tuple[int, int]]
    lhs_dilation: Sequence[int]
    rhs_dilation: Sequence[int]
    groups: int
    result: Shape
    dtype: Any
    # Or else XLA would compute the image again for each shift.
    stores_the_image: bool
    masks_the_padding: bool


def match(graph: Graph, eqn: JaxprEqn) -> Match | None:
    op, dtypes = Contraction.of(eqn), (aval(x).dtype for x in (*eqn.invars, *eqn.outvars))
    if not all(jnp.issubdtype(dtype, jnp.floating) for dtype in dtypes):
        return None
    conv = Convolution.of(eqn)
    is_gradient = conv.has_groups_of_rows
    channels = max(conv.filters, conv.rows if is_gradient else conv.channels)
    if channels > (MOST_CHANNELS if conv.groups > 1 else 1):
        return None
    # On one channel, XLA's kernel is only slow where it slides a small window over an image.
    slides = 1 < conv.count("window") <= conv.count("result")
    if conv.groups == 1 and (not slides or conv.multiplications < paths.LEAST_MULTIPLICATIONS):
        return None
    names = "dimension_numbers", "window_strides", "padding", "lhs_dilation", "rhs_dilation"
    numbers, strides, padding, lhs_dilation, rhs_dilation = (eqn.params[name] for name in names)
    result = shape(op.result), aval(op.result).dtype
    steps = strides, padding, lhs_dilation, rhs_dilation
    stores = is_fusable(graph, eqn.invars[0])
    masks = conv.groups > 1 or paths.may_skip_padding(graph, eqn)
    geometry = Geometry(numbers, *steps, conv.groups, *result, stores, masks)
    if is_gradient:
        form, sizes = _kernel_gradient, with_item(shape(op.result), numbers.out_spec[1])
    else:
        form, sizes = _convolution, with_item(shape(eqn.invars[1]), numbers.rhs_spec[0])
    if math.prod(sizes) > MOST_PRODUCTS:
        raise Refusal(f"It would take over {MOST_PRODUCTS} products, which compile slowly.")
    return Match(form, *eqn.invars, geometry=geometry)


def _convolution(x: jax.Array, kernel: jax.Array, *, geometry: Geometry) -> jax.Array:
    """One product for each entry of the window, and each channel of a group."""
    (ours, theirs, out), (x, kernel) = geometry.numbers, _widened(x, kernel)
    kernel = lax.transpose(kernel, [*theirs[1:], theirs[0]])
    channels, sizes = kernel.shape[-1], [geometry.result[axis] for axis in out[2:]]
    taps = iter(lax.unstack(lax.reshape(kernel, (kernel.size // channels, channels))))
    products = []
    for own in _channels(x, ours[1], geometry.groups, channels):
        steps = kernel.shape[1:-1], geometry.rhs_dilation, sizes, geometry.strides
        for window, inside in _windows(own, geometry, *steps):
            weights = _spread(next(taps), ours[1], window.shape, own)
            products.append(_masked(lax.mul(window, weights), inside))
    return _arranged(functools.reduce(lax.add, products), ours, geometry)


def _kernel_gradient(x: jax.Array, cotangent: jax.Array, *, geometry: Geometry) -> jax.Array:
    """One sum for each entry of the result. Here the channels are where a batch would be."""
    (ours, theirs, out), (x, cotangent) = geometry.numbers, _widened(x, cotangent)
    cotangent = lax.transpose(cotangent, [axis for _, axis in sorted(zip(ours, theirs))])
    channels, sizes = cotangent.shape[ours[0]], [geometry.result[axis] for axis in out[2:]]
    sums = []
    for own in _channels(x, ours[0], geometry.groups, channels):
        window_sizes = [cotangent.shape[axis] for axis in ours[2:]]
        steps = sizes, geometry.strides, window_sizes, geometry.rhs_dilation
        for window, inside in _windows(own, geometry, *steps):
            product = _masked(lax.mul(window, cotangent), inside)
            sums.append(lax.reduce_sum(product, sorted(ours[1:])))
    whole = lax.reshape(lax.stack(sums), (geometry.result[out[0]], *sizes, channels))
    return _arranged(whole, [0, whole.ndim - 1, *range(1, whole.ndim - 1)], geometry)


def _widened(*arrays: jax.Array) -> list[jax.Array]:
    dtype = np.float64 if any(x.dtype == np.float64 for x in arrays) else np.float32
    return [lax.convert_element_type(x, dtype) for x in arrays]


def _arranged(result: jax.Array, axes: Sequence[int], geometry: Geometry) -> jax.Array:
    order = [axis for _, axis in sorted(zip(geometry.numbers.out_spec, axes))]
    return lax.convert_element_type(lax.transpose(result, order), geometry.dtype)


def _channels(x: jax.Array, axis: int, groups: int, wanted: int) -> Iterator[jax.Array]:
    """The first channel of each group, then the second, each repeated to `wanted` channels."""
    depth, repeats = x.shape[axis] // groups, wanted // groups
    for index in range(depth):
        own = lax.slice_in_dim(x, index, None, depth, axis) if depth > 1 else x
        if repeats > 1:
            kept = with_item(range(x.ndim + 1), axis + 1)
            own = lax.broadcast_in_dim(own, inserted(own.shape, axis + 1, repeats), kept)
            own = lax.reshape(own, with_item(x.shape, axis, wanted))
        yield own


def _windows(
    x: jax.Array, geometry: Geometry, *by_axis: Sequence[int]
) -> Iterator[tuple[jax.Array, list[jax.Array]]]:
    """Slices of the padded image, each with masks of the entries that are no padding.

    `by_axis` gives how many slices there are, how far apart, their size, and their stride.
    """
    axes = geometry.numbers.lhs_spec[2:]
    pads = {
        a: (*pad, gap - 1) for a, pad, gap in zip(axes, geometry.padding, geometry.lhs_dilation)
    }
    padded = lax.pad(x, np.zeros((), x.dtype), [pads.get(a, (0, 0, 0)) for a in range(x.ndim)])
    padded = stored(padded) if geometry.stores_the_image else padded
    sizes = dict(zip(axes, by_axis[2]))
    window = tuple(sizes.get(axis, size) for axis, size in enumerate(x.shape))
    choices = []
    for axis, count, apart, size, stride in zip(axes, *by_axis):
        real = lax.pad(lax.full((x.shape[axis],), True), np.False_, [pads[axis]])
        own = []
        for start in range(0, count * apart, apart):
            bounds = start, start + (size - 1) * stride + 1, stride
            low, _, holes = pads[axis]
            is_inside = not holes and start >= low and bounds[1] <= low + x.shape[axis]
            is_masked = geometry.masks_the_padding and not is_inside
            masks = [lax.slice_in_dim(real, *bounds)] if is_masked else []
            own.append((bounds, [_spread(mask, axis, window, x) for mask in masks]))
        choices.append(own)
    for choice in itertools.product(*choices):
        cut = {axis: bounds for axis, (bounds, _) in zip(axes, choice)}
        limits = zip(*(cut.get(axis, (0, size, 1)) for axis, size in enumerate(x.shape)))
        yield lax.slice(padded, *limits), [mask for _, masks in choice for mask in masks]


def _spread(vector: jax.Array, axis: int, sizes: Shape, like: jax.Array) -> jax.Array:
    placement = jax.typeof(like).sharding
    sharded = {"out_sharding": placement} if any(placement.spec) else {}
    return lax.broadcast_in_dim(vector, sizes, [axis], **sharded)


def _masked(product: jax.Array, inside: Sequence[jax.Array]) -> jax.Array:
    """Zeros of padding would turn an infinite weight into NaN."""
    if not inside:
        return product
    zeros = lax.full_like(product, 0)
    return lax.select(functools.reduce(lax.bitwise_and, inside), product, zeros)
