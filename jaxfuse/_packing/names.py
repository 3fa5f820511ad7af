"""The keys of a packed tree. Each records its array's arrangement, so no other passes for it.

Stored weights depend on these names: a change to them needs a new plan format.
"""

import hashlib
import json
import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from jaxfuse._packing.layout import Pack

_MARK = re.compile(r"@\d{10}(\.\d+)?$")


def stem(pack: Pack) -> str:
    """The readable start of a name, and the whole name in format 1."""
    first, more = pack.parts[0].leaf.path, len(pack.parts) - 1
    return f"{first}+{more}" if more else first


def named(pack: Pack) -> Pack:
    # A square weight that is left is marked too, since format 1 stores it turned under its path.
    if pack.is_unchanged and not has_lookalike(pack):
        return replace(pack, name=stem(pack))
    parts = [[part.leaf.path, part.leaf.shape, part.order] for part in pack.parts]
    return replace(pack, name=stem(pack) + _mark([parts, pack.axis, pack.stacked, pack.shards]))


def apart(pack: Pack) -> list[Pack]:
    """The members of `pack`, each as it is, under names that only this pack accepts."""
    left = (Pack.of(part.leaf, pack.reason) for part in pack.parts)
    return [replace(own, name=stem(own) + _mark([pack.name])) for own in left]


def has_lookalike(pack: Pack) -> bool:
    """Whether another arrangement could have the same stem and shape."""
    sizes = [size for size in pack.shape if size > 1]
    return len(pack.parts) > 1 or len(set(sizes)) < len(sizes)


def why_missing(pack: Pack, given: Iterable[Any]) -> str:
    """The message for a tree with the keys `given`, which lacks `pack`."""
    paths = [part.leaf.path for part in pack.parts]
    held = ", ".join(map(repr, paths[:3])) + (" and more" if len(paths) > 3 else "")
    start = f"The packed tree has no leaf {pack.stored[0].path!r}, which holds {held}."
    for key in map(str, given):
        if key not in paths and re.sub(r"\+\d+$", "", _MARK.sub("", key)) in paths:
            return (
                f"{start} It has {key!r}, so another plan packed it. Read that plan with "
                "jaxfuse.load_plan and use it, or convert with plan.pack(other.unpack(packed))."
            )
    return f"{start} {ADVICE}"


ADVICE = (
    "If the tree was never packed, pass plan.pack(params). If another plan packed it, use that "
    "plan, or convert with plan.pack(other.unpack(packed))."
)


def _mark(arrangement: Any) -> str:
    # Digits only, so that a report still folds repeated layers into one row.
    digest = hashlib.sha256(json.dumps(arrangement).encode()).digest()
    return f"@{int.from_bytes(digest) % 10**10:010}"
