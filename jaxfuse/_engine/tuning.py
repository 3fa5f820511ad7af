"""The "measure" policy: time whole candidate programs, and keep the fastest."""

import functools
import itertools
import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.core
import tqdm
from jaxfuse._base import compat, timing
from jaxfuse._base.compat import Jaxpr, name_of
from jaxfuse._base.jitted import jit
from jaxfuse._base.options import Options
from jaxfuse._cost.machines import machine_for
from jaxfuse._cost.planner import Decision, Planner
from jaxfuse._engine import trial, tuning_cache
from jaxfuse._engine.program import Program
from jaxfuse._engine.rewrite import Setting, rewrite
from jaxfuse._engine.tuning_cache import Answers
from jaxfuse._graph.load import DERIVED_CALL, OUR_CALL

# A race has the least rounds whatever the time, and enough before its result counts as clear.
LEAST_ROUNDS, ENOUGH_ROUNDS, MOST_ROUNDS = 3, 9, 120
# A challenger must surely be faster, and probably by this much.
BEYOND_NOISE = 1.02
# The same, to leave the program as written against the cost model. Of many tries, one may be lucky.
BEYOND_LUCK = 1.04
# Where the cost model was fitted, an estimate this far from even is not worth a compilation.
CERTAIN = 3.0
Realise = Callable[[Jaxpr], tuple[Jaxpr, Setting]]


def answers_for(
    program: Program,
    options: Options,
    setting: Setting,
    may_run: bool,
    realise: Realise | None = None,
) -> tuple[Answers, str]:
    """The decisions to follow, and a sentence on where they come from.

    `realise` turns a rewritten jaxpr into the program to time, if that has other inputs.
    """
    if obstacle := trial.obstacle(program, options, setting):
        return {}, f'It cannot be measured, since {obstacle}, so "auto" decides.'
    agree = trial.agreement(setting) if may_run else lambda value: value
    key = tuning_cache.key_for(program, options, setting)
    with trial.unnoticed():
        answers = agree(tuning_cache.load(key))
        if answers is None and may_run:
            answers = _Search(program, options, setting, agree, realise).run()
            tuning_cache.store(key, answers)
    if answers is None:
        return {}, 'It will be measured on its first call. Until then, this is what "auto" decides.'
    return answers, "These decisions were measured on this device."


@dataclass
class _Candidate:
    jaxpr: Jaxpr
    decisions: Sequence[Decision]
    call: timing.Call | None = None

    @property
    def merges(self) -> frozenset[str]:
        return frozenset(f"{d.name} {d.kind}" for d in self.decisions if d.merged)


