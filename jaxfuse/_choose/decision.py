"""What has been found out about some offers for the same operations, and which was accepted."""

from collections.abc import Sequence

from jaxfuse._choose.estimate import Estimate
from jaxfuse._choose.offer import Offer
from jaxfuse._choose.policy import Answer
from jaxfuse._choose.record import Record


class Decision:
    """The first offer has all the operations as its members. Others may have a part of them."""

    def __init__(self, offers: Sequence[Offer]) -> None:
        self.offers = offers
        self.accepted: Offer | None = None
        self.is_vetoed = False
        self.estimates: dict[Offer, Estimate] = {}
        self.answers: dict[Offer, Answer] = {}
        # What each offer that can be afforded would take from the budget for compiling.
        self.compiling: dict[Offer, float] = {}

    def refuse(self, offer: Offer, shortage: str) -> None:
        self.answers[offer] = Answer(False, f"{self.answers[offer].reason[:-1]}, but {shortage}.")

    @property
    def reason(self) -> str:
        """Why the accepted offer was accepted."""
        assert self.accepted
        apart = len(self.offers[0].members) - len(self.accepted.members)
        remark = f" The {apart} largest stay apart." if apart > 0 else ""
        return self.answers[self.accepted].reason + remark

    @property
    def is_a_loss(self) -> bool:
        """Whether every offer was turned down because it is estimated to be slower."""
        losses = (x in self.estimates and self.estimates[x].speedup < 1 for x in self.answers)
        return not self.is_vetoed and all(losses)

    def report_refusal(self, record: Record) -> None:
        """Report the offer for all the members that came nearest to being accepted."""
        whole = [x for x in self.answers if x.members == self.offers[0].members]
        if whole and not self.accepted:
            offer = max(whole, key=lambda x: getattr(self.estimates.get(x), "speedup", 1))
            record.answered(offer, self.estimates.get(offer), self.answers[offer])
