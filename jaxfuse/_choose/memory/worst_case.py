"""The most memory that the rewrites could add, whatever XLA fuses, copies or starts early."""

from collections.abc import Iterator, Sequence

from jax.extend.core import JaxprEqn, Var, jaxprs_in_params
from jaxfuse._base.compat import Atom, aval, name_of, opened
from jaxfuse._base.platforms import CPU
from jaxfuse._choose.memory.lifetimes import Span, width_of
from jaxfuse._choose.offer import Offer
from jaxfuse._choose.sizes import Sizes
from jaxfuse._graph.builder import entries
from jaxfuse._graph.contraction import Contraction
from jaxfuse._graph.graph import Graph
from jaxfuse._graph.load import is_restacking, is_unpacking
from jaxfuse._graph.primitives import is_contraction

# Smaller arrays come and go layer by layer, and the budget's estimate is enough for them.
LEAST_BYTES = 4 * 2**20


def bytes_touched(graph: Graph, sizes: Sizes) -> int:
    """Every large array that a new equation makes or reads, as if all were stored at once.

    The largest of all counts once more, since XLA may copy it, or run things in another order.
    """
    touched, largest = {}, 0
    graph.settle()
    for eqn in graph.eqns:
        for x in (*eqn.invars, *eqn.outvars):
            if not isinstance(x, Var) or not hasattr(aval(x), "dtype"):
                continue
            if _only_renames(eqn):
                continue
            while (earlier := graph.producer(x)) and _only_renames(earlier):
                x = earlier.invars[0]
            size = sizes.entries(graph, x) * width_of(x)
            if size < LEAST_BYTES or _is_read_in_place(graph, eqn, x):
                continue
            if eqn not in graph.as_written:
                touched[x] = size
            if x in touched or x in eqn.outvars:
                largest = max(largest, size)
    return sum(touched.values()) + largest


def bytes_stored(eqns: Sequence[JaxprEqn]) -> Iterator[int]:
    """Of each value that these are made to store or to transpose, at any depth."""
    for eqn in eqns:
        if name_of(eqn) in ("stored", "transpose"):
            yield entries(eqn.outvars[0]) * width_of(eqn.outvars[0])
        for body in jaxprs_in_params(eqn.params):
            yield from bytes_stored(body.eqns)


def bytes_in_branches(eqns: Sequence[JaxprEqn]) -> list[int]:
    """The same inside their guards, from the smallest on. A form is its guard's last branch."""
    forms = (opened(eqn.params["branches"][-1]) for eqn in eqns if name_of(eqn) == "cond")
    return sorted(size for form in forms for size in bytes_stored(form.eqns))


def unpacked_bytes(graph: Graph) -> float:
    """The worst for packed weights as written: each is cut out, and then widened or turned."""
    cut = {eqn.invars[0] for eqn in graph.eqns if is_unpacking(eqn)}
    stacked = {x for eqn in graph.eqns if is_restacking(eqn) for x in eqn.invars}
    return 2.0 * sum(entries(x) * width_of(x) for x in graph.inputs if x in cut or x in stacked)


class WorstCase:
    """The same count, rewrite by rewrite, for a budget that the compiler cannot confirm."""

    def __init__(self) -> None:
        self._charged: set[Atom] = set()
        self._largest: dict[Graph, Atom] = {}

    def spans(self, offer: Offer, guessed: Sequence[Span]) -> list[Span]:
        """`guessed` stands for the small arrays. The large ones are held all through."""
        graph = offer.graph
        touched = (
            x
            for eqn in offer.added
            for x in (*eqn.invars, *eqn.outvars)
            if _may_be_large(x) and not _is_read_in_place(graph, eqn, x)
        )
        stored = (span.like for span in guessed if span.bytes > 0 and _may_be_large(span.like))
        large = [x for x in dict.fromkeys([*touched, *stored]) if x not in self._charged]
        before = [self._largest[graph]] if graph in self._largest else []
        made = before or [x for eqn in graph.eqns for x in eqn.outvars if _may_be_large(x)]
        largest = sorted([*large, *made], key=_most_bytes)[-1:]
        return [
            *(Span(graph, x, width_of(x), 0, 0, True) for x in large),
            *(Span(graph, x, -width_of(x), 0, 0, True) for x in before),
            *(Span(graph, x, width_of(x), 0, 0, True) for x in largest),
            *(span for span in guessed if not _may_be_large(span.like)),
        ]

    def note(self, graph: Graph, charged: Sequence[Span]) -> None:
        """These, from `spans`, have been taken from the budget."""
        if large := [span.like for span in charged if _may_be_large(span.like)]:
            self._charged.update(large[:-1])
            self._largest[graph] = large[-1]


def _only_renames(eqn: JaxprEqn) -> bool:
    is_bare = not (eqn.params.get("sharding") or eqn.params.get("dimensions"))
    return name_of(eqn) == "reshape" and is_bare and isinstance(eqn.invars[0], Var)


def _most_bytes(x: Atom) -> int:
    return entries(x, symbolic=LEAST_BYTES) * width_of(x)


def _may_be_large(x: Atom) -> bool:
    return isinstance(x, Var) and hasattr(aval(x), "dtype") and _most_bytes(x) >= LEAST_BYTES


def _is_read_in_place(graph: Graph, eqn: JaxprEqn, x: Atom) -> bool:
    """An input needs no memory, unless it is widened or turned."""
    if graph.producer(x) or aval(x).dtype.itemsize < CPU.working_bytes:
        return False
    if not is_contraction(eqn):
        return True
    lhs, rhs = Contraction.of(eqn).operands
    is_left = graph.viewed(lhs.value) is x
    own, other, last = (lhs, rhs, "summed") if is_left else (rhs, lhs, "free")
    return own.is_in_order and (other.is_vector or own.storage_order[-1] == last)
