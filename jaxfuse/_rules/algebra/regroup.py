"""The "regroup" rule: `(a @ b) @ c` becomes `a @ (b @ c)`, and `x @ (w + a @ b)` stays factored.

Other brackets make other intermediate values, so the product runs under the guard of `brackets`.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var
from jaxfuse._base.compat import Atom, aval, name_of
from jaxfuse._choose.planner import Planner
from jaxfuse._graph.builder import shape
from jaxfuse._graph.contraction import Contraction
from jaxfuse._graph.graph import Graph
from jaxfuse._graph.match import Form, Guard, Match
from jaxfuse._graph.pinning import written_precision
from jaxfuse._graph.sharding import axis_labels
from jaxfuse._graph.splice import can_splice
from jaxfuse._rules.algebra import brackets

OPERATIONS = ["dot_general"]
# Axes with the same number correspond.
Labels = tuple[int, ...]
# The multiplications must be halved, although the guard's probes triple them.
LEAST_SAVING = 6
# The label of the guard's probes.
PROBE = -1


class Chain(NamedTuple):
    """The axes of `(first . second) . other`, where `second` is to meet `other` first."""

    first: Labels
    second: Labels
    inner: Labels
    other: Labels
    # The axes of the new inner product, `second . other`.
    middle: Labels
    result: Labels

    @property
    def sides(self) -> list[list[int]]:
        """The axes of the result that run along a row, and those that run along a column."""
        axes = range(len(self.result))
        return [[a for a in axes if self.result[a] not in own] for own in (self.other, self.inner)]


class Product(NamedTuple):
    """`value` is `base + scale * dot`, by way of `steps`."""

    dot: JaxprEqn
    value: Var
    steps: Sequence[JaxprEqn] = ()
    scale: Atom | None = None
    base: Atom | None = None


def match(graph: Graph, dot: JaxprEqn, planner: Planner) -> Match | None:
    product = _follow(graph, dot)
    users = [x for x in graph.users[product.value] if x and name_of(x) == "dot_general"]
    members = [dot, *users]
    if len(set(users)) < len(graph.users[product.value]):
        return None
    if not all(_is_alike(graph, each, like=dot) for each in members):
        return None
    orders = [min(_orders(graph, product, user), key=lambda order: order[0]) for user in users]
    replaced = members if product.base is None else [dot]
    # A product of a loop's constants is made once, before the loop.
    written = sum(
        Contraction.of(eqn).multiplications / min(graph.runs, graph.reuse_of(eqn.invars))
        for eqn in replaced
    )
    if LEAST_SAVING * sum(cost for cost, *_ in orders) > written:
        return None
    extras = {k: x for k, x in [("scale", product.scale), ("base", product.base)] if x is not None}
    forms = {
        user: Form(
            _regrouped,
            *operands,
            *extras.values(),
            chain=chain,
            names=tuple(extras),
            sizes=shape(user.outvars[0]),
        )
        for user, (_, chain, operands) in zip(users, orders)
    }
    guard = Guard(_keeps_its_digits, is_after=True, is_rare=True)
    return Match(forms, members, product.steps, guard)


def _follow(graph: Graph, dot: JaxprEqn) -> Product:
    """A subtraction is not followed: its terms may be there to cancel."""
    found = Product(dot, dot.outvars[0])
    for name in "mul", "add":
        user = graph.sole_user(found.value)
        if user is None or name_of(user) != name or aval(user.outvars[0]) != aval(found.value):
            continue
        (other,) = (x for x in user.invars if x is not found.value)
        if shape(other) == (() if name == "mul" else shape(found.value)):
            part = {"scale" if name == "mul" else "base": other}
            found = found._replace(value=user.outvars[0], steps=[*found.steps, user], **part)
    return found


def _is_alike(graph: Graph, eqn: JaxprEqn, like: JaxprEqn) -> bool:
    values, dtype = (*eqn.invars, *eqn.outvars), aval(like.outvars[0]).dtype
    return (
        dtype in (jnp.float32, jnp.float64)
        and all(aval(x).dtype == dtype for x in values)
        and (eqn.ctx, written_precision(eqn)) == (like.ctx, written_precision(like))
        and Contraction.of(eqn).is_symmetric
        and can_splice(graph, values)
    )


def _orders(graph: Graph, product: Product, user: JaxprEqn) -> list[tuple[int, Chain, list[Atom]]]:
    """For either factor going first: the multiplications, the axes, and the three operands."""
    side = 0 if user.invars[0] is product.value else 1
    inside, outside = axis_labels(graph, product.dot) or [], axis_labels(graph, user) or []
    names = {("user", theirs): ("dot", ours) for ours, theirs in zip(inside[2], outside[side])}
    numbers: dict[Any, int] = {}

    def numbered(owner: str, labels: Sequence[Any]) -> Labels:
        keys = (names.get((owner, label), (owner, label)) for label in labels)
        return tuple(numbers.setdefault(key, len(numbers)) for key in keys)

    a, b, inner = (numbered("dot", own) for own in inside)
    other, result = numbered("user", outside[1 - side]), numbered("user", outside[2])
    operands = [*product.dot.invars, user.invars[1 - side]]
    sizes = {n: size for own, x in zip((a, b, other), operands) for n, size in zip(own, shape(x))}
    orders = []
    for first, second, order in (a, b, (0, 1, 2)), (b, a, (1, 0, 2)):
        # The larger operand leads, so that a backward pass shares the forward pass's product.
        pair = sorted((other, second), key=lambda own: -math.prod(sizes[n] for n in own))
        middle = tuple(n for n in dict.fromkeys(sum(pair, ())) if n in {*first, *result})
        chain = Chain(first, second, inner, other, middle, result)
        dots = {*second, *other}, {*first, *middle}
        cost = sum(math.prod(sizes[n] for n in axes) for axes in dots)
        orders.append((cost, chain, [operands[index] for index in order]))
    return orders


def _keeps_its_digits(
    _: jax.Array,
    written: jax.Array,
    terms: jax.Array,
    *operands: jax.Array,
    chain: Chain,
    **__: Any,
) -> jax.Array:
    return brackets.keeps_its_digits(written, terms, chain.sides, operands)


def _regrouped(
    *values: jax.Array, chain: Chain, names: Sequence[str], sizes: Sequence[int]
) -> list[jax.Array]:
    first, second, other, *rest = values
    scale, base = map(dict(zip(names, rest)).get, ("scale", "base"))
    others, middles, results = ((PROBE, *x) for x in (chain.other, chain.middle, chain.result))

    def outer(x: jax.Array) -> jax.Array:
        if scale is None:
            return _contract(x, middles, first, chain.first, results)
        # Up before the dot and down after it, so that nothing underflows and is then enlarged.
        up = lax.max(lax.abs(scale), lax.full_like(scale, 1))
        product = _contract(lax.mul(x, up), middles, first, chain.first, results)
        return lax.mul(product, lax.div(scale, up))

    moved = brackets.Moved(
        inner=lambda x: _contract(x, others, second, chain.second, middles),
        outer=outer,
        base=None if base is None else lambda x: _contract(x, others, base, chain.inner, results),
        kept={a: chain.middle.index(n) for a, n in enumerate(chain.other) if n in chain.middle},
        sides=chain.sides,
    )
    return brackets.with_sizes(moved, other, sizes)


def _contract(x: jax.Array, xs: Labels, y: jax.Array, ys: Labels, result: Labels) -> jax.Array:
    common = [n for n in xs if n in ys]
    batch, summed = [n for n in common if n in result], [n for n in common if n not in result]
    made = [*batch, *(n for n in (*xs, *ys) if n not in common)]
    swapped = [*batch, *(n for n in (*ys, *xs) if n not in common)]
    # A transpose that moves the last axis is slow, and XLA would repeat it for each reader.
    if made[-1:] != list(result[-1:]) == swapped[-1:]:
        return _contract(y, ys, x, xs, result)
    numbers: Any = [[[own.index(n) for n in axes] for own in (xs, ys)] for axes in (summed, batch)]
    product = lax.dot_general(x, y, numbers)
    return lax.transpose(product, [made.index(n) for n in result])
