"""`explain` and `compare`. Like the decorator, they import the rewriter on first use."""

import dataclasses
from collections.abc import Callable
from typing import Any

from jaxfuse._base import failure
from jaxfuse._base.reports.comparison import Comparison
from jaxfuse._base.reports.report import Report

# A plan, and each function that it makes, holds its report under this name.
REPORT_ATTRIBUTE = "_jaxfuse_report"


def explain(fn: Any, /, *args: Any, **kwargs: Any) -> Report:
    """Report what `combine_parallel` does to `fn(*args, **kwargs)`, and why.

    It runs nothing, so `jax.ShapeDtypeStruct`s may stand in for arrays. A decorated function is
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
    from jaxfuse._engine.optimise import optimise, report_on
    from jaxfuse._engine.program import Outcome
    from jaxfuse._transform.carrying.lowering import inside_a_program
    from jaxfuse._transform.inspecting.capture import as_its_jit_takes_them, capture

    found = capture(fn, *as_its_jit_takes_them(fn, args, kwargs))
    with inside_a_program():
        program, options = found.program.low, found.options
        earlier, is_its_own = failure.earlier(options, program.used_inputs)
        if earlier and is_its_own:
            # JAX has kept what it compiled then.
            outcome = Outcome(program.source, notes=[failure.note(earlier)])
        else:
            outcome = optimise(program, options, found.setting, explaining=True, may_run=False)
        if earlier and not is_its_own:
            doubt = f"For a part of this call, or for another call: {failure.note(earlier)}"
            outcome = outcome._replace(notes=[*outcome.notes, doubt])
    report = report_on(program, outcome)
    return dataclasses.replace(report, weights=of_plan.weights) if of_plan else report


def compare(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Comparison:
    """Compile, run and time `fn(*args, **kwargs)` as written and rewritten.

    Both versions run many times, and so do their side effects. Nothing is donated, and Flax NNX
    state is left as it was.

    >>> import jax.numpy as jnp
    >>> result = compare(lambda x, a, b: x @ a + x @ b, *jnp.ones((3, 8, 8)))
    >>> result.max_error
    0.0
    """
    from jaxfuse._transform.inspecting.capture import as_its_jit_takes_them, capture
    from jaxfuse._transform.inspecting.comparison import timed

    return timed(capture(fn, *as_its_jit_takes_them(fn, args, kwargs)))
