"""Shapes and lists of axes, with one item changed."""

from collections.abc import Sequence
from typing import Any


def with_item(items: Sequence[Any], index: int, *new: Any) -> tuple[Any, ...]:
    """`items`, with any number of `new` ones in place of the one at `index`."""
    return (*items[:index], *new, *items[index + 1 :])


def inserted(items: Sequence[Any], index: int, new: Any) -> tuple[Any, ...]:
    return (*items[:index], new, *items[index:])
