"""Under `enable`, a program travels in a `jit` of JAX's own, which we know by its name.

A script may hand a jitted function to any tool that reads jaxprs, such as Pallas or `sparsify`, and
those know `jit` but not our primitive. This replaces the rule that lowers every `jit`, which is why
the decorator, which changes nothing else in its process, does not work in this way.
"""

import functools
from collections.abc import Sequence
from typing import Any

from jax.extend.core import Var
from jax.extend.core.primitives import jit_p
from jax.interpreters import mlir
from jaxfuse._base import compat, failure
from jaxfuse._base.options import Options
from jaxfuse._engine.bucketed import Axes
from jaxfuse._engine.program import Program
from jaxfuse._engine.rewrite import for_derivatives
from jaxfuse._transform.carrying import lowering


class _Name(str):
    """JAX's transformations hand it on as it is. It holds nothing of the user's."""

    options: Options
    paths: dict[Var, str | None]
    bucketed: Axes
    # The options for a program with other inputs, which a transformation has made of this one.
    derived_options: Options


def bind(name: str, program: Program, options: Options, operands: Sequence[Any]) -> list[Any]:
    _take_over_lowering()
    marked = _Name(name)
    marked.options, marked.derived_options = options, for_derivatives(program.source, options)
    marked.paths = dict(zip(program.source.invars, program.paths))
    marked.bucketed = program.bucketed
    return jit_p.bind(*operands, **compat.jit_params(program.source) | {"name": marked})


@functools.cache
def _take_over_lowering() -> None:
    lower_any_jit = compat.lowering_rule(jit_p)

    def lower(context: Any, *args: Any, **params: Any) -> Any:
        name = params["name"]
        if isinstance(name, _Name) and lowering.is_outermost():
            with failure.survivable(name.options):
                return _lower(context, args, name, params["jaxpr"])
        return lower_any_jit(context, *args, **params)

    mlir.register_lowering(jit_p, lower, cacheable=False)


def _lower(context: Any, args: Sequence[Any], name: _Name, jaxpr: compat.Jaxpr) -> Any:
    source = compat.with_constants_held(jaxpr)
    options = name.options if name.paths.keys() >= {*source.invars} else name.derived_options
    program = Program(source, list(map(name.paths.get, source.invars)), name.bucketed).low
    return lowering.lower(context, args, program, options, str(name))
