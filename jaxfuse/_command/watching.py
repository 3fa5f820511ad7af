"""Decorate a script's steps, note them, and sum them up when its process ends."""

import atexit
import contextlib
import dataclasses
import os
import sys
from collections.abc import Iterator
from typing import Any

from jaxfuse._base.options import Options
from jaxfuse._command.everywhere import decorate_every_jit, once_jax_is_imported


class Watcher:
    """Enter it to run the script. Its threads and exit handlers may go on for longer."""

    def __init__(self, options: Options, explains: bool, compares: bool) -> None:
        self._options = dataclasses.replace(options, watch=self._note)
        self._explains, self._compares = explains, compares
        self._steps: list[Any] = []
        self._process = os.getpid()

    def __enter__(self) -> None:
        atexit.register(self._sum_up)
        once_jax_is_imported(self._start)

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if not isinstance(error, SystemExit | None):
            # At once, so that the error is the last thing on the screen.
            atexit.unregister(self._sum_up)
            self._compares = False
            self._sum_up()

    def _start(self) -> None:
        decorate_every_jit(self._options)
        # The last handler runs first, and JAX's own shuts its devices down.
        atexit.unregister(self._sum_up)
        atexit.register(self._sum_up)

    def _note(self, *facts: Any) -> None:
        from jaxfuse._command import steps

        self._steps.append(steps.noted(*facts, times=self._compares))

    def _sum_up(self) -> None:
        if os.getpid() != self._process:
            return
        # The script may have replaced or closed either stream.
        with contextlib.suppress(AttributeError, OSError, ValueError):
            sys.stdout.flush()
        for text in self._paragraphs():
            with contextlib.suppress(OSError, ValueError):
                if sys.__stderr__:
                    print(f"\n{text}", file=sys.__stderr__, flush=True)

    def _paragraphs(self) -> Iterator[str]:
        if not self._steps:
            return iter(["jaxfuse: no jax.jit compiled a dot or a convolution."])
        from jaxfuse._command import summary

        return summary.paragraphs(list(self._steps), self._explains, self._compares)
