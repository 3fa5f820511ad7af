"""Under `--compare`: whether a rewritten step and the plain one agree, on one call's arguments.

They agree if no result differs by more than a small share: of itself, or of its change from an
input that it updates. Some steps enlarge any rounding, as Adam does where a gradient is nearly
zero. So a larger difference is weighed against the one that the plain step itself shows, once its
inputs are moved by that share.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxfuse._base import compat
from jaxfuse._base.compat import Jaxpr, aval, name_of
from jaxfuse._base.steps import Check
from jaxfuse._engine.racing import results, trial
from jaxfuse._transform.arguments.call import Call

# Times the effect of moving the inputs, which is itself a matter of chance.
MARGIN = 4
# A difference that moving the inputs explains is mentioned from this share of all floats. It is
# also what a step is allowed if its inputs cannot be moved.
NOTABLE_SHARE = 0.01
# The entries by which a result is paired with the input that it updates.
GLANCE = 64


def obstacle(jaxpr: Jaxpr) -> str | None:
    """Why a step must not run twice."""
    return "it has effects" if jaxpr.effects else trial.FOREIGN if trial.is_foreign(jaxpr) else None


class CrossCheck:
    """It runs each rewritten program once more, on copies of what the call donates."""

    def __init__(self, jaxpr: Jaxpr, call: Call, donated: Sequence[bool]) -> None:
        self._call, self._donated, self._share = call, donated, _share_for(jaxpr)
        floats = [x for x in call.arrays if _is_float(x)]
        # On other inputs, a `while_loop` might never end.
        self._may_move = bool(floats) and not trial.has_while(jaxpr)
        amplifies = compat.contains(jaxpr, lambda eqn: name_of(eqn) in ("scan", "random_bits"))
        self._is_sure = self._may_move and not amplifies
        self._found: dict[str, list[np.ndarray]] = {}
        self._arrays: list[Any] = []

    def before_the_call(self, programs: Mapping[str, Callable[..., Any]]) -> None:
        with trial.unnoticed():
            self._found = {name: self._run(x, self._copies()) for name, x in programs.items()}
            self._arrays = self._copies()

    @np.errstate(all="ignore")
    def after_the_call(self, plain: Callable[..., Any], result: Any) -> dict[str, Check]:
        """The finding for each rewritten program. `result` is the plain one's."""
        with trial.unnoticed():
            expected, inputs = map(results.samples, (jax.tree.leaves(result), self._arrays))
            updated = [_updated_input(x, inputs) for x in expected]
            changes = _changes(expected, updated, inputs)
            is_float = np.array(list(map(_is_float, expected)), bool)
            sizes, rounding = _norms(changes) * is_float, _norms(list(map(_last_digits, expected)))
            errors = {name: _distances(expected, x) for name, x in self._found.items()}
            share = self._share if self._may_move else max(self._share, NOTABLE_SHARE)
            allowed = share * sizes + MARGIN * rounding
            if self._may_move and not all((own <= allowed).all() for own in errors.values()):
                arrays = list(map(self._moved, self._arrays))
                inputs = results.samples(arrays)
                moved = _changes(self._run(plain, arrays), updated, inputs)
                # A move may leave a function's domain, which says nothing of its rounding.
                effects = _norms([b - a for a, b in zip(changes, moved)])
                allowed = np.maximum(allowed, MARGIN * effects)
        notable = max(NOTABLE_SHARE, self._share) * _norms(expected)[is_float].sum()

        def finding(own: np.ndarray) -> Check:
            if not (own <= allowed).all():
                return Check.WRONG if self._is_sure else Check.UNCLEAR
            return Check.AMPLIFIED if own[is_float].sum() > notable else Check.SAME

        return {name: finding(own) for name, own in errors.items()}

    def _run(self, program: Callable[..., Any], arrays: Any) -> list[np.ndarray]:
        args, kwargs = self._call.holding(arrays)
        return results.samples(jax.tree.leaves(program(*args, **kwargs)))

    def _copies(self) -> list[Any]:
        pairs = zip(self._call.arrays, self._donated, strict=True)
        return [jnp.copy(x) if own and isinstance(x, jax.Array) else x for x, own in pairs]

    def _moved(self, x: Any) -> Any:
        if not _is_float(x):
            return x
        if not np.ndim(x):
            return x * (1 + self._share)
        factors = 1 + self._share * np.random.default_rng(0).uniform(-1, 1, 4099)
        return x * np.resize(factors.astype(x.dtype), x.shape)


def _is_float(x: Any) -> bool:
    return jnp.issubdtype(jax.typeof(x).dtype, jnp.inexact)


def _updated_input(result: np.ndarray, inputs: Sequence[np.ndarray]) -> int | None:
    """The place of the nearest input of its type, if that is nearer than zero is."""
    alike = [i for i, x in enumerate(inputs) if (x.size, x.dtype) == (result.size, result.dtype)]
    gaps = _distances([result[:GLANCE]] * len(alike), [inputs[i][:GLANCE] for i in alike])
    is_near = alike and _is_float(result) and gaps.min() < _norms([result[:GLANCE]])[0]
    return alike[gaps.argmin()] if is_near else None


def _changes(
    found: Sequence[np.ndarray], updated: Sequence[int | None], inputs: Sequence[np.ndarray]
) -> list[np.ndarray]:
    return [_wide(x) - (0 if i is None else _wide(inputs[i])) for x, i in zip(found, updated)]


def _last_digits(x: np.ndarray) -> np.ndarray:
    return _wide(x) * (float(jnp.finfo(x.dtype).eps) if _is_float(x) else 0)


def _distances(expected: Sequence[np.ndarray], found: Sequence[np.ndarray]) -> np.ndarray:
    """Where a finite value is expected. Any other in its place is infinitely far."""
    pairs = zip(map(_wide, expected), map(_wide, found))
    norms = [np.linalg.norm((a - b)[np.isfinite(a)]) for a, b in pairs]
    return np.nan_to_num(norms, nan=np.inf, posinf=np.inf)


def _norms(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Of their finite entries."""
    return np.array([np.linalg.norm(x[np.isfinite(x)]) for x in map(_wide, arrays)])


def _wide(x: np.ndarray) -> np.ndarray:
    return x.astype(complex if np.iscomplexobj(x) else float)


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
