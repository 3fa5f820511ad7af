"""`enable`, `disable` and `summary`."""

import dataclasses
from collections.abc import Iterable
from typing import cast

from jaxfuse._base import allocator as glibc
from jaxfuse._base.buckets import Buckets
from jaxfuse._base.options import Options, Policy, disabled, parse_options
from jaxfuse._base.steps import Watch
from jaxfuse._command.everywhere import Everywhere
from jaxfuse._command.summary import Summary

_latest: tuple[Options, Everywhere] | None = None


def enable(
    *,
    compare: bool = False,
    allocator: bool = False,
    policy: Policy = "auto",
    rules: str | Iterable[str] | None = None,
    without: str | Iterable[str] | None = None,
    min_branches: int = 2,
    platform: str | None = None,
    buckets: Buckets | None = None,
    time_budget: float = 30.0,
) -> None:
    """Decorate every `jax.jit` that is made from now on, as [the command](command.md) does.

    Call it on a program's first line, before the libraries that it imports make theirs. Calling it
    again replaces its options, and starts a new summary. The arguments that are not listed here are
    those of `combine_parallel`. `buckets` apply to the functions that have all their arguments.

    Args:
        compare: Check each step's results against plain JAX's, time the two on its first calls,
            and go on with the faster.
        allocator: Set [glibc's allocator](allocator.md) to keep temporary memory between calls.
            The peak of memory then has no bound.

    >>> import jax, jaxfuse
    >>> jaxfuse.enable()
    >>> step = jax.jit(lambda x, heads: [x @ w for w in heads])
    >>> y = step(jax.numpy.ones((512, 256)), [jax.numpy.ones((256, 2))] * 12)
    >>> jaxfuse.disable()
    >>> print(jaxfuse.summary())  # doctest: +ELLIPSIS
    jaxfuse rewrote 1 of 1 steps...
    """
    global _latest
    options = parse_options(policy, rules, without, min_branches, platform, buckets, time_budget)
    for name, value in ("compare", compare), ("allocator", allocator):
        if not isinstance(value, bool):
            raise TypeError(f"{name} must be True or False; got {value!r}.")
    disable()
    watch = Watch(compare, allocator)
    if allocator:
        watch.allocator_obstacle = "JAXFUSE_DISABLE is set" if disabled() else glibc.obstacle()
    # A comparison sets it later, once it has timed a step without it.
    if not compare:
        watch.set_allocator()
    options = dataclasses.replace(options, watch=watch)
    _latest = options, Everywhere(options)


def disable() -> None:
    """Put JAX's own `jit` back, and have the allocator give freed memory back again.

    Functions that were jitted since `enable` stay decorated, and `summary` still knows them.
    """
    if _latest:
        _latest[1].stop()
        latest().stop()


def summary() -> Summary:
    """[The verdict](command.md#the-verdict) on the steps since the last `enable`. Print it."""
    return Summary(latest(), _options().sees_calls)


def latest() -> Watch:
    return cast(Watch, _options().watch)


def _options() -> Options:
    if _latest is None:
        raise RuntimeError("There is no summary yet. Call jaxfuse.enable() before jax.jit.")
    return _latest[0]
