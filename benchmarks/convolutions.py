"""Sweep convolutions and their gradients, and list those that are still slow, or slower.

    python -m benchmarks.convolutions [--cases 100] [--seed 0] [--save FILE]

A rate counts only the multiplications of real entries. It is given as a share of the rate of an
ordinary convolution: 3 by 3, from 64 channels to 64, on 8 images of 32 by 32.
"""

import argparse
import json
import math
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jaxfuse
import numpy as np
from jax import lax
from jaxfuse._base import ratios

from benchmarks import race, variants
from benchmarks.random_cases import Sizes
from benchmarks.workloads import normal

Case = dict[str, Any]
KINDS = ["ordinary", "transposed", "strided", "small image", "groups", "thin", "each example"]
ORDINARY = {"rank": 2, "batch": 8, "side": 32, "window": 3, "channels": 64, "filters": 64}
ORDINARY |= {"groups": 1, "stride": 1, "holes": 1, "dilation": 1, "order": "last", "kind": ""}
LEAST_MULTIPLICATIONS, MOST_MULTIPLICATIONS, MOST_ENTRIES = 2e6, 1e8, 4e6
ROUNDS, SLOW = 5, 0.1


def draw(rng: Sizes, kind: str) -> Case:
    rank = rng.choice([1, 2, 2, 3])
    window = rng.choice([[1, 3, 5, 9, 31], [1, 2, 3, 3, 4, 5, 7], [2, 3]][rank - 1])
    case = ORDINARY | {"kind": kind, "rank": rank, "window": window, "batch": rng.size(1, 64)}
    case |= {"side": rng.size(8, [4096, 128, 32][rank - 1]), "order": rng.choice(["last", "first"])}
    case |= {"channels": rng.size(3, 256), "filters": rng.size(8, 256)}
    long = rng.choice([2, 2, *[[4, 16, 64], [4, 8], []][rank - 1]])
    if kind in ("transposed", "strided"):
        case["holes" if kind == "transposed" else "stride"] = long
        case["window"] = rng.choice([long, long + 1, 2 * long])
    elif kind == "small image":
        case["side"] = rng.randint(1, max(1, window - 1))
    elif kind == "groups":
        case |= {"groups": rng.size(2, 64), "channels": (n := rng.size(1, 64)), "filters": n}
    elif kind == "thin":
        case |= dict.fromkeys(rng.sample(["channels", "filters"], rng.choice([1, 2])), 1)
    else:
        case["dilation"] = rng.choice([1, 1, 2])
    return case


def geometry(case: Case) -> tuple[Any, list[tuple[int, ...]], int]:
    """The convolution, the shapes of its image, kernel and result, and its multiplications."""
    rank, window, groups = case["rank"], case["window"], case["groups"]
    axes, span = "XYZ"[:rank], (window - 1) * case["dilation"] + case["holes"] - 1
    order = (f"N{axes}C", f"{axes}IO") if case["order"] == "last" else (f"NC{axes}", f"OI{axes}")
    steps = ([case[name]] * rank for name in ("stride", "holes", "dilation"))
    strides, holes, dilations = steps

    def convolved(x: Any, w: Any) -> Any:
        padding = [(span - span // 2, span // 2)] * rank
        numbers = *order, order[0]
        return lax.conv_general_dilated(x, w, strides, padding, holes, dilations, numbers, groups)

    sizes = {"N": case["batch"], "C": groups * case["channels"]}
    sizes |= {"I": case["channels"], "O": groups * case["filters"]}
    shapes = [tuple(sizes.get(a, n) for a in own) for own, n in zip(order, (case["side"], window))]
    result = jax.eval_shape(convolved, *(jax.ShapeDtypeStruct(s, "float32") for s in shapes)).shape
    starts = case["stride"] * np.arange(result[2] if case["order"] == "first" else result[1]) - (
        span - span // 2
    )
    places = np.add.outer(starts, case["dilation"] * np.arange(window))
    met = np.isin(places, case["holes"] * np.arange(case["side"])).sum()
    count = int(met) ** rank * case["batch"] * groups * case["channels"] * case["filters"]
    return convolved, [*shapes, result], count


def programs(case: Case) -> Iterator[tuple[str, Any, Any]]:
    convolved, shapes, _ = geometry(case)
    x, w, g = (normal(*shape) for shape in shapes)

    def of_the_kernel(x: Any, g: Any) -> Any:
        return jax.linear_transpose(lambda w: convolved(x, w), w)(g)

    if case["kind"] == "each example":
        yield "kernels", jax.vmap(of_the_kernel), (x[:, None], g[:, None])
        return
    yield "result", convolved, (x, w)
    yield "image", lambda g, w: jax.linear_transpose(lambda x: convolved(x, w), x)(g), (g, w)
    yield "kernel", of_the_kernel, (x, g)


def rows(seed: int, ordinary: Any) -> Iterator[Case]:
    rng = Sizes(seed)
    while True:
        _, shapes, count = geometry(case := draw(rng, KINDS[seed % len(KINDS)]))
        entries = sum(map(math.prod, shapes)) + case["batch"] * math.prod(shapes[1]) * (
            case["kind"] == "each example"
        )
        if LEAST_MULTIPLICATIONS < count < MOST_MULTIPLICATIONS and entries < MOST_ENTRIES:
            break
    for part, fn, args in programs(case):
        plain, ours = (variants.compiled(f, args) for f in (fn, jaxfuse.combine_parallel(fn)))
        race.check(f"{seed}, {part}", ours, jax.device_get(jax.tree.leaves(plain.call())), args)
        before, after, unit = variants.timed([plain.call, ours.call, ordinary], ROUNDS)
        share = ratios.speedup(unit, after)[1] * count / geometry(ORDINARY)[2]
        speedup = 1.0 if plain.text == ours.text else ratios.speedup(before, after)[1]
        timed = {"speedup": round(speedup, 2), "share": round(share, 3)}
        yield {"seed": seed, "part": part, "rewritten": plain.text != ours.text} | timed | case


def summary(found: list[Case]) -> Iterator[Case]:
    for kind in KINDS:
        if own := [row for row in found if row["kind"] == kind]:
            speedups = [row["speedup"] for row in own]
            yield {
                "kind": kind,
                "programs": len(own),
                "geometric mean": round(statistics.geometric_mean(speedups), 2),
                "below 0.9x": sum(ratio < 0.9 for ratio in speedups),
                "worst": min(speedups),
                "slow as written": sum(row["share"] / row["speedup"] < SLOW for row in own),
                "still slow": sum(row["share"] < SLOW for row in own),
            }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--cases", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0, help="of the first case")
    parser.add_argument("--save", type=Path, help="add a line for each kind to this file")
    options = parser.parse_args()
    _, fn, args = next(programs(ORDINARY))
    ordinary, found = variants.compiled(fn, args).call, []
    for seed in range(options.seed, options.seed + options.cases):
        for row in rows(seed, ordinary):
            found.append(row)
            if row["share"] < SLOW or row["speedup"] < 0.95:
                print(json.dumps(row), flush=True)
    lines = "".join(json.dumps(race.machine() | line) + "\n" for line in summary(found))
    print(lines, end="")
    if options.save:
        with options.save.open("a") as file:
            file.write(lines)


if __name__ == "__main__":
    main()
