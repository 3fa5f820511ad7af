"""What jaxfuse itself costs: a cached call, tracing and lowering, and a warm tuning cache.

python -m benchmarks.overhead
"""

import gc
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import jaxfuse
from jaxfuse._base import ratios

from benchmarks import variants

FIRST_CALL = """
import sys, time, jax, jaxfuse
from benchmarks.workloads import WORKLOADS
work = WORKLOADS["lora_train"]()
step = jax.jit(jaxfuse.combine_parallel(work.step, policy=sys.argv[1]))
start = time.perf_counter()
jax.block_until_ready(step(*work.args))
print(time.perf_counter() - start)
"""


def deep(x: jax.Array, weights: list[jax.Array]) -> jax.Array:
    for gate, up in zip(weights[::2], weights[1::2]):
        x = jnp.tanh(x @ gate) * (x @ up)
    return x


def wide(x: jax.Array, weights: list[jax.Array]) -> list[jax.Array]:
    return [jnp.tanh(x @ w) for w in weights]


def cached_calls() -> None:
    print("A cached call, over the time of jax.jit's, with nothing merged:")
    unmerged = partial(jaxfuse.combine_parallel, rules=())
    for count in 2, 100:
        args = jnp.ones((4, 4)), [jnp.ones((4, 4)) for _ in range(count)]
        forms = {
            "jit(fused)": jax.jit(unmerged(deep)),
            "fused(jit)": unmerged(jax.jit(deep)),
            "no jit": unmerged(deep),
        }
        base, *times = variants.timed(
            [partial(fn, *args) for fn in (jax.jit(deep), *forms.values())], 101
        )
        shown = [f"{name} {ratios.speedup(t, base)[1]:.2f}x" for name, t in zip(forms, times)]
        print(f"  {count:3} weights ({1e6 * min(base):.0f} us): {', '.join(shown)}")


def lowering_seconds(model: Callable[..., Any], dots: int, policy: str | None) -> float:
    square, times = jax.ShapeDtypeStruct((16, 16), jnp.float32), []
    for _ in range(3):
        gc.collect()
        fn = (
            partial(model)
            if policy is None
            else jaxfuse.combine_parallel(partial(model), policy=policy)
        )
        start = time.perf_counter()
        jax.jit(fn).lower(square, [square] * dots)
        times.append(time.perf_counter() - start)
    return min(times)


def tracing() -> None:
    print("Tracing and lowering 6,000 dots: over jax.jit's time, and over the time for 600:")
    for model in deep, wide:
        times = {
            p: [lowering_seconds(model, n, p) for n in (600, 6000)]
            for p in (None, "auto", "always")
        }
        for policy, (small, large) in times.items():
            shown = f"{large / times[None][1]:.1f}x, {large / small:.0f}x"
            print(f"  {model.__name__} {policy or 'jax.jit':7} {large:.2f} s: {shown}")


def warm_cache() -> None:
    with tempfile.TemporaryDirectory() as folder:

        def first_call(policy: str) -> float:
            env = os.environ | {"JAXFUSE_CACHE_DIR": folder}
            return float(
                subprocess.check_output([sys.executable, "-c", FIRST_CALL, policy], env=env)
            )

        cold = first_call("measure")
        warm, auto = map(min, zip(*((first_call("measure"), first_call("auto")) for _ in range(3))))
    print(f'First call of lora_train: "measure" {cold:.1f} s cold, {warm / auto:.2f}x "auto" warm.')


if __name__ == "__main__":
    print(f"JAX {jax.__version__}")
    cached_calls()
    tracing()
    warm_cache()
