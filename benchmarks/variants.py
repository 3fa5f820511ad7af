"""by_hand; the policies always, auto and measure; packed (inference only);
unraced: "auto" without its race on a GPU;
lean: `jax.jit` with the compiler option that schedules for low memory;
read: the time to read the weights once; no_RULE: "auto" without a rule, or `ablate` for each;
the peers enzyme, torch, relax and numpy; on a GPU, XLA's DotMerger merger_off and merger_raised."""

import importlib
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import jaxfuse
from jaxfuse._base import timing
from jaxfuse._base.options import POLICIES, RULES

from benchmarks.peers import numpy_operations
from benchmarks.workloads import WORKLOADS as CORE
from benchmarks.workloads import Workload

ABLATIONS = [f"no_{rule}" for rule in RULES]
MERGER_MIB = {"merger_off": 0, "merger_raised": 1024}
LEAN = "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"
NAMES = [
    "by_hand",
    *POLICIES,
    "unraced",
    "packed",
    "read",
    "lean",
    *ABLATIONS,
    "enzyme",
    "torch",
    "relax",
    "numpy",
    *MERGER_MIB,
]
# Each peer is timed with and without its one setting that sometimes pays and sometimes does not.
PEERS = {"enzyme": ("enzyme", "enzyme_gradients"), "torch": ("pytorch", "concat_linear")}


@dataclass
class Variant:
    call: Callable[[], Any]
    as_jax: Callable[[Any], Any] = lambda result: result
    text: str | None = None
    temp_bytes: int | None = None
    first_call: float = 0.0


def expand(names: list[str]) -> list[str]:
    names = [n for name in names for n in (ABLATIONS if name == "ablate" else [name])]
    return list(dict.fromkeys(names + (list(MERGER_MIB) if jax.default_backend() == "gpu" else [])))


def build(name: str, workload: str, work: Workload) -> Iterator[Variant]:
    """Nothing, if the variant does not apply to the workload."""
    params, *rest = work.args
    training = any(word in workload for word in ("train", "finetune", "svi"))
    if name == "jit":
        yield compiled(work.step, work.args)
    elif name in MERGER_MIB:
        yield compiled(work.step, work.args, xla_gpu_dot_merger_threshold_mb=MERGER_MIB[name])
    elif name == "lean" and jax.default_backend() == "cpu":
        yield compiled(work.step, work.args, xla_cpu_scheduler_type=LEAN)
    elif name in POLICIES:
        yield compiled(jaxfuse.combine_parallel(work.step, policy=name), work.args)
    elif name == "unraced":
        yield compiled(jaxfuse.combine_parallel(work.step, time_budget=0), work.args)
    elif name in ABLATIONS:
        fused = jaxfuse.combine_parallel(work.step, without=name.removeprefix("no_"))
        yield compiled(fused, work.args)
    elif name == "by_hand" and work.by_hand:
        yield compiled(
            work.by_hand, (work.pack_by_hand(params) if work.pack_by_hand else params, *rest)
        )
    elif name == "packed" and not training:
        plan = jaxfuse.prepack(work.step, *work.args)
        yield compiled(plan.apply, (plan.pack(params), *rest))
    elif name == "read" and "decode" in workload:
        yield reading(params)
    elif name == "numpy" and (call := numpy_operations.prepare(workload, work)):
        yield Variant(call)
    elif name in PEERS:
        module, setting = PEERS[name]
        prepare = importlib.import_module(f"benchmarks.peers.{module}").prepare
        # Enzyme-JAX aborts the process when it differentiates a recurrent cell's scan.
        is_plain = workload in CORE and not workload.startswith("lstm")
        matters = is_plain and ("_train" in workload) == (name == "enzyme")
        for value in (True, False) if matters else (name != "enzyme",):
            if call := prepare(workload, work, **{setting: value}):
                yield Variant(call, getattr(call, "as_jax", Variant.as_jax))


def compiled(step: Callable[..., Any], args: tuple[Any, ...], **options: Any) -> Variant:
    lowered = jax.jit(step).lower(*args)
    program = lowered.compile(options or None)
    text = None if options else anonymous(lowered.as_text())
    return Variant(
        partial(program, *args), text=text, temp_bytes=program.memory_analysis().temp_size_in_bytes
    )


def timed(calls: Sequence[timing.Call], count: int) -> list[tuple[float, ...]]:
    """For each call, its seconds in each of `count` rounds."""
    return list(zip(*itertools.islice(timing.rounds(calls), count)))


def anonymous(text: str) -> str:
    """A program without its name and the order of its arguments, which a plan's dict changes."""
    numbers: dict[str, int] = {}
    body = re.sub(r"module @.*|func.func public @main.*", "", text)
    return re.sub(r"%arg\d+", lambda arg: f"%arg{numbers.setdefault(arg[0], len(numbers))}", body)


def reading(params: Any) -> Variant:
    """The ceiling for decoding: one pass over all the weights, with every core."""
    flat = jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(params)])
    blocks = flat[: flat.size // 2**15 * 2**15].reshape(32, -1, 1024)
    return compiled(
        lambda blocks, v: [block @ v for block in blocks], (list(blocks), jnp.ones(1024))
    )


def relax_dots(workload: str, work: Workload) -> tuple[int, int, int] | None:
    """The dots as written, after TVM's pass, and after every legal merge of ours."""
    counts = importlib.import_module("benchmarks.peers.relax").dots_left(workload, work)
    if not counts or not counts[0]:
        return None
    forced = jaxfuse.combine_parallel(work.step, policy="always")
    return *counts, jaxfuse.explain(forced, *work.args).dots_after
