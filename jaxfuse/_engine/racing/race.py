"""The race: time a few whole programs against each other, and remember the winner."""

import functools
import itertools
import math
import statistics
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jaxfuse._base import compat, determinism, ratios, timing
from jaxfuse._base.compat import Jaxpr
from jaxfuse._base.jitted import jit
from jaxfuse._base.options import Options
from jaxfuse._base.steps import ESTIMATED, WRITTEN
from jaxfuse._engine import memory_check
from jaxfuse._engine.program import Program
from jaxfuse._engine.racing import results, trial, tuning_cache
from jaxfuse._engine.racing.tuning_cache import Entry, key_for
from jaxfuse._engine.rewrite import Setting

# A race has the least rounds whatever the time, and enough before its result counts as clear.
LEAST_ROUNDS, ENOUGH_ROUNDS, MOST_ROUNDS = 3, 9, 40
# To beat the favourite, a program must surely be faster, and probably by this much.
BEYOND_NOISE = 1.02
Times = Mapping[str, Sequence[float]]
Evidence = dict[str, dict[str, Any]]


class Entrant(NamedTuple):
    jaxpr: Jaxpr
    setting: Setting
    # By their content. Two entrants with the same ones are one program.
    rewrites: Sequence[str]
    # It makes the entrant's inputs from the program's.
    prepare: Callable[..., Sequence[Any]] = lambda *inputs: inputs


class Verdict(NamedTuple):
    winner: str
    note: str
    # Whether the compiler has just shown that the winner keeps the bound on memory.
    fits: bool = False


class _CalledOff(Exception):
    """With the reason, which holds for later processes too."""


def verdict(
    program: Program,
    options: Options,
    setting: Setting,
    entrants: Mapping[str, Callable[[], Entrant]],
    purpose: str,
    may_run: bool = True,
    most_bytes: float = math.inf,
) -> Verdict:
    """From the tuning cache, or else from a race. `entrants` are planned only when needed."""
    key = functools.cache(lambda: key_for(program, options, setting, purpose, *entrants))
    if cause := obstacle(program, options, setting):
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
        return Verdict(ESTIMATED, "It will be timed on its first call. This is the estimate.")
    planned = {name: plan() for name, plan in entrants.items()}
    race = _Race(program, options, setting, agree, planned)
    winner, is_lasting = None, True
    try:
        with trial.unnoticed():
            winner, summary = race.run(most_bytes)
    except _CalledOff as reason:
        summary = untimed(str(reason)).note
    except (jax.errors.JaxRuntimeError, MemoryError, ValueError) as error:
        is_full = _is_out_of_memory(error)
        # From its second call, a compiled program reports a full device by a `ValueError`.
        if isinstance(error, ValueError) and not is_full:
            raise
        cause = "there is no room for a trial" if is_full else "a trial failed on made-up inputs"
        summary, is_lasting = untimed(cause).note, False
    winner = winner or race.favourite
    entry = Entry(winner=winner, summary=summary, programs=race.evidence)
    tuning_cache.store(key(), entry, is_lasting)
    return Verdict(winner, summary, {"seconds", "temp_bytes"} <= race.evidence[winner].keys())


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)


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
    key: str, rewrites: Mapping[str, Sequence[str]], times: Times, winner: str
) -> None:
    evidence: Evidence = {name: {"rewrites": Counter(rewrites[name])} for name in times}
    original = next((name for name in times if not rewrites[name]), ESTIMATED)
    summary = f"Timed on its own calls, against the original: {_noted(evidence, times, original)}."
    tuning_cache.store(key, Entry(winner=winner, summary=summary, programs=evidence), True)


def obstacle_to_real_calls(options: Options, setting: Setting) -> str | None:
    if jax.process_count() > 1:
        return "the job has several processes"
    if not trial.is_at_hand(options, setting):
        return trial.ELSEWHERE
    return None if options.time_budget else "time_budget is 0"


