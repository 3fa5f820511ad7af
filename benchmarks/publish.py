"""Make the manual's tables and chart from the saved results, or print the tables of one race.

python -m benchmarks.publish [FILE]
"""

import json
import re
import statistics
import sys
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

from benchmarks import saved
from benchmarks.race import speedup, summary
from benchmarks.saved import Results
from benchmarks.suites import SUITES
from benchmarks.variants import NAMES

HERE = Path(__file__).parent
DOCS = HERE.parent / "docs"
TITLES = {name: name.replace("_", " ") for name in NAMES if name != "relax"}
TITLES |= {"enzyme": "Enzyme-JAX", "torch": "PyTorch", "packed": "prepack", "auto": "decorator"}
Row = dict[str, Any]
Columns = dict[str, Callable[[Row], str]]


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = [header, [":--", *["--:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def caption(results: Results) -> str:
    return f"JAX {results['jax']} on {results['device']}.\n\n"


def by_workload(results: Results, columns: Columns) -> str:
    rows = results["workloads"]
    names = (name for suite in SUITES.values() for name in suite if name in rows)
    lines = ([f"`{name}`", *(cell(rows[name]) for cell in columns.values())] for name in names)
    return table(["workload", *columns], lines)


def each(key: str, form: str, row: Row) -> str:
    return " / ".join(f"{cell[key]:{form}}" for cell in row.values() if key in cell)


def means_table(results: Results) -> str:
    found = summary(results["workloads"], [name for name in TITLES if name != "by_hand"])
    cells = {(suite, name): f"{mean:.2f} / {least:.2f}" for suite, name, _, mean, _, least in found}
    suites, names = (dict.fromkeys(keys) for keys in zip(*cells))
    lines = ([suite, *(cells.get((suite, name), "") for name in names)] for suite in suites)
    return caption(results) + table(["mean / worst", *map(TITLES.__getitem__, names)], lines)


def race_table(results: Results) -> str:
    found = {name for row in results["workloads"].values() for name in row}

    def ratio(name: str, row: Row) -> str:
        value = speedup(row, name)
        return "" if value is None else "=" if row[name]["as_written"] else f"{value:.2f}"

    columns: Columns = {"jax.jit, ms": lambda row: f"{row['jit']['ms']:.1f}"}
    columns |= {title: partial(ratio, name) for name, title in TITLES.items() if name in found}
    columns["MiB"] = partial(each, "temp_mib", ".0f")
    columns["first call, s"] = partial(each, "compile_s", ".1f")
    return caption(results) + by_workload(results, columns)


def bounds_table(results: Results) -> str:
    def shares(row: Row) -> str:
        return ", ".join(f"`{name}` {share:.0%}" for name, share in row["shares"].items())

    columns: Columns = {"ceiling": lambda row: f"{row['ceiling']:.1f}", "time as written": shares}
    return caption(results) + by_workload(results, columns)


def launches_table(results: Results) -> str:
    rows, means = results["workloads"], []
    for suite, members in SUITES.items():
        own = [rows[name] for name in members if name in rows]
        if ratios := [row["jit"]["launches"] / row["auto"]["launches"] for row in own]:
            mean = statistics.geometric_mean(ratios)
            means.append([suite, str(len(own)), f"{mean:.2f}x", f"{min(ratios):.2f}x"])
    changed = {name: row for name, row in rows.items() if row["jit"] != row["auto"]}
    titles = {"launches": "launches", "moved_mib": "MiB moved", "temp_mib": "temporary MiB"}
    titles |= {"xla_us": "XLA's estimate, µs", "estimate_us": "our estimate, µs"}
    columns: Columns = {title: partial(each, key, ".0f") for key, title in titles.items()}
    header = ["suite", "workloads", "fewer launches, geometric mean", "worst"]
    tables = table(header, means), by_workload({"workloads": changed}, columns)
    return caption(results) + "\n\n".join(tables)


def audits_table() -> str:
    audits = list(map(json.loads, (HERE / "results" / "audits.jsonl").read_text().splitlines()))
    lines = (
        [", ".join(x) or "none" if isinstance(x, list) else str(x) for x in audit.values()]
        for audit in audits
    )
    return table(["JAX", *list(audits[0])[1:]], lines)


def chart(results: Results) -> None:
    rows = results["workloads"]
    ours = {name: speedup(rows[name], "auto") or 1.0 for name in SUITES["libraries"]}
    order = sorted(ours, key=ours.__getitem__)
    figure, axes = plt.subplots(figsize=(8, 4.8), layout="constrained")
    bars = axes.barh(order, [ours[name] - 1 for name in order], left=1, color="#9cc3e6")
    axes.bar_label(bars, [f"{ours[name]:.2f}x" for name in order], padding=3)
    axes.axvline(1, color="grey", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.set_xlim(0.75, 1.4 * max(ours.values()))
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_xlabel(f"Speed-up over jax.jit, with the decorator alone (JAX {results['jax']})")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "speedups.png", dpi=110)


TABLES = {
    "means": means_table,
    "race": race_table,
    "bounds": bounds_table,
    "launches": launches_table,
}


def read(name: str) -> Results:
    return saved.read(HERE / "results" / name)


def filled(marker: re.Match[str]) -> str:
    """A page asks for a table by `<!-- KIND FILE -->`, and the table runs to `<!-- end -->`."""
    kind, *names = marker[1].split()
    text = TABLES[kind](read(*names)) if names else audits_table()
    return f"<!-- {marker[1]} -->\n{text}\n<!-- end -->"


def main() -> None:
    if sys.argv[1:]:
        results = saved.read(Path(sys.argv[1]))
        print(means_table(results), race_table(results), sep="\n\n")
        return
    for page in DOCS.glob("*.md"):
        page.write_text(
            re.sub(r"<!-- (.*?) -->.*?<!-- end -->", filled, page.read_text(), flags=re.S)
        )
    chart(read("newest.jsonl"))


if __name__ == "__main__":
    main()
