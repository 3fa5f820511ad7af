"""The tables of a report: short enough for a screen, in full, or for a notebook."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from jaxfuse._base.reports import display
from jaxfuse._base.reports.groups import Group, PackedWeight

T = TypeVar("T")
Table = tuple[list[str], list[list[str]]]
MOST_MISSES = 3


def in_short(groups: Sequence[Group], weights: Sequence[PackedWeight], most: int) -> list[Table]:
    """Repeated layers make one row, whatever their sizes, and the largest gains come first."""
    ranked = sorted(groups, key=lambda group: -group.saving)
    made = _folded((g for g in ranked if g.merged), _place)
    made.sort(key=lambda groups: -sum(group.saving for group in groups))
    missed = _folded((g for g in ranked if g.advice), lambda g: (g.advice, *_place(g)))
    moved = [weight for weight in weights if weight.action != "left"] or weights
    made_rows = [[*_example(groups), _gain(groups[0])] for groups in made]
    missed_rows = [[*_example(own), f"{own[0].reason} {own[0].advice}"] for own in missed]
    return [
        (["rewrite", "for example", "gain of that part"], _first(made_rows, most)),
        (["near miss", "for example", "what to do"], _first(missed_rows, min(most, MOST_MISSES))),
        (_WEIGHT_COLUMNS, _first(_weight_rows(moved), most)),
    ]


def in_full(groups: Sequence[Group], weights: Sequence[PackedWeight]) -> list[Table]:
    rows = [
        [
            *_example(own, is_short=False),
            display.size(g.copied_bytes),
            "yes" if g.merged else "no",
            g.reason,
        ]
        for own in _folded(groups, _exact_kind)
        for g in own[:1]
    ]
    header = ["rule", "members", "copied", "merged", "reason"]
    return [(header, rows), (_WEIGHT_COLUMNS, _weight_rows(weights))]


def with_pictures(groups: Sequence[Group], weights: Sequence[PackedWeight]) -> list[Table]:
    (header, rows), of_weights = in_full(groups, weights)
    drawn = [[*row, _picture(own[0])] for row, own in zip(rows, _folded(groups, _exact_kind))]
    return [([*header, "before and after"], drawn), of_weights]


_WEIGHT_COLUMNS = ["packed array", "holds", "action", "reason"]


def _weight_rows(weights: Iterable[PackedWeight]) -> list[list[str]]:
    def kind(weight: PackedWeight) -> Hashable:
        return re.sub(r"\d+", "", weight.name), weight.shape, weight.action, weight.reason

    return [
        [
            _repeated(f"{w.name} {display.shape(w.shape)}", len(own)),
            "\n".join(_few(w.leaves, 4)),
            w.action,
            w.reason,
        ]
        for own in _folded(weights, kind)
        for w in own[:1]
    ]


def _place(group: Group) -> tuple[Hashable, ...]:
    return group.rule, group.ranges, frozenset(member.source for member in group.members)


def _exact_kind(group: Group) -> Hashable:
    return *_place(group), group.merged, group.reason, *(member.shapes for member in group.members)


def _folded(items: Iterable[T], kind: Callable[[T], Hashable]) -> list[list[T]]:
    alike = defaultdict(list)
    for item in items:
        alike[kind(item)].append(item)
    return list(alike.values())


def _first(rows: list[list[str]], most: int) -> list[list[str]]:
    if len(rows) <= most:
        return rows
    return [*rows[:most], [f"{len(rows) - most} more", *[""] * (len(rows[0]) - 1)]]


def _example(groups: Sequence[Group], is_short: bool = True) -> list[str]:
    group = groups[0]
    members = _few([str(member) for member in group.members], 3 if is_short else 4)
    members = [re.sub(r"\S{20,}(\S{24})", r"...\1", line) if is_short else line for line in members]
    sources = list(dict.fromkeys(display.short_source(member.source) for member in group.members))
    ranges = [f"{name} axis {axis} in [{low}, {high})" for name, axis, (low, high) in group.ranges]
    places = ", ".join(filter(None, sources[:3]))
    lines = [*members, *([f"at {places}"] if places else []), *ranges]
    return [_repeated(group.rule, len(groups)), "\n".join(lines)]


def _gain(group: Group) -> str:
    return f"{min(group.estimate or 0, 99):.2g}x" if group.saving > 0 else group.reason


def _repeated(text: str, count: int) -> str:
    return f"{text}\n({count} like this)" if count > 1 else text


def _few(lines: Sequence[str], most: int) -> Sequence[str]:
    return (
        lines if len(lines) <= most else [*lines[: most - 1], f"and {len(lines) - most + 1} more"]
    )


def _picture(group: Group) -> display.Markup:
    before = [member.shapes for member in group.members]
    return display.before_and_after(before, [group.merged_shapes] if group.merged else before)
