"""Ways to do a convolution. Each takes and gives arrays with the names of `geometry`."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxfuse._base.platforms import CPU
from jaxfuse._base.sequences import inserted, with_item
from jaxfuse._rules.cpu.convolutions.geometry import (
    CHANNEL,
    FILTER,
    GROUP,
    ROW,
    Axis,
    Convolution,
    image,
    result,
    window,
)
from jaxfuse._rules.cpu.convolutions.paths import channels_last
from jaxfuse._rules.named import Name, Named, contracted

Form = Callable[[Convolution, Named, Named], Named]


def by_patches(conv: Convolution, x: Named, kernel: Named) -> Named:
    """Each window of the image is copied out as a row, for one dot. It multiplies padding."""
    return contracted(_patches(conv, x), kernel, [GROUP])


def by_masked_patches(conv: Convolution, x: Named, kernel: Named) -> Named:
    """Each place of the result has its own kernel, with zeros where that would meet padding."""
    for index, axis in enumerate(conv.axes):
        if axis.meets_padding:
            places = axis.place(*np.ogrid[: axis.result, : axis.window])
            is_real = (places >= 0) & (places < axis.extent) & (places % axis.spacing == 0)
            names, sizes = (result(index), *kernel.names), (axis.result, *kernel.array.shape)
            mask = Named(jnp.asarray(is_real), (result(index), window(index))).spread(names, sizes)
            kernel = mask.holding(jnp.where(mask.array, kernel.spread(names, sizes).array, 0))
    return contracted(_patches(conv, x), kernel, [GROUP, *map(result, range(len(conv.axes)))])


def _patches(conv: Convolution, x: Named) -> Named:
    x = padded(conv, x.in_order([GROUP, *(name for name in x.names if name != GROUP)]))
    after = max(x.axis(image(index)) for index in range(len(conv.axes))) + 1
    for index, axis in list(enumerate(conv.axes))[::-1]:
        x = _unfolded(x, index, axis, after)
    return x


def padded(conv: Convolution, x: Named) -> Named:
    """The image from the first place that a window covers to the last."""
    edges = ((-a.reach[0], a.reach[1] + 1 - a.extent, a.spacing - 1) for a in conv.axes)
    return x.padded_along({image(index): own for index, own in enumerate(edges)})


def _unfolded(x: Named, index: int, axis: Axis, place: int) -> Named:
    """The longer of the window and the result keeps the axis, and the other gets a new one."""
    sides = (axis.window, axis.dilation, window(index)), (axis.result, axis.stride, result(index))
    (few, apart, new), (many, step, name) = sorted(sides, key=lambda side: side[0])
    at, origin = x.axis(image(index)), axis.place(0, 0) - axis.reach[0]
    names = inserted(with_item(x.names, at, name), place, new)
    starts = range(origin, origin + few * apart, apart)
    if 2 * few > CPU.fused_slices:
        places = np.add.outer(step * np.arange(many), starts).astype(np.int32)
        looked_up = jnp.take(x.array, places, at, mode="clip")
        return Named(looked_up, with_item(x.names, at, name, new)).in_order(names)
    parts = [x.taken(image(index), range(s, s + many * step, step)).array for s in starts]
    return Named(lax.stack(parts, place), names)


def exchanged(x: Named) -> Named:
    """Give the image's axes the names of the kernel's, or the reverse."""
    others: dict[Name, Name] = {ROW: FILTER, FILTER: ROW}
    for index in range(len(x.names)):
        others |= {image(index): window(index), window(index): image(index)}
    return Named(x.array, tuple(others.get(name, name) for name in x.names))


def by_overlapping_sums(conv: Convolution, x: Named, kernel: Named) -> Named:
    """One dot multiplies every entry of the image by every entry of the window."""
    taps = [name for name in kernel.names if name not in (GROUP, CHANNEL, FILTER)]
    orders = ([CHANNEL], [*taps, FILTER]), ([*taps, FILTER], [CHANNEL])
    is_in_order = any(kernel.lies_as([GROUP], *order) for order in orders)
    if not is_in_order and conv.rows * conv.count("image") < conv.filters:
        # A small image is cheaper to repeat than a large kernel is to transpose.
        x = x.spread([*taps, *x.names], [*map(kernel.size, taps), *x.array.shape])
    products = contracted(x, kernel, [GROUP, *taps])
    for index, axis in enumerate(conv.axes):
        products = _folded(products, index, axis)
    return products


def _folded(x: Named, index: int, axis: Axis) -> Named:
    """Add what belongs to each entry of the image and of the window into its entry of the result.

    The window is cut into runs as long as the spacing, so that no sum reads a hole.
    """
    i, k, spacing = image(index), window(index), axis.spacing
    if axis.dilation > 0:
        x, axis = x.taken(k, range(axis.window)[::-1]), axis.flipped()
    x = x.padded(k, 0, 0, -axis.dilation - 1)
    x = x.padded(k, 0, -x.size(k) % spacing)
    x = x.split(k, "run", x.size(k) // spacing)
    few, many = sorted(["run", i], key=x.size)
    count = x.size(few)
    parts = [x.taken(few, range(t, t + 1)).padded(many, t, count - 1 - t) for t in range(count)]
    total = x.holding(functools.reduce(lax.add, (part.array for part in parts)))
    names = [name for name in x.names if name not in ("run", k)]
    runs = ([few, many, k] if name == i else [name] for name in names)
    x = Named(total.merged(*runs), tuple(names))
    last = (axis.result - 1) * axis.stride + 1
    x = x.padded(i, axis.low, last - axis.low - x.size(i))
    return x.taken(i, range(0, last, axis.stride)).renamed(i, result(index))


def with_forward_windows(conv: Convolution, kernel: Named) -> tuple[Convolution, Named]:
    """The same convolution, on a kernel that is not stored in reverse."""
    axes = list(conv.axes)
    for index, axis in enumerate(conv.axes):
        if axis.dilation < 0:
            kernel = kernel.taken(window(index), range(axis.window)[::-1])
            axes[index] = axis.flipped()
    return conv._replace(axes=tuple(axes)), kernel


def by_groups(conv: Convolution, x: Named, kernel: Named) -> Named:
    """An ordinary convolution for each group. It multiplies padding."""
    conv, kernel = with_forward_windows(conv, kernel)
    axes, places = conv.axes, range(len(conv.axes))
    x = padded(conv, x) if any(axis.low < 0 for axis in axes) else x
    padding = [(axis.low, axis.reach[1] + 1 - axis.extent) for axis in axes]
    *_, spacings, lows, strides, dilations = zip(*axes)
    if min(lows) < 0:
        # XLA's fast kernel misreads a negative padding, so that has been applied.
        padding, spacings = "VALID", None
    settings = strides, padding, spacings, dilations, channels_last(len(axes) + 2)
    images = x.in_order([ROW, *map(image, places), GROUP, CHANNEL]).array
    kernels = kernel.in_order([*map(window, places), CHANNEL, GROUP, FILTER]).array
    pairs = zip(jnp.unstack(images, axis=-2), jnp.unstack(kernels, axis=-2))
    results = [lax.conv_general_dilated(*pair, *settings) for pair in pairs]
    joined = Named(jnp.concatenate(results, -1), (ROW, *map(result, places), FILTER))
    return joined.split(FILTER, GROUP, conv.groups)


def in_chunks(form: Form, name: Name, count: int) -> Form:
    """`form` in a loop over parts of the groups, the rows, the channels or the filters."""

    def looped(conv: Convolution, *operands: Named) -> Named:
        field = f"{name}s"
        smaller = conv._replace(**{field: getattr(conv, field) // count})
        cut = (x.split(name, "chunk", count) if name in x.names else None for x in operands)
        parts = [x and x.in_order(["chunk", *y.names]).array for x, y in zip(cut, operands)]

        def step(parts: list[jax.Array | None]) -> Named:
            own = (x if part is None else x.holding(part) for x, part in zip(operands, parts))
            return form(smaller, *own)

        if name != CHANNEL:
            results = lax.map(step, parts)
            return Named(results.array, ("chunk", *results.names)).joined("chunk", name)
        zeros = jax.eval_shape(lambda parts: step(jax.tree.map(lambda x: x[0], parts)), parts)
        zeros = jax.tree.map(jnp.zeros_like, zeros)
        return lax.scan(lambda y, s: (jax.tree.map(jnp.add, y, step(s)), None), zeros, parts)[0]

    return looped


# These forms read the image once for each entry of the window, so it is worth storing.
READING_WINDOWS = by_patches, by_masked_patches, by_groups
