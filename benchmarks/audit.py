"""Check "never slower" on random programs of all shapes, types and loops.

    python -m benchmarks.audit FILE [--cases 300] [--seed 0]

Each is raced under `jax.jit` and under "auto". A race that looks close goes on for longer. One that
shows no gain is run five times, each with new programs and arrays, and counts by the median. FILE
gets a line for the machine, then one for each case, with the cost model's estimates.
"""

import argparse
import itertools
import json
import math
import random
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import jaxfuse
from jax import lax
from jaxfuse._base import timing
from jaxfuse._engine.trial import noise

from benchmarks import race, variants
from benchmarks.fit_cost_model import DEFAULT_BATCH, Case, draw_case, program

TYPES = ["float32"] * 4 + ["bfloat16", "float16"]
LOOPS = ["none"] * 3 + ["recurrent", "mapped", "trained", "layers"]
BATCHES = [1, 2, 4, 8, 16]
MOST_LOOP_MULTIPLIES, MOST_SECONDS = 2e8, 3
MOST_STACKED_ENTRIES = 2**25
# How many rounds a race has had, and the speed-up below which it goes on.
ROUNDS = {5: 1.25, 25: 0.0}
RUNS = 5


def draw(rng: random.Random) -> Case:
    case = draw_case(rng) | {"dtype": rng.choice(TYPES), "loop": rng.choice(LOOPS)}
    rows = case["m"]
    if "conv" in case["kind"]:
        batch = rng.choice(BATCHES)
        # A larger batch has smaller images, so that the case stays as quick.
        side = round(case["m"] * math.sqrt(DEFAULT_BATCH / batch))
        case |= {"batch": batch, "m": side}
        rows = batch * (side * case["window"]) ** 2
    # XLA runs some convolutions in a loop a hundred times slower.
    work = case["count"] * rows * case["k"] * case["n"] * (30 if "conv" in case["kind"] else 1)
    steps = min(rng.choice([4, 16, 64, 256]), int(MOST_LOOP_MULTIPLIES / work))
    if case["loop"] == "layers":
        entries = sum(map(math.prod, program(case)[1][1]))
        steps = min(steps, MOST_STACKED_ENTRIES // entries)
    return case | ({"steps": steps} if steps > 1 and case["loop"] != "none" else {"loop": "none"})


def workload(case: Case) -> tuple[Callable[..., Any], Any]:
    fn, (xs, ws), _ = program(case)

    def step(ws: list[Any], xs: list[Any]) -> jax.Array:
        """One number that needs every entry of every result."""
        return sum(jnp.mean(y * y) for y in jax.tree.leaves(fn(xs, ws)))

    def recurrent(xs: list[Any], ws: list[Any]) -> Any:
        def advance(level: jax.Array, _: None) -> Any:
            return step(ws, [x + level for x in xs]), None

        return lax.scan(advance, jnp.zeros((), case["dtype"]), length=case["steps"])[0]

    def mapped(xs: list[Any], ws: list[Any]) -> Any:
        return lax.map(lambda xs: step(ws, xs), xs)

    def layers(xs: list[Any], ws: list[Any]) -> Any:
        def advance(level: jax.Array, ws: list[Any]) -> Any:
            return step(ws, [x + level for x in xs]), None

        return lax.scan(advance, jnp.zeros((), case["dtype"]), ws)[0]

    if case["loop"] == "layers":
        ws = [(case["steps"], *shape) for shape in ws]
    if case["loop"] == "mapped":
        xs = [(case["steps"], *shape) for shape in xs]
    args = [[noise(shape, jnp.dtype(case["dtype"])) for shape in side] for side in (xs, ws)]
    forms = {"none": fn, "recurrent": recurrent, "mapped": mapped, "layers": layers}
    return forms.get(case["loop"], jax.grad(recurrent, 1)), jax.device_put(args)


def one_run(case: Case) -> tuple[float, float]:
    """The speed-up, and the seconds under `jax.jit`."""
    fn, args = workload(case)
    calls = [variants.compiled(each, args).call for each in (fn, jaxfuse.combine_parallel(fn))]
    stream, times = timing.rounds(calls), []
    for count, doubtful in ROUNDS.items():
        times += itertools.islice(stream, count - len(times))
        speedup = timing.speedup(*zip(*times))[1]
        if speedup >= doubtful or sum(map(sum, times)) > MOST_SECONDS:
            break
    return speedup, statistics.median(before for before, _ in times)


def outcome(case: Case) -> dict[str, Any]:
    fn, args = workload(case)
    made = [group for group in jaxfuse.explain(fn, *args).groups if group.merged]
    if not made:
        return {"rules": {}, "speedup": 1.0}
    runs = [one_run(case)]
    runs += [one_run(case) for _ in range(RUNS - 1) if runs[0][0] < 1]
    speedup, seconds = statistics.median_low(runs)
    rules = {group.rule: round(min(group.estimate or 1, 999), 2) for group in made}
    return {"rules": rules, "seconds": round(seconds, 7), "speedup": round(speedup, 3)}


def summary(cases: list[Case]) -> list[str]:
    """Cases, rewritten ones, the geometric mean, those below 0.95x, and the worst."""
    ratios = [case["speedup"] for case in cases]
    counts = len(cases), sum(bool(case["rules"]) for case in cases)
    mean, losses = statistics.geometric_mean(ratios), sum(ratio < 0.95 for ratio in ratios)
    return [*map(str, counts), f"{mean:.2f}", str(losses), f"{min(ratios):.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("file", type=Path)
    parser.add_argument("--cases", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng, cases = random.Random(options.seed), []
    with options.file.open("w") as file:
        print(json.dumps(race.machine() | {"seed": options.seed}), file=file)
        for _ in range(options.cases):
            case = draw(rng)
            cases.append(case := case | outcome(case))
            print(json.dumps(case), file=file, flush=True)
            if case["speedup"] < 0.95:
                print("lost:", case, flush=True)
    print("{} cases, {} rewritten: mean {}x, {} below 0.95x, worst {}x".format(*summary(cases)))


if __name__ == "__main__":
    main()
