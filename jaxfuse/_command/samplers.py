"""Apply the rule "threefry" to JAX's own random functions, where a script calls them with no `jit`.

They initialise every model, and each shape is compiled anew. On a CPU, JAX makes the hash a loop,
which takes up to twenty times as long to compile as the unrolled form of its other platforms.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.random import threefry2x32_p
from jax.interpreters import mlir
from jaxfuse._base import compat, failure
from jaxfuse._base.compat import Shape
from jaxfuse._base.jitted import jit
from jaxfuse._base.options import Options, disabled
from jaxfuse._base.steps import Watch

# JAX's names for the programs that only hash and then map each word. Inside a loop, as in `gamma`,
# or with several readers, the unrolled form can run more slowly.
# Each has a call that makes much the same program for a hash of some shape.
_PROGRAMS: dict[str, Callable[[jax.Array, Shape], Any]] = {
    "jit__uniform": jax.random.uniform,
    "jit__normal": jax.random.normal,
    "jit__gumbel": jax.random.gumbel,
    "jit__truncated_normal": lambda key, shape: jax.random.truncated_normal(key, -2, 2, shape),
    "jit__bernoulli": lambda key, shape: jax.random.bernoulli(key, shape=shape),
    "jit__threefry_split": jax.random.split,
    "jit__threefry_fold_in": lambda key, _: jax.random.fold_in(key, 0),
}
_TIMED_LOOP, _TIMED_UNROLLED = "jaxfuse_looped_sampler", "jaxfuse_unrolled_sampler"


def take_over(options: Options, watch: Watch, undo: contextlib.ExitStack) -> None:
    # A policy function may veto any rewrite, and cannot be asked about this one.
    if "threefry" not in options.rules or callable(options.policy):
        return
    looped = compat.lowering_rule(threefry2x32_p, "cpu")
    unrolled = compat.lowering_rule(threefry2x32_p)

    def lower(context: Any, *args: Any) -> Any:
        name = compat.program_name(context)
        if name == f"jit_{_TIMED_UNROLLED}":
            return unrolled(context, *args)
        if name not in _PROGRAMS or disabled():
            return looped(context, *args)
        watch.samplers += 1
        if watch.compares:
            with failure.survivable(options, "that is not timed"):
                _time_both_forms(_PROGRAMS[name], context.avals_out[0].shape, watch)
        return unrolled(context, *args)

    register = functools.partial(mlir.register_lowering, threefry2x32_p, platform="cpu")
    undo.callback(register, looped)
    register(lower)


def _time_both_forms(draw: Callable[[jax.Array, Shape], Any], shape: Shape, watch: Watch) -> None:
    """`draw` stands in for the program that is being lowered, of which only a part is at hand."""
    from jaxfuse._engine.racing import trial

    def seconds(name: str) -> float:
        def program(key: jax.Array) -> Any:
            return draw(jax.random.wrap_key_data(key, impl="threefry2x32"), shape)

        program.__name__ = name
        lowered, start = jit(program).lower(jax.ShapeDtypeStruct((2,), "uint32")), ledger.now()
        lowered.compile()
        return (ledger.now() - start).uncached

    with (ledger := watch.ledger).for_the_comparison(), trial.unnoticed():
        ledger.saved_on_samplers += seconds(_TIMED_LOOP) - seconds(_TIMED_UNROLLED)
