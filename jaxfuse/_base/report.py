"""What `explain` and `compare` return."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jaxfuse._base import display, report_text

Shape = tuple[Any, ...]


@dataclass(frozen=True)
class Member:
    """One operation of a group.

    Attributes:
        operation: The name of its primitive, such as `"dot_general"`.
        shapes: The shape of each operand.
        result: The shape of its result.
        paths: For each operand, its place among the arguments, such as `"params['q']"`, or None.
        source: The file and line that made it.
    """

    operation: str
    shapes: tuple[Shape, ...]
    result: Shape
    paths: tuple[str | None, ...]
    source: str

    def __str__(self) -> str:
        if len(self.shapes) > 2 or self.operation == "scan":
            return f"{self.operation} of {len(self.shapes)} arrays"
        operands = zip(self.paths, map(display.shape, self.shapes))
        return " . ".join(f"{path} {shape}" if path else shape for path, shape in operands)


@dataclass(frozen=True)
class Group:
    """Operations that a rule could merge, or nearly could, and what became of them.

    Attributes:
        rule: The name of the rule.
        members: The operations.
        copied_bytes: How much the merge copies to join its operands.
        ranges: The buckets that this decision is for, as `(argument, axis, (low, high))`.
        merged: Whether it was merged. A policy function sees False.
        reason: Why, in a sentence.
        estimate: The speed-up of these operations alone that is estimated, or None for a
            [cure](decisions.md) or a near miss.
        merged_shapes: The operand shapes of the merged operation.
        saving: The seconds that it is estimated to save in one call of the function.
        advice: If it was not merged, what you could do about that; or else empty.
    """

    rule: str
    members: tuple[Member, ...]
    copied_bytes: int = 0
    ranges: tuple[tuple[str, int, tuple[int, int | None]], ...] = ()
    merged: bool = False
    reason: str = ""
    estimate: float | None = None
    merged_shapes: tuple[Shape, ...] = ()
    saving: float = 0.0
    advice: str = ""


@dataclass(frozen=True)
class PackedWeight:
    """One array of a packed tree.

    Attributes:
        name: Its key in the packed tree.
        shape: Its shape there.
        leaves: The path and shape of each leaf that it holds.
        action: `"left"`, or any of `"joined"`, `"transposed"` and `"unstacked"` joined by "and".
        reason: Why, in a sentence.
    """

    name: str
    shape: Shape
    leaves: tuple[str, ...]
    action: str
    reason: str


@dataclass(frozen=True, repr=False)
class Report:
    """What the transform does to one function. It prints as a summary of at most 50 lines.

    Attributes:
        dots_before: Dots and convolutions as written. A loop body counts once.
        dots_after: The same, after the rewrite.
        groups: Every group that was considered, and the near misses.
        notes: Sentences about the whole function.
        weights: For a plan from `prepack`, how each weight is stored.
        seconds: A rough guess at the time of one call, after the rewrite.
    """

    dots_before: int
    dots_after: int
    groups: tuple[Group, ...]
    notes: tuple[str, ...] = ()
    weights: tuple[PackedWeight, ...] = ()
    seconds: float = 0.0

    @property
    def estimate(self) -> float:
        """The estimated speed-up of the whole function. It leaves out what cures gain."""
        saving = sum(group.saving for group in self.groups if group.merged)
        return max(0.1, 1 + saving / self.seconds) if self.seconds else 1.0

    def details(self) -> str:
        """Every kind of group and of packed array, with its members and its reason."""
        return report_text.in_full(self)

    def __repr__(self) -> str:
        return report_text.in_short(self)

    def _repr_html_(self) -> str:
        return report_text.as_html(self)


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
    """A function timed as written and merged. It prints as a table.

    Attributes:
        speedup: The median, over interleaved rounds, of the time before over the time after.
        spread: The lower and upper quartiles of that ratio.
        max_error: The largest absolute difference between the two versions' results. It is NaN if
            none shows, but a result is nowhere finite, so that none could.
        seconds_before: The median time of a call as written.
        seconds_after: The same, merged.
        temp_bytes_before: The temporary memory that the compiler reports, as written.
        temp_bytes_after: The same, merged.
        profile: Where the time goes as written, largest first. It is empty if JAX's profiler was
            in use already.
        advice: What else would speed the function up, or else empty.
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


_MOST_PROFILED = 8
