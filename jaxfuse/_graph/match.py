"""What every rule gives: a match, which names some operations and their replacement."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn, Var
from jaxfuse._base.compat import Atom
from jaxfuse._base.platforms import Work
from jaxfuse._graph.graph import Refusal

Replacements = Mapping[Var, Atom]


class Form:
    """`function(*operands, **settings)`, in ordinary JAX, gives the results of one operation."""

    def __init__(self, function: Callable[..., Any], *operands: Atom, **settings: Hashable) -> None:
        self.function, self.operands, self.settings = function, operands, settings


class Guard(NamedTuple):
    """A form runs only if `holds(*operands, **settings)`. Otherwise the written operations do."""

    holds: Callable[..., Any]
    # The work of the test itself, for a match that states its work.
    work: Work = Work()
    # Whether the form runs first. It then gives its result and anything more that the test needs,
    # and those come before the operands.
    is_after: bool = False
    # Whether ordinary data never trips it, not even with a missing value or a mask of -inf.
    is_rare: bool = False


class Stated(NamedTuple):
    """Work that the equations do not show. A form that states it is traced only if it wins."""

    as_written: Work
    replaced: Work
    # Roughly how many operations the form has to compile. With None, it is built to count them.
    operations: int | None = None


@dataclass(frozen=True)
class Match:
    # A form, one form for each of several operations, or else a function that adds equations to
    # the graph and says which values they replace. It may raise a `Refusal`.
    replacement: Form | Mapping[JaxprEqn, Form] | Callable[[], Replacements]
    # The operations that it replaces. Only a rule for operations may leave them out.
    members: Sequence[JaxprEqn] = ()
    # Others that go, such as the additions in a sum. For a form, the driver finds them.
    also_removed: Sequence[JaxprEqn] = ()
    guard: Guard | None = None
    # If its file serves several rules: the names that select it.
    rules: Sequence[str] = ()
    # A slow path that the members take, on top of their usual price.
    avoids: Work = field(default_factory=Work)
    stated: Stated | None = None
    # Whether it moves work from a loop's body to before or after the loop.
    leaves_the_loop: bool = False
    # Whether it does the same arithmetic, fewer times or in a better order, and needs no margin.
    is_same_work: bool = False
    # Whether the estimate may be several times off, so that it needs a far wider margin.
    is_unsure: bool = False
    # Whether its memory has been counted already.
    is_reserved: bool = False
    # Whether XLA decides which of its values are held together, so that only it can count them.
    is_counted_by_the_compiler: bool = False
    # Whether it keeps the values that another rewrite would change, so nothing can turn it down.
    is_repair: bool = False
    # If it gains nothing itself: a sentence on the rewrites that it opens the way for.
    prepares: str = ""
    # Called once it has been accepted, just before it is carried out.
    if_accepted: Callable[[], object] = lambda: None


def refused(members: Sequence[JaxprEqn], reason: str) -> Match:
    """A near miss, which only gives the report its reason."""

    def refuse() -> Replacements:
        raise Refusal(reason)

    return Match(refuse, members)
