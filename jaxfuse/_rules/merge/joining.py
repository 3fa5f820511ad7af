"""What the rules that join operands have in common."""

from collections.abc import Hashable, Mapping, Sequence

from jax.extend.core import JaxprEqn, Var
from jaxfuse._base.compat import Atom, aval
from jaxfuse._graph.builder import Builder, shape
from jaxfuse._graph.contraction import Operand
from jaxfuse._graph.graph import Graph
from jaxfuse._graph.primitives import CUTS


def types(*atoms: Atom) -> Hashable:
    return tuple((aval(atom).dtype, aval(atom).memory_space) for atom in atoms)


def placement(graph: Graph, *atoms: Atom) -> Hashable:
    """How values are spread over devices. A value that is not, of any rank, gives `()`."""
    specs = [graph.spec(atom) for atom in atoms]
    sharded = tuple(spec if spec is None or any(spec) else () for spec in specs)
    return sharded, tuple(aval(atom).manual_axis_type for atom in atoms)


def joinable_index(graph: Graph, operands: Sequence[Operand], role: str) -> int | None:
    """Which of their axes with `role` the operands can be joined on as they are, if any."""
    first = operands[0]
    axes = getattr(first, role)
    if not axes or any(operand.roles != first.roles for operand in operands):
        return None
    uneven = [i for i, a in enumerate(axes) if len({shape(x.value)[a] for x in operands}) > 1]
    if uneven:
        return uneven[0] if len(uneven) == 1 else None
    cut = graph.producer(first.value, "split")
    if cut and cut.params["axis"] in axes:
        return axes.index(cut.params["axis"])
    return min(range(len(axes)), key=lambda index: graph.shards(first.value, axes[index]))


def flattened(build: Builder, operands: Sequence[Operand], *roles: str) -> list[Operand]:
    """The operands in the storage order of the first, with one axis for each of `roles`."""
    return [operand.arranged(build, operands[0].storage_order, roles) for operand in operands]


def joining_order(graph: Graph, choices: Mapping[JaxprEqn, Sequence[Atom]]) -> list[JaxprEqn]:
    """Members in an order that lets a join undo a split, or repeat the forward pass's join.

    `choices` gives the operands of each member that will be joined.
    """
    columns = list(zip(*choices.values()))
    for column in columns:
        pieces = [_piece(graph, atom) for atom in column]
        if None not in pieces and len({piece[0] for piece in pieces if piece}) == 1:
            index = dict(zip(choices, (piece[1] for piece in pieces if piece)))
            return sorted(choices, key=index.__getitem__)
    column = max(columns, key=lambda atoms: graph.is_given(atoms[0]))
    first_use = dict(zip(choices, (_first_use(graph, atom) for atom in column)))
    return sorted(choices, key=first_use.__getitem__)


def _piece(graph: Graph, atom: Atom) -> tuple[JaxprEqn, int] | None:
    atom = graph.viewed(atom)
    cut = graph.producer(atom, *CUTS)
    return (cut, graph.piece_index[atom]) if cut and isinstance(atom, Var) else None


def _first_use(graph: Graph, atom: Atom) -> int:
    atom = graph.viewed(atom)
    users = graph.users.get(atom) if isinstance(atom, Var) else None
    return graph.position[users[0]] if users and users[0] else len(graph.eqns)
