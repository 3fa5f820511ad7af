"""Have glibc keep freed memory. XLA:CPU allocates its temporary memory at every call, and glibc
gives large blocks back at once, so each page of them faults in each call."""

import contextlib
import ctypes
import enum
import functools
import math
import mmap
import os
import platform
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple


class Knob(enum.IntEnum):
    """`mallopt`'s parameters."""

    TRIM_THRESHOLD = -1
    TOP_PAD = -2
    MMAP_THRESHOLD = -3
    MMAP_MAX = -4


# The arena of one of XLA's threads holds no larger block, and only a pad keeps an empty arena.
LARGEST_KEPT_BYTES = 2**26
KEEPING = {Knob.TRIM_THRESHOLD: 4 * LARGEST_KEPT_BYTES, Knob.TOP_PAD: LARGEST_KEPT_BYTES}
# What glibc's own thresholds grow to.
USUAL = {
    Knob.MMAP_MAX: 2**16,
    Knob.MMAP_THRESHOLD: 2**25,
    Knob.TRIM_THRESHOLD: 2**26,
    Knob.TOP_PAD: 2**17,
}
# A call that maps less than this afresh has little to gain.
NOTICEABLE_BYTES = 2**23
OFFER = (
    "With --allocator, or enable(allocator=True), glibc keeps freed blocks of up to 64 MiB for the"
    " next call. The cost is a peak of memory that has no bound, and may be many times as high."
)

_is_keeping = False


class Usage(NamedTuple):
    """The memory and the page faults of this process so far."""

    # Mapped afresh, page by page.
    faulted_bytes: int = 0
    kernel_seconds: float = 0.0


class _Mallinfo(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_int * 10),)


def obstacle() -> str | None:
    """Why the allocator is not ours to set."""
    if sys.platform != "linux" or platform.libc_ver()[0] != "glibc":
        return "it is not glibc's"
    if not _glibc_serves_malloc():
        return "this process has its own"
    has_variable = any(name.startswith("MALLOC_") for name in os.environ)
    is_tuned = has_variable or "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "")
    return "the environment has settings for it" if is_tuned else None


def is_keeping() -> bool:
    return _is_keeping


def keep() -> None:
    global _is_keeping
    _is_keeping = True
    _set(KEEPING)
    # Before 2.35, glibc refuses that threshold. There no block is mapped on its own.
    if not _libc().mallopt(Knob.MMAP_THRESHOLD, LARGEST_KEPT_BYTES):
        _set({Knob.MMAP_MAX: 0})


def stop_keeping() -> None:
    global _is_keeping
    if _is_keeping:
        _is_keeping = False
        _set(USUAL)
        _libc().malloc_trim(ctypes.c_size_t(0))


def usage() -> Usage:
    if sys.platform != "linux":
        return Usage()
    import resource

    own = resource.getrusage(resource.RUSAGE_SELF)
    return Usage(own.ru_minflt * mmap.PAGESIZE, own.ru_stime)


def peak_bytes() -> float:
    """The peak memory. `getrusage` would start from the parent process's peak."""
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/status").read_bytes().splitlines():
            if line.startswith(b"VmHWM:"):
                return 1024 * int(line.split()[1])
    return math.inf


def _glibc_serves_malloc() -> bool:
    """Ask glibc's own counts. Addresses cannot tell, since a program's `malloc` may be a stub."""
    process: Any = ctypes.CDLL(None)
    process.malloc.restype = ctypes.c_void_p
    before = bytes(_libc().mallinfo())
    block = process.malloc(ctypes.c_size_t(2**16))
    after = bytes(_libc().mallinfo())
    process.free(ctypes.c_void_p(block))
    return before != after


def _set(settings: Mapping[Knob, int]) -> None:
    for parameter, value in settings.items():
        _libc().mallopt(parameter, value)


@functools.cache
def _libc() -> Any:
    libc = ctypes.CDLL("libc.so.6")
    libc.mallinfo.restype = _Mallinfo
    return libc
