"""One plan for each combination of size ranges, and a switch that picks one when it runs."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxfuse._base import compat
from jaxfuse._base.buckets import BucketedAxis, Range
from jaxfuse._base.compat import Dim, Jaxpr
from jaxfuse._choose.memory.budget import FREE_BYTES, FREE_SHARE, MemoryBudget, total
from jaxfuse._choose.planner import Planner
from jaxfuse._choose.sizes import ANY_SIZES, Sizes
from jaxfuse._engine.program import Program


def guesses(program: Program) -> Iterator[list[Sizes]]:
    """For each combination of ranges, the sizes at which its merges must pay."""
    for ranges in itertools.product(*(_possible(*pair) for pair in program.bucketed)):
        axes = list(zip(program.bucketed, ranges))
        labels = tuple((axis.argument, axis.axis, chosen) for (axis, _), chosen in axes)
        yield [
            Sizes(
                {k: v for (_, dim), r in axes for k, v in _solve(dim, _typical(r, end)).items()},
                end.otherwise,
                labels,
            )
            for end in ANY_SIZES
        ]


def choose_when_run(program: Program, plans: Sequence[tuple[Planner, Jaxpr]]) -> Jaxpr:
    """`plans` are in the order of `guesses`. Equal plans share a branch.

    Where a plan's memory grows with a symbolic size, it runs only at sizes within the budget.
    """
    symbolic = [(axis, dim) for axis, dim in program.bucketed if jax.export.is_symbolic_dim(dim)]
    branches = {}
    # The last place on each axis is for a size outside every range.
    table = np.full([len(axis.ranges) + 1 for axis, _ in symbolic], -1, np.int32)
    places = itertools.product(*(range(len(axis.ranges)) for axis, _ in symbolic))
    budgets: dict[int, MemoryBudget] = {}
    for place, (planner, jaxpr) in zip(places, plans, strict=True):
        table[place] = branches.setdefault(planner.record.rewrites, (len(branches), jaxpr))[0]
        if any(planner.budget.spent):
            budgets[int(table[place])] = planner.budget
    as_written = 0
    if budgets or not all(_covers_every_size(axis) for axis, _ in symbolic):
        table[table < 0] = as_written = branches.setdefault((), (len(branches), program.source))[0]
    bodies = [jaxpr for _, jaxpr in branches.values()]
    if len(bodies) == 1:
        return bodies[0]

    def switch(*args: Any) -> Any:
        index = jnp.asarray(table)[tuple(_place(axis, dim) for axis, dim in symbolic)]
        for branch, budget in budgets.items():
            index = jnp.where((index == branch) & _is_over(budget), as_written, index)
        return lax.switch(index, [functools.partial(compat.evaluate, b) for b in bodies], *args)

    return compat.trace_closed(switch, [var.aval for var in program.source.invars])


def _is_over(budget: MemoryBudget) -> Any:
    def size(dim: Dim) -> Any:
        return jnp.asarray(dim).astype(jnp.float32)

    spent, peak = (total(amount, size) for amount in (budget.spent, budget.peak))
    return spent > budget.freed + budget.share * jnp.maximum(float(FREE_BYTES), FREE_SHARE * peak)


def _possible(axis: BucketedAxis, dim: Dim) -> Sequence[Range]:
    if jax.export.is_symbolic_dim(dim):
        return axis.ranges
    return list(filter(None, [axis.range_of(dim)]))


def _typical(sizes: Range, end: Sizes) -> int:
    """The geometric middle of a range, or one of the two ends of a range that has no end."""
    low, high = max(sizes[0], 1), sizes[1]
    return max(low, end.otherwise) if high is None else round(math.sqrt(low * max(high - 1, 1)))


def _solve(dim: Dim, size: int) -> dict[str, int]:
    """A value for the symbol in `dim`, such as `2 * n + 1`, that brings it near to `size`."""
    names = compat.symbols(dim)
    if len(names) != 1:
        return {}
    (name,) = names
    first, far = (compat.evaluate_dim(dim, {name: value}) for value in (1, 1025))
    return {name: max(1, 1 + round((size - first) * 1024 / (far - first)))} if far > first else {}


def _covers_every_size(axis: BucketedAxis) -> bool:
    gapless = all(a[1] == b[0] for a, b in itertools.pairwise(axis.ranges))
    return gapless and axis.ranges[0][0] <= 1 and axis.ranges[-1][1] is None


def _place(axis: BucketedAxis, dim: Dim) -> Any:
    size, most = jnp.asarray(dim, jnp.int32), np.iinfo(np.int32).max
    lows, highs = np.array(
        [(min(a, most), min(b or most, most)) for a, b in axis.ranges], np.int32
    ).T
    outside = len(axis.ranges)
    return jnp.where((lows <= size) & (size < highs), np.arange(outside), outside).min()
