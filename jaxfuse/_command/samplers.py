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
from jaxfuse._base.jitted import jit
from jaxfuse._base.options import Options, disabled
from jaxfuse._base.steps import Watch

# JAX's names for the programs that only hash and then map each word. Inside a loop, as in `gamma`,
# or with several readers, the unrolled form can run more slowly.
_SAMPLERS = "uniform normal truncated_normal bernoulli gumbel threefry_split threefry_fold_in"
_PROGRAMS = frozenset(f"jit__{name}" for name in _SAMPLERS.split())


def take_over(options: Options, watch: Watch, undo: contextlib.ExitStack) -> None:
    # A policy function may veto any rewrite, and cannot be asked about this one.
    if "threefry" not in options.rules or callable(options.policy):
        return
    looped = compat.lowering_rule(threefry2x32_p, "cpu")
    unrolled = compat.lowering_rule(threefry2x32_p)

    def lower(context: Any, *args: Any) -> Any:
        name = compat.program_name(context)
        if name == "jit_" + _unrolled_bits.__name__:
            return unrolled(context, *args)
        if name not in _PROGRAMS or disabled():
            return looped(context, *args)
        watch.samplers += 1
        if watch.compares:
            with failure.survivable(options, "that is not timed"):
                _time_both_forms(context.avals_out[0].shape, watch)
        return unrolled(context, *args)

    register = functools.partial(mlir.register_lowering, threefry2x32_p, platform="cpu")
    undo.callback(register, looped)
    register(lower)


def _time_both_forms(shape: tuple[int, ...], watch: Watch) -> None:
    """Random bits of that shape stand in for the program, of which only a part is at hand."""
    from jaxfuse._engine.racing import trial

    def seconds(draw: Callable[..., jax.Array]) -> float:
        key = jax.ShapeDtypeStruct((2,), "uint32")
        lowered, start = jit(draw, static_argnums=1).lower(key, shape), watch.ledger.now()
        lowered.compile()
        return (watch.ledger.now() - start).uncached

    with watch.ledger.for_the_comparison(), trial.unnoticed():
        if shape not in watch.sampler_savings:
            watch.sampler_savings[shape] = seconds(_looped_bits) - seconds(_unrolled_bits)
    watch.ledger.saved_on_samplers += watch.sampler_savings[shape]


def _looped_bits(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return jax.random.bits(jax.random.wrap_key_data(key, impl="threefry2x32"), shape)


def _unrolled_bits(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return _looped_bits(key, shape)
