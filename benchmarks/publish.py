"""Make the manual's tables and chart from the saved results.

python -m benchmarks.publish
"""

import json
import re
import statistics
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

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
}
Row = dict[str, Any]


def speedup(row: Row, name: str) -> float | None:
    """A program that is left as written is the same program, whatever the clock says."""
    return None if name not in row else 1.0 if row[name]["as_written"] else row[name]["speedup"]


def default(workload: str, row: Row) -> float:
    """What a user gets: "auto", and `prepack` for decoding."""
    return speedup(row, "packed" if "decode" in workload else "auto") or 1.0


def table(results: dict[str, Any]) -> str:
    rows: dict[str, Row] = results["workloads"]
    found = dict.fromkeys(
        name for row in rows.values() for name in row if name not in ("jit", "relax")
    )
    names = sorted(found, key=lambda name: list(TITLES).index(name) if name in TITLES else 99)
    with_tvm = any("relax" in row for row in rows.values())

    def cell(row: Row, name: str) -> str:
        value = speedup(row, name)
        return "" if value is None else "=" if row[name]["as_written"] else f"{value:.2f}"

    lines = [
        [
            "workload",
            "jax.jit, ms",
            *(TITLES.get(n, n.replace("_", " ")) for n in names),
            "MiB",
            "first call, s",
            *["TVM dots"] * with_tvm,
        ]
    ]
    lines.append([":--", *["--:"] * (len(lines[0]) - 1)])
    for workload, row in rows.items():
        costs = [
            f"{row['jit'][key]:{form}} / {row['auto'][key]:{form}}"
            for key, form in [("temp_mib", ".0f"), ("compile_s", ".1f")]
        ]
        tvm = ["{} to {}".format(*row["relax"]) if row.get("relax") else ""] * with_tvm
        lines.append(
            [
                f"`{workload}`",
                f"{row['jit']['ms']:.1f}",
                *(cell(row, n) for n in names),
                *costs,
                *tvm,
            ]
        )
    text = f"JAX {results['jax']} on {results['device']}.\n\n"
    text += "\n".join(f"| {' | '.join(line)} |" for line in lines)
    return text + means(rows)


def means(rows: dict[str, Row]) -> str:
    if not set(CORE) <= set(rows):
        return ""

    def mean(value: Any) -> str:
        return f"{statistics.geometric_mean(value(name, rows[name]) for name in CORE):.2f}x"

    parts = [f"**jaxfuse {mean(default)}**"]
    by_hand = mean(lambda _, row: max(1, speedup(row, "by_hand") or 1))
    parts.append(f"the better of `jax.jit` and hand fusion {by_hand}")
    if all("enzyme" in rows[name] for name in CORE):
        parts.append(f"Enzyme-JAX {mean(lambda _, row: speedup(row, 'enzyme'))}")
    return f"\n\nGeometric means over the first {len(CORE)} workloads: {'; '.join(parts)}."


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
    page = DOCS / "performance.md"
    text = page.read_text()
    for path in sorted(RESULTS.glob("*.json")):
        results = json.loads(path.read_text())
        start, end = f"<!-- {path.name} -->", "<!-- end -->"
        block = f"{start}\n{table(results)}\n{end}"
        text = re.sub(f"{re.escape(start)}.*?{end}", lambda _, block=block: block, text, flags=re.S)
        if path.stem == "policies":
            chart(results)
    page.write_text(text)


if __name__ == "__main__":
    main()
