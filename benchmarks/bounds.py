"""Profile what jaxfuse makes of each workload, and set it beside what the machine could do.

    python -m benchmarks.bounds [--save FILE]

No rewrite of ours removes a multiplication or a read of a weight. So a workload takes at least as
long as its multiplications take in one large square dot, and as long as reading its weights takes.
"""

import argparse
import json
import math
import re
import statistics
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import jaxprs_in_params
from jaxfuse._base import timing
from jaxfuse._engine import profiling
from jaxfuse._graph.contraction import Contraction
from jaxfuse._graph.primitives import CONTRACTIONS

from benchmarks import race, variants
from benchmarks.workloads import WORKLOADS, normal

SQUARE = 768
ROUNDS = 15


def multiplications(jaxpr: Any) -> int:
    total = 0
    for eqn in jaxpr.eqns:
        if eqn.primitive.name in CONTRACTIONS:
            op = Contraction.of(eqn)
            rhs = op.operands[1]
            columns = math.prod(rhs.sizes(rhs.batch + rhs.free))
            total += op.result.aval.size * rhs.value.aval.size // columns
        inner = sum(map(multiplications, jaxprs_in_params(eqn.params)))
        total += inner * eqn.params.get("length", 1)
    return total


def share_of_dots(call: partial) -> float:
    """The part of all kernels' time, on all threads, that goes to dots and convolutions."""
    kernels = profiling.kernels_of(call.func)
    spent = profiling.time_by_kernel(kernels, call)
    is_dot = re.compile(r" (dot|convolution)\(").search
    return sum(part for name, part in spent.items() if is_dot(kernels[name])) / spent.total()


def bounds(workload: str) -> dict[str, float]:
    """Speed-ups over `jax.jit`: ours, and that of a program that only multiplied, or only read."""
    work, decodes = WORKLOADS[workload](), "decode" in workload
    names = ["jit", "packed", "read"] if decodes else ["jit", "auto"]
    plain, ours, *reading = (next(variants.build(name, workload, work)) for name in names)
    square = variants.compiled(jnp.matmul, (normal(SQUARE, SQUARE),) * 2)
    base, *times = timing.race([v.call for v in (plain, ours, square, *reading)], ROUNDS)
    speedup, of_square, *of_reading = (timing.speedup(base, t)[1] for t in times)
    count = multiplications(jax.make_jaxpr(work.step)(*work.args).jaxpr)
    return {
        "ms": 1e3 * statistics.median(base),
        "multiplications": count,
        "speedup": 1.0 if ours.text == plain.text else speedup,
        "share_of_dots": share_of_dots(ours.call),
        "multiplying": of_square * SQUARE**3 / count,
        **({"reading": of_reading[0]} if decodes else {}),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--save", type=Path, help="write the results as JSON")
    options = parser.parse_args()
    rows = {}
    for workload in WORKLOADS:
        rows[workload] = row = bounds(workload)
        print(f"{workload:21}", *(f"{name} {value:.3g}" for name, value in row.items()), flush=True)
    if options.save:
        results = {"jax": jax.__version__, "device": race.processor(), "workloads": rows}
        options.save.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
