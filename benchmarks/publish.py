"""Make the manual's tables and chart from the saved results, or print the tables of one race.

python -m benchmarks.publish [FILE]
"""

import itertools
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
from benchmarks.race import speedup
from benchmarks.saved import Results
from benchmarks.suites import SUITES
from benchmarks.variants import NAMES

HERE = Path(__file__).parent
DOCS = HERE.parent / "docs"
TITLES = {name: name.replace("_", " ") for name in NAMES if name != "relax"}
TITLES |= {"enzyme": "Enzyme-JAX", "torch": "PyTorch", "packed": "prepack", "auto": "decorator"}
MEANS = {"geometric mean": statistics.geometric_mean, "median": statistics.median}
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
    rows, cells = results["workloads"], {}
    for (suite, members), name in itertools.product(SUITES.items(), TITLES):
        found = [x for w in members if w in rows and (x := speedup(rows[w], name))]
        if found and name != "by_hand":
            cells[suite, name] = " / ".join(f"{of(found):.2f}" for of in (*MEANS.values(), min))
    suites, names = (dict.fromkeys(keys) for keys in zip(*cells))
    lines = ([suite, *(cells.get((suite, name), "") for name in names)] for suite in suites)
    return caption(results) + table(["suite", *map(TITLES.__getitem__, names)], lines)


def processes_table(results: Results, *others: Results) -> str:
    """Later results add their own columns for jaxfuse."""
    rows, ours = results["workloads"], {"command": "command", "allocator": "--allocator"}
    titles = ours | {"eager": "PyTorch", "compiled": "torch.compile"}
    columns = {title: (rows, name) for name, title in titles.items()}
    for other in others:
        columns |= {f"{ours[x]}, JAX {other['jax']}": (other["workloads"], x) for x in ours}
    found = [
        {w: own[w][name]["speedup"] for w in own if name in own[w]}
        for own, name in columns.values()
    ]
    lines = [
        [f"`{w}`", f"{row['python']['ms']:.0f}", *(f"{x[w]:.2f}" if w in x else "" for x in found)]
        for w, row in rows.items()
    ]
    for title, mean in MEANS.items():
        means = (f"**{mean(x.values()):.2f}**" if len(x) == len(rows) else "" for x in found)
        lines.append([f"**{title}**", "", *means])
    return caption(results) + table(["workload", "python, ms", *columns], lines)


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


def lines_table(name: str) -> str:
    """Of a file with one summary on each line."""
    found = list(map(json.loads, (HERE / "results" / name).read_text().splitlines()))
    keys = [key for key in found[0] if key not in ("jax", "device")]
    lines = ([str(own.get(key)) for key in ("jax", *keys)] for own in found)
    devices = " and ".join(dict.fromkeys(own["device"] for own in found))
    return f"On {devices}.\n\n" + table(["JAX", *keys], lines)


def chart(results: Results) -> None:
    rows = results["workloads"]
    order = sorted(rows, key=lambda name: rows[name]["allocator"]["speedup"])
    figure, axes = plt.subplots(figsize=(8, 5.4), layout="constrained")
    kinds = [
        ("allocator", "with --allocator", "#2f6fae", 0.2),
        ("command", "by default", "#9cc3e6", -0.2),
    ]
    for kind, label, colour, shift in kinds:
        gains, places = [rows[name][kind]["speedup"] for name in order], range(len(order))
        bars = axes.barh(
            [y + shift for y in places], [x - 1 for x in gains], 0.4, 1, color=colour, label=label
        )
        axes.bar_label(bars, [f"{x:.2f}x" for x in gains], padding=3, fontsize=8)
    axes.set_yticks(range(len(order)), order)
    axes.axvline(1, color="grey", linewidth=1)
    axes.set_xscale("log", base=2)
    every = [rows[name][kind]["speedup"] for name in rows for kind, *_ in kinds]
    axes.set_xlim(min(1, *every) / 1.25, 1.3 * max(every))
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_xlabel(
        f"Speed-up of python -m jaxfuse over python (JAX {results['jax']}, two CPU cores)"
    )
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(DOCS / "speedups.png", dpi=110)


TABLES = {
    "means": means_table,
    "race": race_table,
    "processes": processes_table,
    "bounds": bounds_table,
    "launches": launches_table,
}


def read(name: str) -> Results:
    return saved.read(HERE / "results" / name)


def filled(marker: re.Match[str]) -> str:
    """A page asks for a table by `<!-- KIND FILE -->`, and the table runs to `<!-- end -->`."""
    kind, *names = marker[1].split()
    text = lines_table(*names) if kind == "lines" else TABLES[kind](*map(read, names))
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
    chart(read("processes_newest.jsonl"))


if __name__ == "__main__":
    main()
