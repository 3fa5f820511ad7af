"""`prepack`, and the plan that it returns."""

import contextlib
import dataclasses
import functools
import os
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import jax
from jaxfuse._base import failure
from jaxfuse._base.reports import display
from jaxfuse._base.reports.groups import PackedWeight
from jaxfuse._base.reports.report import Report
from jaxfuse._packing import move, names, plan_file, ties, updates
from jaxfuse._packing.layout import Pack
from jaxfuse._packing.release import Release
from jaxfuse._packing.tree import Tree, check_leaves, describe, refuse_variables
from jaxfuse._transform.decorating import wrappers
from jaxfuse._transform.inspecting import inspection


class Plan:
    """How one function's weights are packed. `prepack` and `load_plan` make one.

    Attributes:
        apply: `apply(packed, *args, **kwargs)` equals `fn(params, *args, **kwargs)`, for arguments
            of any size. It works under `jit`, `vmap`, `grad` and `export`.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        tree: Tree,
        packs: Sequence[Pack],
        report: Report,
        version: int = plan_file.FORMAT,
    ) -> None:
        self._fn, self._tree, self._packs = fn, tree, tuple(packs)
        # A plan keeps its format, since weights are stored under that format's names.
        self._version = version
        weights = tuple(weight for pack in packs for weight in _in_words(pack))
        self._report = dataclasses.replace(report, weights=weights)
        self.apply = self.wrap(fn)

    def pack(self, params: Any, *, release: bool = False) -> dict[str, Any]:
        """Return a flat dict of arrays that holds each weight once.

        Arrays that do not move are shared with `params`. An array that two leaves share is not
        copied twice. With `release=True`, each JAX array that has moved is deleted at once, so that
        memory grows by one group at most. The tree is checked before anything is deleted. If
        packing is cut short even so, the weights are unpacked again: into the dicts, lists
        and NNX variables of `params`, and in any case as the error's attribute `params`.
        """
        leaves = self._tree.arrays_of(params)
        identity = ties.identities(leaves)
        groups = [(p, [leaves[x.leaf.path] for x in p.parts]) for p in self._packs_for(identity)]
        for pack, own in groups:
            move.check(pack, own)
        packed: dict[str, Any] = {}
        made: dict[Hashable, Any] = {}
        with Release(params, leaves) if release else contextlib.nullcontext() as releasing:
            for pack, own in groups:
                if (contents := ties.contents(pack, identity)) not in made:
                    made[contents] = move.join(pack, own)
                packed.update(zip((entry.path for entry in pack.stored), made[contents]))
                if releasing:
                    releasing.after(pack, made[contents])
        return packed

    def unpack(self, packed: Mapping[str, Any]) -> Any:
        """Return the tree that `pack` was given, bit for bit. It also unpacks gradients.

        A tree that was never packed, or was packed in another way, is refused.
        """
        packs = self._packs_in(packed)
        expected = [entry for pack in packs for entry in pack.stored]
        check_leaves("The packed tree", packed, expected, names.ADVICE)
        identity = ties.identities(packed)
        leaves: dict[str, Any] = {}
        made: dict[Hashable, list[Any]] = {}
        for pack in packs:
            # Leaves that were one array come back as one.
            keys = [entry.path for entry in pack.stored]
            if (contents := (pack.anonymous(), *map(identity.get, keys))) not in made:
                made[contents] = move.cut(pack, [packed[key] for key in keys])
            leaves.update(zip((part.leaf.path for part in pack.parts), made[contents]))
        return self._tree.build(leaves)

    def _packs_for(self, identity: Mapping[str, int]) -> list[Pack]:
        """A group stays apart if it would copy an array that the plan did not know to be tied."""
        copied = ties.copied(self._packs, identity) if self._version > 1 else set()
        if copied:
            first = next(path for path in identity if path in copied)
            same = [repr(path) for path in identity if identity[path] == identity[first]]
            warnings.warn(
                f"params has one array at {', '.join(same[:3])}, which the plan did not know. To "
                "store such arrays once, jaxfuse leaves their groups unpacked. Give prepack the "
                "arrays themselves to plan for that, or copy them to have them packed.",
                stacklevel=3,
            )
        forms = (names.apart(p) if ties.copies(p, copied) else [p] for p in self._packs)
        return [pack for form in forms for pack in form]

    def _packs_in(self, packed: Mapping[str, Any]) -> list[Pack]:
        """The form that `pack` gave each group."""
        if not isinstance(packed, Mapping):
            lacking = f" It has no leaf {self._packs[0].name!r}." if self._packs else ""
            raise TypeError(
                f"packed must be the dict that plan.pack returns, not a {type(packed).__name__}."
                f"{lacking} Pass plan.pack(params)."
            )
        packs = []
        for pack in self._packs:
            form = [pack] if pack.stored[0].path in packed else names.apart(pack)
            if form[0].stored[0].path not in packed:
                raise ValueError(names.why_missing(pack, packed))
            packs += form
        return packs

    def wrap(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """Make another function of the same weights take them packed, as `apply` does."""

        @functools.wraps(fn, updated=())
        def apply(packed: Mapping[str, Any], /, *args: Any, **kwargs: Any) -> Any:
            return updates.call_refusing_updates(fn, self.unpack(packed), args, kwargs)

        merging = wrappers.combined(apply, wrappers.options_of(fn))
        vars(merging)[inspection.REPORT_ATTRIBUTE] = self._report
        return merging

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a small JSON file that describes the packing. It holds no weights."""
        plan_file.write(path, self._fn, self._tree, self._packs, self._report, self._version)

    @property
    def _jaxfuse_report(self) -> Report:
        return self._report

    def __repr__(self) -> str:
        return repr(self._report)

    def _repr_html_(self) -> str:
        return self._report._repr_html_()


