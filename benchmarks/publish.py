"""Make the manual's tables and chart from the saved results, or print the tables of one file.

python -m benchmarks.publish [FILE]
"""

import itertools
import json
import re
import statistics
import sys
from collections.abc import Callable, Iterable, Sequence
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
TITLES |= {"numpy": "NumPy"}
MEANS = {"geometric mean": statistics.geometric_mean, "median": statistics.median}
KINDS = {
    "field": "Popular models",
    "tutorials": "Programs from libraries' tutorials, most of them scientific",
    "scientific_tutorials": "More scientific tutorials, not used to develop the rules",
    "science": "Small examples of the rules for scientific programs",
    "operations": "Single operations that XLA:CPU runs slowly, such as sorting",
    "operations_in_libraries": "Library code that spends its time sorting",
    "unseen": "More popular models, not used to develop the rules",
    "libraries": "Library models, picked because they had room to gain",
    "held_out": "More models with room to gain, not used to develop the rules",
    "core": "Models with parallel matrix multiplications, such as heads and LSTMs",
    "narrow": "Decoding with bfloat16, float16 or int8 weights",
    "forms": "Products and convolutions that have a cheaper form",
    "sinks": "Operations that XLA:CPU runs slowly, such as grouped convolutions",
    "algebra": "Formulas that do needless work, such as `one_hot(ids) @ table`",
    "in_libraries": "Library code that contains such formulas",
    "loops": "Loops with work that can move out of them",
    "traps": "Programs on which a plausible rewrite would lose",
    "losses": "Ordinary programs just outside the range where a rule gains",
    "slow_to_compile": "Programs that would be slow to compile if fully rewritten",
    "more": "Pretrained models, and more recurrent networks",
}
MODELS = {
    "gpt2_train": "GPT-2, training",
    "bert_train": "BERT, training",
    "haiku_resnet18_train": "ResNet-18 in Haiku, training",
    "resnet50": "ResNet-50, inference",
    "diffusers_unet_train": "Diffusion U-Net, training",
    "wav2vec2": "Wav2Vec2, inference",
    "mistral_generate": "Mistral, generating text",
    "rejax_ppo_train": "PPO in Rejax, training",
    "numpyro_nuts": "NUTS in NumPyro",
    "tinygp_train": "Gaussian process in tinygp, training",
    "diffrax_reaction_diffusion": "Reaction-diffusion PDE in Diffrax",
    "optax_dpsgd_train": "DP-SGD in Optax, training",
}
Row = dict[str, Any]
Columns = dict[str, Callable[[Row], str]]


def table(header: list[str], rows: Iterable[list[str]], labels: int = 1) -> str:
    """The first `labels` columns hold words, and the others figures."""
    lines = [header, [":--"] * labels + ["--:"] * (len(header) - labels), *rows]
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


def speedups(results: Results, suite: str, variant: str) -> list[float]:
    rows = results["workloads"]
    return [x for w in SUITES[suite] if w in rows and (x := speedup(rows[w], variant))]


def means_table(results: Results, only: Sequence[str] = ()) -> str:
    """A column for each variant, or for `only` some."""
    cells = {}
    for suite, name in itertools.product(SUITES, only or TITLES):
        if name != "by_hand" and (found := speedups(results, suite, name)):
            cells[suite, name] = " / ".join(f"{of(found):.2f}" for of in (*MEANS.values(), min))
    suites, names = (dict.fromkeys(keys) for keys in zip(*cells))
    lines = ([f"`{suite}`", *(cells.get((suite, name), "") for name in names)] for suite in suites)
    return caption(results) + table(["suite", *map(TITLES.__getitem__, names)], lines)


def kinds_table(results: Results, only: Sequence[str] = ()) -> str:
    """The decorator on each suite, or on `only` some."""
    lines = []
    for suite in only or SUITES:
        if found := speedups(results, suite, "auto"):
            figures = (f"{of(found):.2f}" for of in (*MEANS.values(), min))
            lines.append([KINDS[suite], f"`{suite}`", str(len(found)), *figures])
    header = ["kind of program", "suite", "workloads", *MEANS, "worst"]
    return caption(results) + table(header, lines, labels=2)


