"""Time a captured call as written and merged."""

import functools
import statistics
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxfuse._base import compat, given, timing
from jaxfuse._base.report import Comparison
from jaxfuse._engine.profiling import Profiler
from jaxfuse._transform import primitive
from jaxfuse._transform.capture import Captured
from jaxfuse._transform.transformations import call

ROUNDS = 21


def timed(found: Captured, rounds: int = ROUNDS) -> Comparison:
    for path, operand in zip(found.program.paths, found.operands):
        if isinstance(operand, jax.ShapeDtypeStruct):
            raise TypeError(
                f"compare needs arrays, but {path} is only a shape. Pass one, or use explain."
            )
    program, operands = found.program, [_on_device(x) for x in found.operands]

    def as_written(*values: Any) -> Any:
        return compat.evaluate(program.source, *values)

    def merged(*values: Any) -> Any:
        paths = {id(x): path for x, path in zip(values, program.paths) if path}
        return call(lambda: as_written(*values), found.options, paths, program.bucketed)

    profiler = Profiler(program.low.source)
    with primitive.as_written():
        labelled = jax.jit(functools.partial(compat.evaluate, profiler.jaxpr))
        versions = [labelled.lower(*operands).compile()]
    with given.offering(lambda: dict(zip(map(str, program.paths), operands))):
        versions.append(jax.jit(merged).lower(*operands).compile())
    # Each call gets its own copy of a ref, so that the caller's stays as it was.
    calls = [functools.partial(_run, version, operands) for version in versions]
    error = max(map(_difference, *(run() for run in calls)), default=0.0)
    before, after = timing.race(calls, rounds)
    low, middle, high = timing.speedup(before, after)
    memory = [getattr(version.memory_analysis(), "temp_size_in_bytes", 0) for version in versions]
    profile = profiler.entries(versions[0], calls[0])
    seconds = statistics.median(before), statistics.median(after)
    return Comparison(middle, (low, high), error, *seconds, *memory, profile=profile)


def _on_device(value: Any) -> Any:
    return jnp.asarray(value) if isinstance(value, np.ndarray) else value


def _run(compiled: Callable[..., Any], operands: list[Any]) -> Any:
    return compiled(*(jax.new_ref(x[...]) if type(x) is jax.Ref else x for x in operands))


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
