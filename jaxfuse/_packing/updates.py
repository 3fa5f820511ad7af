"""Refuse a function that updates Flax NNX state among packed weights, where it would be lost."""

import sys
from collections.abc import Callable
from typing import Any

import jax
from jaxfuse._transform.arguments import statics


def call_refusing_updates(fn: Callable[..., Any], params: Any, args: Any, kwargs: Any) -> Any:
    """`params` is our own copy of the tree, and is dropped after the call."""
    before = _state_in(params)
    if not before:
        return fn(params, *args, **kwargs)
    untouched = jax.tree.map(lambda leaf: leaf, (params, args, kwargs))
    result = fn(params, *args, **kwargs)
    is_touched = any(before.get(path) is not x for path, x in _state_in(params).items())
    if is_touched and (lost := _lost_updates(fn, *untouched)):
        raise ValueError(
            f"The function updates params{lost[0]}, but packed weights cannot keep that: each call "
            "would start from the same state, with the same dropout masks and statistics. Call "
            "model.eval() before prepack, or split that state off and pass it as another argument."
        )
    return result


def _state_in(params: Any, kind: str = "Variable") -> dict[str, Any]:
    if (nnx := sys.modules.get("flax.nnx")) is None:
        return {}
    variables = jax.tree.leaves_with_path(params, lambda node: isinstance(node, nnx.Variable))
    return {
        jax.tree_util.keystr((*path, *rest)): leaf
        for path, variable in variables
        if isinstance(variable, getattr(nnx, kind))
        for rest, leaf in jax.tree.leaves_with_path(variable)
    }


def _lost_updates(fn: Callable[..., Any], *given: Any) -> list[str]:
    """NNX's transformations assign to every variable, so only a trace shows which have changed."""
    from jax.interpreters import partial_eval as pe
    from jaxfuse._base import compat
    from jaxfuse._graph.bodies import input_behind

    old, new, streams = [], [], _state_in(given[0], "RngState")

    def run(*arrays: Any) -> list[Any]:
        (params, args, kwargs), _ = statics.with_arrays(given, {}, arrays)
        places = {id(x): index for index, x in enumerate(arrays)}
        old.append({path: places.get(id(x)) for path, x in _state_in(params).items()})
        results = filter(statics.is_array, jax.tree.leaves(fn(params, *args, **kwargs)))
        state = _state_in(params)
        new.extend(state)
        return [*state.values(), *results]

    arrays = filter(statics.is_traced, jax.tree.leaves(given))
    jaxpr, constants, _ = compat.trace(run, *arrays)
    is_result = [index >= len(new) for index in range(len(jaxpr.outvars))]
    is_used = pe.dce_jaxpr(jaxpr, is_result)[1]
    returned = set(map(id, jaxpr.outvars[len(new) :]))

    def is_lost(index: int, path: str) -> bool:
        if id(jaxpr.outvars[index]) in returned:
            return False
        if (place := old[0].get(path)) is None:
            return True
        place += len(constants)
        return input_behind(jaxpr, index) != place and (path not in streams or is_used[place])

    return [path for index, path in enumerate(new) if is_lost(index, path)]
