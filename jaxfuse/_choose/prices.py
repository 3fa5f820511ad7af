"""What the estimate knows of each platform. `docs/decisions.md` shows these numbers."""

from typing import NamedTuple

# XLA:CPU's kernels compute this many columns at once, whether or not they exist.
TILE = 8
# From this size, it shares a product of a matrix and a vector between threads.
THREADED_ENTRIES = 2**17
CACHE_BYTES = 16 * 2**20
# From 32 MiB, glibc maps a block afresh each time. We allow for the error in our guess at its size.
FRESH_BYTES = 30 * 2**20
# For cures that choose among forms: an entry that is stored for a dot, and a product in a fused
# loop, each counted in the multiplications of a large dot.
COPY, FUSED = 80, 8


class Prices(NamedTuple):
    """In seconds."""

    launch: float
    multiplication: float
    # For each entry.
    read: float
    write: float
    elementwise: float
    # The speed-up that an estimate must reach, to cover its own error.
    margin: float
    # A wait for other threads or devices.
    wait: float = 1e-5
    # For each byte of temporary memory that the system must map at every call.
    fresh_byte: float = 0.0

    @property
    def copy(self) -> float:
        return self.read + self.write


CPU = Prices(5e-7, 2.8e-11, 7e-11, 3.5e-10, 2.8e-11, margin=1.2, fresh_byte=5e-10)
# An H100's published rates, with half its peak in TF32. Kernels are launched from CUDA graphs.
GPU = Prices(2e-6, 8e-15, 1.2e-12, 1.2e-12, 1.2e-12, margin=1.5)
# A v5e's published rates.
TPU = Prices(5e-7, 2e-14, 5e-12, 5e-12, 5e-12, margin=2.0)


def prices_for(platform: str) -> Prices:
    return {"cpu": CPU, "gpu": GPU}.get(platform, TPU)
