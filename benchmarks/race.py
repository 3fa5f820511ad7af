"""Time variants of each workload against plain `jax.jit`, interleaved in one process.

    python -m benchmarks.race [WORKLOAD ...] [--variants by_hand,always,auto] [--save FILE]

A WORKLOAD is a name or a pattern, such as 'lstm_*'. Results are checked before they are timed.
"""

import argparse
import fnmatch
import gc
import itertools
import json
import os
import platform
import statistics
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxfuse._base import timing

from benchmarks import more_workloads, variants, workloads
from benchmarks.variants import Variant

WORKLOADS = workloads.WORKLOADS | more_workloads.WORKLOADS


def check(name: str, variant: Variant, expected: list[Any]) -> None:
    largest = max(float(np.abs(leaf).max()) for leaf in expected)
    got = jax.tree.leaves(variant.as_jax(variant.call()))
    for a, b in zip(got, expected, strict=True):
        if not np.abs(np.asarray(a) - b).max() <= 1e-3 * np.abs(b).max() + 1e-6 * largest:
            raise AssertionError(f"{name}: wrong result")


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
            check(f"{workload}, {name}", variant, expected)

    calls = [variant.call for _, variant in built]
    # One stream of rounds, so that no two runs have the same orders.
    stream = timing.rounds(calls)
    times = [list(zip(*itertools.islice(stream, rounds))) for _ in range(runs)]
    row: dict[str, Any] = {}
    for index, (name, variant) in enumerate(built):
        cell = {
            "speedup": statistics.median(timing.speedup(run[0], run[index])[1] for run in times),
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

    print(f"{workload:21}" + "".join(f"{cell(name):>21}" for name in ["jit", *names]), flush=True)


def processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    fields = {k.strip(): v.strip() for k, _, v in (line.partition(":") for line in lines)}
    vectors = [name for name in ("avx512f", "avx2") if name in fields.get("flags", "").split()]
    return ", ".join(
        [fields.get("model name", platform.processor()), *vectors[:1], f"{os.cpu_count()} cores"]
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("workloads", nargs="*", default=["*"])
    parser.add_argument("--variants", default="by_hand,always,auto,packed", help=variants.__doc__)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=3, help="in each run")
    parser.add_argument("--save", type=Path, help="write the results as JSON")
    options = parser.parse_args()
    names = variants.expand(options.variants.split(","))
    for pattern in options.workloads:
        if not fnmatch.filter(WORKLOADS, pattern):
            parser.error(f"no workload matches {pattern!r}; choose from {', '.join(WORKLOADS)}")
    for name in names:
        if name not in variants.NAMES:
            parser.error(f"unknown variant {name!r}; choose from {', '.join(variants.NAMES)}")

    device = processor() if jax.default_backend() == "cpu" else jax.devices()[0].device_kind
    results = {
        "jax": jax.__version__,
        "device": device,
        "runs": options.runs,
        "rounds": options.rounds,
        "workloads": {},
    }
    print(f"JAX {jax.__version__} on {device}. Each cell: speed-up, time to first result,")
    print("temporary memory. '=' marks a program that is left exactly as written.")
    print(f"{'':21}" + "".join(f"{name:>21}" for name in ["jit", *names]))
    for workload in WORKLOADS:
        if any(fnmatch.fnmatch(workload, pattern) for pattern in options.workloads):
            results["workloads"][workload] = row = measure(
                workload, names, options.runs, options.rounds
            )
            show(workload, row, names)
            gc.collect()
            if options.save:
                options.save.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
