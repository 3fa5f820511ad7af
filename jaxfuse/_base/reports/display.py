"""Tables and pictures, for a terminal and for a notebook."""

import html
import itertools
import os
import textwrap
from collections.abc import Sequence
from typing import Any

Shapes = Sequence[Sequence[Any]]
_WIDEST_CELL = 48
_MOST_ROWS_DRAWN = 4


class Markup(str):
    """HTML of our own making. Every other string is escaped."""


def shape(sizes: Sequence[Any]) -> str:
    return f"[{','.join(map(str, sizes))}]"


def size(count: float) -> str:
    power = min(int(max(count, 1)).bit_length() - 1, 40) // 10
    return f"{count / 1024**power:.4g} {['B', 'KiB', 'MiB', 'GiB', 'TiB'][power]}"


def duration(seconds: float) -> str:
    if seconds >= 100:
        return f"{seconds:.0f} s"
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{1e3 * seconds:.3g} ms"


def short_source(source: str) -> str:
    return os.path.basename(source)


def text_bar(share: float) -> str:
    return "#" * round(24 * share)


def html_bar(share: float) -> Markup:
    bar = f'<rect width="{240 * share:.1f}" height="14" fill="#5b9bd5"/>'
    return Markup(f'<svg xmlns="http://www.w3.org/2000/svg" width="240" height="14">{bar}</svg>')


def paragraph(text: str) -> str:
    return textwrap.fill(printable(text), 100, break_on_hyphens=False)


def text_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    cells = [[_lines(cell) for cell in row] for row in [header, *rows]]
    widths = [max(len(line) for cell in column for line in cell) for column in zip(*cells)]
    cells.insert(1, [["-" * width] for width in widths])
    lines = (line for row in cells for line in itertools.zip_longest(*row, fillvalue=""))
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def printable(text: str) -> str:
    """A name from users' code must not steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def _lines(cell: str) -> list[str]:
    lines = printable(cell).split("\n")
    return [part for line in lines for part in textwrap.wrap(line, _WIDEST_CELL) or [""]]


def html_paragraphs(lines: Sequence[str]) -> str:
    return "".join(f"<p>{_escaped(line)}</p>" for line in lines)


def html_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        style = "text-align:left;vertical-align:top"
        return (
            "<tr>"
            + "".join(f'<{tag} style="{style}">{_escaped(c)}</{tag}>' for c in cells)
            + "</tr>"
        )

    body = row("th", header) + "".join(row("td", cells) for cells in rows)
    # The classes keep MathJax away from dollar signs in names.
    return f'<table class="tex2jax_ignore mathjax_ignore">{body}</table>'


def _escaped(text: str) -> str:
    return text if isinstance(text, Markup) else html.escape(text).replace("\n", "<br>")


def before_and_after(before: Sequence[Shapes], after: Sequence[Shapes]) -> Markup:
    """Each operation as a row of boxes, one for each operand."""
    height = 22 * min(max(len(before), len(after)), _MOST_ROWS_DRAWN + 1)
    arrow = f'<text x="186" y="{height / 2 + 4}" fill="currentColor" font-size="16">&#8594;</text>'
    drawn = _operations(before, 0, height) + arrow + _operations(after, 196, height)
    frame = f'width="376" height="{height}" font-size="10" text-anchor="middle"'
    return Markup(f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>{drawn}</svg>')


def _operations(operations: Sequence[Shapes], left: int, height: int) -> str:
    shown, rest = operations[:_MOST_ROWS_DRAWN], len(operations) - _MOST_ROWS_DRAWN
    top = (height - 22 * (len(shown) + (rest > 0))) / 2
    parts = []
    for row, operands in enumerate(shown):
        for column, (sizes, colour) in enumerate(zip(operands, ["#cfe3f7", "#fbdcb4"])):
            x, y = left + 88 * column, top + 22 * row
            parts.append(
                f'<rect x="{x}" y="{y + 1}" width="86" height="19" rx="3" fill="{colour}"/>'
            )
            parts.append(f'<text x="{x + 43}" y="{y + 14}">{html.escape(shape(sizes))}</text>')
    if rest > 0:
        where = f'x="{left + 87}" y="{top + 22 * len(shown) + 14}"'
        parts.append(f'<text {where} fill="currentColor">and {rest} more</text>')
    return "".join(parts)
