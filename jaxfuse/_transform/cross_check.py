"""Under `--compare`: whether a rewritten step and the plain one agree, on one call's arguments.

They agree if no result differs by more than a small share. Some steps enlarge any rounding, as Adam
does where a gradient is nearly zero. So a larger difference is weighed against the one that the
plain step itself shows, once its inputs are moved by that share.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxfuse._base import compat
from jaxfuse._base.compat import Jaxpr, aval, name_of
from jaxfuse._base.steps import Check
from jaxfuse._engine import results, trial
from jaxfuse._transform.call import Call

# Times the effect of moving the inputs, which is itself a matter of chance.
MARGIN = 4
# Of all results together. A difference that moving the inputs explains is mentioned from here on.
NOTABLE_SHARE = 0.01


def obstacle(jaxpr: Jaxpr) -> str | None:
    """Why a step must not run twice."""
    return "it has effects" if jaxpr.effects else trial.FOREIGN if trial.is_foreign(jaxpr) else None


class CrossCheck:
    """It runs each rewritten program once more, on copies of what the call donates."""

    def __init__(self, jaxpr: Jaxpr, call: Call, donated: Sequence[bool]) -> None:
        self._call, self._donated, self._share = call, donated, _share_for(jaxpr)
        names = "scan", "while", "random_bits"
        self._may_amplify = compat.contains(jaxpr, lambda eqn: name_of(eqn) in names)
        self._found: dict[str, list[np.ndarray]] = {}
        self._arrays: list[Any] = []

    def before_the_call(self, programs: Mapping[str, Callable[..., Any]]) -> None:
        with trial.unnoticed():
            self._found = {name: self._run(x, self._copies()) for name, x in programs.items()}
            self._arrays = self._copies()

    def after_the_call(self, plain: Callable[..., Any], result: Any) -> dict[str, Check]:
        """The finding for each rewritten program. `result` is the plain one's."""
        with trial.unnoticed():
            expected = results.samples(jax.tree.leaves(result))
            sizes = results.distances(expected, [np.zeros_like(x) for x in expected])
            errors = {name: results.distances(expected, x) for name, x in self._found.items()}
            allowed = self._share * sizes
            if not all((own <= allowed).all() for own in errors.values()):
                moved = self._run(plain, map(self._moved, self._arrays))
                allowed = np.maximum(allowed, MARGIN * results.distances(expected, moved))
        return {name: self._finding(own, allowed, sizes) for name, own in errors.items()}

    def _finding(self, errors: np.ndarray, allowed: np.ndarray, sizes: np.ndarray) -> Check:
        if not (errors <= allowed).all():
            return Check.UNCLEAR if self._may_amplify else Check.WRONG
        is_notable = errors.sum() > max(NOTABLE_SHARE, self._share) * sizes.sum()
        return Check.AMPLIFIED if is_notable else Check.SAME

    def _run(self, program: Callable[..., Any], arrays: Any) -> list[np.ndarray]:
        args, kwargs = self._call.holding(arrays)
        return results.samples(jax.tree.leaves(program(*args, **kwargs)))

    def _copies(self) -> list[Any]:
        pairs = zip(self._call.arrays, self._donated, strict=True)
        return [jnp.copy(x) if own and isinstance(x, jax.Array) else x for x, own in pairs]

    def _moved(self, x: Any) -> Any:
        if not (getattr(x, "ndim", 0) and jnp.issubdtype(x.dtype, jnp.inexact)):
            return x
        factors = 1 + self._share * np.random.default_rng(0).uniform(-1, 1, 4099)
        return x * np.resize(factors.astype(x.dtype), x.shape)


def _share_for(jaxpr: Jaxpr) -> float:
    """Two thirds of the digits of the coarsest type that the program computes in."""
    types = set()

    def note(eqn: Any) -> bool:
        own = (getattr(aval(x), "dtype", np.dtype(bool)) for x in eqn.outvars)
        types.update(x for x in own if jnp.issubdtype(x, jnp.inexact) and x.itemsize > 1)
        return False

    compat.contains(jaxpr, note)
    # An accelerator rounds the operands of a float32 product.
    rounded = {"cpu": (), "gpu": [jnp.float16]}.get(jax.default_backend(), [jnp.bfloat16])
    types.update(rounded if np.dtype("float32") in types else ())
    return max((float(jnp.finfo(x).eps) for x in types), default=0.0) ** (2 / 3)
