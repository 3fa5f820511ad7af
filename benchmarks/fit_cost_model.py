"""Fit the cost model to a sweep of shapes. `benchmarks.audit` checks it.

    python -m benchmarks.fit_cost_model sweep FILE [--cases 200] [--seed 0]
    python -m benchmarks.fit_cost_model fit FILE [FILE ...]

`sweep` times random groups as written and merged. `fit` prints the table for
`jaxfuse/_cost/machines.py`.
"""

import argparse
import json
import math
import random
import statistics
from collections import Counter
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from jax import lax
from jaxfuse._base import compat, timing
from jaxfuse._base.options import Options
from jaxfuse._cost.machines import machine_for
from jaxfuse._cost.planner import Planner
from jaxfuse._cost.work import ANY_SIZES, Meter
from jaxfuse._engine.rewrite import Setting, rewrite
from jaxfuse._graph.graph import Fact
from jaxfuse._graph.load import Loader

from benchmarks import race

Case = dict[str, Any]
KINDS = [
    "weights",
    "weights",
    "inputs",
    "gradients",
    "sum",
    "sum",
    "stack",
    "layout",
    "packed",
    "conv",
    "conv_sum",
    "conv_gradients",
]
MOST_MULTIPLIES, MOST_ELEMENTS = 6e8, 1.2e7
# Of a convolution whose case names none.
DEFAULT_BATCH = 2


def draw_case(rng: random.Random) -> Case:
    def size(low: int, high: int) -> int:
        exact = math.exp(rng.uniform(math.log(low), math.log(high)))
        return round(exact) if exact < 24 else 8 * round(exact / 8)

    while True:
        kind, count = rng.choice(KINDS), rng.choice([2, 3, 3, 4, 6, 8, 12, 24])
        m, k, n = size(1, 4096), size(16, 2048), size(1, 2048)
        if kind in ("inputs", "gradients", "sum"):
            m, k, n = {"inputs": (n, k, max(m, 16)), "gradients": (k, m, n), "sum": (m, n, k)}[kind]
        elif kind == "layout":
            count, m, k, n = 1, size(1, 256), size(128, 2048), size(128, 2048)
        elif kind == "packed":
            m, k, n = size(1, 64), size(128, 2048), size(128, 2048)
        elif kind.startswith("conv"):
            count, m, k, n = min(count, 6), size(7, 48), size(8, 256), size(4, 128)
        window, transposed = rng.choice([1, 3]), rng.random() < 0.3
        rows, depth = (DEFAULT_BATCH * m * m, k * window**2) if kind.startswith("conv") else (m, k)
        stored = count * (rows * k + depth * n + rows * n)
        if count * rows * depth * n < MOST_MULTIPLIES and stored < MOST_ELEMENTS * (
            1 + (kind == "packed")
        ):
            return dict(kind=kind, count=count, m=m, k=k, n=n, window=window, transposed=transposed)


def program(case: Case) -> tuple[Callable[..., Any], list[Any], str]:
    """The function, the shapes of its arguments, and the rule that merges it."""
    kind, count, m, k, n = (case[name] for name in ("kind", "count", "m", "k", "n"))
    flip = case["transposed"] or kind in ("layout", "packed")
    x, w = (m, k), (n, k) if flip else (k, n)
    product: Callable[..., Any] = (lambda x, w: x @ w.T) if flip else jnp.matmul
    if kind == "gradients":
        x, w, product = (k, m), (k, n), lambda x, g: x.T @ g
    elif kind.startswith("conv"):
        images = (case.get("batch", DEFAULT_BATCH), m, m)
        x, w = (*images, k), (case["window"], case["window"], k, n)
        numbers = {"dimension_numbers": ("NHWC", "HWIO", "NHWC")}
        product = conv = partial(
            lax.conv_general_dilated, window_strides=(1, 1), padding="SAME", **numbers
        )
        if kind == "conv_sum":
            x, w = (*images, n), (*w[:2], n, k)
        elif kind == "conv_gradients":
            kernel, w = jax.ShapeDtypeStruct(w, case.get("dtype", "float32")), (*images, n)

            def product(x: Any, g: Any) -> Any:
                return jax.linear_transpose(partial(conv, x), kernel)(g)[0]

    def each(xs: list[Any], ws: list[Any]) -> list[Any]:
        return [product(xs[i % len(xs)], ws[i % len(ws)]) for i in range(count)]

    if kind == "packed":
        return partial(in_turn, product), [[x], [w] * count], "layout"
    if kind.endswith("sum"):
        return lambda xs, ws: jnp.abs(sum(each(xs, ws))), [[x] * count, [w] * count], "sum"
    xs, ws = count if kind in ("inputs", "stack") else 1, 1 if kind == "inputs" else count
    rule = kind if kind in ("stack", "layout") else "shared"
    # Something cheap follows each result, as it does in a model.
    return lambda xs, ws: [jnp.abs(y) for y in each(xs, ws)], [[x] * xs, [w] * ws], rule


