"""Time a pack's dots in both forms. Which is faster depends on the processor.

The dots run layer after layer on copies of made-up weights, so that these leave the cache as a
model's do.
"""

import dataclasses
import functools
import itertools
import math
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn
from jaxfuse._base import timing
from jaxfuse._base.compat import aval
from jaxfuse._base.jitted import jit
from jaxfuse._base.options import Options
from jaxfuse._base.scopes import UNPACKING_SCOPE
from jaxfuse._cost.machines import machine_for
from jaxfuse._engine import trial, tuning_cache
from jaxfuse._graph.contraction import Contraction
from jaxfuse._packing.layout import Leaf, Pack, Part
from jaxfuse._transform import wrappers

# Below this, launches decide, and the cost model knows those.
LEAST_ELEMENTS = 2**15
# A larger weight is timed on a part of it, and no more than this is held in either form.
MOST_BYTES, MOST_COPIES = 48 * 2**20, 32
MOST_MULTIPLICATIONS = 2**30
LEAST_ROUNDS, MOST_ROUNDS, RACE_SECONDS = 9, 60, 1.5
# The dots alone must gain this much, since a model's other work may fuse or overlap less well.
LEAST_GAIN = 1.05


class Case(NamedTuple):
    """The dots of one pack, as products of matrices."""

    rows: int
    # The depth and the width of each weight.
    sizes: tuple[tuple[int, int], ...]
    is_output_first: tuple[bool, ...]
    is_turned: tuple[bool, ...]
    is_left: bool
    # Whether the products are added up. If not, they share their other operand.
    is_sum: bool
    # Of the weight as it is stored, the other operand, and the result.
    dtypes: tuple[str, str, str]
    copies: int


