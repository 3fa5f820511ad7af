"""A convolution's work in XLA:CPU and in each form, which `benchmarks/convolutions.py` sweeps."""

from collections.abc import Iterator
from typing import NamedTuple

from jaxfuse._base.platforms import CPU, Work, copying
from jaxfuse._choose.compiling import EXPANDED
from jaxfuse._rules.cpu.convolutions import forms, paths
from jaxfuse._rules.cpu.convolutions.geometry import CHANNEL, FILTER, GROUP, ROW, Convolution
from jaxfuse._rules.cpu.convolutions.shifts import Shifts, Sums
from jaxfuse._rules.named import Name

# With more channels or filters than this in a group, a dot does better than shifted products.
MOST_CHANNELS = 4
# XLA's time to compile one kernel grows faster than the products in it.
MOST_PRODUCTS = 81
# To compile: those of any form, and those of each product or slice that is written out.
OPERATIONS_OF_A_FORM, OPERATIONS_OF_A_TERM = 16, 5


class Choice(NamedTuple):
    form: forms.Form
    work: Work
    multiplies_padding: bool = False
    # The entries that it stores, and the axes that they run along.
    copied: int = 0
    along: tuple[Name, ...] = ()
    # Whether the form takes the kernel for the image.
    is_exchanged: bool = False
    operations: int = OPERATIONS_OF_A_FORM


def out_of_order(conv: Convolution) -> Work:
    """XLA's work in a loop or a branch, where it reorders no axes and makes a fused loop."""
    return Work(fused_products=conv.multiplications) if paths.has_a_kernel(conv) else in_xla(conv)


def reordered(conv: Convolution) -> Work:
    """XLA's work, with the arrays copied into the order of its kernels and back."""
    image = conv.count("image") * conv.pairs // conv.filters
    result = conv.count("result") * conv.pairs // conv.channels
    return in_xla(conv) + copying(image + result + _kernel_entries(conv)) + Work(waits=1)


def in_xla(conv: Convolution) -> Work:
    """XLA's work on a convolution whose channels come last."""
    if not paths.has_a_kernel(conv):
        return Work(naive_products=conv.multiplications)
    patches, rank, is_pointwise = _by_patches(conv), len(conv.axes), conv.count("window") == 1
    at_full_rate = Work(multiplications=conv.multiplications)
    # With its channels first, a dot would need the same transposes.
    if is_pointwise and rank == 2 and conv.groups == 1 and conv.names[0][-1] != CHANNEL:
        return at_full_rate
    if rank == 3 or (rank == 2 and (conv.groups > 1) != is_pointwise):
        return patches.work * 2
    # XLA has a kernel of overlapping sums, for one group with no stride or dilation.
    has_unit_steps = conv.groups * conv.count("stride") * conv.count("dilation") == 1
    if conv.has_holes and has_unit_steps and conv.filters >= CPU.tile:
        return at_full_rate * (1 / conv.count("spacing"))
    # For one filter, XLA reads whole vectors of channels in place.
    if rank == 2 and conv.filters == 1 and conv.channels >= CPU.lanes and not conv.has_holes:
        return at_full_rate
    # XLA gathers windows in half our time, and faster still where they lie in long runs.
    last, is_cut_up = conv.axes[-1], conv.has_holes or conv.groups > 1
    run = 1 if is_cut_up else conv.channels * (last.window if last.dilation == 1 else 1)
    # Each group's part of the kernel is cut out before it is packed.
    packed = _kernel_entries(conv) * (2 if conv.groups > 1 else 1)
    gathered = patches.copied / 2 * min(1, CPU.lanes / run) + packed
    # A kernel's gradient then needs a transpose.
    results = conv.count("result") * conv.pairs // conv.channels
    is_turned = conv.names[2][-2:] == (ROW, FILTER) and conv.rows > 1 and results >= patches.copied
    return at_full_rate + Work(gathered=gathered + results * is_turned)


def by_dots(conv: Convolution) -> Iterator[Choice]:
    for own, is_exchanged in (conv, False), (conv.exchanged(), True):
        yield (patches := _by_patches(own)._replace(is_exchanged=is_exchanged))
        if own.meets_padding:
            copied = patches.copied + own.multiplications // own.rows
            work = Work(multiplications=own.multiplications, gathered=copied)
            yield Choice(forms.by_masked_patches, work, False, copied, (), *patches[-2:])
    products = conv.count("image") * conv.count("window") * conv.pairs
    # The products are written, and then read in pieces.
    copied = products // conv.channels
    work = Work(multiplications=products, gathered=2 * copied + _kernel_entries(conv))
    along, operations = (GROUP, ROW, FILTER), _operations(_slices(conv))
    yield Choice(forms.by_overlapping_sums, work, False, copied, along, False, operations)
    is_ordinary = len(conv.axes) == 2 and not conv.has_groups_of_rows and conv.count("window") > 1
    is_ordinary &= paths.has_a_kernel(conv._replace(groups=1)) and not conv.has_holes
    is_wide = min(conv.channels, conv.filters) >= CPU.tile
    if is_ordinary and is_wide and 1 < conv.groups <= CPU.fused_slices:
        work = in_xla(conv._replace(groups=1)) * conv.groups
        yield Choice(forms.by_groups, work, conv.meets_padding, operations=_operations(conv.groups))


def terms_of_few_channels(conv: Convolution) -> int | None:
    """How many products or sums it has, if it has so few channels that those are a form of it."""
    width = max(conv.filters, conv.rows if conv.has_groups_of_rows else conv.channels)
    if width > (MOST_CHANNELS if conv.groups > 1 else 1):
        return None
    if conv.has_groups_of_rows:
        return conv.count("result") * conv.rows * conv.filters
    return conv.count("window") * conv.channels


def by_shifts(conv: Convolution, terms: int, masks: bool, may_loop: bool) -> Iterator[Choice]:
    """Written out, products are twice as fast as in a loop, and sums are slower."""
    is_few, products = terms <= MOST_PRODUCTS, conv.multiplications
    unroll = 1 if is_few or conv.has_groups_of_rows else CPU.fused_slices
    if may_loop:
        work = Work(fused_products=products, launches=OPERATIONS_OF_A_TERM * terms / unroll)
        form = Sums(masks, True) if conv.has_groups_of_rows else Shifts(masks, unroll)
        yield Choice(form, work, operations=_operations(unroll) + EXPANDED["scan"])
    if is_few and not conv.has_groups_of_rows:
        work = Work(fused_products=products / 2)
        yield Choice(Shifts(masks, None), work, operations=_operations(terms))
    elif is_few and not may_loop:
        work = Work(fused_products=products, gathered=products / 2, launches=terms)
        yield Choice(Sums(masks, False), work, operations=_operations(terms))


def _by_patches(conv: Convolution) -> Choice:
    copied = conv.multiplications // conv.filters
    work = Work(multiplications=conv.multiplications, gathered=copied + _kernel_entries(conv))
    along, operations = (GROUP, ROW, CHANNEL), _operations(_slices(conv))
    return Choice(forms.by_patches, work, conv.meets_padding, copied, along, False, operations)


def _kernel_entries(conv: Convolution) -> int:
    """A dot packs them."""
    return conv.count("window") * conv.pairs // conv.rows


def _slices(conv: Convolution) -> int:
    return sum(min(axis.window, axis.result) - 1 for axis in conv.axes) // 2


def _operations(terms: int) -> int:
    return OPERATIONS_OF_A_FORM + OPERATIONS_OF_A_TERM * terms