def processes_table(results: Results) -> str:
    rows = results["workloads"]
    titles = {"command": "jaxfuse", "allocator": "with `--allocator`"}
    titles |= {"eager": "PyTorch", "compiled": "`torch.compile`"}
    columns = {
        title: found
        for name, title in titles.items()
        if (found := {w: row[name]["speedup"] for w, row in rows.items() if name in row})
    }
    lines = []
    for w, row in rows.items():
        ratios = (f"{x[w]:.2f}" if w in x else "" for x in columns.values())
        lines.append([MODELS.get(w, ""), f"`{w}`", f"{row['python']['ms']:.0f}", *ratios])
    for title, mean in MEANS.items():
        means = (
            f"**{mean(x.values()):.2f}**" if len(x) == len(rows) else "" for x in columns.values()
        )
        lines.append([f"**{title}**", "", "", *means])
    header = ["model", "workload", "plain JAX, ms", *columns]
    return caption(results) + table(header, lines, labels=2)


def runs_table(results: Results) -> str:
    rows = results["workloads"]
    titles = {"first": "first run", "second": "second run", "jax_cache": "JAX's own cache"}
    titles["second_over_jax_cache"] = "second run over JAX's cache"
    lines = [
        [f"`{name}`", f"{row['seconds']:.1f}", *(f"{row[key]['middle']:.2f}" for key in titles)]
        for name, row in rows.items()
    ]
    for title, mean in MEANS.items():
        means = (mean([row[key]["middle"] for row in rows.values()]) for key in titles)
        lines.append([f"**{title}**", "", *(f"**{x:.2f}**" for x in means)])
    return caption(results) + table(["script", "plain python, s", *titles.values()], lines)


def race_table(results: Results, only: Sequence[str] = ()) -> str:
    """A line for each workload, or for those of `only` some suites."""
    wanted = {name for suite in only or SUITES for name in SUITES[suite]}
    rows = {name: row for name, row in results["workloads"].items() if name in wanted}
    results = results | {"workloads": rows}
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
            means.append([f"`{suite}`", str(len(own)), f"{mean:.2f}x", f"{min(ratios):.2f}x"])
    changed = {name: row for name, row in rows.items() if row["jit"] != row["auto"]}
    titles = {"launches": "launches", "moved_mib": "MiB moved", "temp_mib": "temporary MiB"}
    titles |= {"xla_us": "XLA's estimate, µs", "estimate_us": "simple estimate, µs"}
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
    titles = (key.replace("neighbours", "variations") for key in keys)
    return f"On {devices}.\n\n" + table(["JAX", *titles], lines)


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


TABLES: dict[str, Callable[..., str]] = {
    "means": means_table,
    "kinds": kinds_table,
    "race": race_table,
    "processes": processes_table,
    "runs": runs_table,
    "bounds": bounds_table,
    "launches": launches_table,
}


def read(name: str) -> Results:
    return saved.read(HERE / "results" / name)


def filled(marker: re.Match[str]) -> str:
    """A page asks for a table by `<!-- KIND FILE -->`, and the table runs to `<!-- end -->`.

    Any further words choose the variants of a table of "means", or the suites of another.
    """
    kind, *words = marker[1].split()
    names = [word for word in words if word.endswith(".jsonl")]
    choice = {"only": only} if (only := [word for word in words if word not in names]) else {}
    text = lines_table(*names) if kind == "lines" else TABLES[kind](*map(read, names), **choice)
    return f"<!-- {marker[1]} -->\n{text}\n<!-- end -->"


def main() -> None:
    if sys.argv[1:]:
        results = saved.read(Path(sys.argv[1]))
        print(means_table(results), race_table(results), sep="\n\n")
        return
    for page in DOCS.glob("*.md"):
        old = page.read_text()
        if (new := re.sub(r"<!-- (.*?) -->.*?<!-- end -->", filled, old, flags=re.S)) != old:
            page.write_text(new)
    chart(read("processes_newest.jsonl"))


if __name__ == "__main__":
    main()
