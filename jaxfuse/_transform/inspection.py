"""`explain` and `compare`."""

import dataclasses
import functools
import statistics
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxfuse._base import compat, timing
from jaxfuse._base.report import Comparison, Report
from jaxfuse._engine.optimise import optimise
from jaxfuse._engine.program import Outcome, Program
from jaxfuse._engine.rewrite import is_contraction
from jaxfuse._transform import primitive
from jaxfuse._transform.capture import capture

ROUNDS = 21
# A plan, and each function that it makes, holds its report under this name.
REPORT_ATTRIBUTE = "_jaxfuse_report"


def explain(fn: Any, /, *args: Any, **kwargs: Any) -> Report:
    """Report what `combine_parallel` does to `fn(*args, **kwargs)`, and why.

    It only traces, so `jax.ShapeDtypeStruct`s may stand in for arrays. A decorated function is
    explained with its own options, and any other with the defaults. `explain(plan)` shows how a
    plan from `prepack` stores each weight.

    >>> import jax
    >>> x = jax.ShapeDtypeStruct((1024, 512), "float32")
    >>> w = jax.ShapeDtypeStruct((512, 2), "float32")
    >>> report = explain(lambda x, heads: [x @ head for head in heads], x, [w] * 40)
    >>> report.dots_before, report.dots_after
    (40, 1)
    >>> report.groups[0].members[0].paths
    ('x', 'heads[0]')
    """
    of_plan: Report | None = getattr(fn, REPORT_ATTRIBUTE, None)
    if of_plan is not None and not args:
        return of_plan
    found = capture(fn, args, kwargs)
    program = found.program.low
    report = report_on(program, optimise(program, found.options, found.setting, explaining=True))
    return dataclasses.replace(report, weights=of_plan.weights) if of_plan else report


def report_on(program: Program, outcome: Outcome) -> Report:
    before = compat.count_eqns(program.source, is_contraction, as_written=True)
    after = (
        before
        if outcome.jaxpr is program.source
        else compat.count_eqns(outcome.jaxpr, is_contraction)
    )
    return Report(before, after, tuple(outcome.groups), tuple(outcome.notes))


def compare(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Comparison:
    """Compile, run and time `fn(*args, **kwargs)` as written and merged.

    Both versions run many times, and so do their effects. Nothing is donated, and Flax NNX state
    is left as it was.

    >>> import jax.numpy as jnp
    >>> result = compare(lambda x, a, b: x @ a + x @ b, *jnp.ones((3, 8, 8)))
    >>> result.max_error
    0.0
    """
    found = capture(fn, args, kwargs)
    for path, operand in zip(found.program.paths, found.operands):
        if isinstance(operand, jax.ShapeDtypeStruct):
            raise TypeError(
                f"compare needs arrays, but {path} is only a shape. Pass one, or use explain."
            )
    program, operands = found.program, [_on_device(x) for x in found.operands]

    def as_written(*values: Any) -> Any:
        return compat.evaluate(program.source, *values)

    def merged(*values: Any) -> Any:
        return primitive.call(lambda: as_written(*values), found.options, bucketed=program.bucketed)

    with primitive.as_written():
        versions = [jax.jit(as_written).lower(*operands).compile()]
    versions.append(jax.jit(merged).lower(*operands).compile())
    # Each call gets its own copy of a ref, so that the caller's stays as it was.
    calls = [functools.partial(_run, version, operands) for version in versions]
    error = max(map(_difference, *(call() for call in calls)), default=0.0)
    before, after = timing.race(calls, ROUNDS)
    low, middle, high = timing.speedup(before, after)
    memory = [getattr(version.memory_analysis(), "temp_size_in_bytes", 0) for version in versions]
    return Comparison(
        middle, (low, high), error, statistics.median(before), statistics.median(after), *memory
    )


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
