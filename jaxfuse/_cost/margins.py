"""The speed-up that an estimate must reach, to cover its own error."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from jax.extend.core import JaxprEqn
from jaxfuse._base.compat import aval, name_of
from jaxfuse._cost.machines import Machine
from jaxfuse._cost.proposal import Estimate, Proposal
from jaxfuse._graph.primitives import is_contraction


class Margins(NamedTuple):
    usual: float
    # For the estimate in which launches cost as little as they can.
    wary: float


def margins(
    machine: Machine, members: Sequence[JaxprEqn], proposal: Proposal, expected: Estimate
) -> Margins:
    def widest(doubts: Sequence[str]) -> float:
        return max((machine.wider_margins.get(doubt, 1) for doubt in doubts), default=1)

    if proposal.riskless or expected.is_free:
        return Margins(widest(proposal.doubts), 0)
    is_sure = expected.is_prepaid and (expected.is_streamed or not machine.is_cpu)
    slack = machine.prepaid_slack if expected.is_prepaid else machine.slack
    contested = 1 + min(1, slack * expected.contests / (expected.seconds_after or math.inf))
    least = max(contested, machine.prepaid_margin if is_sure else machine.margin)
    wary = widest(_doubts(members, proposal, expected))
    return Margins(max(least, wary, widest(proposal.doubts)), wary)


def _doubts(members: Sequence[JaxprEqn], proposal: Proposal, expected: Estimate) -> list[str]:
    dots = filter(is_contraction, members)
    is_narrow = any(aval(eqn.invars[0]).dtype.itemsize < 4 for eqn in dots)
    is_merge = len(members) > 1 and proposal.loop is None
    is_join = is_merge and is_contraction(members[0]) and not proposal.is_doubtful
    holds = {
        "copying": is_join and not expected.is_prepaid,
        "narrow": is_narrow and is_merge,
        "narrow_hoist": is_narrow and proposal.loop is not None,
        "convolution": is_merge and name_of(members[0]) == "conv_general_dilated",
        "wide_gradient": is_merge and expected.is_wide_gradient,
        "reduced": expected.is_reduced,
    }
    return [doubt for doubt, is_so in holds.items() if is_so]
