"""Compiled programs, found by what they compute and not by the trace that they came from.

Programs that differ only in their numbers and constants share one: what has been seen to vary
becomes an input.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Literal, Var
from jaxfuse._base import compat
from jaxfuse._base.compat import Atom, Jaxpr
from jaxfuse._base.jitted import jit
from jaxfuse._base.options import Options
from jaxfuse._base.recent import Recent, RecentByContext
from jaxfuse._engine.program import Program
from jaxfuse._transform.carrying import fingerprints
from jaxfuse._transform.carrying.primitive import call_p, call_program, program_in
from jaxfuse._transform.watching.seen import with_calls_seen


class _Executable(NamedTuple):
    function: Callable[..., list[Any]]
    # The keys of the values that are compiled in, by their places among literals and constants.
    fixed: dict[int, Hashable]


def kept_for(options: Options) -> Recent:
    """What one decorated function keeps, for JAX's current settings."""
    return options.kept.within(compat.context())


def apart(options: Options) -> Options:
    """Options with a cache of their own: JAX would never free an entry that led to its cache."""
    return dataclasses.replace(options, kept=RecentByContext())


def compiled(
    program: Program,
    options: Options,
    name: str,
    constants: Sequence[Any] = (),
    holds_still: bool = True,
) -> Callable[..., list[Any]]:
    """A function of the program's inputs after its `constants`. Only call it: never transform it.

    Unless it `holds_still`, its constants are inputs from the start, and so are not kept alive.
    """
    source, kept = program.low.source, kept_for(options)
    literals = _literals(source)
    values = [*(x.val for x in literals), *constants]
    key = fingerprints.without_literals(source), len(constants), program.bucketed, options
    found: _Executable | None = kept.get(key)
    places = range(len(values) if holds_still else len(literals)) if found is None else found.fixed
    fixed = {place: fingerprints.of_value(values[place]) for place in places}
    if found is None or found.fixed != fixed:
        fixed = {place: x for place, x in fixed.items() if found is None or found.fixed[place] == x}
        found = _Executable(_jitted(program, apart(options), name, values, fixed), fixed)
    # A hit is stored again, or the traces of a step count would push it out.
    kept[key] = found
    varying = [x for place, x in enumerate(values) if place not in found.fixed]
    # Explicitly, which a transfer guard allows.
    varying = [x if isinstance(x, jax.Array | jax.Ref) else jax.device_put(x) for x in varying]
    return functools.partial(found.function, *varying) if varying else found.function


def _literals(jaxpr: Jaxpr) -> list[Literal]:
    atoms = (*(x for eqn in jaxpr.eqns for x in eqn.invars), *jaxpr.outvars)
    return [x for x in atoms if isinstance(x, Literal)]


def _jitted(
    program: Program, options: Options, name: str, values: Sequence[Any], fixed: dict[int, Any]
) -> Any:
    source = program.low.source
    literals = _literals(source)
    atoms: list[Atom] = [x if i in fixed else Var(x.aval) for i, x in enumerate(literals)]
    lifted, rest = [x for x in atoms if isinstance(x, Var)], iter(atoms)

    def replaced(old: Sequence[Atom]) -> list[Atom]:
        return [next(rest) if isinstance(x, Literal) else x for x in old]

    eqns = [eqn.replace(invars=replaced(eqn.invars)) for eqn in source.eqns]
    outputs = replaced(source.outvars)
    whole = compat.rebuilt(source, [*lifted, *source.invars], outputs, eqns, source.effects)
    paths, bucketed = [None] * len(lifted) + list(program.paths), program.bucketed
    # The fixed values, by their places among the inputs.
    held = {len(lifted) + i - len(literals): values[i] for i in fixed if i >= len(literals)}

    def run(*inputs: Any) -> list[Any]:
        operands = list(inputs)
        for index, constant in held.items():
            operands.insert(index, constant)
        return call_program(whole, operands, options, paths, bucketed)

    run.__name__ = run.__qualname__ = name
    return with_calls_seen(jit(run), options)


def evaluate(*args: Any, **params: Any) -> Any:
    """Run an equation of one of our primitives."""
    program = program_in(params)
    # To find the operation that made a NaN, JAX runs a function again, and expects no `jit`.
    if jax.config.jax_disable_jit or jax.config.jax_debug_nans or jax.config.jax_debug_infs:
        return compat.evaluate(program.source, *args)
    return compiled(program, params["options"], call_p.name)(*args)
