"""Read a dot, a sum or a diagonal as a formula, through whatever only spreads smaller arrays.

A sum that was written stays a bracket of its own, since it may be there to cancel.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn
from jaxfuse._base import compat
from jaxfuse._base.compat import Atom, aval, name_of
from jaxfuse._base.platforms import Work
from jaxfuse._graph.builder import entries, shape
from jaxfuse._graph.contraction import Contraction
from jaxfuse._graph.graph import Graph
from jaxfuse._graph.primitives import ARITHMETIC, ELEMENTWISE
from jaxfuse._rules.algebra import formula, indices, structure
from jaxfuse._rules.algebra.formula import Given, Label, Mapped, OneHot, Rows, Sum
from jaxfuse._rules.algebra.indices import Axes, Index, extent, flat, fresh

# The search is bounded by these, for each dot, sum or diagonal.
MOST_OPERATIONS, MOST_FACTORS = 48, 5


class Node(NamedTuple):
    """A factor, while its indices may still change."""

    # "given", "mapped", "rows", "sum" or "one hot".
    kind: str
    content: Any
    indices: Sequence[Index]
    children: Sequence["Node"] = ()

    @property
    def largest_given(self) -> int:
        own = entries(self.content) if self.kind == "given" else 0
        return max([own, *(child.largest_given for child in self.children)])


class Reading(NamedTuple):
    total: Sum
    operands: list[Atom]
    # The indices of the result, in its order.
    labels: formula.Labels
    work_as_written: Work


class Reader:
    def __init__(self, graph: Graph, root: JaxprEqn) -> None:
        self.graph, self.root = graph, root
        self.result = [fresh(size, is_kept=True) for size in shape(root.outvars[0])]
        self.summed: list[Index] = []
        self.operands = self._operands(root, self.result, self.summed)
        self.identities, self._left, self._work = 0, MOST_OPERATIONS, Work()
        self._written_out: Index | None = None
        self._labels: dict[Index, Label] = {}

    def label_of(self, index: Index) -> Label:
        return self._labels.setdefault(index, Label(len(self._labels), index.size))

    def read(self, written_out: Index | None = None) -> Reading | None:
        """Read the formula, and any elementwise work along an index that will be `written_out`."""
        self._written_out = written_out
        self._work = self._work_of(self.root)
        nodes = []
        for (x, _), own in zip(self.operands, self._sides(self.operands, not written_out)):
            nodes += own
            is_made = len(own) != 1 or own[0].content is not x
            self._work += Work(
                gathered=entries(x) * (is_made and name_of(self.root) == "dot_general")
            )
        return self._frozen(nodes)

    def _sides(self, operands: Sequence[tuple[Atom, Axes]], is_open: bool) -> list[list[Node]]:
        found = [self._factors(*operands[0], is_open)]
        joined = self.identities
        found += [self._factors(*operand, is_open) for operand in operands[1:]]
        if self.identities > joined and [node.kind for node in found[0]] == ["given"]:
            # Only a diagonal of it may be wanted now.
            found[0] = self._factors(*operands[0], is_open)
        return found

    def _work_of(self, eqn: JaxprEqn) -> Work:
        if name_of(eqn) != "dot_general":
            read = eqn.invars[0] if name_of(eqn) != "gather" else eqn.outvars[0]
            return Work(fused_products=entries(read))
        op = Contraction.of(eqn)
        return Work(
            **{"fused_products" if op.has_a_vector else "multiplications": op.multiplications}
        )

    def _operands(self, eqn: JaxprEqn, axes: Axes, summed: list[Index]) -> list[tuple[Atom, Axes]]:
        """The operands of a dot, a sum or a diagonal. New indices are added to `summed`."""
        x, kept = eqn.invars[0], iter(axes)
        if name_of(eqn) == "gather":
            return [(x, structure.before_diagonal(eqn, axes))]
        if name_of(eqn) == "reduce_sum":
            new = {axis: fresh(shape(x)[axis]) for axis in eqn.params["axes"]}
            summed += flat(list(new.values()))
            return [(x, [new[a] if a in new else next(kept) for a in range(len(shape(x)))])]
        lhs, rhs = Contraction.of(eqn).operands
        batch, depth = [next(kept) for _ in lhs.batch], [*map(fresh, lhs.sizes(lhs.summed))]
        summed += flat(depth)
        found = []
        for side in lhs, rhs:
            own = dict(zip(sum(side.roles, ()), [*batch, *depth, *(next(kept) for _ in side.free)]))
            found.append((side.value, [own[axis] for axis in sorted(own)]))
        return found

    def _factors(self, value: Atom, axes: Axes, is_open: bool) -> list[Node]:
        """If `is_open`, the value is multiplied and summed next, so it may be several factors."""
        given, eqn = [Node("given", value, flat(axes))], self.graph.producer(value)
        if eqn is None or not flat(axes) or len(eqn.outvars) > 1 or self._left <= 0:
            return given
        self._left -= 1
        if (before := structure.before_view(eqn, axes)) is not None:
            found = self._factors(eqn.invars[0], before, is_open)
            is_same = len(found) == 1 and found[0].kind == "given"
            is_same = is_same and entries(found[0].content) == entries(value)
            return given if is_same else found
        found = self._structure(eqn, axes) if is_open else None
        if found is None:
            work = self._work
            found = self._computed(eqn, axes, is_open)
            self._work = work if found is None else self._work
        return given if found is None else found

    def _one(self, value: Atom, axes: Axes) -> Node:
        (node,) = self._factors(value, axes, is_open=False)
        return node

    def _structure(self, eqn: JaxprEqn, axes: Axes) -> list[Node] | None:
        """An identity gives no factor at all. It makes two indices one."""
        if name_of(eqn) == "select_n" and structure.is_zero(self.graph, eqn.invars[1]):
            (mask, own), _, data, *more = structure.before_elementwise(eqn, axes)
            ones = None if more else structure.ones_in(self.graph, mask, own)
            if (found := self._ones(ones)) is None:
                return None
            node = self._one(*data)
            axis = set(indices.resolved(ones.axis if ones and ones.ids else ()))
            # In a row that has no one, the mask hides an infinity that a product would not.
            is_safe = axis <= set(indices.resolved(node.indices)) or any(x.is_kept for x in axis)
            return [*found, node] if is_safe else None
        return self._ones(structure.ones_in(self.graph, eqn.outvars[0], axes))

    def _ones(self, ones: structure.Ones | None) -> list[Node] | None:
        if ones is None:
            return None
        if ones.ids is None:
            is_joined = indices.equate(ones.axis, ones.other_axis)
            self.identities += is_joined
            return [] if is_joined else None
        ids = self._one(*ones.ids)
        if not set(indices.resolved(ids.indices)).isdisjoint(indices.resolved(ones.axis)):
            return None
        return [Node("one hot", ones.clips, ones.axis, [ids])]

    def _computed(self, eqn: JaxprEqn, axes: Axes, is_open: bool) -> list[Node] | None:
        name, (value,) = name_of(eqn), eqn.outvars
        is_alone = len(set(self.graph.users.get(value, ()))) == 1
        is_diagonal = extent(flat(axes)) < entries(value)
        is_written_out = self._written_out in flat(axes)
        if name == "gather" and is_alone and is_written_out:
            return self._rows(eqn, axes)
        if name in ("dot_general", "reduce_sum"):
            operands = self._operands(eqn, axes, summed := [])
            if not summed and is_open and name == "dot_general" and _is_uniform(eqn):
                return _if_smaller(self._product(operands, aval(value).dtype), value)
            if not (is_diagonal and is_alone):
                return None
            self._work += self._work_of(eqn) + Work(gathered=entries(value))
            children = [self._one(*operand) for operand in operands]
            inside = {x for child in children for x in indices.resolved(child.indices)}
            kept = [x for x in flat(axes) if x in inside]
            return [Node("sum", (summed, aval(value).dtype), kept, children)]
        if name not in ELEMENTWISE or eqn.params.get("sharding"):
            return None
        operands = structure.before_elementwise(eqn, axes)
        if is_open and (found := self._multiplied(eqn, operands)) is not None:
            return found if is_diagonal and is_alone else _if_smaller(found, value)
        children = []
        is_wanted = is_alone and (is_diagonal or is_written_out)
        for operand in operands:
            children.append(self._one(*operand))
            if not is_wanted and children[-1].largest_given >= entries(value):
                return None
        node = _mapped(eqn.primitive, eqn.params, [aval(x).dtype for x in eqn.invars], children)
        is_repeatable = is_written_out and name in ARITHMETIC
        self._work += Work(fused_products=entries(value) * is_diagonal)
        is_smaller = extent(node.indices) < extent(flat(axes))
        return [node] if is_wanted or is_repeatable or is_smaller else None

    def _multiplied(self, eqn: JaxprEqn, operands: list[tuple[Atom, Axes]]) -> list[Node] | None:
        """The factors of an elementwise operation that is a product."""
        name, (x, *_) = name_of(eqn), eqn.invars
        if name == "mul" and _is_uniform(eqn):
            return self._product(operands, aval(x).dtype)
        if name == "square" or (name == "integer_pow" and eqn.params["y"] == 2):
            found = self._factors(*operands[0], is_open=True)
            data = [node for node in found if node.kind != "one hot"]
            if len(data) != 1:
                return [*found, *data]
            others = [node for node in found if node.kind == "one hot"]
            return [*others, _mapped(eqn.primitive, eqn.params, [aval(x).dtype], data)]
        if name == "convert_element_type" and _widens(x, eqn.outvars[0]):
            return self._factors(*operands[0], is_open=True)
        if name not in ("neg", "div"):
            return None
        found, types = self._factors(*operands[0], is_open=True), [aval(x).dtype]
        data = [node for node in found if node.kind != "one hot"]
        if name == "neg" and data:
            return [_mapped(lax.neg_p, {}, types, [n]) if n is data[0] else n for n in found]
        # With two factors already, the guard will see to a reciprocal that leaves the range.
        if name == "div" and len(data) > 1:
            return [*found, _mapped(lax.integer_pow_p, {"y": -1}, types, [self._one(*operands[1])])]
        return None

    def _product(self, operands: Sequence[tuple[Atom, Axes]], dtype: Any) -> list[Node]:
        """Two factors stay one, as they were written, if that is no larger than either."""
        sides = self._sides(operands, is_open=True)
        left, right = ([node for node in own if node.kind != "one hot"] for own in sides)
        hots = [node for own in sides for node in own if node.kind == "one hot"]
        if len(left) == len(right) == 1:
            params = compat.default_params(lax.mul, 2)
            product = _mapped(lax.mul_p, params, [dtype] * 2, left + right)
            if extent(product.indices) == max(extent(node.indices) for node in left + right):
                return [*hots, product]
        return [*hots, *left, *right]

    def _rows(self, eqn: JaxprEqn, axes: Axes) -> list[Node] | None:
        if not structure.takes_rows(eqn):
            return None
        (table, ids), count = eqn.invars, len(shape(eqn.invars[1])) - 1
        if self._written_out not in flat(axes[:count]):
            return None
        first = Index(shape(table)[0])
        children = (
            Node("given", table, [first, *flat(axes[count:])]),
            Node("given", ids, flat(axes[:count])),
        )
        return [Node("rows", (eqn.params["mode"], eqn.params["fill_value"]), flat(axes), children)]

    def _frozen(self, nodes: Sequence[Node]) -> Reading | None:
        operands: list[Atom] = []

        def labels(own: Iterable[Index]) -> formula.Labels:
            found = indices.resolved(own)
            return tuple(map(self.label_of, found))

        def frozen(node: Node) -> Any:
            children = tuple(map(frozen, node.children))
            match node.kind:
                case "given":
                    if not any(x is node.content for x in operands):
                        operands.append(node.content)
                    place = [x is node.content for x in operands].index(True)
                    return Given(place, labels(node.indices))
                case "mapped":
                    primitive, params, types = node.content
                    return Mapped(primitive, params, types, children)
                case "rows":
                    return Rows(children[0], children[1], *node.content)
                case "sum":
                    return Sum(children, (), labels(node.content[0]), node.content[1])
            return OneHot(children[0], labels(node.indices)[0], node.content)

        result = labels(flat(self.result))
        summed = tuple(x for x in dict.fromkeys(labels(self.summed)) if x not in result)
        hots = [node for node in nodes if node.kind == "one hot"]
        factors = tuple(frozen(node) for node in nodes if node.kind != "one hot")
        total = Sum(factors, tuple(map(frozen, hots)), summed, aval(self.root.outvars[0]).dtype)
        is_whole = all(len(labels(node.indices)) == 1 for node in hots)
        if is_whole and 1 <= len(factors) <= MOST_FACTORS and formula.can_look_up(total):
            return Reading(total, operands, result, self._work)
        return None


def _mapped(primitive: Any, params: Any, types: Sequence[Any], children: Sequence[Node]) -> Node:
    content = primitive, tuple(params.items()), tuple(types)
    return Node("mapped", content, [x for child in children for x in child.indices], children)


def _if_smaller(found: list[Node], value: Atom) -> list[Node] | None:
    has_ones = any(node.kind == "one hot" for node in found)
    return found if has_ones or all(extent(n.indices) < entries(value) for n in found) else None


def _is_uniform(eqn: JaxprEqn) -> bool:
    return len({aval(x).dtype for x in (*eqn.invars, *eqn.outvars)}) == 1


def _widens(x: Atom, result: Atom) -> bool:
    old, new = aval(x).dtype, aval(result).dtype
    are_floats = jnp.issubdtype(old, jnp.floating) and jnp.issubdtype(new, jnp.floating)
    return are_floats and (old == new or new.itemsize > old.itemsize >= 2)
