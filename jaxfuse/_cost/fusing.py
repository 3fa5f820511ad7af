"""Which dots XLA:CPU may fuse with what follows them."""

from jax.extend.core import JaxprEqn, Var
from jaxfuse._base.compat import Atom, name_of
from jaxfuse._graph.graph import Graph
from jaxfuse._graph.primitives import ELEMENTWISE, REDUCTIONS


def is_only_reduced(graph: Graph, result: Atom) -> bool:
    """Such a dot may be one kernel with the reduction, and with what computes its operands."""
    user = _only_user(graph, result)
    while user and (name_of(user) in ELEMENTWISE or name_of(user) == "reshape"):
        user = _only_user(graph, user.outvars[0])
    return user is not None and name_of(user) in REDUCTIONS


def _only_user(graph: Graph, value: Atom) -> JaxprEqn | None:
    """It may use the value twice, as a square does."""
    users = graph.users.get(value, []) if isinstance(value, Var) else []
    return users[0] if 0 < len(users) <= 2 and users[0] is users[-1] else None
