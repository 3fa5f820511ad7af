"""Who says yes to an offer: its rule, its estimate, or the user."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from jaxfuse._base import failure
from jaxfuse._base.options import Options
from jaxfuse._base.reports import display
from jaxfuse._base.reports.groups import Group
from jaxfuse._base.rules import KINDS
from jaxfuse._choose.estimate import Estimate


class Answer(NamedTuple):
    is_yes: bool
    reason: str


@dataclass(frozen=True)
class Policy:
    options: Options
    is_cpu: bool
    # For a program that a clock will judge: any estimated gain is enough.
    is_bold: bool

    def is_forced(self, rule: str) -> bool:
        """Whether the user decides alone, with no estimate and no bound on memory."""
        return self.options.forced and KINDS[rule] == "merge"

    def answer(self, rule: str, estimate: Estimate | None, group: Callable[[], Group]) -> Answer:
        policy = self.options.policy
        if policy == "always" and self.is_forced(rule):
            return Answer(True, 'The policy is "always".')
        own = self.by_estimate(estimate)
        if not callable(policy) or not (own.is_yes or self.is_forced(rule)):
            return own
        asked = group()
        with failure.users_code():
            is_yes = bool(policy(asked))
        return Answer(is_yes, f"The policy function {'accepted' if is_yes else 'declined'} it.")

    def by_estimate(self, estimate: Estimate | None) -> Answer:
        """A cure has none."""
        if estimate is None:
            return Answer(True, "A cure, which needs no estimate.")
        margin, copied = 1 if self.is_bold else estimate.margin, estimate.copied_bytes
        verdict = f"Estimated at {estimate.speedup:.2f}x, copying {display.size(copied)}"
        if estimate.speedup >= margin:
            return Answer(True, f"{verdict}.")
        unmeasured = "" if self.is_cpu else " on a platform that we have not measured"
        shortfall = f"it needs {margin:.2f}x" if margin > 1 else "that is no gain"
        return Answer(False, f"{verdict}; {shortfall}{unmeasured}.")
