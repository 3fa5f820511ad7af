"""Time a captured call as written and merged."""

import dataclasses
import functools
import math
import statistics
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxfuse._base import allocator, ratios, timing
from jaxfuse._base.jitted import jit
from jaxfuse._base.reports import display
from jaxfuse._base.reports.comparison import Comparison
from jaxfuse._base.steps import ESTIMATED, WRITTEN
from jaxfuse._engine import memory_check
from jaxfuse._engine.profiling import Profiler
from jaxfuse._engine.racing import race
from jaxfuse._transform.carrying import lowering
from jaxfuse._transform.carrying.transformations import call_program
from jaxfuse._transform.inspecting.capture import Captured


def timed(found: Captured) -> Comparison:
    for path, operand in zip(found.program.paths, found.operands):
        if isinstance(operand, jax.ShapeDtypeStruct):
            raise TypeError(
                f"compare needs arrays, but {path} is only a shape. Pass one, or use explain."
            )
    program, operands = found.program, [_on_device(x) for x in found.operands]
    options = dataclasses.replace(found.options, watch=None)

    def merged(*values: Any) -> Any:
        return call_program(program.source, values, options, program.paths, program.bucketed)

    profiler = Profiler(program.low.source)
    with lowering.as_written():
        versions = [jit(profiler.function()).lower(*operands).compile()]
    versions.append(jit(merged).lower(*operands).compile())
    # Each call gets its own copy of a ref, so that the caller's stays as it was.
    calls = [functools.partial(_run, version, operands) for version in versions]
    error = _largest_difference(*(run() for run in calls))
    before, after = race.run(
        {WRITTEN: calls[0], ESTIMATED: calls[1]}, timing.Clock(), math.inf
    ).values()
    low, middle, high = ratios.speedup(before, after)
    memory = [x.temporary if x else 0 for x in map(memory_check.sizes_of, versions)]
    profile = profiler.entries(versions[0], calls[0])
    advice = _advice(calls[1])
    seconds = statistics.median(before), statistics.median(after)
    return Comparison(middle, (low, high), error, *seconds, *memory, profile=profile, advice=advice)


def _advice(call: timing.Call) -> str:
    if jax.default_backend() != "cpu" or allocator.is_keeping() or allocator.obstacle():
        return ""
    before = allocator.usage().faulted_bytes
    jax.block_until_ready(call())
    if (fresh := allocator.usage().faulted_bytes - before) <= allocator.NOTICEABLE_BYTES:
        return ""
    cost = f"Each call maps {display.size(fresh)} of memory afresh, and pays for its page faults."
    return f"{cost} {allocator.OFFER}"


def _on_device(value: Any) -> Any:
    return jnp.asarray(value) if isinstance(value, np.ndarray) else value


def _run(compiled: Callable[..., Any], operands: list[Any]) -> Any:
    return compiled(*(jax.new_ref(x[...]) if type(x) is jax.Ref else x for x in operands))


def _largest_difference(before: list[jax.Array], after: list[jax.Array]) -> float:
    """NaN if none shows, but a result has no finite entry in which one could."""
    error = max(map(_difference, before, after), default=0.0)
    floats = (x for x in before if jnp.issubdtype(x.dtype, jnp.inexact) and x.size)
    return math.nan if not error and not all(jnp.isfinite(x).any() for x in floats) else error


def _difference(a: jax.Array, b: jax.Array) -> float:
    """A NaN or an infinity that both have is no difference; one that only one has is infinite."""
    if a.dtype == jax.dtypes.float0:
        return 0.0
    if jnp.issubdtype(a.dtype, jax.dtypes.prng_key):
        a, b = jax.random.key_data(a), jax.random.key_data(b)
    wide = np.complex128 if jnp.iscomplexobj(a) else np.float64
    x, y = np.asarray(a).astype(wide), np.asarray(b).astype(wide)
    differ = ~((x == y) | (np.isnan(x) & np.isnan(y)))
    return float(
        np.nan_to_num(np.abs(x[differ] - y[differ]), nan=np.inf, posinf=np.inf).max(initial=0)
    )
