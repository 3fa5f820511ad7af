"""Hand packed weights to a body whole, so that the dots inside can use them as they are."""

from collections.abc import Sequence

from jax.extend.core import JaxprEqn, Var
from jaxfuse._base import compat
from jaxfuse._base.compat import Atom, Jaxpr, aval, name_of
from jaxfuse._graph.bodies import Body, bodies_of, body_params
from jaxfuse._graph.builder import Builder, shape
from jaxfuse._graph.graph import Fact, Graph
from jaxfuse._graph.load import Loader, is_unpacking

# The steps from a packed array to one weight, each with the result that the next one takes.
Chain = list[tuple[JaxprEqn, int]]


def unpack_inside(graph: Graph, eqn: JaxprEqn, loader: Loader) -> None:
    """Each operand that was cut from a packed array becomes that array, and the body cuts it."""
    if name_of(eqn) == "shard_map" or any(map(compat.is_state, eqn.effects)):
        return
    bodies = bodies_of(eqn)
    passing = {index: how for body in bodies for index, how in zip(body.operands, body.passing)}
    chains = {
        index: chain
        for index, how in passing.items()
        if how != "carried" and (chain := _chain(graph, eqn.invars[index], how == "sliced"))
    }
    if chains:
        operands = [
            chains[i][0][0].invars[0] if i in chains else x for i, x in enumerate(eqn.invars)
        ]
        new = [_unpacking_first(body, chains, operands, loader) for body in bodies]
        graph.substitute(eqn, operands, **body_params(eqn, new))


def _chain(graph: Graph, atom: Atom, sliced: bool) -> Chain:
    chain: Chain = []
    while (eqn := graph.producer(atom)) and is_unpacking(eqn) and isinstance(atom, Var):
        if sliced and not _keeps_first_axis(eqn):
            break
        chain.insert(0, (eqn, graph.piece_index.get(atom, 0)))
        atom = eqn.invars[0]
    return chain


def _keeps_first_axis(eqn: JaxprEqn) -> bool:
    same_size = shape(eqn.invars[0])[:1] == shape(eqn.outvars[0])[:1]
    return same_size and eqn.params.get("axis") != 0 and eqn.params.get("permutation", [0])[0] == 0


def _unpacking_first(
    body: Body, chains: dict[int, Chain], operands: Sequence[Atom], loader: Loader
) -> Jaxpr:
    graph = Graph(body.jaxpr)
    first_input: dict[tuple[Atom, str], Var] = {}
    values: list[Atom] = []
    for var, index, how in zip(compat.opened(body.jaxpr).invars, body.operands, body.passing):
        if index not in chains:
            values.append(graph.declare(var, Fact()))
            continue
        skip = int(how == "sliced")
        inner = compat.with_leading_axes(aval(operands[index]), (), dropped=skip)
        value: Atom = first_input.setdefault((operands[index], how), graph.new_input(inner, Fact()))
        for step, piece in chains[index]:
            value = _repeat(Builder(graph, step), step, value, skip)[piece]
        values.append(value)
    loader.fill(graph, body.jaxpr, values)
    return graph.to_jaxpr()


def _repeat(build: Builder, eqn: JaxprEqn, x: Atom, skip: int) -> list[Atom]:
    """`eqn` on an operand that lacks its first `skip` axes."""
    name, params = name_of(eqn), eqn.params
    if name == "reshape":
        return [build.reshape(x, params["new_sizes"][skip:])]
    if name == "transpose":
        return [build.transpose(x, [axis - skip for axis in params["permutation"][skip:]])]
    return build.emit_all(eqn.primitive, [x], **params | {"axis": params["axis"] - skip})
