"""Run a script as `python` does. `runpy` would put the old `__main__` back when its code ends."""

import builtins
import importlib.util
import os
import sys
import types
from importlib.machinery import ModuleSpec, SourceFileLoader, SourcelessFileLoader
from typing import Any


class NoSuchModule(Exception):
    pass


def run_file(arguments: list[str]) -> None:
    """The first of `arguments` is the script's path."""
    path = os.path.join(os.getcwd(), arguments[0])
    kind = SourcelessFileLoader if path.endswith(".pyc") else SourceFileLoader
    loader = kind("__main__", path)
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    if isinstance(loader, SourceFileLoader):
        # The loader's `get_code` would leave a file in `__pycache__`.
        code = compile(loader.get_data(path), path, "exec", dont_inherit=True)
    else:
        code = loader.get_code("__main__")
    _run(code, arguments, __file__=path, __cached__=None, __loader__=loader)


def run_module(arguments: list[str]) -> None:
    """The first of `arguments` is the module's name. Finding it runs the packages around it."""
    name, *rest = arguments
    sys.argv = ["-m", *rest]
    spec: Any = _found(name)
    if spec.submodule_search_locations is not None:
        spec = _found(f"{name}.__main__")
    if (code := spec.loader.get_code(spec.name)) is None:
        raise NoSuchModule(name)
    where = {"__file__": spec.origin, "__cached__": spec.cached, "__package__": spec.parent}
    _run(code, [spec.origin, *rest], __loader__=spec.loader, __spec__=spec, **where)


def _found(name: str) -> ModuleSpec:
    try:
        spec = importlib.util.find_spec(name) if all(name.split(".")) else None
    except ModuleNotFoundError as error:
        # Any other is missing from the package's own imports.
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        spec = None
    if spec is None:
        raise NoSuchModule(name)
    return spec


def _run(code: Any, arguments: list[str], **attributes: Any) -> None:
    main = types.ModuleType("__main__")
    vars(main).update(attributes, __builtins__=builtins)
    if sys.version_info < (3, 14):
        main.__annotations__ = {}
    sys.argv, sys.modules["__main__"] = arguments, main
    exec(code, vars(main))
