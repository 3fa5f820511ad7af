"""Equations in the words of a report."""

import functools
import os
import site
import sys
import sysconfig
from pathlib import Path

from jax.extend import source_info_util
from jax.extend.core import JaxprEqn
from jaxfuse._base.reports.groups import Member
from jaxfuse._graph.builder import shape
from jaxfuse._graph.graph import Graph

_PACKAGE = Path(__file__).parents[1]
_OURS = tuple(f"{folder}{os.sep}" for folder in _PACKAGE.glob("_[a-z]*"))
_INSTALLED = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))
# Libraries are known by name, since they may be installed from a checkout.
_LIBRARIES = ("jax", "flax", "equinox", "haiku", "optax", "keras", "transformers")
for _folder in _OURS:
    source_info_util.register_exclusion(_folder)


def member(graph: Graph, eqn: JaxprEqn) -> Member:
    shapes, paths = tuple(map(shape, eqn.invars)), tuple(map(graph.path_of, eqn.invars))
    callers = (eqn, *graph.callers[::-1])
    source = next(filter(None, map(users_line, callers)), None)
    source = source or source_info_util.summarize(eqn.source_info)
    return Member(eqn.primitive.name, shapes, shape(eqn.outvars[0]), paths, source)


def users_line(eqn: JaxprEqn) -> str | None:
    """The innermost line outside installed libraries: a `Dense` layer's own line tells nothing."""
    traceback = eqn.source_info.traceback
    skipped = _library_paths(tuple(name for name in _LIBRARIES if name in sys.modules))
    for frame in traceback.frames if traceback else ():
        if not frame.file_name.startswith(skipped):
            return f"{frame.file_name}:{frame.line_num}"
    return None


@functools.cache
def _library_paths(names: tuple[str, ...]) -> tuple[str, ...]:
    files = (sys.modules[name].__file__ for name in names)
    packages = (file.removesuffix("__init__.py") for file in files if file)
    return *_OURS, *_INSTALLED, *packages, "<frozen "
