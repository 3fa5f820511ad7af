"""`enable`, `disable` and `summary`."""

import dataclasses
import time
from collections.abc import Iterable
from typing import cast

from jaxfuse._base import IMPORT_BEGAN, machine
from jaxfuse._base import allocator as glibc
from jaxfuse._base.buckets import Buckets
from jaxfuse._base.ledger import Seconds
from jaxfuse._base.options import Options, Policy, disabled, parse_options
from jaxfuse._base.steps import Watch
from jaxfuse._command.everywhere import Everywhere
from jaxfuse._command.summary import Summary

_latest: tuple[Options, Everywhere] | None = None
_IMPORT_SECONDS = time.perf_counter() - IMPORT_BEGAN


def enable(
    *,
    compare: bool = False,
    cache: bool = True,
    allocator: bool = False,
    policy: Policy = "auto",
    rules: str | Iterable[str] | None = None,
    without: str | Iterable[str] | None = None,
    min_branches: int = 2,
    platform: str | None = None,
    buckets: Buckets | None = None,
    time_budget: float = 30.0,
) -> None:
    """Do for the rest of this process what [the command](command.md) does for a script.

    Every `jax.jit` that is made from now on is decorated, loops that have no `jit` are rewritten,
    and compiled programs are kept between runs. Call it on a program's first line, before the
    libraries that it imports make their jitted functions. Calling it again replaces its options,
    and starts a new summary. The arguments that are not listed here are those of
    `combine_parallel`. `buckets` apply to the functions that have all their arguments.

    Args:
        compare: Check each step's results against plain JAX's, time the two on its first calls,
            and go on with the faster.
        cache: Keep compiled programs in [a private folder](cache.md), so that the next run does not
            compile them again. A compilation cache that you set up yourself takes precedence.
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
    for name, value in ("compare", compare), ("cache", cache), ("allocator", allocator):
        if not isinstance(value, bool):
            raise TypeError(f"{name} must be True or False; got {value!r}.")
    disable()
    watch = Watch(compare, allocator)
    if _latest is None:
        watch.ledger.overhead["importing"] = _IMPORT_SECONDS
        watch.began -= Seconds.of(_IMPORT_SECONDS)
    with watch.ledger.adding("importing"):
        folder = machine.cache_folder() if cache else None
    if folder is None:
        watch.cache.why_off = (
            "JAXFUSE_CACHE_DIR is 'off'" if cache else "--no-cache or cache=False was given"
        )
    if allocator:
        watch.allocator_obstacle = "JAXFUSE_DISABLE is set" if disabled() else glibc.obstacle()
    # A comparison sets it later, once it has timed a step without it.
    if not compare:
        watch.set_allocator()
    options = dataclasses.replace(options, watch=watch)
    _latest = options, Everywhere(options, watch, folder and folder.absolute())


def disable() -> None:
    """Undo `enable`: JAX gets its own `jit`, loops and cache back, and glibc its usual settings.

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
