"""Time each workload under `python`, under the command, and in PyTorch, in turns.

    python -m benchmarks.processes [WORKLOAD ...] [--torch PYTHON] [--save FILE]

The allocator belongs to a process, so each variant has its own. Only one runs at a time.
"""

import argparse
import contextlib
import os
import random
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

ROUNDS, SLICE_SECONDS = 11, 0.1
WORKER = "-m", "benchmarks.processes", "--serve"
COMMANDS = {
    "python": [],
    "command": ["-m", "jaxfuse"],
    "allocator": ["-m", "jaxfuse", "--allocator"],
}


def step_of(workload: str, variant: str) -> Callable[[], Any] | None:
    if variant in COMMANDS:
        import jax

        from benchmarks.suites import WORKLOADS

        work = WORKLOADS[workload]()
        step = jax.jit(work.step)
        return lambda: jax.block_until_ready(step(*work.args))
    import torch

    from benchmarks.peers import pytorch_field

    make = getattr(pytorch_field, workload, None)
    return make and make(torch.compile if variant == "compiled" else lambda fn: fn)


def serve(workload: str, variant: str) -> None:
    """For each line of input, the seconds of a call and the peak in MiB."""
    if step := step_of(workload, variant):
        for _ in range(10):
            step()
        print(flush=True)
        for _ in sys.stdin:
            step()
            start, calls = time.perf_counter(), 0
            while not calls or time.perf_counter() < start + SLICE_SECONDS:
                step()
                calls += 1
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
            print((time.perf_counter() - start) / calls, peak, flush=True)


def measure(workload: str, torch: str | None) -> dict[str, Any]:
    commands = {name: [sys.executable, *words] for name, words in COMMANDS.items()}
    commands |= dict.fromkeys(["eager", "compiled"] if torch else [], (torch,))
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with contextlib.ExitStack() as stack:
        workers: dict[str, Any] = {}
        for name, words in commands.items():
            env = os.environ | {"USE_TORCH": str(int(name not in COMMANDS))}
            worker = subprocess.Popen([*words, *WORKER, name, workload], env=env, **pipes)
            workers[name] = stack.enter_context(worker)
        workers = {name: worker for name, worker in workers.items() if worker.stdout.readline()}
        times, peaks, shuffler = {name: [] for name in workers}, {}, random.Random(0)
        for name in (x for _ in range(ROUNDS) for x in shuffler.sample([*workers], len(workers))):
            print(file=workers[name].stdin)
            seconds, peaks[name] = map(float, workers[name].stdout.readline().split())
            times[name].append(seconds)
    return {
        name: {
            "ms": 1e3 * statistics.median(own),
            "speedup": statistics.median(a / b for a, b in zip(times["python"], own)),
            "peak_mib": peaks[name],
        }
        for name, own in times.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("workloads", nargs="*", default=["field"])
    parser.add_argument("--torch", metavar="PYTHON", help="one with PyTorch and Transformers")
    parser.add_argument("--save", type=Path, help="write the results to this file")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return serve(options.workloads[0], options.serve)
    from benchmarks import race, saved, suites

    rows = {}
    for name in suites.matching(options.workloads, parser.error):
        row = rows[name] = measure(name, options.torch)
        cells = (f"{variant} {cell['speedup']:.2f}x" for variant, cell in row.items())
        print(f"{name:28}{row['python']['ms']:8.1f} ms ", ", ".join(cells), flush=True)
        if options.save:
            saved.write(options.save, race.machine() | {"workloads": rows})


if __name__ == "__main__":
    main()
