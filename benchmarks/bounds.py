"""Profile workloads as written, to see what no rewrite of a contraction can reach.

python -m benchmarks.bounds [WORKLOAD ...] [--save FILE]
"""

import argparse
import math
from collections import Counter
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import jaxfuse
from jax.extend.core import jaxprs_in_params
from jaxfuse._base import ratios
from jaxfuse._graph.contraction import Contraction
from jaxfuse._graph.primitives import CONTRACTIONS

from benchmarks import race, saved, suites, variants
from benchmarks.workloads import normal

SQUARE, ROUNDS = 768, 15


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


def bounds(workload: str) -> dict[str, Any]:
    """The shares of the time by operation, and the speed-up if it only multiplied, at full rate."""
    work = suites.WORKLOADS[workload]()
    shares: Counter[str] = Counter()
    for entry in jaxfuse.compare(work.step, *work.args).profile:
        shares[entry.operation] += entry.share
    programs = (work.step, work.args), (jnp.matmul, (normal(SQUARE, SQUARE),) * 2)
    times = variants.timed([variants.compiled(*program).call for program in programs], ROUNDS)
    count = multiplications(jax.make_jaxpr(work.step)(*work.args).jaxpr)
    ceiling = ratios.speedup(*times)[1] * SQUARE**3 / count
    return {"shares": dict(shares.most_common(4)), "ceiling": ceiling}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("workloads", nargs="*", default=["libraries"])
    parser.add_argument("--save", type=Path, help="write the results to this file")
    options = parser.parse_args()
    rows = {}
    for workload in suites.matching(options.workloads, parser.error):
        rows[workload] = bounds(workload)
        print(f"{workload:26}", rows[workload], flush=True)
    if options.save:
        saved.write(options.save, race.machine() | {"workloads": rows})


if __name__ == "__main__":
    main()
