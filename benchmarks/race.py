"""Time variants of each workload against plain `jax.jit`, interleaved in one process.

    python -m benchmarks.race [WORKLOAD ...] [--variants by_hand,always,auto] [--save FILE]

A WORKLOAD is a suite, a name, or a pattern such as 'lstm_*'. Results are checked before they are
timed. The last lines give each suite's geometric mean and its worst case.
"""

import argparse
import gc
import itertools
import os
import platform
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxfuse._base import ratios, timing

from benchmarks import saved, variants
from benchmarks.suites import SUITES, WORKLOADS, matching
from benchmarks.variants import Variant

# Of a result's largest entry, by the narrowest float that goes in or comes out.
TOLERANCE = {"bfloat16": 6e-2, "float16": 1e-2}
# A GPU rounds the operands of a float32 product to as many digits as float16 has.
ON_A_GPU = TOLERANCE | {"float32": TOLERANCE["float16"]}
MOST_ROUNDS, RUN_SECONDS = 12, 0.25


def check(name: str, variant: Variant, expected: list[Any], args: Any) -> None:
    tolerance = ON_A_GPU if jax.default_backend() == "gpu" else TOLERANCE
    share = max(tolerance.get(x.dtype.name, 1e-3) for x in jax.tree.leaves((expected, args)))
    wide = [leaf.astype(np.float64) for leaf in expected]
    sizes = [np.abs(leaf[np.isfinite(leaf)]).max(initial=0) for leaf in wide]
    got = jax.tree.leaves(variant.as_jax(variant.call()))
    for a, b, size in zip(got, wide, sizes, strict=True):
        allowed = share * size + 1e-6 * max(sizes)
        if not np.allclose(np.asarray(a, np.float64), b, rtol=0, atol=allowed, equal_nan=True):
            raise AssertionError(f"{name}: wrong result")


def speedup(row: dict[str, Any], name: str) -> float | None:
    """A program that is left as written is the same program, whatever the clock says."""
    return None if name not in row else 1.0 if row[name]["as_written"] else row[name]["speedup"]


def summary(
    rows: dict[str, Any], names: list[str]
) -> Iterator[tuple[str, str, int, float, str, float]]:
    """For each suite and variant: how many workloads, their geometric mean, and the worst."""
    for (suite, members), name in itertools.product(SUITES.items(), names):
        found = {w: ratio for w in members if w in rows and (ratio := speedup(rows[w], name))}
        if found:
            worst = min(found, key=found.__getitem__)
            mean = statistics.geometric_mean(found.values())
            yield suite, name, len(found), mean, worst, found[worst]


def measure(workload: str, names: list[str], runs: int, rounds: int) -> dict[str, Any]:
    """For each variant: its speed-up (the median of the runs' medians), compile time and memory."""
    work = WORKLOADS[workload]()
    built: list[tuple[str, Variant]] = []
    for name in ["jit", *names]:
        jax.clear_caches()
        start = time.perf_counter()
        for variant in variants.build(name, workload, work):
            jax.block_until_ready(variant.call())
            variant.first_call = time.perf_counter() - start
            built.append((name, variant))
            start = time.perf_counter()
    plain = built[0][1]
    expected = [np.asarray(leaf) for leaf in jax.tree.leaves(plain.call())]
    for name, variant in built:
        if name != "read":
            check(f"{workload}, {name}", variant, expected, work.args)

    calls = [variant.call for _, variant in built]
    # One stream of rounds, so that no two runs have the same orders.
    stream = timing.rounds(calls)
    # Short calls are the noisiest, and cost least to repeat.
    rounds = max(rounds, min(MOST_ROUNDS, int(RUN_SECONDS / sum(next(stream)))))
    times = [list(zip(*itertools.islice(stream, rounds))) for _ in range(runs)]
    row: dict[str, Any] = {}
    for index, (name, variant) in enumerate(built):
        cell = {
            "speedup": statistics.median(ratios.speedup(run[0], run[index])[1] for run in times),
            "ms": 1e3 * statistics.median(t for run in times for t in run[index]),
            "compile_s": variant.first_call,
            "temp_mib": None if variant.temp_bytes is None else variant.temp_bytes / 2**20,
            "as_written": index > 0 and variant.text is not None and variant.text == plain.text,
        }
        # A peer with several settings is shown at its best.
        row[name] = max(cell, row.get(name, cell), key=lambda cell: cell["speedup"])
    if "relax" in names:
        row["relax"] = variants.relax_dots(workload, work)
    return row


