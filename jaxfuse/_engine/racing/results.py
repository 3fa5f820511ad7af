"""Whether a rewritten program and the plain one agree, on the same inputs.

They agree if no result differs by more than a small share: of itself, or of its change from an
input that it updates. Some programs enlarge any rounding, as Adam does where a gradient is nearly
zero. So a larger difference is weighed against the one that the plain program itself shows, once
its inputs are moved by that share.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jaxfuse._base import compat
from jaxfuse._base.compat import Jaxpr, aval, name_of
from jaxfuse._base.steps import Check
from jaxfuse._engine.racing import trial

# A sample holds this many entries of each array.
MOST_ENTRIES = 2**16
# Times the effect of moving the inputs, which is itself a matter of chance.
MARGIN = 4
# A difference that moving the inputs explains is mentioned from this share of all floats. It is
# also what a program is allowed if its inputs cannot be moved.
NOTABLE_SHARE = 0.01
# The entries by which a result is paired with the input that it updates.
GLANCE = 64
Samples = list[np.ndarray]


def samples(results: Sequence[Any]) -> Samples:
    """On the host, so that the device is free for the next program."""

    def sample(x: Any) -> np.ndarray:
        is_whole = getattr(x, "is_fully_addressable", True)
        whole = x if is_whole else multihost_utils.process_allgather(x, tiled=True)
        # A step that shares no factor with the size meets every row and column.
        steps = itertools.count(max(1, math.ceil(x.size / MOST_ENTRIES)))
        step = next(n for n in steps if math.gcd(n, x.size) == 1)
        return np.asarray(whole).ravel()[::step].copy()

    arrays: Any = (x for x in results if isinstance(x, jax.Array | np.ndarray | np.generic))
    plain = (
        jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x
        for x in arrays
    )
    return [sample(x) for x in plain if jnp.issubdtype(x.dtype, jnp.number) or x.dtype == bool]


@np.errstate(all="ignore")
def checked(
    jaxpr: Jaxpr,
    arrays: Sequence[Any],
    plain: Callable[[Sequence[Any]], Samples],
    expected: Samples,
    found: Mapping[str, Samples],
) -> dict[str, Check]:
    """The finding for each rewritten program. `plain` has given `expected` on these `arrays`."""
    # On other inputs, a `while_loop` might never end.
    may_move = any(map(is_float, arrays)) and not trial.has_while(jaxpr)
    amplifies = compat.contains(jaxpr, lambda eqn: name_of(eqn) in ("scan", "random_bits"))
    share, inputs = _share_for(jaxpr), samples(arrays)
    updated = [_updated_input(x, inputs) for x in expected]
    changes = _changes(expected, updated, inputs)
    are_floats = np.array(list(map(is_float, expected)), bool)
    errors = {name: _distances(expected, x) for name, x in found.items()}
    allowed = (share if may_move else max(share, NOTABLE_SHARE)) * _norms(changes) * are_floats
    allowed += MARGIN * _norms(list(map(_last_digits, expected)))
    if may_move and not all((own <= allowed).all() for own in errors.values()):
        others = [_moved(x, share) if is_float(x) else x for x in arrays]
        # Sampled first, since the call may donate them.
        moved_inputs = samples(others)
        moved = _changes(plain(others), updated, moved_inputs)
        # A move may leave a function's domain, which says nothing of its rounding.
        allowed = np.maximum(allowed, MARGIN * _norms([b - a for a, b in zip(changes, moved)]))
    notable = max(NOTABLE_SHARE, share) * _norms(expected)[are_floats].sum()

    def finding(own: np.ndarray) -> Check:
        if not (own <= allowed).all():
            return Check.WRONG if may_move and not amplifies else Check.UNCLEAR
        return Check.AMPLIFIED if own[are_floats].sum() > notable else Check.SAME

    return {name: finding(own) for name, own in errors.items()}


def is_float(x: Any) -> bool:
    return jnp.issubdtype(jax.typeof(x).dtype, jnp.inexact)


def float_types(jaxpr: Jaxpr) -> set[np.dtype]:
    """The floating-point types that a program computes in."""
    made = (aval(x) for eqn in compat.all_eqns(jaxpr) for x in eqn.outvars)
    return {x.dtype for x in made if hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.inexact)}


def _moved(x: Any, share: float) -> Any:
    return x * (trial.noise(x.shape, x.dtype, 0, 1, share) if np.ndim(x) else 1 + share)


def _updated_input(result: np.ndarray, inputs: Samples) -> int | None:
    """The place of the nearest input of its type, if that is nearer than zero is."""
    alike = [i for i, x in enumerate(inputs) if (x.size, x.dtype) == (result.size, result.dtype)]
    gaps = _distances([result[:GLANCE]] * len(alike), [inputs[i][:GLANCE] for i in alike])
    is_near = alike and is_float(result) and gaps.min() < _norms([result[:GLANCE]])[0]
    return alike[gaps.argmin()] if is_near else None


def _changes(found: Samples, updated: Sequence[int | None], inputs: Samples) -> Samples:
    return [_wide(x) - (0 if i is None else _wide(inputs[i])) for x, i in zip(found, updated)]


def _last_digits(x: np.ndarray) -> np.ndarray:
    return _wide(x) * (float(jnp.finfo(x.dtype).eps) if is_float(x) else 0)


def _distances(expected: Samples, found: Samples) -> np.ndarray:
    """Where a finite value is expected. Any other in its place is infinitely far."""
    pairs = zip(map(_wide, expected), map(_wide, found))
    norms = [np.linalg.norm((a - b)[np.isfinite(a)]) for a, b in pairs]
    return np.nan_to_num(norms, nan=np.inf, posinf=np.inf)


def _norms(arrays: Samples) -> np.ndarray:
    """The norm of each array's finite entries."""
    return np.array([np.linalg.norm(x[np.isfinite(x)]) for x in map(_wide, arrays)])


def _wide(x: np.ndarray) -> np.ndarray:
    return x.astype(complex if np.iscomplexobj(x) else float)


def _share_for(jaxpr: Jaxpr) -> float:
    """Two thirds of the digits of the coarsest type that the program computes in."""
    types: set[Any] = {x for x in float_types(jaxpr) if x.itemsize > 1}
    # An accelerator rounds the operands of a float32 product.
    rounded = {"cpu": (), "gpu": [jnp.float16]}.get(jax.default_backend(), [jnp.bfloat16])
    types.update(rounded if np.dtype("float32") in types else ())
    return max((float(jnp.finfo(x).eps) for x in types), default=0.0) ** (2 / 3)
