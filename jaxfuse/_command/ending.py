"""End the script at `--calls`, and give the summary however it ends."""

import _thread
import atexit
import contextlib
import ctypes
import gc
import io
import os
import sys
import threading
import time
import timeit
from typing import Any

from jaxfuse._command import watching

# How long the script's threads get to finish, such as one that writes a checkpoint.
GRACE_SECONDS = 10
# A whole run includes Python's exit, which takes as long as this many collections of garbage.
COLLECTIONS_TO_EXIT = 3.4


class Ending:
    """Enter it to run the script. Its threads and exit handlers may go on for longer."""

    def __init__(self, explains: bool, most_calls: int | None) -> None:
        self._explains, self._process = explains, os.getpid()
        self._has_spoken = self._main_was_told = False
        self._has_enough, self._script_has_ended = threading.Event(), threading.Event()
        self._status = 0
        # Whoever runs the exit handlers takes it for good: Python itself, or `_force`.
        self._exit_handlers = threading.RLock()
        self._exiting_thread: int | None = None
        self._watch = watching.latest()
        self._watch.most_calls, self._watch.end = most_calls, self._end

    def __enter__(self) -> None:
        atexit.register(self._sum_up)

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self._status = _status_after(error)
        self._script_has_ended.set()
        if self._watch.most_calls is not None:
            atexit.register(self._begin_to_exit)
            # `_thread` keeps this thread out of `threading`'s list, which a script can join.
            _thread.start_new_thread(self._end_endless_threads, ())
        if not isinstance(error, SystemExit | KeyboardInterrupt | None):
            # At once, so that the error is the last thing on the screen.
            self._sum_up()

    def _end(self) -> None:
        """End the script in place of a call, so that no array has been donated yet."""
        is_main = threading.current_thread() is threading.main_thread()
        was_told = self._has_enough.is_set()
        self._has_enough.set()
        # A handler may call the step, as to evaluate a last checkpoint.
        if self._exiting_thread == threading.get_ident() or (was_told and sys.exception()):
            return
        if is_main and self._main_was_told:
            self._force("it went on after its SystemExit")
        self._main_was_told |= is_main
        if not (was_told or is_main or self._script_has_ended.is_set()):
            _thread.start_new_thread(self._end_the_main_thread, ())
        raise SystemExit(0)

    def _end_the_main_thread(self) -> None:
        """Once it has had time to clean up by itself, as after joining the thread that ended.

        Not by a signal, which a script may handle, and which one in the background ignores.
        """
        raised = threading.Event()

        class Enough(SystemExit):
            def __init__(self) -> None:
                raised.set()

        if self._script_has_ended.wait(GRACE_SECONDS) or self._main_was_told:
            return
        main = ctypes.c_ulong(threading.main_thread().ident or 0)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(main, ctypes.py_object(Enough))
        if not raised.wait(GRACE_SECONDS):
            self._force("its main thread went on waiting")

    def _begin_to_exit(self) -> None:
        self._exit_handlers.acquire()
        self._exiting_thread = threading.get_ident()

    def _end_endless_threads(self) -> None:
        self._has_enough.wait()
        time.sleep(GRACE_SECONDS)
        self._force(f"a thread of its own still ran after {GRACE_SECONDS} seconds")

    def _force(self, cause: str) -> None:
        self._begin_to_exit()
        try:
            atexit._run_exitfuncs()
            _say(f"jaxfuse ran the script's exit handlers and ended it by force, since {cause}.")
            _close_files()
        finally:
            os._exit(self._status)

    def _sum_up(self) -> None:
        if os.getpid() != self._process:
            return
        # The script may have replaced or closed either stream.
        with contextlib.suppress(AttributeError, OSError, ValueError):
            sys.stdout.flush()
        if self._has_spoken:
            return
        self._has_spoken = True
        if self._watch.compares:
            with self._watch.ledger.for_the_comparison():
                self._watch.exiting = COLLECTIONS_TO_EXIT * timeit.timeit(gc.collect, number=1)
        summary = watching.summary()
        for text in filter(None, [self._explains and summary.details(), summary]):
            _say(text)


def _status_after(error: BaseException | None) -> int:
    code = error.code if isinstance(error, SystemExit) else error
    return code if isinstance(code, int) else int(code is not None)


def _say(text: object) -> None:
    with contextlib.suppress(OSError, ValueError):
        if sys.__stderr__:
            print(f"\n{text}", file=sys.__stderr__, flush=True)


def _close_files() -> None:
    """Outer layers go first, since closing one, such as gzip's, writes to the one below it."""
    innermost = io.BufferedWriter | io.BufferedRandom | io.RawIOBase
    files = [x for x in gc.get_objects() if issubclass(type(x), io.IOBase)]
    files.sort(key=lambda x: (isinstance(x, innermost), not isinstance(x, io.TextIOBase)))
    for file in (x for x in files if not isinstance(x, io.RawIOBase)):
        with contextlib.suppress(Exception):
            # Closing a reader would wait for any thread that is blocked in it.
            if file.writable():
                file.close()
