"""The "filter" rule: a long filter along one axis is blocks of the signal times a banded matrix.

XLA:CPU runs it as a product with a vector, and copies each entry of the signal once for each tap.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn
from jaxfuse._base.compat import aval
from jaxfuse._base.platforms import CPU, Work, copying
from jaxfuse._choose.planner import Planner
from jaxfuse._graph.builder import entries
from jaxfuse._graph.graph import Graph
from jaxfuse._graph.match import Form, Guard, Match, Stated
from jaxfuse._graph.storing import stored
from jaxfuse._rules.cpu.convolutions import paths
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
from jaxfuse._rules.named import Named

OPERATIONS = ["conv_general_dilated"]
# A band holds up to this many blocks of taps, and meets this many entries of the signal at a time.
MOST_SPANS, CHUNK_ENTRIES = 8, 2**19


class Cutting(NamedTuple):
    """The taps are `segments` of `spans` blocks, and the result is `chunks` of `rows` blocks."""

    block: int
    segments: int
    spans: int
    chunks: int
    rows: int

    @staticmethod
    def of(conv: Convolution, block: int) -> "Cutting":
        (axis,) = conv.axes
        segments, spans = _evenly(-(-axis.window // block), MOST_SPANS)
        most = CHUNK_ENTRIES // (conv.groups * conv.rows * (spans + 1) * block)
        return Cutting(block, segments, spans, *_evenly(-(-axis.result // block), max(1, most)))


def _evenly(count: int, most: int) -> tuple[int, int]:
    parts = -(-count // most)
    return parts, -(-count // parts)


def match(graph: Graph, eqn: JaxprEqn, planner: Planner) -> Iterator[Match]:
    conv, types = Convolution.of(eqn), {aval(x).dtype.name for x in (*eqn.invars, *eqn.outvars)}
    if len(conv.axes) != 1 or conv.channels > 1 or conv.filters >= CPU.tile:
        return
    (axis,) = conv.axes
    is_dense = axis.spacing == axis.stride == axis.dilation == 1 and all(axis.useful())
    if not is_dense or axis.window < CPU.fused_slices or types not in ({"float32"}, {"float64"}):
        return
    if paths.has_a_kernel(conv) and not (graph.is_nested and paths.is_out_of_order(eqn)):
        products, windows = conv.multiplications, conv.multiplications / axis.window
        written = Work(multiplications=2 * products, gathered=2 * windows / conv.filters)
    else:
        written = Work(fused_products=conv.multiplications)
    guard = Guard(_are_finite, Work(window_entries=sum(map(entries, eqn.invars)), launches=4))
    for block in CPU.lanes, 4 * CPU.lanes:
        cut = Cutting.of(conv.trimmed(), block)
        stated = Stated(written, _work(conv, cut), operations=250)
        yield Match(Form(_filtered, *eqn.invars, conv=conv, cut=cut), guard=guard, stated=stated)


def _work(conv: Convolution, cut: Cutting) -> Work:
    depth = cut.segments * (cut.spans + 1) * cut.block
    copied, columns = (
        conv.groups * conv.rows * cut.chunks * cut.rows * depth,
        conv.filters * cut.block,
    )
    bands = conv.groups * depth * columns
    turns = Work(launches=8 * cut.segments * cut.chunks, waits=2)
    return Work(multiplications=copied * columns / 2) + copying(copied / 2 + 2 * bands) + turns


def _are_finite(*operands: jax.Array, **_: Any) -> jax.Array:
    """The band's zeros meet the signal, and the taps meet the signal's padding."""
    return jnp.isfinite(sum(x.sum() for x in operands))


def _filtered(*operands: jax.Array, conv: Convolution, cut: Cutting) -> jax.Array:
    (axis,), (x, kernel) = conv.trimmed().axes, conv.operands(*operands)
    signal = x.in_order((GROUP, ROW, CHANNEL, image(0))).array[:, :, 0]
    taps = kernel.in_order((GROUP, FILTER, CHANNEL, window(0))).array[:, :, 0]
    segment, chunk, zero = cut.spans * cut.block, cut.rows * cut.block, np.zeros((), signal.dtype)
    length = cut.chunks * chunk + cut.segments * segment
    signal = lax.pad(
        signal, zero, [(0, 0, 0)] * 2 + [(axis.low, length - axis.low - axis.image, 0)]
    )
    signal = stored(signal.reshape(*signal.shape[:2], -1, cut.block))
    taps = jnp.pad(taps, [(0, 0), (0, 0), (0, cut.segments * segment - axis.window)])

    def of_segment(index: jax.typing.ArrayLike) -> jax.Array:
        band = _band(lax.dynamic_slice_in_dim(taps, index * segment, segment, 2), cut.block)

        def of_chunk(place: jax.typing.ArrayLike) -> jax.Array:
            start = index * cut.spans + place * cut.rows
            own = lax.dynamic_slice_in_dim(signal, start, cut.rows + cut.spans, 2)
            runs = jnp.stack([own[:, :, i : i + cut.rows] for i in range(cut.spans + 1)], 3)
            return jnp.einsum("grnd,gdfb->grnfb", stored(runs).reshape(*runs.shape[:3], -1), band)

        return of_chunk(0)[None] if cut.chunks == 1 else lax.map(of_chunk, _count(cut.chunks))

    out = _summed(of_segment, cut.segments).transpose(1, 2, 4, 0, 3, 5)
    out = out.reshape(*out.shape[:3], -1)[..., : axis.result]
    return conv.finished(Named(out, (GROUP, ROW, FILTER, result(0))))


def _count(count: int) -> jax.Array:
    return lax.iota(np.int32, count)


def _summed(term: Callable[[Any], jax.Array], count: int) -> jax.Array:
    if count == 1:
        return term(0)
    zeros = jnp.zeros_like(jax.eval_shape(term, 0))
    return lax.scan(lambda total, index: (total + term(index), None), zeros, _count(count))[0]


def _band(taps: jax.Array, block: int) -> jax.Array:
    """Column `b` has the taps from row `b` on. Rows that are read one entry short shift so."""
    *others, depth = *taps.shape[:2], taps.shape[2] + block
    longer = jnp.pad(taps, [(0, 0), (0, 0), (0, block + 1)])[:, :, None]
    flat = stored(jnp.broadcast_to(longer, (*others, block, depth + 1))).reshape(*others, -1)
    return stored(flat[..., : block * depth].reshape(*others, block, depth).transpose(0, 3, 1, 2))


def example_long_filter(
    rows: Any = (2, 2), length: Any = (20_000, 300), taps: Any = (200, 150)
) -> Any:
    def smoothed(signals: jax.Array, kernel: jax.Array) -> jax.Array:
        return jax.vmap(lambda x: jnp.convolve(x, kernel, "same"))(signals)

    return smoothed, [(rows, length), (taps,)]
