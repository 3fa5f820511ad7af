"""Time a step on its own first calls, and let its programs take turns.

Every call runs once on its real arguments, so effects, donation and loops need no special case.
Only the check of results runs a program once more, and only one that has no effects.
"""

import contextlib
import dataclasses
import functools
import random
import threading
import time
import warnings
import weakref
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxfuse._base import allocator, compat, failure, timing
from jaxfuse._base.compat import calls
from jaxfuse._base.jitted import INLINE, jit, options_of_jit, static_among
from jaxfuse._base.ledger import Seconds
from jaxfuse._base.options import Options
from jaxfuse._base.steps import WRITTEN, Check, Step
from jaxfuse._engine import memory_check, profiling
from jaxfuse._engine.racing import heat, race, results, trial, verdicts
from jaxfuse._engine.racing.heat import Heat
from jaxfuse._graph.primitives import is_contraction
from jaxfuse._transform.arguments.call import Call

# A profile of a loop has events for every step, and reading those of a longer call takes seconds.
LONGEST_PROFILED_LOOP = 0.05


class _Turn(NamedTuple):
    program: str
    # Where its time goes, besides `Step.timed`.
    times: list[float] | None = None
    compiles_rivals: bool = False
    is_profiled: bool = False


class FirstCalls:
    def __init__(self, jitted: Any, options: Options, step: Step, call: Call) -> None:
        self.step, self._jitted, self._options = step, jitted, options
        self._programs: dict[str, Any] = {}
        self._compiled: dict[str, Any] = {}
        self._lock = threading.Lock()
        # Apart from the heat, which is not for whatever the user's code compiles on the way.
        jaxpr = compat.opened(jitted.trace(*call.args, **call.kwargs).jaxpr)
        self.has_dots = compat.contains(jaxpr, is_contraction)
        is_measured = options.policy == "measure" and trial.needs_real_inputs(jaxpr)
        self._first = Heat(options, options.compares or is_measured)
        if self._first.is_racing:
            self._compile(self._first, call)
        # The step's jaxpr is kept until the results have been checked.
        self._unchecked = jaxpr if options.compares and self._rivals() else None
        if self._unchecked and (cause := trial.obstacle_to_a_second_run(jaxpr)):
            self._unchecked, step.unchecked = None, cause
            # The verdict needs the time that the plain program takes to compile.
            self._compile_rivals(call)
        # The schedule gets a proxy, so that no cycle keeps compiled programs and constants alive.
        self._turns = FirstCalls._schedule(weakref.proxy(self))
        self._turn = next(self._turns, None)

    def answer(self, call: Call, may_hand_over: bool) -> calls.Answer:
        """Only one call at a time is timed, be it of another thread or of a callback."""
        is_free = self._lock.acquire(blocking=False)
        try:
            if is_free and self._turn:
                take = self._take_checked_turn if self._unchecked else self._take_turn
                return calls.asking_again(take(self._turn, call))
        finally:
            if is_free:
                self._lock.release()
        with self._running(self.step.winner) as program:
            if self._turn or not may_hand_over:
                return calls.asking_again(program(*call.args, **call.kwargs))
            return calls.passed_on(program, call.args, call.kwargs)

    def _schedule(self) -> Generator[_Turn]:
        """Each turn is one call. Without `--compare`, rivals wait for the third call."""
        step, watch = self.step, self._options.watch
        if not (watch or self._rivals()):
            return
        # The winner is read at each turn, since the check at the first call may change it.
        yield from (_Turn(step.winner) for _ in range(2))
        if self._rivals():
            yield _Turn(step.winner, compiles_rivals=True)
        names = list(self._programs) or [step.winner]
        plainest = WRITTEN if WRITTEN in names else step.winner
        if watch and watch.may_set_allocator and step.faults:
            yield _Turn(plainest)
            yield from [_Turn(plainest, step.unkept)] * race.ENOUGH_ROUNDS
            watch.set_allocator()
            yield _Turn(plainest)
        if len(names) > 1:
            yield from FirstCalls._race(self, names)
        if self._options.compares and self._compiled:
            yield _Turn(step.winner, is_profiled=self._is_worth_a_profile())
        if len(names) == 1:
            yield from [_Turn(step.winner, step.times[step.winner])] * race.ENOUGH_ROUNDS
        self._compiled.clear()
        self._programs = {name: x for name, x in self._programs.items() if name == step.winner}

    def _race(self, names: list[str]) -> Generator[_Turn]:
        step = self.step
        # A program's first run is a slow one.
        yield from map(_Turn, names[1:])
        times, shuffler, spent = {name: step.times[name] for name in names}, random.Random(0), 0.0
        while not race.is_over(times, is_late=spent > self._options.time_budget):
            # The order is shuffled, since a step may have a rhythm of its own.
            yield from (_Turn(name, times[name]) for name in shuffler.sample(names, len(names)))
            spent += sum(times[name][-1] for name in names[1:])
        step.winner = race.leader(times)
        if key := self._first.key:
            verdicts.store_real_calls(key, self._first.programs, times, step.winner)

    def _rivals(self) -> list[str]:
        programs = self._first.programs if self._first.lowerings == 1 else {}
        distinct = dict.fromkeys(race.representatives(programs).values())
        return [name for name in distinct if name not in self.step.compiling]

    def _compile(self, its: Heat, call: Call) -> None:
        ledger, program = self._options.ledger, _lowered_apart(self._jitted)
        traced = program.trace(*call.args, **call.kwargs)
        start, rewriting = ledger.now(), ledger.overhead["rewriting"]
        with heat.running(its):
            compiled = traced.lower().compile()
        step, name = self.step, its.entrant or self.step.winner
        step.compiling[name] = (ledger.now() - start).uncached
        step.rewriting += ledger.overhead["rewriting"] - rewriting
        self._programs[name], self._compiled[name] = program, compiled
        self._note(name, its)
        if its is self._first:
            step.winner = name
        if its.obstacle:
            its.is_racing = False
            step.unchecked = its.obstacle
            step.remarks.append(f"It was not timed, since {its.obstacle}.")

    def _compile_rivals(self, call: Call) -> None:
        """Before any runs, so that a failure costs nothing but the race."""
        with failure.survivable(self._options, "it is not timed"), jax.no_tracing(False):
            for name in self._rivals():
                with self._comparing():
                    self._compile(Heat(self._options, True, name), call)
        compiled = self._compiled.items()
        sizes = {name: own for name, x in compiled if (own := memory_check.sizes_of(x))}
        for name in sizes.keys() - {self.step.winner}:
            own, plain = sizes[name], sizes.get(WRITTEN, sizes[self.step.winner])
            is_large = own.temporary + own.results - own.reused > self._free_bytes()
            if is_large or race.passes_the_bound(own, plain, self._options):
                del self._programs[name]
                self.step.remarks.append(f"The program {name!r} needs too much memory to be timed.")

    def _comparing(self) -> contextlib.AbstractContextManager[None]:
        return self._options.ledger.for_the_comparison()

    def _free_bytes(self) -> float:
        return (self._options.clock or timing.Clock()).free_bytes()

    def _take_checked_turn(self, turn: _Turn, call: Call) -> Any:
        """The plain program answers the first call, so that no wrong result gets out."""
        step, jaxpr, self._unchecked = self.step, self._unchecked, None
        self._compile_rivals(call)
        plain = race.representatives(self._first.programs).get(WRITTEN, WRITTEN)
        _wait_for(call.arrays)
        with self._comparing():
            before = self._rivals_results(call, plain)
        if not before:
            return self._take_turn(turn, call)
        result, (found, arrays) = self._take_turn(_Turn(plain), call), before
        findings, step.unchecked = {}, "the check failed"
        step.first_call[plain] = step.timed[-1]
        consequence = "its results are not compared"
        with failure.survivable(self._options, consequence), trial.unnoticed(), self._comparing():
            again, expected = functools.partial(self._sampled, plain, call), jax.tree.leaves(result)
            findings = results.checked(jaxpr, arrays, again, results.samples(expected), found)
        step.check = max(findings.values(), key=list(Check).index, default=None)
        if step.check and step.differs:
            step.winner, self._programs = plain, {plain: self._programs[plain]}
            self._turn = _Turn(plain)
            # At once, since the summary may be hours away.
            warnings.warn(f"jaxfuse: {step.name}: {step.check.value}", RuntimeWarning, stacklevel=1)
        return result

    def _rivals_results(self, call: Call, plain: str) -> tuple[dict[str, Any], list[Any]] | None:
        """Samples of them, and the arguments' arrays, with copies of what the call donates."""
        if plain not in self._programs:
            self.step.unchecked = "its plain program could not be run"
            return None
        compiled = self._compiled[plain]
        donated = [x.donated for x in jax.tree.leaves(compiled.args_info)]
        copied = sum(getattr(x, "nbytes", 0) for x, own in zip(call.arrays, donated) if own)
        sizes = memory_check.sizes_of(compiled)
        self.step.unchecked = "there is no room to run it twice"
        if copied + (sizes.temporary + sizes.results if sizes else 0) > self._free_bytes():
            return None

        def copies() -> list[Any]:
            pairs = zip(call.arrays, donated, strict=True)
            return [jnp.copy(x) if own and isinstance(x, jax.Array) else x for x, own in pairs]

        # An error that the arguments cause is raised again, by the call itself.
        self.step.unchecked = "a second run failed"
        with contextlib.suppress(Exception), trial.unnoticed():
            others = self._programs.keys() - {plain}
            return {name: self._sampled(name, call, copies()) for name in others}, copies()
        return None

    def _is_worth_a_profile(self) -> bool:
        is_short = self.step.timed[-1] < LONGEST_PROFILED_LOOP
        return is_short or " while(" not in self._compiled[self.step.winner].as_text()

    def _take_turn(self, turn: _Turn, call: Call) -> Any:
        step = self.step
        if turn.compiles_rivals:
            self._compile_rivals(call)
        _wait_for(call.arrays)
        profile = profiling.Recording() if turn.is_profiled else contextlib.nullcontext()
        ledger = self._options.ledger
        began = ledger.now()
        with profile, self._running(turn.program) as program:
            faulted = allocator.usage().faulted_bytes
            result, whole, running = _timed(program, call.args, call.kwargs)
        step.faults = allocator.usage().faulted_bytes - faulted > allocator.NOTICEABLE_BYTES
        self._note_time(turn, running)
        with failure.survivable(self._options, "it is not timed"):
            if isinstance(profile, profiling.Recording):
                step.profile = profile.by_operation(self._compiled[turn.program])
                ledger.comparing += ledger.now() - began - Seconds.of(whole)
            self._turn = None
            self._turn = next(self._turns, None)
        return result

    def _note_time(self, turn: _Turn, seconds: float) -> None:
        self.step.timed.append(seconds)
        if turn.times is not None:
            turn.times.append(seconds)

    def _sampled(self, name: str, call: Call, arrays: Sequence[Any]) -> results.Samples:
        args, kwargs = call.holding(arrays)
        with self._running(name) as program:
            result, _, running = _timed(program, args, kwargs)
            self.step.first_call.setdefault(name, running)
            return results.samples(jax.tree.leaves(result))

    @contextlib.contextmanager
    def _running(self, name: str) -> Generator[Any]:
        """JAX lowers a program again when its arguments are placed in another way."""
        its = dataclasses.replace(self._first, entrant=name, report=None, programs={})
        # JAX takes a rival's first call, and the handing over, for a new trace.
        is_warm = jax.no_tracing(False) if self.step.timed else contextlib.nullcontext()
        with heat.running(its), is_warm:
            yield self._programs.get(name, self._jitted)
        self._note(name, its)

    def _note(self, name: str, its: Heat) -> None:
        if its.report:
            self.step.reports[name] = its.report


