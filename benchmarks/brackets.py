"""What the guard for moved brackets costs, and how often it errs.

python -m benchmarks.brackets
"""

import statistics
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import jaxfuse
import numpy as np
from jaxfuse._base import ratios

from benchmarks import variants
from benchmarks.race import machine
from benchmarks.suites.forms import adapter, chain
from benchmarks.workloads import Workload, normal

DRAWS, WIDTH = 2000, 384


def columns(count: int) -> Workload:
    work = chain(512)
    return Workload(work.step, (work.args[0], normal(512, count)), work.by_hand)


def cancelling(work: Workload) -> Workload:
    (a, b), v = work.args
    return Workload(work.step, ((jnp.diff(jnp.eye(len(a) + 1), axis=0)[:, 1:], b + 1e4), v))


CASES = {
    "`chain`": chain,
    "`chain`, 1,024 wide": partial(chain, 1024),
    "`chain`, 512 wide, on 16 columns": partial(columns, 16),
    "`adapter_train`": partial(adapter, True),
    "`adapter_train`, 1,024 wide, 64 tokens": partial(adapter, True, 64, 1024),
    "`chain` on data that cancels": lambda: cancelling(chain()),
}


def speedups(work: Workload) -> list[str]:
    steps = work.step, work.by_hand or work.step, jaxfuse.combine_parallel(work.step)
    calls = [partial(jax.jit(step).lower(*work.args).compile(), *work.args) for step in steps]
    runs = [variants.timed(calls, 10) for _ in range(5)]
    speedups = (
        statistics.median(ratios.speedup(run[0], run[i])[1] for run in runs) for i in (1, 2)
    )
    by_hand, ours = (f"{ratio:.2f}" for ratio in speedups)
    return [by_hand if work.by_hand else "", ours]


def share_as_written(growth: float) -> float:
    """One row takes a difference, with an offset that makes its terms so many times too large."""
    rng, step = np.random.default_rng(0), chain().step
    plain, fused = jax.jit(step), jaxfuse.combine_parallel(jax.jit(step))

    def draw() -> Any:
        a, b = rng.standard_normal((2, WIDTH, WIDTH), np.float32)
        row, place = rng.integers(WIDTH - 1, size=2)
        a[row] = np.diff(np.eye(WIDTH), axis=0)[place]
        offset = np.float32((growth**2 - 1) ** 0.5)
        return (a, b + offset), rng.standard_normal(WIDTH, np.float32)

    draws = (draw() for _ in range(DRAWS))
    return sum(np.array_equal(plain(*args), fused(*args)) for args in draws) / DRAWS


if __name__ == "__main__":
    print(machine())
    for name, make in CASES.items():
        print(f"| {' | '.join([name, *speedups(make())])} |", flush=True)
    for growth in 1, 10, 30, 100:
        print(f"Terms {growth} times as large: as written in {share_as_written(growth):.2%}")
