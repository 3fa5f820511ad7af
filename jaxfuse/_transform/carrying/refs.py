"""Run a program that uses its caller's refs. JAX cannot see through our primitive to those."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from jax.extend.core import JaxprEqn, Var
from jaxfuse._base import compat
from jaxfuse._base.compat import Jaxpr, is_ref
from jaxfuse._engine.rewrite import is_of_interest


def run_in_stages(
    jaxpr: Jaxpr, operands: Sequence[Any], merge: Callable[[Callable[[], Any]], Any]
) -> list[Any]:
    """Effects run as written. The pure work between them goes to `merge`, in few large stages."""
    values = dict(zip(jaxpr.invars, operands))
    stages = _stages(jaxpr)
    last_use = {
        x: n for n, eqns in stages for eqn in eqns for x in eqn.invars if isinstance(x, Var)
    }
    returned = {x for x in jaxpr.outvars if isinstance(x, Var)}
    for number, eqns in stages:
        used = (x for eqn in eqns for x in eqn.invars if isinstance(x, Var))
        inputs = list(dict.fromkeys(x for x in used if x in values))
        made = (var for eqn in eqns for var in eqn.outvars)
        outputs = [var for var in made if var in returned or last_use.get(var, -1) > number]
        stage = compat.rebuilt(jaxpr, inputs, outputs, eqns, frozenset())
        run = functools.partial(compat.evaluate, stage, *(values[x] for x in inputs))
        values.update(zip(outputs, merge(run) if number % 2 else run()))
    return [values[x] if isinstance(x, Var) else x.val for x in jaxpr.outvars]


def count_merged(jaxpr: Jaxpr) -> int:
    """How many stages have something to rewrite. XLA may run them side by side."""
    pure = (compat.with_eqns(jaxpr, eqns) for number, eqns in _stages(jaxpr) if number % 2)
    return sum(map(is_of_interest, pure))


def _stages(jaxpr: Jaxpr) -> list[tuple[int, list[JaxprEqn]]]:
    """Each equation as early as it can be: with effects in even stages, without in odd ones."""
    stages: dict[int, list[JaxprEqn]] = defaultdict(list)
    made_in: dict[Var, int] = {}
    last_effect = 0
    for eqn in jaxpr.eqns:
        number = max((made_in.get(x, 0) for x in eqn.invars if isinstance(x, Var)), default=0)
        if compat.observable(eqn.effects) or any(map(is_ref, (*eqn.invars, *eqn.outvars))):
            number = last_effect = max(last_effect, number + number % 2)
        else:
            number |= 1
        stages[number].append(eqn)
        made_in.update(dict.fromkeys(eqn.outvars, number))
    return sorted(stages.items())
