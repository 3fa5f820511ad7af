"""Time each rule's neighbours against `jax.jit`, at real sizes, and list the losers by rule.

    python -m benchmarks.neighbours [RULE or EXAMPLE ...] [--seed N] [--share 0.25] [--save FILE]

The neighbours are those of the tests, with the default settings and ordinary data. Without a seed,
their sizes are fresh. A program that is left as written counts as 1, and is not timed.
"""

import argparse
import json
import random
import secrets
import statistics
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jaxfuse
from jaxfuse._base import ratios

from benchmarks import race, variants

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
from neighbours import trying
from neighbours.examples import EXAMPLES
from neighbours.inputs import filled
from neighbours.variations import Neighbour, neighbours_of

SLOW, TOO_SLOW, LEAST_SECONDS = 0.9, 0.8, 1e-4
# A neighbour is timed for more rounds while it stays below each speed-up.
ROUNDS = {2: 1.15, 7: SLOW, 21: 0.0}


class Timed(NamedTuple):
    neighbour: Neighbour
    speedup: float
    # Of a call as written, or None if the program is left so.
    seconds: float | None = None
    rules: str = ""


def timed(neighbour: Neighbour, pool: ThreadPoolExecutor) -> Timed | None:
    """None if JAX refuses it, or if it is too large."""
    fn, inputs = neighbour.program
    try:
        traced = jax.jit(fn).trace(*jax.tree.map(lambda x: x.type, inputs))
        if trying.is_too_large(neighbour, traced.jaxpr):
            return None
        written, args = traced.lower(), jax.device_put(filled(inputs))
    except Exception:
        return None
    fused, arguments = trying.decorated(neighbour, fn, args, platform=jax.default_backend())
    ours = jax.jit(fused).lower(*(own := arguments(*args)))
    if variants.anonymous(ours.as_text()) == variants.anonymous(written.as_text()):
        return Timed(neighbour, 1.0)
    compiling = [pool.submit(lowered.compile) for lowered in (written, ours)]
    try:
        jax.block_until_ready((plain := partial(compiling[0].result(), *args))())
    except jax.errors.JaxRuntimeError:
        return None
    calls, speedup, seconds = [plain, partial(compiling[1].result(), *own)], 0.0, 0.0
    for count, doubtful in ROUNDS.items():
        before, after = variants.timed(calls, count)
        speedup, seconds = ratios.speedup(before, after)[1], statistics.median(before)
        if speedup >= doubtful:
            break
    groups = jaxfuse.explain(fused, *own).groups if speedup < SLOW else ()
    return Timed(
        neighbour, speedup, seconds, " ".join(sorted({g.rule for g in groups if g.merged}))
    )


def chosen(names: list[str], seed: int, share: float) -> list[Neighbour]:
    """On the one real device: a virtual one, or another platform's rewrites, would tell nothing."""
    wanted = (x for name, x in EXAMPLES.items() if not names or {name, x.rule.name} & set(names))
    found = (each for example in wanted for each in neighbours_of(example, True, seed))
    here = (x for x in found if not x.platform and "shard_map" not in (x.transformation or ""))
    return [each for each in here if random.Random(f"{each} {seed}").random() < share]


def summary(found: list[Timed]) -> dict[str, Any]:
    rewritten = [x for x in found if x.seconds is not None]
    long = [x for x in rewritten if (x.seconds or 0) > LEAST_SECONDS]
    return {
        "neighbours": len(found),
        "rewritten": len(rewritten),
        "mean": round(statistics.geometric_mean([x.speedup for x in rewritten] or [1]), 2),
        f"below {SLOW}": sum(x.speedup < SLOW for x in rewritten),
        f"long and below {TOO_SLOW}": sum(x.speedup < TOO_SLOW for x in long),
        "worst long": round(min((x.speedup for x in long), default=1), 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*")
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**9))
    parser.add_argument("--share", type=float, default=1.0, help="of the neighbours, at random")
    parser.add_argument("--save", type=Path, help="add the summary to this file")
    options = parser.parse_args()
    known = {*EXAMPLES, *(example.rule.name for example in EXAMPLES.values())}
    if unknown := set(options.names) - known:
        parser.error(f"unknown {unknown.pop()!r}; choose from {', '.join(sorted(known))}")
    print(f"{race.machine()}, seed {options.seed}", flush=True)
    by_rule: dict[str, list[Timed]] = defaultdict(list)
    with ThreadPoolExecutor() as pool:
        for count, each in enumerate(chosen(options.names, options.seed, options.share)):
            with jax.enable_x64(trying.is_wide(each)):
                found = timed(each, pool)
            by_rule[each.example.rule.name] += [found] if found else []
            if found and found.speedup < SLOW:
                cost = f"{found.speedup:.2f}x of {1e6 * (found.seconds or 0):6.0f} us"
                print(f"{each.example.rule.name:12}{cost}  {each}  [{found.rules}]", flush=True)
            # Thousands of programs would use up the process's memory maps.
            if count % 100 == 99:
                jax.clear_caches()
    by_rule["all"] = [each for own in by_rule.values() for each in own]
    for rule, own in by_rule.items():
        print(f"{rule:12}", ", ".join(f"{name} {x}" for name, x in summary(own).items()))
    if options.save:
        method = race.machine() | {"seed": options.seed, "share": options.share}
        with options.save.open("a") as file:
            print(json.dumps(method | summary(by_rule["all"])), file=file)


if __name__ == "__main__":
    main()
