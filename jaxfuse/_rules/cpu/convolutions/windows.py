"""The "windows" rule: a convolution that XLA:CPU runs slowly takes the cheapest of its forms.

Times are counted in the multiplications of a large dot. `benchmarks/convolutions.py` sweeps them.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn
from jaxfuse._base.compat import aval, name_of
from jaxfuse._choose.prices import CACHE_BYTES, COPY, CPU, FUSED, TILE
from jaxfuse._graph.builder import entries
from jaxfuse._graph.graph import Graph
from jaxfuse._graph.splice import can_splice
from jaxfuse._graph.storing import is_fusable, stored
from jaxfuse._rules.cpu.convolutions import forms, paths
from jaxfuse._rules.cpu.convolutions.geometry import CHANNEL, FILTER, GROUP, ROW, Convolution
from jaxfuse._rules.matching import Match
from jaxfuse._rules.named import Name

OPERATIONS = ["conv_general_dilated"]
# A product in XLA's plain loop, at its best.
PLAIN = 50
CACHED_ENTRIES = CACHE_BYTES // 4


class Choice(NamedTuple):
    time: float
    form: forms.Form
    multiplies_padding: bool
    # The entries that it stores, and the axes that they run along.
    copied: int = 0
    along: tuple[Name, ...] = ()
    # Whether the form takes the kernel for the image.
    is_exchanged: bool = False


def match(graph: Graph, eqn: JaxprEqn) -> Match | None:
    conv, (x, kernel) = Convolution.of(eqn), eqn.invars
    is_inexact = all(jnp.issubdtype(aval(v).dtype, jnp.inexact) for v in (x, kernel, *eqn.outvars))
    is_large = conv.multiplications >= paths.LEAST_MULTIPLICATIONS
    if not (is_inexact and is_large and conv.axes and all(all(a.useful()) for a in conv.axes)):
        return None
    skips_padding, may_branch = paths.may_skip_padding(graph, eqn), can_splice(graph, eqn.invars)

    def needs_guard(choice: Choice) -> bool:
        return choice.multiplies_padding and (skips_padding or choice.is_exchanged)

    choices = (c for c in _choices(conv.trimmed(), may_branch) if may_branch or not needs_guard(c))
    best = min(choices, key=lambda choice: choice.time)
    # "convolution" would sort its axes, but for that it needs a guard too.
    is_stuck = graph.is_nested and paths.is_out_of_order(eqn) and conv.meets_padding
    as_written = _in_a_plain_loop(conv) if is_stuck and not may_branch else _in_xla(conv)
    while (step := graph.producer(kernel, "rev", "transpose")) and (earlier := conv.before(step)):
        conv, kernel = earlier, step.invars[0]
        is_spared = name_of(step) == "transpose" and graph.sole_user(step.outvars[0]) is eqn
        as_written += COPY * entries(kernel) * (is_spared and as_written > 0)
    if best.time > as_written:
        return None
    is_shifted = best.form is not forms.by_overlapping_sums and conv.count("window") > 1
    stores = is_shifted and is_fusable(graph, kernel if best.is_exchanged else x)
    settings = {"conv": conv, "choice": best, "stores": stores, "may_loop": may_branch}
    written = tuple(eqn.params.items()) if needs_guard(best) else ()
    return Match(
        _convolved, x, kernel, *eqn.invars[1:] * bool(written), **settings, written=written
    )


def _in_xla(conv: Convolution) -> float:
    """Or 0, where its kernel is as good as any form."""
    if not paths.has_a_kernel(conv):
        return _in_a_plain_loop(conv)
    patches, rank, is_pointwise = _by_patches(conv), len(conv.axes), conv.count("window") == 1
    # With its channels first, a dot would need the same transposes.
    if is_pointwise and rank == 2 and conv.groups == 1 and conv.names[0][-1] != CHANNEL:
        return 0
    if rank == 3 or (rank == 2 and (conv.groups > 1) != is_pointwise):
        return 2 * patches.time
    # It has a kernel of overlapping sums, for one group with no stride or dilation.
    is_plain = conv.groups * conv.count("stride") * conv.count("dilation") == 1
    if conv.has_holes and is_plain and conv.filters >= TILE:
        return 0
    # For one filter, it reads whole vectors of channels in place.
    if rank == 2 and conv.filters == 1 and conv.channels >= 2 * TILE and not conv.has_holes:
        return 0
    # It gathers windows in half our time. A kernel's gradient then needs a transpose.
    results = conv.count("result") * conv.pairs // conv.channels
    is_turned = conv.names[2][-2:] == (ROW, FILTER) and conv.rows > 1
    turned = results * (is_turned and results >= patches.copied)
    return (patches.time + COPY * (turned - patches.copied / 2)) / CPU.margin


def _in_a_plain_loop(conv: Convolution) -> float:
    return PLAIN * conv.multiplications


def _choices(conv: Convolution, may_loop: bool) -> Iterator[Choice]:
    for own, is_exchanged in (conv, False), (conv.exchanged(), True):
        patches = _by_patches(own)._replace(is_exchanged=is_exchanged)
        yield patches
        if own.meets_padding:
            copied = patches.copied + own.multiplications // own.rows
            time = own.multiplications + COPY * copied
            yield Choice(time, forms.by_masked_patches, False, copied, is_exchanged=is_exchanged)
    products = conv.count("image") * conv.count("window") * conv.pairs
    # They are written, and then read in pieces.
    copied = products // conv.channels
    time = products + COPY * (2 * copied + _kernel_entries(conv))
    yield Choice(time, forms.by_overlapping_sums, False, copied, (GROUP, ROW, FILTER))
    is_plain = len(conv.axes) == 2 and not conv.has_groups_of_rows and conv.count("window") > 1
    is_plain &= paths.has_a_kernel(conv._replace(groups=1)) and not conv.has_holes
    if (
        is_plain
        and 1 < conv.groups <= forms.MOST_SLICES
        and min(conv.channels, conv.filters) >= TILE
    ):
        yield Choice(_by_patches(conv).time - 1, forms.by_groups, conv.meets_padding)
    if may_loop and conv.channels == conv.filters == 1:
        yield Choice(FUSED * conv.multiplications, forms.by_shifts, conv.meets_padding)


def _by_patches(conv: Convolution) -> Choice:
    copied = conv.multiplications // conv.filters
    time = conv.multiplications + COPY * (copied + _kernel_entries(conv))
    return Choice(time, forms.by_patches, conv.meets_padding, copied, (GROUP, ROW, CHANNEL))


def _kernel_entries(conv: Convolution) -> int:
    """A dot packs them."""
    return conv.count("window") * conv.pairs // conv.rows


def _convolved(
    *operands: jax.Array,
    conv: Convolution,
    choice: Choice,
    stores: bool,
    may_loop: bool,
    written: tuple[tuple[str, Any], ...],
) -> jax.Array:
    own, (x, kernel) = conv.trimmed(), conv.operands(*operands[:2])
    if choice.is_exchanged:
        own, x, kernel = own.exchanged(), forms.exchanged(kernel), forms.exchanged(x)
    names = (GROUP, *x.names, FILTER) if may_loop else ()
    form = _within_the_cache(choice, own, [name for name in names if name in choice.along])

    def result() -> jax.Array:
        out = form(own, x.holding(stored(x.array)) if stores and form is choice.form else x, kernel)
        return conv.finished(forms.exchanged(out) if choice.is_exchanged else out)

    if not written:
        return result()
    again = functools.partial(lax.conv_general_dilated_p.bind, *operands[::2], **dict(written))
    # A pass over a large kernel would take as long as the rest.
    if kernel.array.size > choice.copied > 0:
        return paths.if_finite(done := result(), lambda: done, again)
    return paths.if_finite(kernel.array, result, again)


def _within_the_cache(choice: Choice, conv: Convolution, names: list[Name]) -> forms.Form:
    """Large copies are made in chunks, along the outermost axis that is long enough."""
    if choice.copied <= CACHED_ENTRIES:
        return choice.form
    least = math.ceil(choice.copied / CACHED_ENTRIES)
    for name in names:
        size = getattr(conv, f"{name}s")
        # A few times more than fit at once, since a form makes its copy in stages.
        counts = [count for count in range(least, size + 1) if size % count == 0]
        if counts:
            count = next((count for count in counts if count >= 4 * least), counts[-1])
            return forms.in_chunks(choice.form, name, count)
    return choice.form