def show(workload: str, row: dict[str, Any], names: list[str]) -> None:
    def cell(name: str) -> str:
        found = row.get(name)
        if not found or name == "relax":
            return "{} / {} / {} dots".format(*found) if found else "-"
        speed = f"{found['ms']:.2f}ms" if name == "jit" else f"{found['speedup']:.2f}x"
        memory = "-" if found["temp_mib"] is None else f"{found['temp_mib']:.0f}M"
        return f"{'=' * found['as_written']}{speed} {found['compile_s']:4.1f}s {memory:>4}"

    print(f"{workload:30}" + "".join(f"{cell(name):>21}" for name in ["jit", *names]), flush=True)


def slow_to_compile(rows: dict[str, Any]) -> Iterator[str]:
    """The workloads whose first call under "auto" takes over twice `jax.jit`'s, plus a second."""
    for workload, row in rows.items():
        plain, ours = (row.get(name, {}).get("compile_s", 0) for name in ("jit", "auto"))
        if ours > 2 * plain + 1:
            yield f"{workload} ({ours:.1f} s against {plain:.1f} s)"


def kept(name: str, cell: Any) -> Any:
    """What the manual's tables show."""
    keys = ["ms"] if name == "jit" else ["speedup", "as_written"]
    keys += ["temp_mib"] * (name in ("jit", "auto"))
    keys += ["compile_s"] * (name in ("jit", "auto", "measure"))
    return {key: cell[key] for key in keys} if isinstance(cell, dict) else cell


def processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    fields = {k.strip(): v.strip() for k, _, v in (line.partition(":") for line in lines)}
    vectors = [name for name in ("avx512f", "avx2") if name in fields.get("flags", "").split()]
    return ", ".join(
        [fields.get("model name", platform.processor()), *vectors[:1], f"{os.cpu_count()} cores"]
    )


def machine() -> dict[str, str]:
    device = processor() if jax.default_backend() == "cpu" else jax.devices()[0].device_kind
    return {"jax": jax.__version__, "device": device}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("workloads", nargs="*", default=["*"])
    parser.add_argument("--variants", default="by_hand,always,auto,packed", help=variants.__doc__)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=3, help="in each run, at least")
    parser.add_argument("--save", type=Path, help="add the results to this file")
    options = parser.parse_args()
    names = variants.expand(options.variants.split(","))
    chosen = matching(options.workloads, parser.error)
    for name in names:
        if name not in variants.NAMES:
            parser.error(f"unknown variant {name!r}; choose from {', '.join(variants.NAMES)}")

    results = machine() | {"runs": options.runs, "rounds": options.rounds, "workloads": {}}
    if options.save and options.save.exists():
        earlier = saved.read(options.save)
        if earlier | {"workloads": {}} != results:
            parser.error(f"{options.save} is from another machine or method. Name a new file.")
        results = earlier
    print(f"JAX {results['jax']} on {results['device']}. Each cell: speed-up, first call,")
    print("temporary memory. '=' marks a program that is left exactly as written.")
    print(f"{'':30}" + "".join(f"{name:>21}" for name in ["jit", *names]))
    for workload in chosen:
        row = measure(workload, names, options.runs, options.rounds)
        show(workload, row, names)
        results["workloads"][workload] = {name: kept(name, cell) for name, cell in row.items()}
        gc.collect()
        if options.save:
            saved.write(options.save, results)
    timed = [name for name in names if name not in ("relax", "read")]
    for suite, name, count, mean, worst, least in summary(results["workloads"], timed):
        print(
            f"{suite:22}{name:8}{count:3} workloads, mean {mean:.2f}x, worst {least:.2f}x ({worst})"
        )
    if "auto" in names:
        print("Too slow to compile:", ", ".join(slow_to_compile(results["workloads"])) or "none")


if __name__ == "__main__":
    main()
