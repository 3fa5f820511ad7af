"""Keys that are equal only for programs that compute the same. In doubt, they differ."""

import dataclasses
import functools
import hashlib
import itertools
import operator
import types
import weakref
from collections.abc import Hashable
from typing import Any

import jax
import jax.core
import numpy as np
from jax.extend import core
from jaxfuse._base import compat
from jaxfuse._base.compat import Jaxpr
from jaxfuse._transform.arguments import readable_values, statics

# New at every trace, and of no effect on a program that is only run.
_RULES = {
    "custom_jvp_call": ("jvp_jaxpr_fun",),
    "custom_vjp_call": ("fwd_jaxpr_thunk", "bwd", "out_trees"),
    "remat2": ("policy",),
    "custom_vmap_call": ("rule",),
}
_COMPARED_BY_VALUE = (
    types.MethodType,
    types.BuiltinMethodType,
    jax.tree_util.PyTreeDef,
    jax.core.ShapedArray,
)


class _Hashed:
    """A key that is hashed only once."""

    def __init__(self, *parts: Hashable) -> None:
        self._parts, self._hash = parts, hash(parts)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Hashed) and self._parts == other._parts


class _Object:
    """Such as a callback, which reads what it holds when it runs."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __hash__(self) -> int:
        return hash(type(self._value))

    def __eq__(self, other: object) -> bool:
        try:
            return isinstance(other, _Object) and _alike(self._value, other._value, False)
        except (RecursionError, ValueError):
            return False


# An inner `jit` keeps its body from one trace to the next.
_of_bodies: weakref.WeakKeyDictionary[Jaxpr, Hashable] = weakref.WeakKeyDictionary()


def without_literals(jaxpr: Jaxpr) -> Hashable:
    """Whatever the values of its own literals. Those of the bodies in it do count."""
    return _of_jaxpr(jaxpr, with_literals=False)


def of_parameters(params: dict[str, Any]) -> Hashable:
    """The fingerprint of an equation's parameters, with its bodies."""
    return tuple((name, _of_parameter(value)) for name, value in params.items())


def of_object(value: Any) -> Hashable:
    """The fingerprint of a callback or the like. It equals that of one that does the same."""
    return _Object(value)


def of_value(value: Any) -> Hashable:
    """The fingerprint of a literal or a constant."""
    if isinstance(value, jax.Array | jax.Ref):
        return _Object(value)
    if isinstance(value, int | float | complex):
        return repr(value)
    array = np.asarray(value)
    data = array.tobytes()
    return array.dtype, array.shape, hashlib.sha256(data).digest() if array.ndim else data


def _of_jaxpr(jaxpr: Jaxpr, with_literals: bool) -> Hashable:
    body = compat.opened(jaxpr)
    inputs = [*body.constvars, *body.invars]
    numbers = {var: number for number, var in enumerate(inputs)}

    def operand(x: Any) -> Hashable:
        if isinstance(x, core.Var):
            return numbers[x]
        return x.aval, with_literals and of_value(x.val)

    parts = [tuple(var.aval for var in inputs), *map(of_value, getattr(jaxpr, "consts", ()))]
    for eqn in body.eqns:
        skipped = _RULES.get(eqn.primitive.name, ())
        params = of_parameters({k: x for k, x in eqn.params.items() if k not in skipped})
        parts.append((eqn.primitive, eqn.ctx, params, *map(operand, eqn.invars)))
        numbers.update({var: len(numbers) + i for i, var in enumerate(eqn.outvars)})
    return _Hashed(*parts, tuple(map(operand, body.outvars)))


def _of_parameter(value: Any) -> Hashable:
    if value is None or type(value) in (int, bool, str):
        return value
    if isinstance(value, tuple | list):
        return tuple(map(_of_parameter, value))
    if isinstance(value, float | complex | np.ndarray | np.generic):
        return of_value(value)
    if isinstance(compat.opened(value), core.Jaxpr):
        if value not in _of_bodies:
            _of_bodies[value] = _of_jaxpr(value, with_literals=True)
        return _of_bodies[value]
    if _is_jaxs_dataclass(value) and not callable(value):
        # Such as Pallas's, which hold jaxprs.
        fields = (getattr(value, field.name, None) for field in dataclasses.fields(value))
        return type(value), *map(_of_parameter, fields)
    return value if statics.is_hashable(value) and not callable(value) else _Object(value)


def _alike(a: Any, b: Any, is_jaxs: bool) -> bool:
    """Whether `a` can run in place of `b`. A list or a dict that `is_jaxs` never changes."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, tuple) or (is_jaxs and isinstance(a, list)):
        return len(a) == len(b) and all(_alike(x, y, is_jaxs) for x, y in zip(a, b))
    if is_jaxs and isinstance(a, dict):
        return _alike(tuple(a.items()), tuple(b.items()), False)
    if isinstance(a, types.FunctionType):
        is_jaxs = a.__globals__.get("__name__", "").startswith("jax.")
        is_same_code = a.__code__ is b.__code__ and a.__globals__ is b.__globals__
        # Users' variables that are equal now may not stay so, as with two counters.
        cells = zip(a.__closure__ or (), b.__closure__ or ())
        is_steady = is_jaxs or all(itertools.starmap(operator.is_, cells))
        return is_same_code and is_steady and _alike(_held(a), _held(b), is_jaxs)
    if isinstance(a, functools.partial):
        return _alike(
            (a.func, a.args, *a.keywords.items()), (b.func, b.args, *b.keywords.items()), False
        )
    if _is_jaxs_dataclass(a):
        names = [field.name for field in dataclasses.fields(a)]
        return all(_alike(getattr(a, name), getattr(b, name), True) for name in names)
    if isinstance(a, _COMPARED_BY_VALUE):
        return a == b
    # Nor may the fields of two objects.
    key = None if dataclasses.is_dataclass(a) else readable_values.key_of(a)
    return key is not None and key == readable_values.key_of(b)


def _is_jaxs_dataclass(value: Any) -> bool:
    return type(value).__module__.startswith("jax.") and dataclasses.is_dataclass(value)


def _held(fn: types.FunctionType) -> tuple[Any, ...]:
    cells = (cell.cell_contents for cell in fn.__closure__ or ())
    return *cells, fn.__defaults__, *(fn.__kwdefaults__ or {}).items()
