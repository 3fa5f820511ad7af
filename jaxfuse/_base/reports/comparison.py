"""What `compare` returns."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from jaxfuse._base.reports import display

_MOST_PROFILED = 8


@dataclass(frozen=True)
class ProfileEntry:
    """The time that one kind of operation takes at one line.

    Attributes:
        operation: The name of its primitive. A fused kernel counts for its dot, or for its last
            operation.
        source: The innermost file and line outside installed libraries.
        share: Its part of all kernels' time, from 0 to 1.
    """

    operation: str
    source: str
    share: float


@dataclass(frozen=True, repr=False)
class Comparison:
    """A function timed as written and rewritten. It prints as a table.

    Attributes:
        speedup: The median, over interleaved rounds, of the time before over the time after.
        spread: The lower and upper quartiles of that ratio.
        max_error: The largest absolute difference between the two versions' results. It is NaN if
            no difference is found but some result has no finite element to compare.
        seconds_before: The median time of a call as written.
        seconds_after: The same, rewritten.
        temp_bytes_before: The temporary memory that the compiler reports, as written.
        temp_bytes_after: The same, rewritten.
        profile: Where the time goes as written, largest first. It is empty if JAX's profiler was
            in use already.
        advice: What else would speed the function up, or an empty string.
    """

    speedup: float
    spread: tuple[float, float]
    max_error: float
    seconds_before: float
    seconds_after: float
    temp_bytes_before: int
    temp_bytes_after: int
    profile: tuple[ProfileEntry, ...] = ()
    advice: str = ""

    def __repr__(self) -> str:
        tables = (display.text_table(*table) for table in self._tables(display.text_bar))
        return "\n\n".join(filter(None, [self._headline(), *tables, self.advice]))

    def _repr_html_(self) -> str:
        tables = (display.html_table(*table) for table in self._tables(display.html_bar))
        advice = display.html_paragraphs([self.advice] * bool(self.advice))
        return display.html_paragraphs([self._headline()]) + "".join(tables) + advice

    def _headline(self) -> str:
        low, high = self.spread
        speed = f"Speed-up: {self.speedup:.2f}x (quartiles {low:.2f}x to {high:.2f}x)."
        if math.isnan(self.max_error):
            return f"{speed} The results cannot be compared: one is all NaN or infinite in both."
        return f"{speed} Largest difference: {self.max_error:.2g}."

    def _tables(self, bar: Callable[[float], str]) -> list[tuple[list[str], list[list[str]]]]:
        versions = [
            ("as written", self.seconds_before, self.temp_bytes_before),
            ("jaxfuse", self.seconds_after, self.temp_bytes_after),
        ]
        rows = [[name, f"{time * 1e3:.3f} ms", display.size(temp)] for name, time, temp in versions]
        shown, rest = self.profile[:_MOST_PROFILED], self.profile[_MOST_PROFILED:]
        if rest:
            shown += (ProfileEntry(f"{len(rest)} others", "", sum(e.share for e in rest)),)
        shares = [
            [e.operation, display.short_source(e.source), f"{e.share:4.0%}", bar(e.share)]
            for e in shown
        ]
        tables = [
            (["version", "time", "temporary memory"], rows),
            (["time as written", "at", "share", ""], shares),
        ]
        return [table for table in tables if table[1]]
