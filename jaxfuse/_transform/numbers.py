"""Python numbers that a function returns and is given again, such as a step count.

Such a number is traced, so that its next value needs no new compilation. The arithmetic that leads
to the returned numbers is repeated in Python: they stay exact, and nobody waits for the device.
"""

import itertools
import operator
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import jax
import jax.core
import numpy as np
from jaxfuse._transform.statics import Call

_OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "pow")},
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")},
    "div": operator.truediv,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shift_left": operator.lshift,
    "shift_right_arithmetic": operator.rshift,
}
# The operators that `jax.numpy` leaves as calls.
_CALLS = {"remainder": operator.mod, "floor_divide": operator.floordiv}


def is_number(leaf: Any) -> bool:
    return type(leaf) in (int, float, complex)


def fits(number: Any) -> bool:
    """Whether the device can hold it."""
    if isinstance(number, int):
        return abs(number) < 2 ** (63 if jax.config.jax_enable_x64 else 31)
    return jax.config.jax_enable_x64 or not 3e38 < abs(number) < float("inf")


class Feedback:
    """Notices which arguments of one function are numbers that it has returned."""

    def __init__(self) -> None:
        self._returned: deque[Any] = deque(maxlen=256)
        # By the hash of the arguments' structure, and a leaf's index in it.
        self._first: dict[tuple[int, int], Any] = {}
        self._fed: set[tuple[int, int]] = set()

    def note(self, results: Sequence[Any], arguments: Sequence[Any]) -> None:
        """A number that only passes through, such as a module's width, is not news."""
        if returned := set(filter(is_number, results)):
            self._returned.extend(returned.difference(filter(is_number, arguments)))

    def fed_back(self, call: Call) -> tuple[int, ...]:
        structure, found = hash(call.tree), []
        for index in call.static:
            value, place = call.leaves[index], (structure, index)
            if not is_number(value):
                continue
            if self._first.setdefault(place, value) != value and value in self._returned:
                self._fed.add(place)
            if place in self._fed:
                found.append(index)
        # Under a transformation a number stays static: `grad` needs a loop's length, for one.
        if found and any(isinstance(leaf, jax.core.Tracer) for leaf in call.leaves):
            return ()
        return tuple(found)


def choices(fed: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    """Which to trace, best first: some of them may steer Python code."""
    for size in dict.fromkeys([len(fed), len(fed) - 1, 1]):
        if 0 < size <= len(fed):
            yield from itertools.combinations(fed, size)


class Arithmetic:
    """The part of a jaxpr that Python can compute from its last `count` inputs alone.

    It stands in for the outputs at `wanted`, or with None for all that it can.
    """

    def __init__(self, jaxpr: Any, count: int, wanted: Collection[int] | None) -> None:
        self._inputs = jaxpr.invars[len(jaxpr.invars) - count :]
        self._steps: list[tuple[Callable[..., Any], list[Any], Any]] = []
        known, self._on_device = set(self._inputs), set()
        for eqn in jaxpr.eqns:
            variables = [x for x in eqn.invars if _is_variable(x)]
            operation = _operation(eqn) if variables and known.issuperset(variables) else None
            if operation is None:
                self._on_device.update(known.intersection(variables))
                continue
            operands = [x if _is_variable(x) else _in_python(x.val) for x in eqn.invars]
            self._steps.append((operation, operands, eqn.outvars[0]))
            known.add(eqn.outvars[0])
        self.outputs: dict[int, Any] = {}
        for index, x in enumerate(jaxpr.outvars):
            if _is_variable(x) and x in known:
                if x.aval.weak_type if wanted is None else index in wanted:
                    self.outputs[index] = x
                else:
                    self._on_device.add(x)
        for _, operands, result in reversed(self._steps):
            if result in self._on_device:
                self._on_device.update(x for x in operands if _is_variable(x))

    def run(self, numbers: Sequence[Any]) -> dict[int, Any] | None:
        """The outputs, or None if the device would not get what Python does."""
        values = dict(zip(self._inputs, numbers))
        try:
            for operation, operands, result in self._steps:
                values[result] = operation(*(values[x] if _is_variable(x) else x for x in operands))
        except (ArithmeticError, TypeError, ValueError):
            return None
        if not all(fits(values[x]) for x in self._on_device):
            return None
        return {index: values[x] for index, x in self.outputs.items()}


def _is_variable(atom: Any) -> bool:
    return type(atom).__name__ == "Var"


def _in_python(literal: Any) -> Any:
    # JAX's subclass of `float` has all of its digits, which an array of its type would not.
    return float(literal) if isinstance(literal, float) else np.asarray(literal).item()


def _operation(eqn: Any) -> Callable[..., Any] | None:
    name = eqn.primitive.name
    if len(eqn.outvars) != 1 or getattr(eqn.outvars[0].aval, "shape", None) != ():
        return None
    if name == "convert_element_type":
        return {"f": float, "i": int, "c": complex}.get(eqn.outvars[0].aval.dtype.kind)
    if name == "integer_pow":
        exponent = eqn.params["y"]
        return lambda x: x**exponent
    return _CALLS.get(eqn.params["name"]) if name == "jit" else _OPERATORS.get(name)
