"""Enzyme-JAX, which rewrites a step's StableHLO before XLA compiles it."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
from enzyme_ad.jax import JaXPipeline, enzyme_jax_ir, full_optimization_pass_pipeline

from benchmarks.workloads import Workload


def prepare(
    name: str, work: Workload, *, enzyme_gradients: bool = True
) -> Callable[[], Any] | None:
    """Return a blocking call of the optimised step; the first call compiles.

    With `enzyme_gradients`, Enzyme optimises a training step's loss, differentiates it and
    optimises the result ("BothRev" in its benchmarks). Without, it only optimises the step as
    JAX differentiated it ("PostRev"), which merges no dots in these workloads.
    """
    optimise = enzyme_jax_ir(pipeline_options=JaXPipeline(full_optimization_pass_pipeline()))
    step = work.step
    if enzyme_gradients:
        loss = inspect.unwrap(step)  # the function that jax.value_and_grad wrapped
        step = jax.value_and_grad(optimise(loss))
    compiled = jax.jit(optimise(step))
    return lambda: jax.block_until_ready(compiled(*work.args))
