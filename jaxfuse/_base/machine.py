"""Where this user's caches are, and which machine their entries are good for."""

import functools
import os
import platform
from pathlib import Path

_DESCRIBING = "vendor_id", "cpu family", "model", "stepping", "flags", "Features", "CPU ", "isa"


def cache_folder() -> Path | None:
    import platformdirs

    chosen = os.environ.get("JAXFUSE_CACHE_DIR", "").strip()
    if chosen.lower() in ("off", "0"):
        return None
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("jaxfuse")


def processor() -> str:
    """A home folder may be shared between unlike machines, and JAX calls every processor "cpu"."""
    # XLA divides a program's work among the cores that the process may use.
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
    return f"{platform.machine()} {_model_and_features()} {usable} of {os.cpu_count()}"


@functools.cache
def _model_and_features() -> list[str]:
    """Where the system does not list them, the host's name stands in for them."""
    try:
        with open("/proc/cpuinfo") as info:
            lines = [line for line in info if line.startswith(_DESCRIBING)]
    except OSError:
        lines = []
    has_features = any(line.startswith(("flags", "Features", "isa")) for line in lines)
    steady = sorted({line for line in lines if "MHz" not in line})
    return steady if has_features else [platform.processor(), platform.node()]
