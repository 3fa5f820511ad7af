"""The entries of a report."""

from dataclasses import dataclass
from typing import Any

from jaxfuse._base.reports import display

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
    """Operations that a rule could rewrite, or nearly could, and what became of them.

    Attributes:
        rule: The name of the rule.
        members: The operations.
        copied_bytes: How much the merge copies to join its operands.
        ranges: The buckets that this decision is for, as `(argument, axis, (low, high))`.
        merged: Whether the rewrite was made. A policy function sees False.
        reason: Why, in a sentence.
        estimate: The cost model's speed-up for these operations alone, or None if the rewrite was
            ruled out before its cost was estimated.
        merged_shapes: The operand shapes of the merged operation.
        saving: The seconds that it is estimated to save in one call of the function.
        advice: If it was not merged, what you could do about that, or an empty string.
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