def prepack(fn: Callable[..., Any], params: Any, /, *args: Any, **kwargs: Any) -> Plan:
    """Plan how to join and lay out `params` once, for calls like `fn(params, *args, **kwargs)`.

    No values are read, so `jax.ShapeDtypeStruct`s may stand in for arrays, though they cannot show
    that two leaves are one array. The example's sizes choose the layout. A decorated function's
    options are used. Under `"auto"` and `"measure"`, the model is timed packed and unpacked, on
    made-up weights, and the answer is kept in the autotuning cache.

    >>> import jax.numpy as jnp, jaxfuse
    >>> @jaxfuse.combine_parallel(policy="always")
    ... def gated(params, x):
    ...     return jnp.tanh(x @ params["gate"]) * (x @ params["up"])
    >>> params, x = {"gate": jnp.ones((8, 3)), "up": jnp.ones((8, 3))}, jnp.ones((4, 8))
    >>> plan = prepack(gated, params, x)
    >>> packed = plan.pack(params)
    >>> {name: array.shape for name, array in packed.items()}
    {'gate+1@4746799455': (8, 6)}
    >>> jax.jit(plan.apply)(packed, x).shape
    (4, 3)
    """
    tree = describe(params)
    refuse_variables(tree)
    arrays = dict(zip(tree.paths, jax.tree.leaves(params)))
    identity = ties.identities({leaf.path: arrays[leaf.path] for leaf in tree.leaves})
    options = wrappers.options_of(fn)
    with failure.survivable(options):
        from jaxfuse._packing.choose import choose_packs
        from jaxfuse._transform.inspecting.capture import capture

        with failure.users_code():
            found = capture(fn, (params, *args), kwargs)
        return Plan(fn, tree, *choose_packs(found, tree.leaves, identity))
    packs = [names.named(Pack.of(leaf, "jaxfuse failed on this function.")) for leaf in tree.leaves]
    return Plan(fn, tree, packs, Report(0, 0, (), (failure.note(options.failures[-1]),)))


def load_plan(path: str | os.PathLike[str], fn: Callable[..., Any], params: Any = None) -> Plan:
    """Read a file from `Plan.save`. The packing is the saved one, never chosen anew.

    Args:
        path: The file.
        fn: The function that the plan was made for.
        params: The unpacked tree, or its shapes from `jax.eval_shape`. It can be left out if it is
            only dicts, lists and tuples of arrays.
    """
    return Plan(fn, *plan_file.read(path, fn, params))


def _in_words(pack: Pack) -> Iterator[PackedWeight]:
    done = {"joined": len(pack.parts) > 1, "transposed": any(p.is_transposed for p in pack.parts)}
    done["unstacked"] = pack.unstacked
    action = " and ".join(word for word, happened in done.items() if happened) or "left"
    leaves = tuple(f"{part.leaf.path} {display.shape(part.leaf.shape)}" for part in pack.parts)
    return (PackedWeight(x.path, x.shape, leaves, action, pack.reason) for x in pack.stored)
