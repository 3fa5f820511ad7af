"""A traced function, as its author wrote it."""

import copy
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxfuse._base import compat
from jaxfuse._base.compat import Jaxpr
from jaxfuse._base.reports.groups import Group
from jaxfuse._engine.bucketed import Axes, of_call


class Program:
    def __init__(
        self,
        source: Jaxpr,
        paths: Sequence[str | None] = (),
        bucketed: Axes = (),
    ) -> None:
        self.source = source
        self.paths = tuple(paths) or (None,) * len(source.invars)
        self.bucketed = of_call(source, self.paths, bucketed)
        self.has_state = any(map(compat.is_state, source.effects))
        # Refs that it makes for itself are nobody else's concern.
        self.outer_effects = {effect for effect in source.effects if not compat.is_state(effect)}

    @property
    def used_inputs(self) -> list[Any]:
        read = {id(x) for eqn in self.source.eqns for x in eqn.invars}
        return [var for var in self.source.invars if id(var) in read]

    @property
    def low(self) -> "Program":
        """The same program in operations that can be lowered, which is what the rules work on."""
        return self._expanded if self.source.is_high else self

    @functools.cached_property
    def _expanded(self) -> "Program":
        expanded = copy.copy(self)
        expanded.source = compat.expanded(self.source)
        expanded.has_state = any(map(compat.is_state, expanded.source.effects))
        return expanded


class Outcome(NamedTuple):
    jaxpr: Jaxpr
    groups: Sequence[Group] = ()
    notes: Sequence[str] = ()
    seconds: float = 0.0
    # The rewrites that were made, by their content.
    rewrites: Sequence[str] = ()
    # Whether only the compiler can tell that it keeps the bound on memory.
    is_memory_in_doubt: bool = False
