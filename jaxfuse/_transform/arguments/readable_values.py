"""Readable values: those that we can read in full, and so know to be unchanged."""

import dataclasses
import enum
import functools
import sys
import types
from collections.abc import Hashable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxfuse._base.jitted import is_jitted
from jaxfuse._transform.arguments.statics import is_hashable

_ATOMS = frozenset({int, bool, str, bytes, range, types.NoneType, types.EllipsisType})
_FIXED = np.dtype, np.ufunc, jnp.ufunc, jax.Device, jax.P, jax.sharding.Sharding, jax.sharding.Mesh
_FIXED_PACKAGES = frozenset({"builtins", "numpy", "ml_dtypes", "jax"})
# What Linen keeps for itself in a module that is not bound to variables.
_LINENS_OWN = frozenset({"_id", "_state", "_parent_ref"})


class _NotPlain(Exception):
    pass


def key_of(value: Any) -> Hashable | None:
    """Equal only for values that a function cannot tell apart. None if `value` is not plain."""
    try:
        return _key(value, ())
    except (_NotPlain, RecursionError):
        return None


def is_frozen(value: Any) -> bool:
    """Whether a readable value cannot be changed either."""
    if not dataclasses.is_dataclass(value) or isinstance(value, type):
        return is_hashable(value)
    instance: Any = value
    return instance.__dataclass_params__.frozen and is_hashable(value)


def _key(value: Any, holders: tuple[int, ...]) -> Hashable:
    kind = type(value)
    if kind in _ATOMS:
        return kind, value
    if kind in (float, complex) or isinstance(value, np.number | np.bool_):
        # 0.0 equals -0.0, and a NaN equals nothing.
        return kind, repr(value)
    if isinstance(value, _FIXED) or is_jitted(value):
        return kind, value
    if id(value) in holders:
        return holders.index(id(value))
    (label, parts), holders = _opened(value), (*holders, id(value))
    return kind, label, *[_key(part, holders) for part in parts]


def _opened(value: Any) -> tuple[Hashable, Iterable[Any]]:
    """What tells it from others of its type, and the values that it holds."""
    if isinstance(value, tuple | frozenset):
        return len(value), [*value, *getattr(value, "__dict__", {}).items()]
    # A callback may write to what can change, so an equal one will not do.
    if type(value) in (list, set, dict):
        return id(value), value.items() if type(value) is dict else value
    if type(value) is slice:
        return None, (value.start, value.stop, value.step)
    if isinstance(value, enum.Enum):
        return value, [value.value]
    if isinstance(value, types.FunctionType):
        return value, _held_by_function(value)
    if isinstance(value, jax.custom_jvp | jax.custom_vjp):
        return value, [getattr(value, name, None) for name in ("fun", "jvp", "fwd", "bwd")]
    if isinstance(value, types.MethodType):
        return value.__func__, [value.__self__]
    if isinstance(value, functools.partial):
        return None, (value.func, value.args, *value.keywords.items())
    if isinstance(value, types.BuiltinFunctionType):
        return value, () if isinstance(value.__self__, types.ModuleType) else [value.__self__]
    if isinstance(value, type):
        # Any other class may be a namespace of settings.
        is_layer = dataclasses.is_dataclass(value) and "__call__" in dir(value)
        if is_layer or _package(value.__module__) in _FIXED_PACKAGES:
            return value, ()
    elif dataclasses.is_dataclass(value):
        return _opened_dataclass(value)
    elif isinstance(value, getattr(sys.modules.get("flax.core"), "FrozenDict", ())):
        return None, value.items()
    raise _NotPlain


def _held_by_function(fn: types.FunctionType) -> list[Any]:
    try:
        held = [cell.cell_contents for cell in fn.__closure__ or ()]
    except ValueError:
        raise _NotPlain from None
    if _package(fn.__globals__.get("__name__")) in _FIXED_PACKAGES:
        return held
    return [*held, fn.__defaults__, fn.__kwdefaults__, vars(fn)]


def _opened_dataclass(instance: Any) -> tuple[Hashable, Iterable[Any]]:
    if isinstance(instance, getattr(sys.modules.get("flax.linen"), "Module", ())):
        return None, (item for item in vars(instance).items() if item[0] not in _LINENS_OWN)
    names = (field.name for field in dataclasses.fields(instance))
    found = {name: getattr(instance, name, None) for name in names}
    label = None if instance.__dataclass_params__.frozen else id(instance)
    return label, (found | getattr(instance, "__dict__", {})).items()


def _package(module: Any) -> str:
    return str(module).partition(".")[0]
