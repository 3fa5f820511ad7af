"""Who says yes to an offer: its estimate, or the user."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from jaxfuse._base import failure
from jaxfuse._base.options import Options
from jaxfuse._base.platforms import CPU, Platform
from jaxfuse._base.reports import display
from jaxfuse._base.reports.groups import Group
from jaxfuse._base.rules import MERGES
from jaxfuse._choose.estimate import Estimate


class Answer(NamedTuple):
    is_yes: bool
    reason: str
    advice: str = ""


@dataclass(frozen=True)
class Policy:
    options: Options
    platform: Platform
    # A clock will judge this program, so any estimated gain is enough.
    is_bold: bool

    def is_forced(self, rule: str) -> bool:
        """Whether the user decides alone, with no estimate and no budget."""
        return self.options.forced and rule in MERGES

    def by_user(self, rule: str, group: Callable[[], Group]) -> Answer | None:
        """None if the estimate decides alone."""
        policy = self.options.policy
        if not callable(policy):
            return Answer(True, 'The policy is "always".') if self.is_forced(rule) else None
        asked = group()
        with failure.users_code():
            is_yes = bool(policy(asked))
        return Answer(is_yes, f"The policy function {'accepted' if is_yes else 'declined'} it.")

    def by_estimate(self, estimate: Estimate) -> Answer:
        margin, copied = 1 if self.is_bold else estimate.margin, estimate.copied_bytes
        verdict = f"Estimated at {estimate.speedup:.2f}x, copying {display.size(copied)}"
        if estimate.speedup < margin:
            unmeasured = "" if self.platform is CPU else " on a platform whose costs are rough"
            shortfall = f"it needs {margin:.2f}x" if margin > 1 else "that is no gain"
            return Answer(False, f"{verdict}; {shortfall}{unmeasured}.")
        if estimate.wasted > (self.platform.margin - 1) * estimate.seconds_before:
            return Answer(False, f"{verdict}, but one NaN or infinity would make it a loss.")
        return Answer(True, f"{verdict}.")
