"""What `explain` returns."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from jaxfuse._base.reports import display, tables
from jaxfuse._base.reports.groups import Group, PackedWeight

MOST_LINES, MOST_ROWS = 50, 10


class FailureNote(str):
    """A note that says that jaxfuse itself has failed."""


@dataclass(frozen=True, repr=False)
class Report:
    """What the transform does to one function. It prints as a summary of at most 50 lines.

    Attributes:
        dots_before: Dots and convolutions as written. A loop body counts once.
        dots_after: The same, after the rewrite.
        groups: Every group of operations that a rule considered, whether rewritten or not.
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
        """The estimated speed-up of the whole function."""
        saving = sum(group.saving for group in self.groups if group.merged)
        return max(0.1, 1 + saving / self.seconds) if self.seconds else 1.0

    def details(self) -> str:
        """Every kind of group and of packed array, with its members and its reason."""
        return self._text(tables.in_full(self.groups, self.weights))

    def __repr__(self) -> str:
        more = "print(report.details()) lists every group, with its reason."
        closing = [more] if self.groups or self.weights else []
        texts = (self._text(self._short(rows), *closing) for rows in range(MOST_ROWS, -1, -1))
        return next((x for x in texts if x.count("\n") < MOST_LINES), self._text([], *closing))

    def _repr_html_(self) -> str:
        short, full = (
            "".join(display.html_table(*table) for table in own if table[1])
            for own in (self._short(MOST_ROWS), tables.with_pictures(self.groups, self.weights))
        )
        details = f"<details><summary>Every group</summary>{full}</details>" if full else ""
        return display.html_paragraphs(self._opening()) + short + details

    def _text(self, own: Sequence[tables.Table], *closing: str) -> str:
        shown = [display.text_table(*table) for table in own if table[1]]
        return "\n\n".join(["\n".join(self._opening()), *shown, *closing])

    def _short(self, rows: int) -> list[tables.Table]:
        is_idle_plan = self._is_of_a_plan and not self._moved_weights
        return tables.in_short(() if is_idle_plan else self.groups, self.weights, rows)

    @property
    def _is_of_a_plan(self) -> bool:
        return bool(self.weights) and not self.seconds

    @property
    def _moved_weights(self) -> int:
        return sum(weight.action != "left" for weight in self.weights)

    def _opening(self) -> list[str]:
        made = Counter(group.rule for group in self.groups if group.merged)
        dots = f"Dots: {self.dots_before} as written, {self.dots_after} after."
        if self._is_of_a_plan:
            moved = self._moved_weights
            opening = f"The plan rearranges {moved} of its {len(self.weights)} arrays."
            return [opening, dots if moved else "So packing gains nothing here.", *self.notes]
        lines = ["No rewrite: it runs as under jax.jit. compare() shows where its time goes."]
        if made:
            lines = [f"Rewrites: {', '.join(f'{n} {rule}' for rule, n in made.most_common())}."]
        if made and self.seconds:
            guess = f"Estimated speed-up: roughly {self.estimate:.1f}x."
            lines.append(f"{guess} That is a guess: compare() measures it.")
        return [*lines, f"{dots} Groups: {made.total()} of {len(self.groups)} merged.", *self.notes]
