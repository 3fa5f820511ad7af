"""A vector times a narrow weight, as a sum of strips of the weight, each scaled by its part of it.

XLA:CPU makes one loop of that, on all threads, which widens each entry as it reads it. What is left
to store and to add up is the size of one strip.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var
from jaxfuse._base import compat
from jaxfuse._base.compat import Atom, aval
from jaxfuse._base.sequences import with_item
from jaxfuse._graph.builder import Builder, shape
from jaxfuse._graph.contraction import Contraction, Operand
from jaxfuse._graph.splice import can_splice, splice
from jaxfuse._rules import along

# The best first. From 16 strips, XLA no longer fuses them all.
COUNTS = (8, 9, 10, 7, 6, 11, 12, 5, 13, 4)
WIDE = jnp.dtype(jnp.float32)


def product(
    build: Builder, op: Contraction, vector: Operand, weight: Operand, steps: Sequence[JaxprEqn]
) -> Atom | None:
    """The result of `op` in float32, if it has this form. `steps` make its weight."""
    is_ordinary = op.is_symmetric and can_splice(build.graph, op.eqn.invars) and not weight.batch
    fits = vector.is_vector and weight.is_in_order and aval(op.result).dtype.itemsize <= 4
    if not is_ordinary or not fits or not weight.summed:
        return None
    summed, partners = zip(*sorted(zip(weight.summed, vector.summed)))
    depths = weight.sizes(summed)
    if not (found_cut := cut_for(depths)):
        return None
    index, size = found_cut
    in_order = build.transpose(vector.value, [*partners, *vector.free])
    factors = build.cast(build.reshape(in_order, depths), WIDE)
    # Casts and scales are applied to each strip, since XLA may not fuse them into several.
    found = along.region(build.graph, weight.value, summed[index], steps.__contains__)
    skips_rounding = not _rounding_matters(steps)
    in_float32 = _without_bfloat16 if skips_rounding else lambda eqn: eqn
    region = {in_float32(eqn): axes for eqn, axes in reversed(found.items())}
    whole: dict[Atom, Atom] = {}

    def widened(x: Atom) -> Atom:
        x = whole.get(x, x) if isinstance(x, Var) else x
        return build.cast(x, WIDE) if skips_rounding and aval(x).dtype == jnp.bfloat16 else x

    # A reshape, as of groups that have a scale each, can only come before the cut.
    for step in (in_float32(step) for step in steps if step not in found):
        whole[step.outvars[0]] = build.emit(
            step.primitive, *map(widened, step.invars), **step.params
        )

    def term(start: int) -> Atom:
        def cut(x: Atom, axis: int | None) -> Atom:
            if axis is None:
                return widened(x)
            return widened(*splice(build, _cut, whole.get(x, x), start=start, size=size, axis=axis))

        made, value = along.on_a_part(build.graph, region, size, cut), weight.value
        strip = made[value] if region and isinstance(value, Var) else cut(value, summed[index])
        return splice(build, _scaled, strip, cut(factors, index), axes=summed)[0]

    terms = map(term, range(0, depths[index], size))
    total = functools.reduce(functools.partial(build.apply, lax.add), terms)
    # Without the barrier, a library kernel takes the sum in, and has each strip widened for it.
    total = build.emit(lax.optimization_barrier_p, total)
    (ones,) = splice(build, _ones, sizes=with_item(depths, index, size))
    sides = [
        Operand(ones, (), tuple(range(len(summed))), ()),
        Operand(total, (), summed, weight.free),
    ]
    is_turned = weight.storage_order[-1] == "summed"
    result = op.emit(build, *(reversed(sides) if is_turned else sides), dtype=WIDE)
    return build.reshape(result, shape(op.result))


def cut_for(depths: Sequence[int]) -> tuple[int, int] | None:
    """Which of the axes that are summed is cut, and into strips of what size."""
    cuts = ((i, depth // n) for i, depth in enumerate(depths) for n in COUNTS if depth % n == 0)
    return next(cuts, None)


def _rounding_matters(steps: Sequence[JaxprEqn]) -> bool:
    """Whether they round to bfloat16 by a cast, or before a term that may cancel what is left.

    Otherwise float32 only brings a weight nearer to its true value.
    """
    has_rounded = False
    for step in steps:
        name, is_narrow = compat.name_of(step), aval(step.outvars[0]).dtype == jnp.bfloat16
        if name == "convert_element_type":
            old = aval(step.invars[0]).dtype
            if is_narrow and old.itemsize > 1 and old != jnp.bfloat16:
                return True
        elif name in ("add", "sub", "mul", "div"):
            if has_rounded and name in ("add", "sub"):
                return True
            has_rounded |= is_narrow
    return False


def _without_bfloat16(eqn: JaxprEqn) -> JaxprEqn:
    """Before JAX 0.12, rounding to it takes ten times as long as all the rest."""
    is_rounding = eqn.params.get("new_dtype", WIDE) == jnp.bfloat16
    return eqn.replace(params=eqn.params | {"new_dtype": WIDE}) if is_rounding else eqn


def _cut(x: jax.Array, *, start: int, size: int, axis: int) -> jax.Array:
    return lax.slice_in_dim(x, start, start + size, axis=axis)


def _scaled(strip: jax.Array, factors: jax.Array, *, axes: tuple[int, ...]) -> jax.Array:
    wide = lax.convert_element_type(strip, WIDE)
    return lax.mul(wide, lax.broadcast_in_dim(factors, strip.shape, axes))


def _ones(*, sizes: tuple[int, ...]) -> jax.Array:
    return lax.full(sizes, 1, WIDE)
