"""Run a script as `python` does. `runpy` would put the old `__main__` back when its code ends."""

import builtins
import os
import sys
import types
from importlib.machinery import SourceFileLoader, SourcelessFileLoader


def run(arguments: list[str]) -> None:
    """The first of `arguments` is the script's path."""
    path = os.path.join(os.getcwd(), arguments[0])
    main = types.ModuleType("__main__")
    kind = SourcelessFileLoader if path.endswith(".pyc") else SourceFileLoader
    loader = kind("__main__", path)
    vars(main).update(__file__=path, __cached__=None, __loader__=loader, __builtins__=builtins)
    if sys.version_info < (3, 14):
        main.__annotations__ = {}
    sys.argv, sys.modules["__main__"] = arguments, main
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    if isinstance(loader, SourceFileLoader):
        # Not `get_code`, which would leave a file in `__pycache__`.
        code = compile(loader.get_data(path), path, "exec", dont_inherit=True)
    else:
        code = loader.get_code("__main__")
    assert code is not None
    exec(code, vars(main))