class _Search:
    """From the cost model's plan, flip one kind of group at a time, the least certain first."""

    def __init__(
        self,
        program: Program,
        options: Options,
        setting: Setting,
        agree: Callable[[Any], Any],
        realise: Realise | None,
    ) -> None:
        self.program, self.options, self.setting, self.agree = program, options, setting, agree
        self.realise = realise
        self.started = time.monotonic()
        self.trial_seconds = 0.0
        self._given = trial.given_inputs(program, setting)

    def run(self) -> Answers:
        best = self._plan({})
        tried = {best.merges}
        flipped: set[str] = set()
        if not self._has_time() or not (best.merges or self._doubtful(best, flipped)):
            return {d.name: d.merged for d in best.decisions}
        original = self._plan({}, otherwise=False)
        progress = tqdm.tqdm(
            desc="jaxfuse: measuring", unit=" programs", delay=2, disable=None, leave=False
        )
        with progress:
            if best.merges and not self._beats(best, original, is_favourite=True):
                best = original
            progress.update()
            tried.add(original.merges)
            while self._has_time() and (doubtful := self._doubtful(best, flipped)):
                flipped.add(doubtful.kind)
                kept = {d.kind: d.merged for d in best.decisions}
                rival = self._plan(kept | {doubtful.kind: not doubtful.merged})
                if rival.merges not in tried and self._beats(rival, best):
                    best = rival
                tried.add(rival.merges)
                progress.update()
        return {d.name: d.merged for d in best.decisions}

    def _plan(self, by_kind: Answers, otherwise: bool | None = None) -> _Candidate:
        planner = Planner(self.options, jax.default_backend(), answers=by_kind, otherwise=otherwise)
        source = self.program.source
        # Left in place, a decorated function inside would merge what this plan has turned down.
        has_inner = compat.contains(source, lambda eqn: name_of(eqn) in (OUR_CALL, DERIVED_CALL))
        return _Candidate(rewrite(source, self.setting, planner, has_inner), planner.decisions)

    def _doubtful(self, plan: _Candidate, flipped: set[str]) -> Decision | None:
        """The decision whose opposite stands to gain most, counting its repeats."""
        limit = CERTAIN if machine_for(jax.default_backend()).is_cpu else math.inf
        repeats = Counter(d.kind for d in plan.decisions)

        def promise(d: Decision) -> float:
            ratio = 1 / max(d.speedup, 1e-9) if d.merged else d.speedup
            return repeats[d.kind] * d.seconds * min(ratio, CERTAIN) ** 2

        open_questions = [
            d
            for d in plan.decisions
            if d.kind not in flipped and (d.speedup < limit if d.merged else d.speedup > 1 / limit)
        ]
        return max(open_questions, key=promise, default=None)

    def _has_time(self) -> bool:
        return self.agree(self.trial_seconds < self._seconds_left())

    def _seconds_left(self) -> float:
        return self.options.time_budget - (time.monotonic() - self.started)

    def _beats(self, rival: _Candidate, holder: _Candidate, is_favourite: bool = False) -> bool:
        """Noise comes in spells, so the cost model's favourite loses only a whole race."""
        start = time.monotonic()
        if not self._can_race(holder):
            self.trial_seconds = math.inf
            return is_favourite
        standings = timing.duel(
            self._compiled(holder), self._compiled(rival), LEAST_ROUNDS, self.agree
        )
        # One race may take a third of the time that is left, so that others get a turn.
        deadline = time.monotonic() + self._seconds_left() / 3
        least = BEYOND_NOISE if is_favourite or holder.merges else BEYOND_LUCK

        def is_final(now: timing.Standing) -> bool:
            has_lost = now.high < BEYOND_NOISE and not is_favourite
            is_clear = now.rounds >= ENOUGH_ROUNDS and (now.low > least or has_lost)
            return is_clear or now.rounds == MOST_ROUNDS or self.agree(time.monotonic() > deadline)

        first = next(standings)
        self.trial_seconds = time.monotonic() - start
        return next(filter(is_final, itertools.chain([first], standings))).beats(least)

    def _can_race(self, holder: _Candidate) -> bool:
        """Whether the time that is left is enough for the shortest race, going by one call."""
        call = self._compiled(holder)
        start = time.monotonic()
        jax.block_until_ready(call())
        return self.agree(
            2 * (2 + LEAST_ROUNDS) * (time.monotonic() - start) < self._seconds_left()
        )

    def _compiled(self, candidate: _Candidate) -> timing.Call:
        if candidate.call is None:
            jaxpr, setting = (
                self.realise(candidate.jaxpr) if self.realise else (candidate.jaxpr, None)
            )
            inputs = trial.inputs_for(jaxpr, setting, {}) if setting else self._inputs
            jaxpr = trial.sure_to_end(jaxpr, bool(self._given) and not setting)
            fn = jit(functools.partial(compat.evaluate, jaxpr))
            candidate.call = functools.partial(fn.lower(*inputs).compile(), *inputs)
        return candidate.call

    @functools.cached_property
    def _inputs(self) -> list[jax.Array]:
        return trial.inputs_for(self.program.source, self.setting, self._given)
