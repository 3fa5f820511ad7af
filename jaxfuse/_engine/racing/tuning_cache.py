"""The winner of each race, with its evidence, kept as one small JSON file."""

import hashlib
import importlib.metadata
import json
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypedDict

import jax
from jax.extend.core import Var, jaxprs_in_params
from jaxfuse._base.compat import Jaxpr, aval
from jaxfuse._base.files import write_atomically
from jaxfuse._base.machine import cache_folder, processor
from jaxfuse._base.options import Options
from jaxfuse._engine.program import Program
from jaxfuse._engine.rewrite import Setting
from jaxfuse._graph.load import Loader

FORMAT = 2


class Entry(TypedDict):
    winner: str
    # A sentence for reports.
    summary: str
    # For each program: its rewrites by their content, and whatever was measured.
    programs: dict[str, dict[str, Any]]


# Entries are kept in memory too, so that a process measures once even if nothing can be stored.
_in_memory: dict[tuple[Path | None, str], Entry] = {}


def key_for(program: Program, options: Options, setting: Setting, *question: str) -> str:
    """The same for every size in a bucket, and for any way of calling the same computation."""
    graph = Loader(options).load(program.source, setting.facts, None)
    # With buckets, `program.bucketed.fixed` stands in for the sizes.
    with_sizes = not program.bucketed
    inputs = [
        f"{aval(var).shape if with_sizes else aval(var).ndim} {aval(var).dtype} "
        f"{fact.spec} {fact.reuse}"
        for var, fact in zip(graph.inputs, setting.facts)
        if any(graph.users.get(var, ()))
    ]
    parts = [
        *_describe(graph.to_jaxpr(), with_sizes),
        *sorted(inputs),
        [(axis.argument, axis.axis, axis.range_of(size)) for axis, size in program.bucketed],
        program.bucketed.fixed,
        (sorted(options.rules), options.min_branches, options.time_budget),
        (setting.mesh, setting.devices, options.platform, options.memory_share, FORMAT, *question),
    ]
    machine = jax.devices()[0].device_kind, processor(), os.environ.get("XLA_FLAGS")
    parts += [*machine, *map(importlib.metadata.version, ("jax", "jaxlib", "jaxfuse"))]
    # Some parameters print an address.
    text = re.sub(r"0x[0-9a-f]+", "", "\n".join(map(str, parts)))
    return hashlib.sha256(text.encode()).hexdigest()


def load(key: str) -> Entry | None:
    place = cache_folder()
    if (place, key) in _in_memory or place is None:
        return _in_memory.get((place, key))
    path = place / f"{key}.json"
    try:
        entry = json.loads(path.read_bytes())
        if entry["format"] != FORMAT:
            raise ValueError("it has another format")
        winner, summary, programs = entry["winner"], entry["summary"], entry["programs"]
        if not isinstance(summary, str) or not isinstance(programs[winner]["rewrites"], dict):
            raise ValueError("it is damaged")
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        warnings.warn(f"jaxfuse cannot read {path} ({error}), so it measures again.", stacklevel=1)
        return None
    return Entry(winner=winner, summary=summary, programs=programs)


def store(key: str, entry: Entry, is_lasting: bool) -> None:
    """Unless it `is_lasting`, the next process tries again."""
    place = cache_folder()
    _in_memory[place, key] = entry
    if place is None or not is_lasting:
        return
    try:
        place.mkdir(0o700, parents=True, exist_ok=True)
        write_atomically(place / f"{key}.json", json.dumps({"format": FORMAT, **entry}, indent=1))
    except OSError as error:
        advice = "Set JAXFUSE_CACHE_DIR to a folder that can be written, or to 'off'."
        warnings.warn(f"jaxfuse cannot keep its measurements ({error}). {advice}", stacklevel=1)


def _describe(jaxpr: Jaxpr, with_sizes: bool) -> Iterator[str]:
    numbers: dict[Var, int] = {}
    for eqn in jaxpr.eqns:
        values = (x for x in (*eqn.invars, *eqn.outvars) if isinstance(x, Var))
        wiring = [
            (numbers.setdefault(x, len(numbers)), x.aval if with_sizes else "") for x in values
        ]
        bodies = list(jaxprs_in_params(eqn.params))
        params = eqn.params.get("length") if bodies else eqn.params
        dtypes = [getattr(x.aval, "dtype", None) for x in eqn.outvars]
        axes = [eqn.params.get(name) for name in ("dimension_numbers", "permutation")]
        yield f"{eqn.primitive} {wiring} {params if with_sizes else (dtypes, axes)}"
        for body in bodies:
            yield from _describe(body, with_sizes)