class Referee:
    def __init__(self, options: Options, model_bytes: int) -> None:
        self.options, self.model_bytes = options, model_bytes
        self.deadline = time.monotonic() + options.time_budget

    def objection(self, pack: Pack, readers: Sequence[tuple[JaxprEqn, int]]) -> str | None:
        """Why the pack's weights stay as they are. `readers` has the dot that reads each."""
        case = self._case(pack, readers)
        if case is None:
            return None
        if jax.process_count() > 1:
            return "Only a clock could tell, and the clocks of a job's processes might disagree."
        key = tuning_cache.key_of([case, sorted(self.options.rules)])
        answers = tuning_cache.load(key)
        if answers is None or "packed" not in answers:
            if time.monotonic() >= self.deadline:
                return "Only a clock could tell, and time_budget was used up."
            with trial.unnoticed():
                tuning_cache.store(key, answers := {"packed": _wins(case, self.options)})
        return None if answers["packed"] else "Packed, it measured no faster on this device."

    def _case(self, pack: Pack, readers: Sequence[tuple[JaxprEqn, int]]) -> Case | None:
        ops = [(Contraction.of(eqn), side) for eqn, side in readers]
        weights = [op.operands[side] for op, side in ops]
        others = [op.operands[1 - side] for op, side in ops]
        sizes = [(math.prod(w.sizes(w.summed)), math.prod(w.sizes(w.free))) for w in weights]
        rows = math.prod(others[0].sizes(others[0].free))
        is_sum = len({x.value for x in others}) > 1 and len({width for _, width in sizes}) == 1
        # An int8 weight's scale reaches the same dot, and follows no part of it.
        is_whole = all(math.prod(p.shape) >= math.prod(s) for p, s in zip(pack.parts, sizes))
        is_plain = is_whole and not any(w.batch for w in weights) and isinstance(rows, int)
        fits = is_sum or len({depth for depth, _ in sizes}) == 1
        if not (is_plain and fits):
            return None
        # Joined vectors need another kind of kernel, whose time goes by their shared operand.
        if _elements(sizes) * (rows if _are_vectors(sizes) else 1) < LEAST_ELEMENTS:
            return None
        stored = jnp.dtype(pack.parts[0].leaf.dtype)
        while _elements(sizes) * stored.itemsize > MOST_BYTES:
            axis = max((0, 1), key=lambda axis: sum(own[axis] for own in sizes))
            sizes = [(-(-k // 2), n) if axis == 0 else (k, -(-n // 2)) for k, n in sizes]
        rows = min(rows, max(128, MOST_MULTIPLICATIONS // _elements(sizes)))
        copies = min(self.model_bytes, MOST_BYTES) // (_elements(sizes) * stored.itemsize)
        copies = min(copies, MOST_COPIES, MOST_MULTIPLICATIONS // (rows * _elements(sizes)))
        return Case(
            rows,
            tuple(sizes),
            tuple(w.storage_order[-1] == "summed" for w in weights),
            tuple(part.is_transposed for part in pack.parts),
            ops[0][1] == 0,
            is_sum,
            (stored.name, aval(others[0].value).dtype.name, aval(ops[0][0].result).dtype.name),
            max(1, copies),
        )


def _elements(sizes: Sequence[tuple[int, int]]) -> int:
    return sum(map(math.prod, sizes))


def _are_vectors(sizes: Sequence[tuple[int, int]]) -> bool:
    return all(width == 1 for _, width in sizes)


def _wins(case: Case, options: Options) -> bool:
    plain, packed = (_compiled(case, own, options) for own in (_as_written(case), [_packed(case)]))
    deadline = time.monotonic() + RACE_SECONDS

    def is_final(now: timing.Standing) -> bool:
        is_clear = not now.low <= LEAST_GAIN <= now.high
        return is_clear or now.rounds == MOST_ROUNDS or time.monotonic() > deadline

    standing = next(filter(is_final, timing.duel(plain, packed, LEAST_ROUNDS)))
    # Another kind of kernel wakes other threads, at a cost that differs from program to program.
    is_slight = standing.saving < machine_for(jax.default_backend()).least_saving
    return standing.beats(LEAST_GAIN) and not (is_slight and _are_vectors(case.sizes))


def _as_written(case: Case) -> list[Pack]:
    shapes = (own[:: -1 if first else 1] for own, first in zip(case.sizes, case.is_output_first))
    return [Pack.of(Leaf("", shape, case.dtypes[0]), "") for shape in shapes]


def _packed(case: Case) -> Pack:
    ends_output_first = case.is_output_first[0] != case.is_turned[0]
    parts = (
        Part(pack.parts[0].leaf, (0, 1) if first == ends_output_first else (1, 0))
        for pack, first in zip(_as_written(case), case.is_output_first)
    )
    return Pack("", tuple(parts), "", axis=int(ends_output_first == case.is_sum))


def _compiled(case: Case, packs: Sequence[Pack], options: Options) -> timing.Call:
    def layers(weights: list[list[jax.Array]], xs: list[jax.Array]) -> list[jax.Array]:
        results = []
        for own in weights:
            with jax.named_scope(UNPACKING_SCOPE):
                leaves = [leaf for pack, w in zip(packs, own) for leaf in pack.cut(jnp, [w])]
            ys = list(map(_product, itertools.repeat(case), itertools.cycle(xs), leaves, axes))
            ys = [functools.reduce(lax.add, ys)] if case.is_sum else ys
            results += map(lax.abs, ys)
            # Each layer waits for the one before.
            wait = jnp.isnan(sum(y[0, 0] for y in ys))
            xs = [jnp.where(wait, jnp.zeros_like(x), x) for x in xs]
        return results

    axes = [int(first) for first in case.is_output_first]
    weights = [[trial.noise(p.shape, case.dtypes[0]) for p in packs] for _ in range(case.copies)]
    depths = [depth for depth, _ in case.sizes[: None if case.is_sum else 1]]
    args = jax.device_put((weights, [trial.noise((case.rows, k), case.dtypes[1]) for k in depths]))
    merging: Any = wrappers.combined(jit(layers), dataclasses.replace(options, buckets=()))
    return functools.partial(merging.lower(*args).compile(), *args)


def _product(case: Case, x: jax.Array, weight: jax.Array, axis: int) -> jax.Array:
    if axis == 1 and not case.is_left:
        # As a tied head is written. With the transpose, XLA may widen it as it reads it.
        weight, axis = weight.T, 0
    pairs = [(x, (1,)), (weight.astype(x.dtype), (axis,))][:: -1 if case.is_left else 1]
    (lhs, left), (rhs, right) = pairs
    return lax.dot_general(lhs, rhs, ((left, right), ((), ())), None, case.dtypes[2])