def in_turn(product: Callable[..., Any], xs: list[Any], ws: list[Any]) -> Any:
    """Layer after layer, as in decoding."""
    (x,) = xs
    for w in ws:
        y = jnp.abs(product(x, w))
        x = jnp.tanh(x + y[:, :1])
    return y


def versions(case: Case) -> list[Any]:
    """The jaxpr as written, and with every merge of the case's rule."""
    fn, shapes, rule = program(case)
    args = [[jax.ShapeDtypeStruct(shape, jnp.float32) for shape in side] for side in shapes]
    source = compat.trace(fn, *args)[0]
    planner = Planner(Options(rules=frozenset([rule])), "cpu", otherwise=True)
    merged = rewrite(source, Setting((Fact(),) * len(source.invars)), planner)
    if case["kind"] == "packed":
        # As written, the weights are stored input first.
        turned = [jax.ShapeDtypeStruct(w.shape[::-1], w.dtype) for w in args[1]]
        source = compat.trace(partial(in_turn, jnp.matmul), args[0], turned)[0]
    return [source, merged]


def work_of(jaxpr: Any) -> Counter[str]:
    graph = Loader(Options()).load(jaxpr, [Fact()] * len(jaxpr.invars), None)
    total: Counter[str] = Counter()
    for eqn in graph.eqns:
        total.update(Meter(graph, ANY_SIZES[0], machine_for("cpu"), graph).work(eqn))
    return total


def sweep(path: Path, cases: int, seed: int) -> None:
    rng, noise = random.Random(seed), np.random.default_rng(0).normal(size=4099).astype(np.float32)
    with path.open("w") as file:
        print(json.dumps(race.machine() | {"seed": seed}), file=file)
        for _ in range(cases):
            case = draw_case(rng)
            jaxprs = versions(case)
            inputs = cache(lambda _, shape: jax.device_put(np.resize(noise, shape)))
            calls = [
                partial(
                    jax.jit(partial(compat.evaluate, jaxpr)),
                    *(inputs(index, var.aval.shape) for index, var in enumerate(jaxpr.invars)),
                )
                for jaxpr in jaxprs
            ]
            before, after = timing.race(calls, 7)
            case |= {
                "seconds": statistics.median(before),
                "speedup": timing.speedup(before, after)[1],
            }
            print(json.dumps(case), file=file, flush=True)


def read(paths: list[Path]) -> list[tuple[Case, Counter[str], Counter[str]]]:
    cases = [json.loads(line) for path in paths for line in path.read_text().splitlines()[1:]]
    works = [(case, *map(work_of, versions(case))) for case in cases]
    return [(case, before, after) for case, before, after in works if before != after]


def fit(paths: list[Path]) -> None:
    rows, start = read(paths), machine_for(jax.default_backend()).seconds
    kinds = [
        kind for kind in start if any(before[kind] or after[kind] for _, before, after in rows)
    ]
    before, after = (np.array([[row[i][kind] for kind in kinds] for row in rows]) for i in (1, 2))
    seconds, speedup = (np.array([row[0][name] for row in rows]) for name in ("seconds", "speedup"))

    def errors(logs: np.ndarray) -> np.ndarray:
        # The last unknown is the cost of a call, which is no part of the model.
        *costs, call = np.exp(logs)
        old, new = before @ costs + call, after @ costs + call
        # Ratios decide, so they count for more than times.
        return np.concatenate([np.log(old / new / speedup), 0.4 * np.log(old / seconds)])

    guess = np.log([*(start[kind] or 1e-12 for kind in kinds), 1e-5])
    found = scipy.optimize.least_squares(errors, guess, loss="soft_l1", f_scale=0.2).x
    for kind, cost in zip(kinds, np.exp(found)):
        print(f'        "{kind}": {cost:.2g},')
    typical = np.exp(np.median(np.abs(errors(found)[: len(rows)])))
    print(f"The median error in a speed-up is {typical - 1:.0%}, over {len(rows)} cases.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("action", choices=["sweep", "fit"])
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--cases", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.action == "sweep":
        sweep(options.files[0], options.cases, options.seed)
    else:
        fit(options.files)
