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
import jax.core
import jax.numpy as jnp
import jaxlib.version
from jaxfuse._base import compat
from jaxfuse._base.compat import modules
from jaxfuse._base.compat.modules import Module, Site
from jaxfuse._base.ledger import Seconds
from jaxfuse._base.options import Options, disabled
from jaxfuse._base.reports.report import Report
from jaxfuse._base.steps import Shelf
from jaxfuse._engine.program import Outcome, Program
from jaxfuse._engine.rewrite import Setting
from jaxfuse._graph.load import DERIVED_CALL, OUR_CALL
from jaxfuse._transform.carrying import fingerprints

# More constants than these take longer to store, and to hash, than a program takes to analyse.
MOST_STORED_BYTES, MOST_HASHED_BYTES = 2**23, 2**26


class _Entry(NamedTuple):
    # None for a program that is left as written.
    bytecode: bytes | None
    # For each of its callbacks, which of the written program's it is.
    callbacks: list[int]
    report: Report


class Memo:
    """What is kept for one program."""

    def __init__(self, shelf: Shelf, site: Site, program: Program, *question: Any) -> None:
        self._shelf, self._site, self._program = shelf, site, program
        self._written = site.lowered_apart(program.source)
        constants = [fingerprints.of_value(_on_the_host(x)) for x in site.hoisted_constants]
        facts = _versions(), question, constants, self._places(self._written)
        digest = hashlib.sha256(repr(facts).encode())
        # The source lines count too, since the report and the profiler's labels show them.
        self._written.write(types.SimpleNamespace(write=digest.update))
        self._key = digest.hexdigest()

    def recalled(self) -> tuple[list[Any], Report] | None:
        """The lowered results and the report, if an earlier run has left them."""
        if not self._written.stands_alone or (stored := self._shelf.recall(self._key)) is None:
            return None
        entry: _Entry = pickle.loads(stored)
        return self._called(entry), entry.report

    def kept(self, outcome: Outcome, report: Report, took: Callable[[], Seconds]) -> Any:
        """The lowered results, or None if they have yet to be lowered in place."""
        if not self._written.stands_alone:
            return None
        entry = _Entry(None, [], report)
        if outcome.jaxpr is not self._program.source:
            rewritten = self._site.lowered_apart(outcome.jaxpr)
            if not rewritten.stands_alone:
                return None
            rewritten.write(file := io.BytesIO())
            places = self._places(rewritten)
            if None in places or file.tell() > MOST_STORED_BYTES:
                return self._site.call(rewritten)
            entry = _Entry(file.getvalue(), [x for x in places if x is not None], report)
        self._shelf.keep(self._key, pickle.dumps(entry), took())
        # Made from the entry in this run too, so that JAX's own cache sees one program in both.
        return self._called(entry)

    def _called(self, entry: _Entry) -> list[Any]:
        module = self._written
        if entry.bytecode is not None:
            module = modules.parsed(entry.bytecode, [module.callbacks[i] for i in entry.callbacks])
        return self._site.call(module)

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
    if not (shelf and is_repeatable) or program.has_state:
        return None
    site = Site(context, program.source, args)
    hashed = sum(getattr(x, "nbytes", 0) for x in site.hoisted_constants)
    is_suited = site.is_simple and hashed <= MOST_HASHED_BYTES
    if not is_suited or compat.contains(program.source, _is_decorated) or not shelf.is_open():
        return None
    chosen = options.policy, sorted(options.rules), options.min_branches, options.platform
    return Memo(shelf, site, program, chosen, options.checkpointed, setting.facts)


def _on_the_host(constant: Any) -> Any:
    is_key = jnp.issubdtype(jax.typeof(constant).dtype, jax.dtypes.prng_key)
    with jax.core.eval_context():
        return jax.device_get(jax.random.key_data(constant) if is_key else constant)


def _is_decorated(eqn: Any) -> bool:
    return compat.name_of(eqn) in (OUR_CALL, DERIVED_CALL)


@functools.cache
def _versions() -> tuple[Any, ...]:
    """Our own files stand in for a version, which a clone keeps while its rules change."""
    files = sorted(Path(__file__).parents[2].rglob("*.py"))
    ours = [(found.st_size, found.st_mtime_ns) for found in map(Path.stat, files)]
    return jax.__version__, jaxlib.version.__version__, ours
