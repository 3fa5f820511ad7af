"""Seconds per unit of each kind of work, by platform. `work.py` counts the units."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from jaxfuse._base import compat


@dataclass(frozen=True)
class Machine:
    # A kind that is left out is free, or hidden behind another.
    seconds: Mapping[str, float]
    is_cpu: bool
    # What may be stored for one block of a loop's steps.
    block_bytes: int
    # The speed-up that an estimate must reach, to cover its own error.
    margin: float
    # The same, where the joins are made once for many steps. On a CPU, for one row only.
    prepaid_margin: float
    # The same, for kinds of rewrite that the prices describe less well.
    wider_margins: Mapping[str, float] = field(default_factory=dict)
    # Up to this size, XLA's DotMerger joins dots that share an operand.
    dot_merger_bytes: int = 0
    # Short dots run side by side on several threads, and a merged one may not. So a rewrite of them
    # must also halve their time or save this much; less, if its joins are prepaid.
    slack: float = 0.0
    prepaid_slack: float = 0.0
    # Prices that favour no rewrite, for work that varies most: XLA may fuse small kernels into one.
    wary_seconds: Mapping[str, float] = field(default_factory=dict)
    # Other kernels may wake other threads. At those prices, a whole call must save more than that.
    least_saving: float = -math.inf
    # A loop that is changed may stop running its short dots side by side. The call must also save
    # this share of their time.
    overlap_share: float = 0.0

    @property
    def wary(self) -> "Machine":
        return replace(self, seconds={**self.seconds, **self.wary_seconds})

    def time(self, work: Mapping[str, float]) -> float:
        return sum(self.seconds.get(kind, 0) * amount for kind, amount in work.items())


# Fitted by `python -m benchmarks.fit_cost_model`, on single float32 groups. Prices for types, loops
# and mapped memory come from the suites, the margins from the audits, and "collective" is a guess.
CPU = Machine(
    {
        # For a gain that has been priced already.
        "second": 1.0,
        # Each launch, and each wait for other threads or devices.
        "kernel": 3.7e-06,
        "dot": 2.4e-06,
        "tiny_dot": 1e-9,
        "handover": 8.6e-06,
        "collective": 2e-5,
        # Each multiplication, and what some kinds cost on top.
        "multiply": 2.8e-11,
        "strided_multiply": 4e-12,
        "thin_multiply": 6.7e-12,
        # The same, where a matrix meets a vector.
        "stream": 1e-10,
        "turned_stream": 5.5e-10,
        "uncached_stream": 2e-11,
        # Each entry of a dot's operands and result.
        "repack": 2.9e-10,
        "walk": 1.6e-10,
        "uncached": 1.2e-10,
        "operand_transpose": 5e-10,
        "turned_left": 3.7e-10,
        "result": 5e-10,
        # Each entry, and each run of channels, that a convolution gathers.
        "patch": 1.8e-10,
        "patch_run": 4.3e-09,
        # Each multiplication of a convolution, or of integers, that misses XLA's fast kernels.
        "plain_multiply": 1e-9,
        # Each entry of a narrow weight that is widened; more, if all of those leave the cache.
        "widen": 1e-10,
        "uncached_widen": 2e-10,
        # Each entry of a layer's weight that a loop has cut out too early to stay in the cache.
        "uncached_slice": 3e-10,
        # Each entry of an array that is converted whole, for a slice to be written to it.
        "recast": 5e-10,
        # Each byte of temporary memory, once there is too much for the allocator to keep.
        "mapped_byte": 5e-10,
        # Each entry of any other result.
        "copy": 4e-10,
        "accumulate": 1.5e-10,
        "transpose": 2.8e-10,
        "wide_transpose": 2e-9,
        "elementwise": 2.1e-11,
    },
    margin=1.2,
    prepaid_margin=1.03,
    wider_margins={
        # With a tie, a packed weight would be turned for nothing.
        "turned": 1.02,
        # Apart, dots need no copy, and run side by side.
        "copying": 1.35,
        # A sum over all steps reads its stored operands from far away.
        "sunk": 1.35,
        # Rows of zeros are added, and cut off again.
        "padded": 1.5,
        # A joined convolution may get a slower kernel.
        "convolution": 1.5 if compat.VERSION >= (0, 12) else 2.5,
        # A joined gradient of wide kernels, or of a large batch, may be slower than its parts.
        "wide_gradient": 3,
        # XLA converts a type below 32 bits around every copy.
        "narrow": 1.6,
        "narrow_recompute": 2.2,
        "narrow_hoist": 4.0,
        # As written, each dot is one kernel with its reduction, and stores no result.
        "reduced": 3.5,
    },
    block_bytes=4 * 2**20,
    is_cpu=True,
    slack=8e-5,
    prepaid_slack=1e-5,
    wary_seconds={
        "kernel": 2e-7,
        "dot": 5e-7,
        # A product with a vector is a kernel like any other. A matrix made of vectors goes to a
        # library, which is slow to start.
        "vector_dot": -4e-7,
        "first_matrix": 3e-6,
        # A turned weight is often read by a fused loop, or from the cache.
        "turned_stream": 1.5e-10,
        # Older versions hand a sum over all steps to their pool of threads, however small it is.
        "sunk_dot": 5e-5 if compat.VERSION < (0, 12) else 0,
    },
    least_saving=2e-4,
    overlap_share=0.5,
)


def _accelerator(launch: float, bytes_per_second: float, flops: float, margin: float) -> Machine:
    entry = 4 / bytes_per_second
    # A dot is often two kernels: partial sums, and their total.
    seconds = {"kernel": launch, "dot": 1.5 * launch, "collective": 1e-5, "multiply": 2 / flops}
    seconds |= {"second": 1.0} | dict.fromkeys(("read", "result", "elementwise"), entry)
    seconds |= dict.fromkeys(("copy", "transpose", "wide_transpose", "accumulate"), 2 * entry)
    return Machine(seconds, is_cpu=False, block_bytes=16 * 2**20, margin=margin, prepaid_margin=1.0)


# An H100's published rates, with half its peak in TF32. Kernels are launched from CUDA graphs.
GPU = _accelerator(launch=2e-6, bytes_per_second=3.35e12, flops=2.5e14, margin=1.5)
GPU = replace(GPU, dot_merger_bytes=64 * 2**20)
# A TPU runs a whole program without launches. These are a v5e's rates, and nothing checks them.
TPU = _accelerator(launch=5e-7, bytes_per_second=8e11, flops=1e14, margin=2.0)


def machine_for(platform: str) -> Machine:
    return {"cpu": CPU, "gpu": GPU}.get(platform, TPU)
