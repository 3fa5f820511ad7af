"""A `Report` in words: short enough for a screen, in full, or for a notebook."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, TypeVar

from jaxfuse._base import display

if TYPE_CHECKING:
    from jaxfuse._base.report import Group, PackedWeight, Report

T = TypeVar("T")
Table = tuple[list[str], list[list[str]]]
MOST_LINES, MOST_ROWS, MOST_MISSES = 50, 10, 3


def in_short(report: "Report") -> str:
    texts = (_text(report, _short_tables(report, rows)) for rows in range(MOST_ROWS, -1, -1))
    return next((text for text in texts if text.count("\n") < MOST_LINES), _text(report, []))


def in_full(report: "Report") -> str:
    return _text(report, _full_tables(report), is_short=False)


def as_html(report: "Report") -> str:
    (header, rows), weights = _full_tables(report)
    pictures = (_picture(groups[0]) for groups in _folded(report.groups, _exact_kind))
    drawn: Table = [*header, "before and after"], [[*row, svg] for row, svg in zip(rows, pictures)]
    short, full = (
        "".join(display.html_table(*table) for table in tables if table[1])
        for tables in (_short_tables(report, MOST_ROWS), [drawn, weights])
    )
    details = f"<details><summary>Every group</summary>{full}</details>" if full else ""
    return display.html_paragraphs(_opening(report)) + short + details


def _is_of_a_plan(report: "Report") -> bool:
    return bool(report.weights) and not report.seconds


def _estimate(report: "Report") -> str:
    """A cure has no estimate, and may gain far more than all the trades."""
    is_cure = {group.estimate is None for group in report.groups if group.merged}
    if is_cure == {True}:
        return ""
    return f"{'over' if True in is_cure else 'roughly'} {report.estimate:.1f}x"


def _text(report: "Report", tables: Sequence[Table], is_short: bool = True) -> str:
    shown = [display.text_table(*table) for table in tables if table[1]]
    has_more = is_short and (report.groups or report.weights)
    closing = ["print(report.details()) lists every group, with its reason."] if has_more else []
    return "\n\n".join(["\n".join(_opening(report)), *shown, *closing])


def _opening(report: "Report") -> list[str]:
    made = Counter(group.rule for group in report.groups if group.merged)
    moved = sum(weight.action != "left" for weight in report.weights)
    dots = f"Dots: {report.dots_before} as written, {report.dots_after} after."
    if _is_of_a_plan(report):
        opening = f"The plan rearranges {moved} of its {len(report.weights)} arrays."
        return [opening, dots if moved else "So packing gains nothing here.", *report.notes]
    if made:
        rules = ", ".join(f"{count} {rule}" for rule, count in made.most_common())
        guess = f"Estimated speed-up: {_estimate(report)}. That is a guess: compare() measures it."
        lines = [f"Rewrites: {rules}.", *[guess] * bool(report.seconds and _estimate(report))]
    else:
        lines = ["No rewrite: it runs as under jax.jit. compare() shows where its time goes."]
    return [*lines, f"{dots} Groups: {made.total()} of {len(report.groups)} merged.", *report.notes]


def _short_tables(report: "Report", most: int) -> list[Table]:
    """Repeated layers make one row, whatever their sizes, and the largest gains come first."""
    is_idle = _is_of_a_plan(report) and all(weight.action == "left" for weight in report.weights)
    ranked = [] if is_idle else sorted(report.groups, key=lambda group: -group.saving)
    made = _folded((g for g in ranked if g.merged), _place)
    made.sort(key=lambda groups: -sum(group.saving for group in groups))
    missed = _folded((g for g in ranked if g.advice), lambda g: (g.advice, *_place(g)))
    moved = [weight for weight in report.weights if weight.action != "left"] or report.weights
    made_rows = [[*_example(groups), _gain(groups[0])] for groups in made]
    missed_rows = [[*_example(own), f"{own[0].reason} {own[0].advice}"] for own in missed]
    return [
        (["rewrite", "for example", "gain of that part"], _first(made_rows, most)),
        (["near miss", "for example", "what to do"], _first(missed_rows, min(most, MOST_MISSES))),
        (_WEIGHT_COLUMNS, _first(_weight_rows(moved), most)),
    ]


def _full_tables(report: "Report") -> list[Table]:
    rows = [
        [
            *_example(own, is_short=False),
            display.size(g.copied_bytes),
            "yes" if g.merged else "no",
            g.reason,
        ]
        for own in _folded(report.groups, _exact_kind)
        for g in own[:1]
    ]
    header = ["rule", "members", "copied", "merged", "reason"]
    return [(header, rows), (_WEIGHT_COLUMNS, _weight_rows(report.weights))]


_WEIGHT_COLUMNS = ["packed array", "holds", "action", "reason"]


def _weight_rows(weights: Iterable["PackedWeight"]) -> list[list[str]]:
    def kind(weight: "PackedWeight") -> Hashable:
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


def _place(group: "Group") -> tuple[Hashable, ...]:
    return group.rule, group.ranges, frozenset(member.source for member in group.members)


def _exact_kind(group: "Group") -> Hashable:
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


def _example(groups: Sequence["Group"], is_short: bool = True) -> list[str]:
    group = groups[0]
    members = _few([str(member) for member in group.members], 3 if is_short else 4)
    members = [re.sub(r"\S{20,}(\S{24})", r"...\1", line) if is_short else line for line in members]
    sources = list(dict.fromkeys(display.short_source(member.source) for member in group.members))
    ranges = [f"{name} axis {axis} in [{low}, {high})" for name, axis, (low, high) in group.ranges]
    lines = [*members, f"at {', '.join(sources[:3])}", *ranges]
    return [_repeated(group.rule, len(groups)), "\n".join(lines)]


def _gain(group: "Group") -> str:
    is_estimated = group.estimate and group.reason.startswith("Estimated")
    return f"{min(group.estimate or 0, 99):.2g}x" if is_estimated else group.reason


def _repeated(text: str, count: int) -> str:
    return f"{text}\n({count} like this)" if count > 1 else text


def _few(lines: Sequence[str], most: int) -> Sequence[str]:
    return (
        lines if len(lines) <= most else [*lines[: most - 1], f"and {len(lines) - most + 1} more"]
    )


def _picture(group: "Group") -> display.Markup:
    before = [member.shapes for member in group.members]
    return display.before_and_after(before, [group.merged_shapes] if group.merged else before)
