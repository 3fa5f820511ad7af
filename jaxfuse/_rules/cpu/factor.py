"""The "factor" rule: a triangular matrix that a batch shares gets one solve of many columns."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn
from jaxfuse._base.platforms import Work
from jaxfuse._choose.planner import Planner
from jaxfuse._graph.builder import entries, shape
from jaxfuse._graph.graph import Graph
from jaxfuse._graph.match import Form, Match, Stated
from jaxfuse._rules.cpu.small.regions import is_narrow_float
from jaxfuse._rules.named import Named

OPERATIONS = ["triangular_solve"]


def match(graph: Graph, eqn: JaxprEqn, planner: Planner) -> Match | None:
    (factor, b), axes = eqn.invars, range(len(shape(eqn.invars[0])))
    while spread := graph.producer(factor, "broadcast_in_dim"):
        factor, axes = spread.invars[0], [axes[a] for a in spread.params["broadcast_dimensions"]]
    whole, sizes = shape(eqn.invars[0]), dict(zip(axes, shape(factor)))
    shared = tuple(a for a, size in enumerate(whole[:-2]) if sizes.get(a, 1) != size)
    # In a narrower type XLA inverts blocks of the matrix, which spreads a NaN differently.
    if not shared or is_narrow_float(b):
        return None
    count, uses = math.prod(whole[:-2]), math.prod(whole[a] for a in shared)
    # As written, each matrix is copied, and then read by a call of its own.
    each = Work(factored=8, fused_products=whole[-1] ** 2)
    solving = Work(multiplications=entries(b) * whole[-1])
    replaced = each * (count / uses) + solving + Work(reads=2 * entries(b), writes=2 * entries(b))
    form = Form(_in_one_solve, factor, b, axes=tuple(axes), shared=shared, **eqn.params)
    return Match(form, stated=Stated(each * count + solving, replaced))


def _in_one_solve(
    a: jax.Array, b: jax.Array, *, axes: tuple[int, ...], shared: tuple[int, ...], **params: Any
) -> jax.Array:
    *batch, rows, columns = names = tuple(range(b.ndim))
    solved, free = (rows, columns) if params["left_side"] else (columns, rows)
    own, given = [x for x in batch if x not in shared], Named(b, names)
    sizes = [1 if x in shared else b.shape[x] for x in batch] + [b.shape[solved]] * 2
    a = lax.squeeze(lax.broadcast_in_dim(a, sizes, axes), shared)
    runs = [[solved], [*shared, free]][:: 1 if params["left_side"] else -1]
    x = lax.linalg.triangular_solve(a, given.merged(*([axis] for axis in own), *runs), **params)
    order = (*own, *runs[0], *runs[1])
    return Named(x.reshape([b.shape[axis] for axis in order]), order).in_order(names).array


def example_shared_covariance(count: Any = (300, 5), size: Any = (24, 3)) -> Any:
    def whitened(root: jax.Array, x: jax.Array) -> jax.Array:
        low = jnp.broadcast_to(
            root / size + 2 * jnp.eye(size, dtype=root.dtype), (count, size, size)
        )
        # With many columns, some builds of LAPACK make a NaN of an infinity.
        x = jnp.where(jnp.isinf(x), jnp.nan, x)
        return lax.linalg.triangular_solve(
            low, x[..., None].astype(low.dtype), left_side=True, lower=True
        )

    return whitened, [(size, size), (count, size)]