def _lowered_apart(jitted: Any) -> Any:
    """A `jit` that shares the trace of `jitted`, but not its lowering."""
    fn, options = options_of_jit(jitted)
    inlined = jit(fn, inline=INLINE, **static_among(options))

    @functools.wraps(fn, updated=())
    def program(*args: Any, **kwargs: Any) -> Any:
        return inlined(*args, **kwargs)

    return jit(program, **options)


def _timed(program: Any, args: Any, kwargs: Any) -> tuple[Any, float, float]:
    """A call's result, its seconds in all, and its seconds after any compiling."""
    _compilations.last = start = time.perf_counter()
    result = program(*args, **kwargs)
    _wait_for(jax.tree.leaves(result))
    end = time.perf_counter()
    return result, end - start, end - max(start, _compilations.last)


def _wait_for(values: list[Any]) -> None:
    # A failed computation, or a deleted array, is for the user's own code to meet.
    with contextlib.suppress(Exception):
        jax.block_until_ready([x for x in values if isinstance(x, jax.Array)])


class _Compilations(threading.local):
    """When this thread last finished one. What follows in a call is the program's own time."""

    last = 0.0

    def note(self, event: str, *_: Any, **__: Any) -> None:
        if event.startswith("/jax/core/compile/"):
            self.last = time.perf_counter()


_compilations = _Compilations()


@functools.cache
def listen_for_compilations() -> None:
    jax.monitoring.register_event_duration_secs_listener(_compilations.note)
