"""The JSON file that describes a packing. `docs/packing.md` gives the format."""

import contextlib
import functools
import inspect
import json
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jax
from jaxfuse._base.files import write_atomically
from jaxfuse._base.report import Report
from jaxfuse._packing.layout import Leaf, Pack, Part
from jaxfuse._packing.tree import Tree, check_leaves, describe

FORMAT = 1
PathLike = str | os.PathLike[str]


def write(
    path: PathLike, fn: Callable[..., Any], tree: Tree, packs: Sequence[Pack], report: Report
) -> None:
    content = {
        "jaxfuse_plan": FORMAT,
        "function": _name_of(fn),
        "dots": [report.dots_before, report.dots_after],
        "tree": _plain_tree(tree),
        "packs": [asdict(pack) for pack in packs],
    }
    target = Path(path).expanduser()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot save {target}: make the folder {target.parent} first.")
    write_atomically(target, json.dumps(content) + "\n")


def read(path: PathLike, fn: Callable[..., Any], params: Any) -> tuple[Tree, list[Pack], Report]:
    with _blaming(path):
        content = json.loads(Path(path).expanduser().read_bytes())
        version = int(content["jaxfuse_plan"])
    if version > FORMAT:
        raise ValueError(
            f"{path} has format {version}, and this jaxfuse reads up to {FORMAT}. Upgrade jaxfuse."
        )
    with _blaming(path):
        before, after = content["dots"]
        name, packs = content["function"], [_pack_from(**entry) for entry in content["packs"]]
        leaves = {part.leaf.path: part.leaf for pack in packs for part in pack.parts}
        repeats = sum(len(pack.parts) for pack in packs) > len(leaves)
        if repeats or not all(pack.can_join() for pack in packs):
            raise ValueError("The packs do not fit together.")
        if params is None:
            params = _shapes_from(content["tree"], leaves)
    if name != _name_of(fn):
        raise ValueError(
            f"{path} was made for the function {name!r}, not {_name_of(fn)!r}. Load it with that "
            "function; plan.wrap then lets any other use the same weights."
        )
    if params is None:
        raise TypeError(
            f"The tree of {path} is more than dicts, lists and tuples of arrays. Pass it as "
            "params, or its shapes from jax.eval_shape."
        )
    tree = describe(params)
    check_leaves("params", tree.arrays_of(params), list(leaves.values()))
    return tree, packs, Report(before, after, groups=())


@contextlib.contextmanager
def _blaming(path: PathLike) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        cause = "is cut short, damaged, or not a file from Plan.save"
        raise ValueError(f"{path} {cause}. Restore it, or save the plan again.") from error


def _name_of(fn: Callable[..., Any]) -> str:
    """A name that another process, or another version of JAX, will give it too."""
    fn = inspect.unwrap(fn)
    while isinstance(fn, functools.partial):
        fn = inspect.unwrap(fn.func)
    return getattr(fn, "__name__", type(fn).__name__)


def _pack_from(parts: list[Any], **rest: Any) -> Pack:
    def part(leaf: dict[str, Any], order: list[int]) -> Part:
        return Part(Leaf(leaf["path"], tuple(leaf["shape"]), leaf["dtype"]), tuple(order))

    return Pack(parts=tuple(part(**entry) for entry in parts), **rest)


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


def _shapes_from(node: Any, leaves: dict[str, Leaf]) -> Any:
    if node is None or isinstance(node, str):
        return node and jax.ShapeDtypeStruct(leaves[node].shape, leaves[node].dtype)
    ((kind, items),) = node.items()
    if kind == "dict":
        return {key: _shapes_from(value, leaves) for key, value in items}
    return {"list": list, "tuple": tuple}[kind](_shapes_from(item, leaves) for item in items)
