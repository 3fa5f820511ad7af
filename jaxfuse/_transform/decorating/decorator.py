"""The decorator."""

from collections.abc import Callable, Iterable
from typing import Any, TypedDict, TypeVar, Unpack, cast, overload

from jaxfuse._base.buckets import Buckets
from jaxfuse._base.options import Policy, disabled, parse_options
from jaxfuse._transform.arguments import naming
from jaxfuse._transform.decorating import wrappers

F = TypeVar("F", bound=Callable[..., Any])


class _Options(TypedDict, total=False):
    policy: Policy
    rules: str | Iterable[str] | None
    without: str | Iterable[str] | None
    min_branches: int
    platform: str | None
    buckets: Buckets | None
    time_budget: float


@overload
def combine_parallel(fn: F, **options: Unpack[_Options]) -> F: ...


@overload
def combine_parallel(fn: None = None, **options: Unpack[_Options]) -> Callable[[F], F]: ...


def combine_parallel(
    fn: Any = None,
    *,
    policy: Policy = "auto",
    rules: str | Iterable[str] | None = None,
    without: str | Iterable[str] | None = None,
    min_branches: int = 2,
    platform: str | None = None,
    buckets: Buckets | None = None,
    time_budget: float = 30.0,
) -> Any:
    """Return the same function, with its dots, convolutions and loops in faster forms.

    A function from `jax.jit`, `nnx.jit` or `equinox.filter_jit` stays one, with the same options.
    Any other is compiled as by `jax.jit`, with every argument that is not an array static. It is
    [traced again](limits.md#calls-with-no-jit) whenever one of those could have changed.

    Args:
        fn: The function. Without it, the result is a decorator.
        policy: How rewrites are chosen. `"auto"` uses a cost model, and on a GPU confirms its
            choice by [autotuning](autotuning.md). `"measure"` autotunes on any device, and stores
            the result. `"always"` makes every legal merge. A function is given each legal `Group`,
            and returns whether to merge it.
        rules: The names of [the rules](rules.md) to use, such as `"shared"`. None means all.
        without: The names of rules to leave out, such as `["threefry"]`.
        min_branches: The fewest operations that a merge may combine.
        platform: `"cpu"`, `"gpu"` or `"tpu"`: what the rewrites are chosen for. None means the
            platform that the function is lowered for.
        buckets: `{argument name: {axis: [(low, high), ...]}}`. Each combination of half-open
            ranges gets its own plan. A size outside every range runs as written.
        time_budget: The seconds that autotuning may take. 0 turns autotuning off.

    >>> import jax.numpy as jnp
    >>> @combine_parallel(policy="always")
    ... def gated(x, gate, up):
    ...     return jnp.tanh(x @ gate) * (x @ up)
    >>> gated(jnp.ones((4, 8)), jnp.ones((8, 3)), jnp.ones((8, 3))).shape
    (4, 3)
    """
    options = parse_options(policy, rules, without, min_branches, platform, buckets, time_budget)

    def decorate(fn: F) -> F:
        if isinstance(fn, staticmethod | classmethod):
            return cast(F, type(fn)(decorate(fn.__func__)))
        if not callable(fn):
            raise TypeError(
                f"combine_parallel needs a function, not {fn!r}. Give options by name, "
                'as in @combine_parallel(policy="always").'
            )
        naming.check_bucket_names(fn, options)
        return fn if disabled() else cast(F, wrappers.combined(fn, options))

    return decorate if fn is None else decorate(fn)
