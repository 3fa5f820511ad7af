"""Keep a program's rewritten form between runs, so that the next run need not analyse it.

The key is the StableHLO of the program as written, which says all that it computes, and the value
is the StableHLO of its rewritten form. So a form is never used for a program that differs.
"""

import functools
import hashlib
import io
import pickle
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jaxfuse
import jaxlib.version
from jaxfuse._base import compat
from jaxfuse._base.compat import modules
from jaxfuse._base.compat.modules import Module
from jaxfuse._base.options import Options, disabled
from jaxfuse._base.reports.report import Report
from jaxfuse._base.steps import Shelf
from jaxfuse._engine.program import Outcome, Program
from jaxfuse._engine.rewrite import Setting
from jaxfuse._graph.load import DERIVED_CALL, OUR_CALL
from jaxfuse._transform.carrying import fingerprints

# A larger form is mostly constants, which take longer to store than the program takes to analyse.
MOST_BYTES = 2**23


class _Entry(NamedTuple):
    # None for a program that is left as written.
    bytecode: bytes | None
    # For each of its callbacks, which of the written program's it is.
    callbacks: list[int]
    report: Report


class Memo:
    """What is kept for the one program that `context` is lowering."""

    def __init__(
        self, shelf: Shelf, context: Any, args: Sequence[Any], program: Program, *question: Any
    ) -> None:
        self._shelf, self._context, self._args, self._program = shelf, context, args, program
        self._written = modules.lower_apart(context, program.source, args)
        # The source lines count too, since the report and the profiler's labels show them.
        digest = hashlib.sha256(repr((_versions(), question, self._places(self._written))).encode())
        modules.write(self._written, types.SimpleNamespace(write=digest.update))
        self._key = digest.hexdigest()

    def recalled(self) -> tuple[list[Any], Report] | None:
        """The lowered results and the report, if an earlier run has left them."""
        if not self._written.stands_alone or (stored := self._shelf.recall(self._key)) is None:
            return None
        entry: _Entry = pickle.loads(stored)
        return self._called(entry), entry.report

    def kept(self, outcome: Outcome, report: Report, seconds: Callable[[], Any]) -> Any:
        """The lowered results, or None if they have yet to be lowered in place."""
        if not self._written.stands_alone:
            return None
        entry = _Entry(None, [], report)
        if outcome.jaxpr is not self._program.source:
            rewritten = modules.lower_apart(self._context, outcome.jaxpr, self._args)
            if not rewritten.stands_alone:
                return None
            modules.write(rewritten, file := io.BytesIO())
            places = self._places(rewritten)
            if None in places or file.tell() > MOST_BYTES:
                return modules.call(self._context, rewritten, self._args)
            entry = _Entry(file.getvalue(), [x for x in places if x is not None], report)
        self._shelf.keep(self._key, pickle.dumps(entry), seconds())
        # Made from the entry in this run too, so that JAX's own cache sees one program in both.
        return self._called(entry)

    def _called(self, entry: _Entry) -> list[Any]:
        module = self._written
        if entry.bytecode is not None:
            module = modules.parsed(entry.bytecode, [module.callbacks[i] for i in entry.callbacks])
        return modules.call(self._context, module, self._args)

    def _places(self, module: Module) -> list[int | None]:
        """For each of its callbacks, the first of the written program's that does the same."""
        known = list(map(fingerprints.of_object, self._written.callbacks))
        own = map(fingerprints.of_object, module.callbacks)
        return [next((i for i, other in enumerate(known) if other == x), None) for x in own]


def memo_for(
    context: Any, args: Sequence[Any], program: Program, options: Options, setting: Setting
) -> Memo | None:
    """None unless the cache is on, and the outcome depends on the program and the options alone."""
    shelf = options.watch and options.watch.cache.shelf
    is_repeatable = options.policy in ("auto", "always") and not (options.buckets or disabled())
    if not (shelf and is_repeatable and modules.can_be_lowered_apart(context, args)):
        return None
    if program.has_state or compat.contains(program.source, _is_decorated) or not shelf.is_open():
        return None
    chosen = options.policy, sorted(options.rules), options.min_branches, options.platform
    return Memo(shelf, context, args, program, chosen, options.checkpointed, setting.facts)


def _is_decorated(eqn: Any) -> bool:
    return compat.name_of(eqn) in (OUR_CALL, DERIVED_CALL)


@functools.cache
def _versions() -> tuple[Any, ...]:
    """Our own files stand in for a version, which a clone keeps while its rules change."""
    files = sorted(Path(jaxfuse.__file__).parent.rglob("*.py"))
    ours = [(found.st_size, found.st_mtime_ns) for found in map(Path.stat, files)]
    return jax.__version__, jaxlib.version.__version__, ours
