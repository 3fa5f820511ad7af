"""JAX's settings for its cache. They are ours only while a program is compiled.

So a script, and any library that looks before it sets up a cache, finds them as under `python`.
"""

import threading
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

_FOLDER = "jax_compilation_cache_dir"


class Settings:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        # The threads that are compiling, and each setting's value from us and from before.
        self._threads: set[int] = set()
        self._replaced: dict[str, tuple[Any, Any]] = {}
        self._has_lent = False

    def user_has_a_cache(self) -> bool:
        with self._lock:
            return bool(self._users_value(_FOLDER))

    def lend(self, folder: Path, least_seconds: float) -> None:
        """JAX is to store a program only if compiling it takes `least_seconds`."""
        ours = {
            _FOLDER: str(folder),
            "jax_persistent_cache_min_compile_time_secs": least_seconds,
            "jax_persistent_cache_min_entry_size_bytes": -1,
            "jax_compilation_cache_max_size": -1,
            "jax_raise_persistent_cache_errors": False,
        }
        with self._lock:
            self._threads.add(threading.get_ident())
            self._has_lent = True
            for name, value in ours.items():
                self._replaced[name] = value, self._users_value(name)
                jax.config.update(name, value)

    def take_back(self) -> None:
        with self._lock:
            self._threads.discard(threading.get_ident())
            if not self._threads:
                self._restore()

    def release(self) -> None:
        """JAX keeps the folder of its first compilation, whatever is set later, until a reset."""
        with self._lock:
            self._restore()
            if self._has_lent:
                self._has_lent = False
                compilation_cache.reset_cache()

    def _restore(self) -> None:
        for name in self._replaced:
            jax.config.update(name, self._users_value(name))
        self._replaced.clear()

    def _users_value(self, name: str) -> Any:
        """Another thread may have changed a setting while it was ours."""
        now = getattr(jax.config, name)
        ours, before = self._replaced.get(name, (now, now))
        return before if now == ours else now
