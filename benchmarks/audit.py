"""Check "not slower" on random programs of all shapes, types and loops.

    python -m benchmarks.audit [--cases 300] [--seed 0] [--kinds KIND ...] [--save FILE]

Each is raced under `jax.jit` and under "auto". A race that looks close goes on for longer. One that
shows no gain is run five times, each with new programs and arrays, and counts by the median. Each
rewritten case is printed with its seed, which `--cases 1 --seed` takes.
"""

import argparse
import itertools
import json
import statistics
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import jaxfuse
from jaxfuse._base import ratios, timing
from jaxfuse._base.options import RULES
from jaxfuse._engine.racing.trial import noise

from benchmarks import race, random_cases, variants

MOST_SECONDS = 3
# How many rounds a race has had, and the speed-up below which it goes on.
ROUNDS = {5: 1.25, 25: 0.0}
RUNS = 5
# Of the scans over layers, each second one is packed first.
PACKED_SHARE = 2


def one_run(fn: Any, args: Any, plan: jaxfuse.Plan | None) -> tuple[float, float]:
    """The speed-up, and the seconds under `jax.jit`."""
    weights, inputs = jax.device_put(args)
    ours = (plan.apply, plan.pack(weights)) if plan else (jaxfuse.combine_parallel(fn), weights)
    calls = [variants.compiled(each, (own, inputs)).call for each, own in [(fn, weights), ours]]
    stream, times = timing.rounds(calls), []
    for count, doubtful in ROUNDS.items():
        times += itertools.islice(stream, count - len(times))
        speedup = ratios.speedup(*zip(*times))[1]
        if speedup >= doubtful or sum(map(sum, times)) > MOST_SECONDS:
            break
    return speedup, statistics.median(before for before, _ in times)


def outcome(seed: int, kinds: list[str]) -> random_cases.Case:
    case, fn, shapes = random_cases.draw(seed, kinds)
    args = [[noise(shape, jnp.dtype(case["dtype"])) for shape in side] for side in shapes]
    is_packed = case["loop"] == "layers" and seed % PACKED_SHARE == 0
    plan = jaxfuse.prepack(fn, *args) if is_packed else None
    report = jaxfuse.explain(*((plan.apply, plan.pack(args[0]), args[1]) if plan else (fn, *args)))
    made = {group.rule: round(group.estimate or 0, 2) for group in report.groups if group.merged}
    if not made:
        return case | {"rules": {}, "speedup": 1.0}
    runs = [one_run(fn, args, plan)]
    runs += [one_run(fn, args, plan) for _ in range(RUNS - 1) if runs[0][0] < 1]
    speedup, seconds = statistics.median_low(runs)
    timed = {"ms": round(1e3 * seconds, 3), "speedup": round(speedup, 3)}
    return case | {"shapes": [(len(side), side[0]) for side in shapes], "rules": made} | timed


def summary(cases: list[random_cases.Case]) -> dict[str, Any]:
    speedups = [case["speedup"] for case in cases]
    rewritten = [case["speedup"] for case in cases if case["rules"]]
    return {
        "cases": len(cases),
        "rewritten": len(rewritten),
        "geometric mean": round(statistics.geometric_mean(speedups), 2),
        "median of the rewritten": round(statistics.median(rewritten or [1]), 2),
        "below 0.95x": sum(ratio < 0.95 for ratio in speedups),
        "below 0.9x": sum(ratio < 0.9 for ratio in speedups),
        "worst": round(min(speedups), 2),
        "rules not met": sorted(set(RULES).difference(*(case["rules"] for case in cases))),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--cases", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0, help="of the first case")
    kinds = list(random_cases.KINDS)
    parser.add_argument("--kinds", nargs="+", default=kinds, choices=kinds, metavar="KIND")
    parser.add_argument("--save", type=Path, help="add a line with the summary to this file")
    options = parser.parse_args()
    cases = []
    for seed in range(options.seed, options.seed + options.cases):
        cases.append(case := outcome(seed, options.kinds))
        if case["rules"]:
            print(json.dumps(case), flush=True)
        jax.clear_caches()
    line = json.dumps(race.machine() | {"first seed": options.seed} | summary(cases))
    print(line)
    if options.save:
        with options.save.open("a") as file:
            print(line, file=file)


if __name__ == "__main__":
    main()
