"""Time scripts from start to end, as their users wait for them.

    python -m benchmarks.whole_runs [SCRIPT ...] [--rounds N] [--save FILE]

With no script, those in `scripts/`. It gives three speed-ups over plain `python`: of the command
with an empty cache, of its second run, and of plain `python` with JAX's own cache, warm and with
no thresholds. Each has its 95% confidence interval, as has the second run over JAX's cache.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from jaxfuse._base import ratios

from benchmarks import saved
from benchmarks.race import machine

PAIRS = {
    "first": ("python", "first"),
    "second": ("python", "second"),
    "jax_cache": ("python", "jax_cache"),
    "second_over_jax_cache": ("jax_cache", "second"),
}


def seconds(*words: str | Path, **variables: str) -> float:
    env = os.environ | {"KERAS_BACKEND": "jax"} | variables
    # Without stored bytecode, every run would compile its libraries from source.
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    start = time.perf_counter()
    subprocess.run([sys.executable, *words], env=env, check=True, capture_output=True)
    return time.perf_counter() - start


def one_round(script: Path) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        ours = {"JAXFUSE_CACHE_DIR": f"{folder}/ours"}
        theirs = {"JAX_COMPILATION_CACHE_DIR": f"{folder}/jax"}
        theirs["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        seconds(script, **theirs)
        return {
            "first": seconds("-m", "jaxfuse", script, **ours),
            "python": seconds(script),
            "second": seconds("-m", "jaxfuse", script, **ours),
            "jax_cache": seconds(script, **theirs),
        }


def measured(script: Path, rounds: int) -> dict[str, Any]:
    found = [one_round(script) for _ in range(rounds)]
    times = {name: [each[name] for each in found] for name in found[0]}
    row = {name: ratios.standing(times[a], times[b])._asdict() for name, (a, b) in PAIRS.items()}
    cells = ("{} {middle:.2f}x ({low:.2f} to {high:.2f})".format(k, **x) for k, x in row.items())
    plain = statistics.median(times["python"])
    print(f"{script.stem:24} python {plain:5.1f} s", *cells, sep="  ", flush=True)
    return {"seconds": plain, "rounds": rounds, **row}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scripts", nargs="*", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--save", type=Path)
    given = parser.parse_args()
    if given.rounds < ratios.LEAST_ROUNDS:
        parser.error(f"argument --rounds: an interval needs at least {ratios.LEAST_ROUNDS}.")
    scripts = given.scripts or sorted((Path(__file__).parent / "scripts").glob("*.py"))
    rows = {script.stem: measured(script, given.rounds) for script in scripts}
    if given.save:
        saved.write(given.save, machine() | {"workloads": rows})


if __name__ == "__main__":
    main()
