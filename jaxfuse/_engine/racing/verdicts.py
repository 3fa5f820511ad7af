"""Whether there is a race, and what it found: now, or as the tuning cache remembers it."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jaxfuse._base import determinism
from jaxfuse._base.options import Options
from jaxfuse._base.steps import ESTIMATED, WRITTEN
from jaxfuse._engine.program import Program
from jaxfuse._engine.racing import race, trial, tuning_cache
from jaxfuse._engine.racing.made_up import CalledOff, Entrant, MadeUpRace, is_out_of_memory
from jaxfuse._engine.racing.tuning_cache import Entry, key_for
from jaxfuse._engine.rewrite import Setting


class Verdict(NamedTuple):
    winner: str
    note: str
    # Whether the compiler has just shown that the winner keeps the bound on memory.
    fits: bool = False


def reached(
    program: Program,
    options: Options,
    setting: Setting,
    entrants: Mapping[str, Callable[[], Entrant]],
    purpose: str,
    may_run: bool = True,
    most_bytes: float = math.inf,
) -> Verdict:
    """The verdict from the tuning cache, or else from a race, for which `entrants` are planned."""
    key = functools.cache(lambda: key_for(program, options, setting, purpose, *entrants))
    if cause := obstacle(program, options, setting):
        # On a GPU, the estimate alone lost on most solvers and samplers that have such calls.
        is_unasked = options.policy == "auto" and purpose == "call"
        if cause == trial.FOREIGN and is_unasked and trial.is_at_hand(options, setting):
            return Verdict(WRITTEN, f"It was not timed, since {cause}, so it runs as written.")
        if options.policy != "measure" or not trial.needs_real_inputs(program.source):
            return untimed(cause)
        if purpose != "call" or obstacle_to_real_calls(options, setting):
            return untimed(cause)
        later = "Its own first calls are timed, unless there is a jax.jit around the decorator."
        unsettled = Verdict(ESTIMATED, f"{untimed(cause).note} {later}")
        return stored(program, key(), entrants) or unsettled
    agree = trial.agreement(setting) if may_run else lambda value: value
    if found := stored(program, key(), entrants, agree):
        return found
    if not may_run:
        return Verdict(ESTIMATED, "It will be timed on its first call. The cost model chose this.")
    planned = {name: plan() for name, plan in entrants.items()}
    made_up = MadeUpRace(program.source, options, setting, planned)
    winner, is_lasting = None, True
    try:
        with trial.unnoticed():
            winner, summary = made_up.run(most_bytes)
    except CalledOff as reason:
        summary = untimed(str(reason)).note
    except (jax.errors.JaxRuntimeError, MemoryError, ValueError) as error:
        is_full = is_out_of_memory(error)
        # From its second call, a compiled program reports a full device by a `ValueError`.
        if isinstance(error, ValueError) and not is_full:
            raise
        cause = "there is too little free memory" if is_full else "a run on made-up inputs failed"
        summary, is_lasting = untimed(cause).note, False
    winner = winner or made_up.favourite
    entry = Entry(winner=winner, summary=summary, programs=made_up.evidence)
    tuning_cache.store(key(), entry, is_lasting)
    return Verdict(winner, summary, {"seconds", "temp_bytes"} <= made_up.evidence[winner].keys())


def stored(
    program: Program,
    key: str,
    entrants: Mapping[str, Callable[[], Entrant]],
    agree: Callable[[Any], Any] = lambda value: value,
) -> Verdict | None:
    with trial.unnoticed():
        entry: Entry | None = agree(tuning_cache.load(key))
    if not entry or (winner := entry["winner"]) not in entrants:
        return None
    # A bucket's entry is for all its sizes, which are each planned in the way that won.
    rewrites = entry["programs"][winner]["rewrites"]
    is_current = program.bucketed or rewrites == Counter(entrants[winner]().rewrites)
    return Verdict(winner, entry["summary"]) if is_current else None


def store_real_calls(
    key: str, rewrites: Mapping[str, Sequence[str]], times: race.Times, winner: str
) -> None:
    evidence = race.evidence_of({name: rewrites[name] for name in times})
    original = next((name for name in times if not rewrites[name]), ESTIMATED)
    speedups = race.noted(evidence, times, original)
    summary = f"Timed on its own calls, against the original: {speedups}."
    tuning_cache.store(key, Entry(winner=winner, summary=summary, programs=evidence), True)


def obstacle_to_real_calls(options: Options, setting: Setting) -> str | None:
    if jax.process_count() > 1:
        return "the job has several processes"
    if not trial.is_at_hand(options, setting):
        return trial.ELSEWHERE
    return None if options.time_budget else "time_budget is 0"


def obstacle(program: Program, options: Options, setting: Setting) -> str | None:
    """Why there is no race."""
    if cause := trial.obstacle(program, options, setting):
        return cause
    # Unless they were asked to, processes cannot be counted on to wait for each other.
    is_unasked = options.policy != "measure"
    if is_unasked and jax.process_count() > 1:
        return "the job has several processes"
    if is_unasked and (options.is_deterministic or determinism.is_asked_for({})):
        return "XLA is asked to be deterministic"
    return None if options.time_budget else "time_budget is 0"


def untimed(cause: str) -> Verdict:
    return Verdict(ESTIMATED, f"It was not timed, since {cause}, so the cost model decides.")
