"""How a watched call and the lowering that it causes speak to each other, through a `Heat`.

The call says which of a race's programs is to be made. The lowering says what the others are.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from jaxfuse._base.options import Options
from jaxfuse._base.reports.report import Report
from jaxfuse._base.steps import ESTIMATED, WRITTEN
from jaxfuse._engine.program import Program
from jaxfuse._engine.racing import tuning_cache, verdicts
from jaxfuse._engine.racing.made_up import Entrant
from jaxfuse._engine.racing.verdicts import Verdict
from jaxfuse._engine.rewrite import Setting


@dataclass
class Heat:
    options: Options
    # If not, the lowering chooses its program as usual, and only leaves its report here.
    is_racing: bool = False
    # The entrant to lower. With None, the lowering chooses the favourite.
    entrant: str | None = None
    # The lowering leaves each program's rewrites, and under "measure" where to store a winner.
    programs: dict[str, Sequence[str]] = field(default_factory=dict)
    key: str | None = None
    report: Report | None = None
    obstacle: str | None = None
    lowerings: int = 0

    def verdict(
        self, program: Program, setting: Setting, entrants: Mapping[str, Callable[[], Entrant]]
    ) -> Verdict | None:
        """None if the calls are not to decide."""
        if self.entrant:
            return Verdict(self.entrant, "")
        self.obstacle = verdicts.obstacle_to_real_calls(self.options, setting)
        if self.obstacle:
            return None
        self.entrant, racing = ESTIMATED, list(entrants)
        if self.options.policy == "measure":
            self.key = tuning_cache.key_for(program, self.options, setting, "call", *entrants)
            if stored := verdicts.stored(program, self.key, entrants):
                self.key, self.entrant = None, stored.winner
                racing = [self.entrant, *[WRITTEN] * self.options.compares]
        self.programs = {name: entrants[name]().rewrites for name in racing}
        return Verdict(self.entrant, "")


_current: contextvars.ContextVar[Heat | None] = contextvars.ContextVar("jaxfuse_heat", default=None)


@contextlib.contextmanager
def running(heat: Heat) -> Iterator[Heat]:
    token = _current.set(heat)
    try:
        yield heat
    finally:
        _current.reset(token)


def current(options: Options) -> Heat | None:
    """The heat of the function that has these options."""
    heat = _current.get()
    is_its_own = heat and heat.options.watch is options.watch and heat.options.same_as(options)
    return heat if is_its_own else None
