"""What we believe about each platform. `docs/decisions.md` explains these records."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Work:
    """Counts of the things that take time. As a platform's `prices`, the seconds of one of each."""

    launches: float = 0
    # Waits for other threads or devices.
    waits: float = 0
    # Multiplications in a dot's own kernel.
    multiplications: float = 0
    # These three count entries.
    reads: float = 0
    writes: float = 0
    elementwise: float = 0
    # Temporary memory that the system maps at every call.
    fresh_bytes: float = 0
    # What has been estimated already.
    seconds: float = 0

    # The rest are for a CPU. First, entries that are copied out of order, as for a window.
    gathered: float = 0
    # Products in a fused loop, in XLA's naive loop for convolutions, and in a complex dot.
    fused_products: float = 0
    naive_products: float = 0
    complex_products: float = 0
    # XLA's pooling: its windows, their entries, and the same entries in its gradient.
    windows: float = 0
    window_entries: float = 0
    scattered_entries: float = 0
    # Words of random bits: from JAX's loop over the rounds, and with the rounds written out.
    looped_words: float = 0
    hashed_words: float = 0
    # The kernels of a loop's body that is not one kernel, and its calls to LAPACK or for a dot.
    kernels: float = 0
    library_calls: float = 0
    # The entries of small matrices that LAPACK factorises, one matrix at a time.
    factored: float = 0
    # Sines and cosines, and the entries of a concatenation that is fused.
    sines: float = 0
    branches: float = 0
    # Comparisons of integers in XLA's sort. Slower ones count as several.
    comparisons: float = 0

    def __add__(self, other: "Work") -> "Work":
        return Work(*(a + b for a, b in zip(vars(self).values(), vars(other).values())))

    def __mul__(self, times: float) -> "Work":
        return Work(*(count * times for count in vars(self).values()))


def copying(entries: float) -> Work:
    return Work(reads=entries, writes=entries)


@dataclass(frozen=True)
class Platform:
    prices: Work
    # The speed-up that an estimate must reach, to cover its own error.
    margin: float
    # The same, where we know that the estimate may be several times off.
    unsure_margin: float = 5
    # What a loop may store for one block of its steps.
    block_bytes: int = 16 * 2**20
    # A vector times a matrix of up to this size is fused with its neighbours: on a CPU, in a loop.
    fused_matrix_entries: int = 256
    # Up to this size, XLA itself joins dots that share an operand.
    joined_dot_bytes: int = 0
    # A last axis of up to this length is reduced more slowly than its columns are combined.
    short_axis: int = 8
    # Reductions of fewer entries are faster apart than joined.
    joined_reduction_entries: int = 2048
    # The seconds to lower and compile an operation, and what the first of its kind takes on top.
    compiling: float = 1.2e-4
    compiling_anew: float = 1.2e-3

    def seconds(self, work: Work) -> float:
        return sum(a * b for a, b in zip(vars(work).values(), vars(self.prices).values()))


@dataclass(frozen=True)
class Cpu(Platform):
    # A dot's kernel computes this many columns at once, whether or not they exist.
    tile: int = 8
    # A fused loop computes this many entries of its last axis at once.
    lanes: int = 16
    # A convolution with more filters than this gains nothing from sharing its windows.
    panel: int = 32
    # A narrower type is widened to this many bytes for any arithmetic.
    working_bytes: int = 4
    # From this many slices of one array, XLA no longer fuses them well.
    fused_slices: int = 16
    # A smaller array stays in the nearest caches, where its order makes no difference.
    cached_entries: int = 2**14
    # With fewer products or entries, another form's launches take longer than XLA's slowest path.
    least_products: int = 2**16
    # From this size, a product of a matrix and a vector is shared between threads.
    threaded_entries: int = 2**17
    cache_bytes: int = 16 * 2**20
    page_bytes: int = 4096
    # From 32 MiB, glibc maps a block afresh each time. We allow for the error in its size.
    fresh_bytes: int = 30 * 2**20
    # From this size, outer products are made in a fused loop, if they stand as they are written.
    fused_outer_entries: int = 2**22
    # A vector of fewer entries times a transposed weight is a fused loop too.
    fused_depth: int = 4096
    # With more rows, the kernel for bfloat16 loses to float32 if it has to transpose its weight.
    turned_bfloat16_rows: int = 16
    # YNNPACK takes a convolution only if it has more channels or filters than this.
    library_channels: int = 16
    # YNNPACK takes a reduction from this many entries.
    library_entries: int = 4096
    # From this length, a row of integers may be sorted by its digits.
    sorted_by_digits: int = 1024


CPU = Cpu(
    Work(
        launches=5e-7,
        waits=1e-5,
        multiplications=2.8e-11,
        reads=7e-11,
        writes=3.5e-10,
        elementwise=2.8e-11,
        fresh_bytes=5e-10,
        seconds=1,
        gathered=2.2e-9,
        fused_products=2.2e-10,
        naive_products=1.4e-9,
        complex_products=2.4e-10,
        windows=7e-10,
        window_entries=1e-10,
        scattered_entries=3.5e-9,
        looped_words=2.5e-9,
        hashed_words=6e-10,
        kernels=4e-8,
        library_calls=3.5e-7,
        factored=6e-9,
        sines=2e-9,
        branches=4e-10,
        comparisons=1.9e-9,
    ),
    margin=1.2,
    block_bytes=4 * 2**20,
)
# An H100's published rates, with half its peak in TF32. Kernels are launched from CUDA graphs.
GPU = Platform(
    Work(2e-6, 1e-5, 8e-15, reads=1.2e-12, writes=1.2e-12, elementwise=1.2e-12, seconds=1),
    margin=1.5,
    joined_dot_bytes=64 * 2**20,
)
# A v5e's published rates.
TPU = Platform(
    Work(5e-7, 1e-5, 2e-14, reads=5e-12, writes=5e-12, elementwise=5e-12, seconds=1), margin=2.0
)


def named(platform: str) -> Platform:
    return {"cpu": CPU, "gpu": GPU}.get(platform, TPU)
