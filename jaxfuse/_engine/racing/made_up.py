"""A race on made-up inputs, while a function is lowered."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jaxfuse._base import compat, ratios, timing
from jaxfuse._base.compat import Jaxpr
from jaxfuse._base.jitted import jit
from jaxfuse._base.options import Options
from jaxfuse._base.steps import ESTIMATED, WRITTEN
from jaxfuse._engine import memory_check
from jaxfuse._engine.racing import race, results, trial
from jaxfuse._engine.rewrite import Setting


class Entrant(NamedTuple):
    jaxpr: Jaxpr
    setting: Setting
    # The rewrites, by their content. Two entrants with the same ones are one program.
    rewrites: Sequence[str]
    # A function from the program's inputs to the entrant's.
    prepare: Callable[..., Sequence[Any]] = lambda *inputs: inputs


class CalledOff(Exception):
    """A race cannot be run, for a reason that holds in later processes too."""


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)


class MadeUpRace:
    def __init__(
        self, source: Jaxpr, options: Options, setting: Setting, entrants: Mapping[str, Entrant]
    ) -> None:
        self._source, self._options, self._agree = source, options, trial.agreement(setting)
        self._inputs = functools.cache(lambda: trial.inputs_for(source, setting))
        self._clock = options.clock or timing.Clock()
        self._deadline = self._clock.now() + options.time_budget
        names = race.representatives({name: each.rewrites for name, each in entrants.items()})
        self._entrants = {name: each for name, each in entrants.items() if name in names.values()}
        self._original, self._remarks = names[WRITTEN], []
        self._compiled: dict[str, Any] = {}
        # Until it drops out.
        self.favourite = ESTIMATED
        self.evidence = race.evidence_of({name: x.rewrites for name, x in self._entrants.items()})

    def run(self, most_bytes: float) -> tuple[str, str]:
        """The winner, and a sentence on it."""
        if len(self._entrants) == 1:
            raise CalledOff("there is no other candidate")
        calls = self._starters(min(most_bytes, self._clock.free_bytes()))
        if len(calls) == 1:
            return self._original, " ".join(self._remarks)
        times = race.run(calls, self._clock, self._deadline, self._agree)
        speedups = race.noted(self.evidence, times, self._original)
        timed = f"Timed on this device, against the original: {speedups}."
        return race.leader(times), " ".join([timed, *self._remarks])

    def _starters(self, room: float) -> dict[str, timing.Call]:
        """Each program is compiled and run once. One that fails, is wrong or is too large drops."""
        calls, found = {}, {}
        for name in sorted(self._entrants, key=lambda name: name != self._original):
            try:
                if started := self._started(name, room):
                    calls[name], found[name] = started
                else:
                    self._drop(name, "would exceed the bound on memory")
            except jax.errors.JaxRuntimeError as error:
                if name == self._original or is_out_of_memory(error):
                    raise
                self._drop(name, "could not be compiled and run")

        def plain(inputs: Sequence[Any]) -> results.Samples:
            return self._samples(self._call(self._original, inputs)())

        expected = found.pop(self._original)
        for name, check in results.checked(
            self._source, self._inputs(), plain, expected, found
        ).items():
            if self._agree(check.differs):
                del calls[name]
                self._drop(name, "gave other results on made-up inputs")
        return {name: calls[name] for name in self._entrants if name in calls}

    def _started(self, name: str, room: float) -> tuple[timing.Call, results.Samples] | None:
        """An entrant's call, and samples of its results. None if it needs too much memory."""
        entrant, start = self._entrants[name], self._clock.now()
        jaxpr = trial.sure_to_end(entrant.jaxpr)
        types = trial.stand_ins_for(jaxpr, entrant.setting)
        self._compiled[name] = (
            jit(functools.partial(compat.evaluate, jaxpr)).lower(*types).compile()
        )
        compiling = self._clock.now() - start
        own, plain = (memory_check.sizes_of(self._compiled[x]) for x in (name, self._original))
        if own:
            self.evidence[name]["temp_bytes"] = own.temporary
            if race.passes_the_bound(own, plain, self._options):
                return None
            if self._agree(own.arguments + own.results + own.temporary > room):
                raise MemoryError
        call = self._call(name, self._inputs())
        found, is_too_slow = self._run_once(call, compiling)
        # A first run also loads kernels and sets up libraries, so only a second one tells.
        if name == self._original and is_too_slow and self._run_once(call, compiling)[1]:
            raise CalledOff("that would take longer than time_budget")
        return call, found

    def _call(self, name: str, inputs: Sequence[Any]) -> timing.Call:
        entrant = self._entrants[name]
        places = [x.sharding for x in trial.stand_ins_for(entrant.jaxpr, entrant.setting)]
        operands = jax.device_put([*entrant.prepare(*inputs)], places)
        return functools.partial(self._compiled[name], *jax.block_until_ready(operands))

    def _run_once(self, call: timing.Call, compiling: float) -> tuple[results.Samples, bool]:
        """Samples of the results, and whether a race at that pace would miss the deadline."""
        start, count = self._clock.now(), len(self._entrants)
        found = jax.block_until_ready(call())
        running = (2 + ratios.LEAST_ROUNDS) * count * (self._clock.now() - start)
        end = self._clock.now() + (count - 1) * compiling + running
        return self._samples(found), self._agree(end > self._deadline)

    def _samples(self, found: Sequence[Any]) -> results.Samples:
        """Samples with no integers beside floats: on made-up data, rounding moves an `argmax`."""
        has_floats = bool(results.float_types(self._source))
        return results.samples([x for x in found if results.is_float(x) or not has_floats])

    def _drop(self, name: str, reason: str) -> None:
        if name == self.favourite:
            self.favourite = self._original
        self._remarks.append(f"The {name} candidate {reason}.")
