"""What can be seen of a compilation from JAX's monitoring events, and of a loaded executable."""

import functools
import inspect
from collections.abc import Hashable
from typing import Any, NamedTuple

# JAX is about to look a program up, has found it, is about to write it, and has its executable.
LOOKING_UP = "/jax/compilation_cache/compile_requests_use_cache"
FOUND = "/jax/compilation_cache/cache_hits"
WRITING = "/jax/compilation_cache/cache_misses"
FINISHED = "/jax/core/compile/backend_compile_duration"
ENTRY_SUFFIX = "-cache"
# The bytes of executables that have died are dropped after this many loads.
SWEPT_EVERY = 256


class Request(NamedTuple):
    file_name: str
    module: Any
    backend: Any


def request_at_hand() -> Request:
    """Call it from a listener for `LOOKING_UP`. The event itself says nothing of its program."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "compile_or_get_cached":
        frame = frame.f_back
    if frame is None:
        raise LookupError("JAX's compile_or_get_cached is not on the stack")
    key, module, backend = map(frame.f_locals.__getitem__, ("cache_key", "computation", "backend"))
    return Request(key + ENTRY_SUFFIX, module, backend)


class _Counting:
    size = 0

    def write(self, data: bytes) -> None:
        self.size += len(data)


def size_of(module: Any) -> int:
    """In bytes, with its constants."""
    module.operation.write_bytecode(file=(sink := _Counting()))
    return sink.size


@functools.cache
def keep_loaded_executables_serialisable() -> None:
    """XLA:CPU leaves the machine code out when it serialises an executable that it has loaded.

    A script that saves its compiled programs would write files that cannot run. So such an
    executable gives back the bytes that it came from. This lasts, since the executables do.
    """
    from jaxlib import xla_client

    client: Any = xla_client.Client
    executable: Any = xla_client.LoadedExecutable
    load, save, save_itself = (
        client.deserialize_executable,
        client.serialize_executable,
        executable.serialize,
    )
    sources: dict[Hashable, bytes] = {}

    def identity(loaded: Any) -> Hashable:
        """An executable takes no weak reference, and another may get its address."""
        return id(loaded), loaded.fingerprint

    def loading(backend: Any, source: bytes, *args: Any, **kwargs: Any) -> Any:
        loaded = load(backend, source, *args, **kwargs)
        if backend.platform == "cpu":
            sources[identity(loaded)] = source
            if len(sources) % SWEPT_EVERY == 0:
                for dead in {*sources} - {*map(identity, backend.live_executables())}:
                    sources.pop(dead, None)
        return loaded

    client.deserialize_executable = loading
    client.serialize_executable = lambda own, x: sources.get(identity(x)) or save(own, x)
    executable.serialize = lambda x: sources.get(identity(x)) or save_itself(x)
