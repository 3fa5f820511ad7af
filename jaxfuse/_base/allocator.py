"""Have glibc keep freed memory. XLA:CPU allocates its temporary memory at every call, and glibc
gives large blocks back at once, so each page of them faults in each call."""

import _thread
import ctypes
import functools
import importlib.metadata
import importlib.util
import io
import mmap
import os
import platform
import time
from typing import Any

# `mallopt`'s parameters.
TRIM_THRESHOLD, TOP_PAD, MMAP_THRESHOLD, MMAP_MAX, ARENA_MAX = -1, -2, -3, -4, -8
# A thread's own arena holds blocks of up to 64 MiB, and only the pad keeps an empty one.
KEEPING = {MMAP_MAX: 0, TRIM_THRESHOLD: -1, TOP_PAD: 2**26}
# What glibc's own thresholds grow to.
USUAL = {MMAP_MAX: 2**16, MMAP_THRESHOLD: 2**25, TRIM_THRESHOLD: 2**26, TOP_PAD: 2**17}
# Free memory is given back once the process is this much larger than it has ever had to be.
SPARE_SHARE, SPARE_BYTES, LOOK_SECONDS = 0.15, 96 * 2**20, 0.01
# A call that maps less than this afresh has little to gain.
NOTICEABLE_BYTES = 2**23

_SIZES = "/proc/self/statm"
_keeper: object | None = None


def obstacle() -> str | None:
    """Why the allocator is not ours to set."""
    if platform.system() != "Linux" or platform.libc_ver()[0] != "glibc":
        return "it is not glibc's"
    if not os.path.exists(_SIZES):
        return "the process's size cannot be read, to bound its peak"
    addresses = {ctypes.cast(x.malloc, ctypes.c_void_p).value for x in (ctypes.CDLL(None), _libc())}
    if len(addresses) > 1:
        return "this process has its own"
    has_variable = any(name.startswith("MALLOC_") for name in os.environ)
    is_tuned = has_variable or "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "")
    return "the environment has settings for it" if is_tuned else None


def is_sure_of_a_cpu() -> bool:
    """Without starting JAX."""
    if chosen := os.environ.get("JAX_PLATFORMS"):
        return chosen == "cpu"
    has_plugin = any(map(importlib.util.find_spec, ("jax_plugins", "libtpu")))
    return not (has_plugin or importlib.metadata.entry_points(group="jax_plugins"))


def share_one_arena() -> None:
    """Only the main arena can keep a block of any size. Threads that have theirs stay with them."""
    _libc().mallopt(ARENA_MAX, 1)


def is_keeping() -> bool:
    return _keeper is not None


def keep() -> None:
    global _keeper
    if _keeper is None:
        _keeper = object()
        _set(KEEPING)
        _stop_in_children()
        # Not by `threading`, whose threads a script can list and join.
        _thread.start_new_thread(_bound_the_peak, (_keeper,))


def stop_keeping() -> None:
    global _keeper
    if _keeper is not None:
        _keeper = None
        _set(USUAL)


def give_back() -> None:
    _libc().malloc_trim(ctypes.c_size_t(0))


def faulted_bytes() -> int:
    """What the process has mapped afresh so far, if this system counts that."""
    if platform.system() != "Linux":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt * mmap.PAGESIZE


def _bound_the_peak(keeper: object) -> None:
    """A new block may not fit the gaps that were kept. Just after a trim, all memory is in use."""
    needed = 0
    while _keeper is keeper:
        if _resident_bytes() > (1 + SPARE_SHARE) * needed + SPARE_BYTES:
            give_back()
            needed = max(needed, _resident_bytes())
        time.sleep(LOOK_SECONDS)
    give_back()


def _resident_bytes() -> int:
    with io.FileIO(_SIZES) as file:
        _, resident, of_files, *_ = file.read().split()
    return (int(resident) - int(of_files)) * mmap.PAGESIZE


@functools.cache
def _stop_in_children() -> None:
    """A forked worker has no thread to bound its peak."""
    os.register_at_fork(after_in_child=stop_keeping)


def _set(settings: dict[int, int]) -> None:
    for parameter, value in settings.items():
        _libc().mallopt(parameter, value)


@functools.cache
def _libc() -> Any:
    return ctypes.CDLL("libc.so.6")
