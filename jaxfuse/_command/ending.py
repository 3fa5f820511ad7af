"""End the script at `--calls`, and give the summary however it ends."""

import _thread
import atexit
import contextlib
import os
import sys
import threading
import time
from typing import Any

from jaxfuse._command import watching

# How long the script's threads get to finish, such as one that writes a checkpoint.
GRACE_SECONDS = 10


class Ending:
    """Enter it to run the script. Its threads and exit handlers may go on for longer."""

    def __init__(self, explains: bool, most_calls: int | None) -> None:
        self._explains, self._process = explains, os.getpid()
        self._has_enough = self._has_spoken = False
        watch = watching.latest()
        watch.most_calls, watch.end = most_calls, self._end

    def __enter__(self) -> None:
        atexit.register(self._sum_up)

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        if self._has_enough and isinstance(error, SystemExit | KeyboardInterrupt | None):
            self._sum_up()
            self._leave_endless_threads()
            return True
        if not isinstance(error, SystemExit | KeyboardInterrupt | None):
            # At once, so that the error is the last thing on the screen.
            self._sum_up()
        return False

    def _end(self) -> None:
        """In place of a call, so that no array has been donated to it."""
        is_main, was_told = threading.current_thread() is threading.main_thread(), self._has_enough
        self._has_enough = True
        # A handler of our exit may call the step, as to evaluate a last checkpoint.
        if was_told and sys.exception():
            return
        if was_told and is_main:
            self._quit()
        if not (was_told or is_main):
            _thread.interrupt_main()
        raise SystemExit(0)

    def _leave_endless_threads(self) -> None:
        deadline = time.monotonic() + GRACE_SECONDS
        others = [x for x in threading.enumerate() if x is not threading.current_thread()]
        for thread in (x for x in others if not x.daemon):
            thread.join(max(0, deadline - time.monotonic()))
            if thread.is_alive():
                self._quit()

    def _quit(self) -> None:
        self._sum_up()
        os._exit(0)

    def _sum_up(self) -> None:
        if os.getpid() != self._process:
            return
        # The script may have replaced or closed either stream.
        with contextlib.suppress(AttributeError, OSError, ValueError):
            sys.stdout.flush()
        if self._has_spoken:
            return
        self._has_spoken, summary = True, watching.summary()
        for text in filter(None, [self._explains and summary.details(), summary]):
            with contextlib.suppress(OSError, ValueError):
                if sys.__stderr__:
                    print(f"\n{text}", file=sys.__stderr__, flush=True)
