"""The decorator's options, checked when it is applied."""

import numbers
import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxfuse._base.buckets import BucketedAxis, parse_buckets
from jaxfuse._base.ledger import Ledger
from jaxfuse._base.recent import RecentByContext
from jaxfuse._base.reports.groups import Group
from jaxfuse._base.rules import NAMES as RULES
from jaxfuse._base.rules import TABLE, in_effect
from jaxfuse._base.steps import Watch

if TYPE_CHECKING:
    from jaxfuse._base.timing import Clock

POLICIES = ("auto", "always", "measure")
PLATFORMS = ("cpu", "gpu", "tpu")
Policy = str | Callable[[Group], object]


class Failure(NamedTuple):
    """A failure of jaxfuse itself."""

    cause: str
    consequence: str
    # The types of the failed program's inputs, as far as they are known.
    types: Counter[str]


@dataclass(frozen=True)
class Options:
    policy: Policy = "auto"
    rules: frozenset[str] = frozenset(RULES)
    min_branches: int = 2
    platform: str | None = None
    buckets: tuple[BucketedAxis, ...] = ()
    time_budget: float = 30.0
    # This internal flag marks a forward pass that was split from its checkpointed loops.
    checkpointed: bool = False
    # Nor this: its part of the bound on memory, if a function is rewritten in several stages.
    memory_share: float = 1.0
    # Nor this: its `jit` asks XLA for determinism, which a lowering rule cannot see.
    is_deterministic: bool = False
    # A clock for races, in place of the machine's own.
    clock: "Clock | None" = field(default=None, repr=False)
    # Our own failures on this function, of which only the first is warned of.
    failures: list[Failure] = field(default_factory=list, compare=False, repr=False)
    # The traces and compiled programs of calls that have no `jit` to keep them.
    kept: RecentByContext = field(default_factory=RecentByContext, compare=False, repr=False)
    # Under `enable`, where the steps are noted.
    watch: Watch | None = field(default=None, repr=False)

    def __hash__(self) -> int:
        # A callable policy need not be hashable.
        return hash((self.rules, self.min_branches, self.platform, self.buckets))

    def same_as(self, other: "Options") -> bool:
        """Whether the user gave the same options."""
        ours = "checkpointed", "memory_share", "is_deterministic", "watch"
        return replace(self, **{name: getattr(other, name) for name in ours}) == other

    @property
    def ledger(self) -> Ledger:
        """Outside `enable`, nobody reads it."""
        return self.watch.ledger if self.watch else Ledger()

    @property
    def compares(self) -> bool:
        return self.watch is not None and self.watch.compares

    @property
    def sees_calls(self) -> bool:
        """Whether a `jit`'s calls are intercepted, to be timed or counted."""
        is_counted = self.watch is not None and self.watch.most_calls is not None
        return self.policy == "measure" or self.compares or is_counted

    @property
    def forced(self) -> bool:
        """Whether the user, and not an estimate or a clock, decides what merges."""
        return self.policy not in ("auto", "measure")


def parse_options(
    policy: Any,
    rules: Any,
    without: Any,
    min_branches: Any,
    platform: Any,
    buckets: Any,
    time_budget: Any,
) -> Options:
    if not callable(policy):
        _check_choice("policy", policy, POLICIES, ", or a function of a Group")
    if platform is not None:
        _check_choice("platform", platform, PLATFORMS, ", or None")
    named, left_out = rule_names("rules", rules, RULES), rule_names("without", without, ())
    rules = [rule for rule in named if rule not in left_out]
    if rules and not in_effect(frozenset(rules)):
        others = " or ".join(
            repr(x) for rule in TABLE if rule.name in rules for x in rule.builds_on
        )
        warnings.warn(f"{rules} only builds on other rules. Add {others}.", stacklevel=3)
    _check_number("min_branches", min_branches, numbers.Integral, 2, "an integer")
    _check_number("time_budget", time_budget, numbers.Real, 0, "a number of seconds")
    parsed = parse_buckets(buckets)
    return Options(
        policy, frozenset(rules), int(min_branches), platform, parsed, float(time_budget)
    )


def rule_names(option: str, given: Any, default: Iterable[str] = ()) -> list[str]:
    given = default if given is None else given
    names = [given] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
    for name in names:
        _check_choice(f"each of {option}", name, RULES)
    return names


def disabled() -> bool:
    return is_switched_on("JAXFUSE_DISABLE")


def is_switched_on(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() not in ("", "0", "false", "no", "off")


def _check_choice(name: str, value: Any, choices: tuple[str, ...], others: str = "") -> None:
    if not isinstance(value, str) or value not in choices:
        error = ValueError if isinstance(value, str) else TypeError
        raise error(
            f"{name} must be one of {', '.join(map(repr, choices))}{others}; got {value!r}."
        )


def _check_number(name: str, value: Any, kind: Any, least: int, noun: str) -> None:
    message = f"{name} must be {noun}, at least {least}; got {value!r}."
    if isinstance(value, bool) or not isinstance(value, kind):
        raise TypeError(message)
    if not value >= least:
        raise ValueError(message)
