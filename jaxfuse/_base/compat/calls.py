"""See the calls of a `jax.jit`, which stays a real one.

A `jit` that has no compiled program for its arguments calls a Python function. That returns the
result, what later calls need to run without Python, and whether to forget that and ask again.
"""

import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import jax
from jaxfuse._base.steps import Step

Answer = tuple[Any, Any, bool]


def intercepted(jitted: Any, answer: Callable[..., Answer | None]) -> Any:
    """A copy of `jitted` that asks `answer`. Copies for one function share what it has answered.

    That is kept in JAX's own cache, under a key of its own, so that `jax.clear_caches` drops it.
    Where `answer` gives None, `jitted` itself answers.
    """
    state = jitted.__getstate__()
    kind: Any = type(jitted)
    copy = kind.__new__(kind)
    own = {
        "cache_miss": _Asking(answer, state["cache_miss"]),
        "global_cache_key": (state["global_cache_key"], "intercepted"),
    }
    copy.__setstate__(state | own)
    vars(copy).update(vars(jitted), _cache_size=jitted._cache_size)
    _intercepted.add(copy)
    return copy


def is_intercepted(jitted: Any) -> bool:
    return jitted in _intercepted


def key_of_options(jitted: Any) -> Hashable:
    return jitted.__getstate__()["global_cache_key"]


def asking_again(result: Any) -> Answer:
    return result, None, True


def passed_on(jitted: Any, args: Any, kwargs: Any) -> Answer:
    """The answer of `jitted` itself."""
    return jitted.__getstate__()["cache_miss"](*args, **kwargs)


def counting(answer: Answer, step: Step) -> Answer:
    """Later calls, on JAX's fast path, count themselves as they put their result together."""
    result, fast_path, forgets = answer
    if fast_path is None:
        return answer
    children = [fast_path.out_pytree_def]
    tree = jax.tree_util.PyTreeDef.from_node_data_and_children(
        _registry_of(*children), (_Counted, step), children
    )
    return result, fast_path._replace(out_pytree_def=tree), forgets


class _Asking:
    def __init__(
        self, answer: Callable[..., Answer | None], original: Callable[..., Answer]
    ) -> None:
        self._answer, self._original = answer, original

    def __call__(self, /, *args: Any, **kwargs: Any) -> Answer:
        # The original is called here and not in `answer`, so that nested `jit`s need less stack.
        return self._answer(args, kwargs) or self._original(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process gets a plain `jit`."""
        return functools.partial, (self._original,)


class _Counted:
    pass


def _count(step: Any, children: Any) -> Any:
    step.calls += 1
    return children[0]


def _registry_of(tree: Any) -> Any:
    return tree.__getstate__()[0]


jax.tree_util.register_pytree_node(_Counted, lambda _: ((), None), _count)
_intercepted: weakref.WeakSet[Any] = weakref.WeakSet()
