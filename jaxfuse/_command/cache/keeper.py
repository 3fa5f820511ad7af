"""Follow each of JAX's compilations, and lend it our folder unless something speaks against it."""

import contextlib
import dataclasses
import math
import os
import threading
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from jaxfuse._base import failure
from jaxfuse._base.compat import compiling
from jaxfuse._base.ledger import Seconds
from jaxfuse._base.options import Options, disabled
from jaxfuse._base.steps import Watch
from jaxfuse._command.cache import folder, seals
from jaxfuse._command.cache.settings import Settings

# zlib compresses weights at about 25 MB/s. Storing a program with large constants may take a tenth
# as long as compiling it did, or else it is not stored.
BYTES_PER_COMPILING_SECOND = 2.5e6
# Loading a program takes about this share of the time to compile it.
LOADING_SHARE = 0.05
REWRITTEN_SUFFIX = "-rewritten"
ADVICE = "Set JAXFUSE_CACHE_DIR to a folder that only you can write to, or to 'off'."


@dataclasses.dataclass
class _Compilation:
    entry: Path
    began: float
    # How long its entry took to compile, if it has one.
    recorded: float | None
    was_found: bool = False
    writing_began: float | None = None


class Keeper:
    def __init__(self, root: Path, options: Options, watch: Watch) -> None:
        self._root, self._options = root, options
        self._ledger, self._use = watch.ledger, watch.cache
        self._settings, self._lock = Settings(), threading.RLock()
        # This machine's folder under the root, once it has been prepared.
        self._folder = root
        self._under_way: dict[int, _Compilation] = {}
        self._seen: set[Path] = set()
        self._written_bytes = 0
        # Once JAX has failed to load an entry, the others are replaced, so that it warns only once.
        self._trusts_entries = True
        self._use.shelf = self
        jax.monitoring.register_event_listener(self._on_event)
        jax.monitoring.register_event_duration_secs_listener(self._on_duration)

    def is_open(self) -> bool:
        """Whether the folder can be used now. The first call prepares it."""
        with self._at_work():
            if not self._use.why_off and (cause := self._obstacle()):
                self._turn_off(cause)
            if not (self._use.why_off or self._use.folder):
                self._folder = folder.prepared(self._root)
                self._use.folder = self._folder.parent
                compiling.keep_loaded_executables_serialisable()
        return not self._use.why_off

    def recall(self, key: str) -> bytes | None:
        with self._at_work():
            entry = self._folder / f"{key}{REWRITTEN_SUFFIX}"
            if whole := seals.opened(entry):
                self._ledger.saved_by_earlier_runs += whole.seconds * (entry not in self._seen)
                self._seen.add(entry)
                return bytes(whole.content)
        return None

    def keep(self, key: str, content: bytes, took: Seconds) -> None:
        with self._at_work():
            entry = self._folder / f"{key}{REWRITTEN_SUFFIX}"
            if not self._use.why_full and self._sealed(entry, took.first, content):
                self._ledger.saved_for_later += took.second

    def stop(self) -> None:
        self._use.shelf = None
        self._settings.release()
        # The script may have cleared JAX's listeners.
        with contextlib.suppress(AssertionError, ValueError):
            jax.monitoring.unregister_event_listener(self._on_event)
            jax.monitoring.unregister_event_duration_listener(self._on_duration)

    def _on_event(self, event: str, **_: Any) -> None:
        if event == compiling.LOOKING_UP and self.is_open():
            with self._at_work():
                self._begin()
        elif compilation := self._under_way.get(threading.get_ident()):
            compilation.was_found |= event == compiling.FOUND
            if event == compiling.WRITING:
                compilation.writing_began = time.perf_counter()

    def _on_duration(self, event: str, *_: Any, **__: Any) -> None:
        if event == compiling.FINISHED and threading.get_ident() in self._under_way:
            with self._at_work():
                self._finish(self._under_way.pop(threading.get_ident()))

    @contextlib.contextmanager
    def _at_work(self) -> Iterator[None]:
        """No trouble with the cache may end a script."""
        with self._lock, self._ledger.adding("storing"):
            with failure.survivable(self._options, "compiled programs are not kept"):
                try:
                    yield
                except OSError as error:
                    self._turn_off(str(error))
                    message = f"jaxfuse keeps no compiled programs ({error}). {ADVICE}"
                    # Under `-W error`, the summary alone says so.
                    with contextlib.suppress(RuntimeWarning):
                        warnings.warn(message, RuntimeWarning, stacklevel=1)
                return
            self._turn_off("jaxfuse failed")

    def _turn_off(self, cause: str) -> None:
        self._use.why_off = cause
        self._settings.release()

    def _obstacle(self) -> str | None:
        if self._settings.user_has_a_cache():
            return "the script has a compilation cache of its own"
        if jax.distributed.is_initialized() or jax.process_count() > 1:
            return "this job has several processes"
        if not jax.config.values["jax_enable_compilation_cache"]:
            return "jax_enable_compilation_cache is off"
        if "--xla_dump_" in os.environ.get("XLA_FLAGS", ""):
            return "XLA is asked to dump what it compiles"
        return "JAXFUSE_DISABLE is set" if disabled() else None

    def _begin(self) -> None:
        request = compiling.request_at_hand()
        entry = self._folder / request.file_name
        if not (self._trusts_entries or entry in self._seen):
            entry.unlink(missing_ok=True)
        whole, least_seconds = seals.opened(entry), math.inf
        recorded = whole.seconds if whole else None
        if recorded is None and not self._use.why_full:
            least_seconds = compiling.size_of(request.module) / BYTES_PER_COMPILING_SECOND
        self._settings.lend(self._folder, least_seconds)
        self._under_way[threading.get_ident()] = _Compilation(entry, time.perf_counter(), recorded)

    def _finish(self, compilation: _Compilation) -> None:
        self._settings.take_back()
        entry, now = compilation.entry, time.perf_counter()
        if compilation.was_found:
            seconds = now - compilation.began
            saved = (compilation.recorded or seconds) - seconds
            if entry in self._seen:
                self._ledger.saved_by_this_run += saved
            else:
                self._ledger.saved_by_earlier_runs += saved
                self._use.loaded += 1
            self._seen.add(entry)
        elif compilation.recorded is not None:
            self._trusts_entries = False
            entry.unlink(missing_ok=True)
        elif compilation.writing_began:
            self._ledger.overhead["storing"] += now - compilation.writing_began
            if self._sealed(entry, seconds := compilation.writing_began - compilation.began):
                self._use.stored += 1
                self._ledger.saved_for_later += (1 - LOADING_SHARE) * seconds

    def _sealed(self, entry: Path, seconds: float, content: bytes | None = None) -> bool:
        try:
            self._written_bytes += seals.seal(entry, seconds, content)
        except OSError as error:
            # JAX would warn of a failed write at each compilation.
            self._use.why_full = f"writing failed ({error.strerror})"
            with contextlib.suppress(OSError):
                entry.unlink()
            return False
        self._seen.add(entry)
        if self._written_bytes > folder.MOST_BYTES or self._use.stored >= folder.MOST_ENTRIES:
            self._use.why_full = "this run alone has filled the cache"
        return True