def representatives(rewrites: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """For each program, the first that has the same rewrites, and so stands for it."""
    first: dict[tuple[str, ...], str] = {}
    return {name: first.setdefault(tuple(own), name) for name, own in rewrites.items()}


def leader(times: Times) -> tuple[str, bool]:
    """With whether more rounds would hardly change that. The first is the favourite."""
    favourite, *others = times
    rivals = {name: ratios.standing(times[favourite], times[name]) for name in others}
    is_clear = all(not each.low <= BEYOND_NOISE <= each.high for each in rivals.values())
    ahead = [name for name, x in rivals.items() if x.low > 1 and x.middle > BEYOND_NOISE]
    return max(ahead, key=lambda name: rivals[name].middle, default=favourite), is_clear


def _noted(evidence: Evidence, times: Times, original: str) -> str:
    """Add the times to the evidence, and give the speed-ups in words."""
    for name, own in times.items():
        speedup = list(ratios.standing(times[original], own))
        evidence[name] |= {
            "seconds": statistics.median(own),
            "speedup": speedup,
            "rounds": len(own),
        }
    others = (name for name in times if name != original)
    return ", ".join(f"{name} {evidence[name]['speedup'][1]:.2f}x" for name in others)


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
    return Verdict(ESTIMATED, f"It was not timed, since {cause}, so the estimate stands.")


class _Race:
    def __init__(
        self,
        program: Program,
        options: Options,
        setting: Setting,
        agree: Callable[[Any], Any],
        entrants: Mapping[str, Entrant],
    ) -> None:
        self.program, self.setting, self.agree = program, setting, agree
        self.options, self.clock = options, options.clock or timing.Clock()
        self.deadline = self.clock.now() + options.time_budget
        names = representatives({name: each.rewrites for name, each in entrants.items()})
        self.entrants = {name: each for name, each in entrants.items() if name in names.values()}
        self.original = names[WRITTEN]
        # Until it drops out.
        self.favourite = ESTIMATED
        self.evidence: Evidence = {
            name: {"rewrites": Counter(each.rewrites)} for name, each in self.entrants.items()
        }

    def run(self, most_bytes: float) -> tuple[str, str]:
        """The winner, and a sentence on it."""
        if len(self.entrants) == 1:
            return ESTIMATED, untimed("there is no other program").note
        calls, remarks = self._starters(min(most_bytes, self.clock.free_bytes()))
        if len(calls) == 1:
            return self.original, " ".join(remarks)
        times = self._times(calls)
        winner, speedups = leader(times)[0], _noted(self.evidence, times, self.original)
        timed = f"Timed on this device, against the original: {speedups}."
        return winner, " ".join([timed, *remarks])

    def _starters(self, room: float) -> tuple[dict[str, timing.Call], list[str]]:
        """Each program is compiled and run once. One that fails, is wrong or is too large drops."""
        inputs = functools.cache(lambda: trial.inputs_for(self.program.source, self.setting))
        calls, remarks, expected = {}, [], []
        for name in sorted(self.entrants, key=lambda name: name != self.original):
            try:
                started = self._started(name, inputs, room)
            except jax.errors.JaxRuntimeError as error:
                if name == self.original or _is_out_of_memory(error):
                    raise
                remarks.append(self._drop(name, "could not be compiled and run"))
                continue
            if started is None:
                remarks.append(self._drop(name, "would pass the bound on memory"))
                continue
            call, found = started
            expected = expected or found
            if self.agree(results.agree(expected, found, self.program.source)):
                calls[name] = call
            else:
                remarks.append(self._drop(name, "gave other results on made-up inputs"))
        return {name: calls[name] for name in self.entrants if name in calls}, remarks

    def _started(
        self, name: str, inputs: Callable[[], Sequence[Any]], room: float
    ) -> tuple[timing.Call, list[Any]] | None:
        """Its call, and samples of its results. None if it needs too much memory."""
        entrant, start = self.entrants[name], self.clock.now()
        jaxpr = trial.sure_to_end(entrant.jaxpr)
        types = trial.stand_ins_for(jaxpr, entrant.setting)
        compiled: Any = jit(functools.partial(compat.evaluate, jaxpr)).lower(*types).compile()
        compiling = self.clock.now() - start
        if sizes := memory_check.sizes_of(compiled):
            self.evidence[name]["temp_bytes"] = sizes.temporary
            before = self.evidence[self.original]["temp_bytes"]
            if memory_check.over_the_bound(before, sizes.temporary, self.options):
                return None
            if self.agree(sizes.arguments + sizes.results + sizes.temporary > room):
                raise MemoryError
        operands = jax.device_put([*entrant.prepare(*inputs())], [x.sharding for x in types])
        call = functools.partial(compiled, *jax.block_until_ready(operands))
        found, is_too_slow = self._run_once(call, compiling)
        # A first run also loads kernels and sets up libraries, so only a second one tells.
        if name == self.original and is_too_slow and self._run_once(call, compiling)[1]:
            raise _CalledOff("that would take longer than time_budget")
        return call, found

    def _run_once(self, call: timing.Call, compiling: float) -> tuple[list[Any], bool]:
        """Samples of the results, and whether a race at that pace would miss the deadline."""
        start, count = self.clock.now(), len(self.entrants)
        found = jax.block_until_ready(call())
        needed = (count - 1) * compiling + (2 + LEAST_ROUNDS) * count * (self.clock.now() - start)
        return results.samples(found), self.agree(self.clock.now() + needed > self.deadline)

    def _drop(self, name: str, reason: str) -> str:
        if name == self.favourite:
            self.favourite = self.original
        return f"The {name} program {reason}."

    def _times(self, calls: Mapping[str, timing.Call]) -> dict[str, list[float]]:
        times: dict[str, list[float]] = {name: [] for name in calls}
        rounds = self.clock.rounds(list(calls.values()), self.agree)
        for count, seconds in enumerate(itertools.islice(rounds, MOST_ROUNDS), 1):
            for own, each in zip(times.values(), seconds):
                own.append(each)
            is_late = count >= LEAST_ROUNDS and self.agree(self.clock.now() > self.deadline)
            if is_late or (count >= ENOUGH_ROUNDS and leader(times)[1]):
                break
        return times
