"""Make the manual's tables and chart from the saved results.

python -m benchmarks.publish
"""

import json
import math
import re
import statistics
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

from benchmarks.race import speedup, summary
from benchmarks.variants import ABLATIONS, MERGER_MIB
from benchmarks.workloads import WORKLOADS as CORE

RESULTS = Path(__file__).parent / "results"
DOCS = Path(__file__).parents[1] / "docs"
TITLES = {
    "by_hand": "by hand",
    "enzyme": "Enzyme-JAX",
    "torch": "PyTorch",
    "always": '"always"',
    "auto": '"auto"',
    "measure": '"measure"',
    "packed": "prepack",
    "read": "read once",
} | {name: name.replace("_", " ") for name in (*ABLATIONS, *MERGER_MIB)}
Row = dict[str, Any]
Columns = dict[str, Callable[[Row], str]]


def default(workload: str, row: Row) -> float:
    """What a user gets: "auto", and `prepack` for decoding."""
    return speedup(row, "packed" if "decode" in workload else "auto") or 1.0


def markdown(results: dict[str, Any], columns: Columns) -> str:
    """One line for each workload, under a caption that names the machine."""
    lines = [["workload", *columns], [":--", *["--:"] * len(columns)]]
    for workload, row in results["workloads"].items():
        lines.append([f"`{workload}`", *(cell(row) for cell in columns.values())])
    caption = f"JAX {results['jax']} on {results['device']}.\n\n"
    return caption + "\n".join(f"| {' | '.join(line)} |" for line in lines)


def race_table(results: dict[str, Any]) -> str:
    rows: dict[str, Row] = results["workloads"]
    found = {name for row in rows.values() for name in row}

    def ratio(name: str, row: Row) -> str:
        value = speedup(row, name)
        return "" if value is None else "=" if row[name]["as_written"] else f"{value:.2f}"

    def both(key: str, form: str, row: Row) -> str:
        return f"{row['jit'][key]:{form}} / {row['auto'][key]:{form}}"

    def dots_left(row: Row) -> str:
        return "{} / {} / {}".format(*row["relax"]) if row.get("relax") else ""

    columns: Columns = {"jax.jit, ms": lambda row: f"{row['jit']['ms']:.1f}"}
    columns |= {title: partial(ratio, name) for name, title in TITLES.items() if name in found}
    columns |= {"dots": dots_left} if "relax" in found else {}
    columns["MiB"] = partial(both, "temp_mib", ".0f")
    columns["first call, s"] = partial(both, "compile_s", ".1f")
    return markdown(results, columns) + means(rows)


def means(rows: dict[str, Row]) -> str:
    if not set(CORE) <= set(rows):
        return ""

    def mean(value: Callable[[str, Row], Any], among: Iterable[str]) -> str:
        return f"{statistics.geometric_mean(value(name, rows[name]) for name in among):.2f}x"

    by_hand = mean(lambda _, row: max(1, speedup(row, "by_hand") or 1), CORE)
    lines = [(CORE, f"the better of `jax.jit` and hand fusion {by_hand}")]
    for peer in "enzyme", "torch":
        if among := [name for name in CORE if peer in rows[name]]:
            theirs = mean(lambda _, row, peer=peer: speedup(row, peer), among)
            lines.append((among, f"{TITLES[peer]} {theirs}"))
    return "\n\nGeometric means over the core workloads:\n" + "".join(
        f"\n- {len(among)} of them: **jaxfuse {mean(default, among)}**, {other}"
        for among, other in lines
    )


def suites_table(results: dict[str, Any]) -> str:
    lines = [
        "| suite | variant | workloads | geometric mean | worst |",
        "| :-- | :-- | --: | --: | :-- |",
    ]
    for suite, name, count, mean, worst, least in summary(results["workloads"], ["auto", "packed"]):
        lines.append(
            f"| {suite} | {TITLES[name]} | {count} | {mean:.2f} | {least:.2f}, `{worst}` |"
        )
    return "\n".join(lines) + "\n\n" + race_table(results)


def bounds_table(results: dict[str, Any]) -> str:
    def ceiling(row: Row) -> float:
        return min(row["multiplying"], row.get("reading", math.inf))

    columns: Columns = {
        "multiplications, millions": lambda row: f"{row['multiplications'] / 1e6:,.0f}",
        "jaxfuse": lambda row: f"{row['speedup']:.2f}",
        "ceiling": lambda row: f"{ceiling(row):.2f}",
        "set by": lambda row: "multiplying" if ceiling(row) == row["multiplying"] else "reading",
        "time in dots": lambda row: f"{row['share_of_dots']:.0%}",
    }
    rows = results["workloads"].values()
    ours = statistics.geometric_mean(row["speedup"] for row in rows)
    best = statistics.geometric_mean(map(ceiling, rows))
    summary = f"Geometric means: jaxfuse {ours:.2f}x, the ceiling {best:.2f}x."
    return f"{markdown(results, columns)}\n\n{summary}"


def chart(results: dict[str, Any]) -> None:
    rows = results["workloads"]
    order = sorted(CORE, key=lambda name: default(name, rows[name]))
    figure, axes = plt.subplots(figsize=(8, 5.2), layout="constrained")
    ours = [default(name, rows[name]) for name in order]
    axes.barh(order, [value - 1 for value in ours], left=1, color="#9cc3e6", label="jaxfuse")
    for name, marker, colour in (
        ("by_hand", "|", "black"),
        ("enzyme", "x", "#c55a11"),
        ("torch", "o", "#548235"),
    ):
        points = [
            (value, y)
            for y, workload in enumerate(order)
            if (value := speedup(rows[workload], name))
        ]
        if points:
            axes.scatter(*zip(*points), marker=marker, color=colour, label=TITLES[name], zorder=3)
    axes.axvline(1, color="grey", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_xlabel(f"Speed-up over jax.jit (JAX {results['jax']}, {results['device']})")
    axes.legend(loc="lower right")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "speedups.png", dpi=110)


def main() -> None:
    for path in sorted(RESULTS.glob("*.json")):
        results = json.loads(path.read_text())
        start, end = f"<!-- {path.name} -->", "<!-- end -->"
        name, table = (
            ("bounds", bounds_table) if path.stem == "bounds" else ("performance", race_table)
        )
        page = DOCS / f"{name}.md"
        text = page.read_text()
        block = f"{start}\n{table(results)}\n{end}"
        text = re.sub(f"{re.escape(start)}.*?{end}", lambda _, block=block: block, text, flags=re.S)
        page.write_text(text)
        if path.stem == "peers":
            chart(results)


if __name__ == "__main__":
    main()
