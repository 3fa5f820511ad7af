"""The JSON file that describes a packing. `docs/packing.md` gives the format."""

import contextlib
import functools
import hashlib
import inspect
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxfuse._base.files import write_atomically
from jaxfuse._base.reports.report import Report
from jaxfuse._packing import names
from jaxfuse._packing.layout import Leaf, Pack, Part
from jaxfuse._packing.tree import Tree, check_leaves, describe

FORMAT = 2
PathLike = str | os.PathLike[str]
_UNPROTECTED = (
    "This plan has format 1, whose names do not record how weights are arranged. To have a "
    "mix-up refused, make a new plan and store new.pack(old.unpack(packed))."
)


def write(
    path: PathLike,
    fn: Callable[..., Any],
    tree: Tree,
    packs: Sequence[Pack],
    report: Report,
    version: int,
) -> None:
    content = {
        "jaxfuse_plan": version,
        "function": _name_of(fn),
        "dots": [report.dots_before, report.dots_after],
        "tree": _plain_tree(tree),
        "packs": list(map(_plain_pack, packs)),
    }
    if version > 1:
        content["checksum"] = _checksum(content)
    target = Path(path).expanduser()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot save {target}: make the folder {target.parent} first.")
    write_atomically(target, json.dumps(content) + "\n")


def read(
    path: PathLike, fn: Callable[..., Any], params: Any
) -> tuple[Tree, list[Pack], Report, int]:
    """The last result is the file's format."""
    text = Path(path).expanduser().read_bytes()
    with _blaming(path):
        content = json.loads(text, object_pairs_hook=_without_repeats)
        version = _count(content["jaxfuse_plan"], least=1)
    if version > FORMAT:
        raise ValueError(
            f"{path} has format {version}, and this jaxfuse reads up to {FORMAT}. Upgrade jaxfuse. "
            "If no release reads it, the file is damaged."
        )
    with _blaming(path):
        _require(content.get("checksum") == (_checksum(content) if version > 1 else None))
        before, after = _counts(content["dots"])
        name = _typed(content["function"], str)
        packs = [_pack_from(version, **entry) for entry in _typed(content["packs"], list)]
        _without_repeats([(pack.name, pack) for pack in packs])
        leaves = _without_repeats([(p.leaf.path, p.leaf) for pack in packs for p in pack.parts])
        tree = None if content["tree"] is None else _tree_from(content["tree"], leaves)
    if name != _name_of(fn):
        raise ValueError(
            f"{path} was made for the function {name!r}, not {_name_of(fn)!r}. Load it with that "
            "function; plan.wrap then lets any other use the same weights."
        )
    if params is not None:
        tree = describe(params)
        check_leaves("params", tree.arrays_of(params), list(leaves.values()))
    if tree is None:
        raise TypeError(
            f"The tree of {path} is more than dicts, lists and tuples of arrays. Pass it as "
            "params, or its shapes from jax.eval_shape."
        )
    notes = (_UNPROTECTED,) if version == 1 and any(map(names.has_lookalike, packs)) else ()
    return tree, packs, Report(before, after, groups=(), notes=notes), version


@contextlib.contextmanager
def _blaming(path: PathLike) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        cause = "is cut short, damaged, or not a file from Plan.save"
        raise ValueError(f"{path} {cause}. Restore it, or save the plan again.") from error


def _checksum(content: Mapping[str, Any]) -> str:
    """A checksum of the values and not the bytes, so that an editor may lay the file out anew."""
    rest = {key: value for key, value in content.items() if key != "checksum"}
    return hashlib.sha256(json.dumps(rest, sort_keys=True).encode()).hexdigest()


def _name_of(fn: Callable[..., Any]) -> str:
    """A name that another process, or another version of JAX, will give it too."""
    fn = inspect.unwrap(fn)
    while isinstance(fn, functools.partial):
        fn = inspect.unwrap(fn.func)
    return getattr(fn, "__name__", type(fn).__name__)


def _plain_pack(pack: Pack) -> dict[str, Any]:
    """Format 1 has no key for unstacking."""
    return {key: value for key, value in asdict(pack).items() if key != "unstacked" or value}


def _pack_from(
    version: int,
    /,
    name: Any,
    parts: Any,
    reason: Any,
    axis: Any,
    stacked: Any,
    shards: Any,
    unstacked: Any = False,
) -> Pack:
    own = tuple(_part_from(**entry) for entry in _typed(parts, list))
    how = _count(axis), _typed(stacked, bool), _count(shards, least=1)
    pack = Pack(name, own, _typed(reason, str), *how, _typed(unstacked, bool))
    _require(version > 1 or not unstacked)
    _require(pack.can_join())
    _require(how == (0, False, 1) if len(own) == 1 else shards == 1 or not stacked)
    _require(name == (names.named(pack).name if version > 1 else names.stem(pack)))
    return pack


def _part_from(leaf: Any, order: Any) -> Part:
    path, dtype = _typed(leaf["path"], str), _typed(leaf["dtype"], str)
    _require(len(leaf) == 3 and _is_dtype(dtype))
    return Part(Leaf(path, _counts(leaf["shape"]), dtype), _counts(order))


def _is_dtype(name: str) -> bool:
    # A key's type stays a name: its implementation may be the user's own.
    if re.fullmatch(r"key<.*>", name) or name == str(jax.dtypes.float0):
        return True
    is_number = re.fullmatch(r"bool|(u?int|b?float|complex)\d\w*|[<>][iufc]\d+", name)
    return bool(is_number) and str(np.dtype(name)) == name


def _plain_tree(tree: Tree) -> Any:
    """The tree with paths for leaves, if JSON can hold it."""

    def encoded(node: Any) -> Any:
        if node is None or isinstance(node, str):
            return node
        if type(node) is dict and all(type(key) in (str, int) for key in node):
            return {"dict": [[key, encoded(value)] for key, value in node.items()]}
        if type(node) in (list, tuple):
            return {type(node).__name__: [encoded(item) for item in node]}
        raise TypeError

    try:
        return None if tree.others else encoded(tree.structure.unflatten(tree.paths))
    except (TypeError, AttributeError, ValueError):
        # Some classes also object to strings for leaves.
        return None


def _tree_from(plain: Any, leaves: Mapping[str, Leaf]) -> Tree:
    def decoded(node: Any) -> Any:
        if node is None or isinstance(node, str):
            return node
        ((kind, items),) = node.items()
        if kind == "dict":
            pairs = (_typed(pair, list) for pair in _typed(items, list))
            return _without_repeats([(_typed(k, str, int), decoded(v)) for k, v in pairs])
        return {"list": list, "tuple": tuple}[kind](map(decoded, _typed(items, list)))

    found = describe(decoded(plain))
    # Each leaf says where it stands, so two that have changed places are noticed.
    _require(all(path == said for path, said in found.others.items()))
    _require(set(found.paths) == set(leaves))
    return Tree(found.structure, found.paths, tuple(leaves[path] for path in found.paths), {})


def _without_repeats(pairs: Sequence[tuple[Any, Any]]) -> dict[Any, Any]:
    result = dict(pairs)
    _require(len(result) == len(pairs))
    return result


def _typed(value: Any, *kinds: type) -> Any:
    """Exactly, since a bool passes for an int, and a string for a list."""
    _require(type(value) in kinds)
    return value


def _count(value: Any, least: int = 0) -> int:
    _require(least <= _typed(value, int) < 2**63)
    return value


def _counts(values: Any) -> tuple[int, ...]:
    return tuple(map(_count, _typed(values, list)))


def _require(holds: bool) -> None:
    if not holds:
        raise ValueError("A value is not one that Plan.save writes.")
