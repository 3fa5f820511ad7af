"""Time a step on its own first calls, and let its programs take turns.

Every call runs once, on its real arguments, so effects, donation and loops need no special case.
"""

import contextlib
import dataclasses
import functools
import random
import threading
import time
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

import jax
from jaxfuse._base import allocator, compat, failure, ratios, timing
from jaxfuse._base.compat import calls
from jaxfuse._base.jitted import INLINE, jit, options_of_jit, static_among
from jaxfuse._base.options import Options
from jaxfuse._base.steps import WRITTEN, Step
from jaxfuse._engine import heat, memory_check, profiling, race, trial
from jaxfuse._engine.heat import Heat
from jaxfuse._graph.primitives import is_contraction

# Calls that show how long a program takes. A race has at least as many rounds, if it has the time.
SAMPLES, MOST_ROUNDS = 5, 20
# A speed-up is clear once its confidence interval reaches no further than this share of it.
CLEAR = 0.03
# A profile of a loop has events for every step, and reading those of a longer call takes seconds.
LONGEST_PROFILED_LOOP = 0.05


class Call(NamedTuple):
    args: Any
    kwargs: Any
    arrays: list[jax.Array]


class _Turn(NamedTuple):
    program: str
    # Where its time goes, besides `Step.timed`.
    times: list[float] | None = None
    # Something to do first, with the call's arguments.
    prepare: Callable[[Call], None] | None = None
    is_profiled: bool = False


class FirstCalls:
    def __init__(self, jitted: Any, options: Options, step: Step, call: Call) -> None:
        self.step, self._jitted, self._options = step, jitted, options
        self._programs: dict[str, Any] = {}
        self._compiled: dict[str, Any] = {}
        self._lock = threading.Lock()
        start = time.perf_counter()
        # Apart from the heat, which is not for whatever the user's code compiles on the way.
        jaxpr = compat.opened(jitted.trace(*call.args, **call.kwargs).jaxpr)
        self.has_dots = compat.contains(jaxpr, is_contraction)
        is_measured = options.policy == "measure" and trial.needs_real_inputs(jaxpr)
        self._first = Heat(options, options.compares or is_measured)
        step.preparing += time.perf_counter() - start
        if self._first.is_racing:
            self._compile(self._first, call)
        self._turns = self._schedule()
        self._turn = next(self._turns, None)

    def answer(self, call: Call, may_hand_over: bool) -> calls.Answer:
        """Only one call at a time is timed, be it of another thread or of a callback."""
        is_free = self._lock.acquire(blocking=False)
        try:
            if is_free and self._turn:
                return calls.asking_again(self._take_turn(self._turn, call))
        finally:
            if is_free:
                self._lock.release()
        with self._running(self.step.winner) as program:
            if self._turn or not may_hand_over:
                return calls.asking_again(program(*call.args, **call.kwargs))
            return calls.passed_on(program, call.args, call.kwargs)

    def _schedule(self) -> Generator[_Turn]:
        """Each turn is one call. So a step that is called twice compiles no rival."""
        step, watch = self.step, self._options.watch
        if not (watch or self._rivals()):
            return
        yield from [_Turn(step.winner)] * 2
        if self._rivals():
            yield _Turn(step.winner, prepare=self._compile_rivals)
        names = list(self._programs) or [step.winner]
        plainest = WRITTEN if WRITTEN in names else step.winner
        if watch and watch.may_set_allocator and step.faults:
            yield _Turn(plainest)
            yield from [_Turn(plainest, step.unkept)] * SAMPLES
            watch.set_allocator()
            yield _Turn(plainest)
        if len(names) > 1:
            yield from self._race(names)
        if self._options.compares and self._compiled:
            yield _Turn(step.winner, is_profiled=self._is_worth_a_profile())
        if len(names) == 1:
            yield from [_Turn(step.winner, step.times[step.winner])] * SAMPLES
        self._compiled.clear()
        self._programs = {name: x for name, x in self._programs.items() if name == step.winner}

    def _race(self, names: list[str]) -> Generator[_Turn]:
        step = self.step
        # A program's first run is a slow one.
        yield from map(_Turn, names[1:])
        shuffler, spent = random.Random(0), 0.0
        for count in range(1, MOST_ROUNDS + 1):
            # In any order, since a step may have a rhythm of its own.
            for name in shuffler.sample(names, len(names)):
                yield _Turn(name, step.times[name])
            spent += sum(step.times[name][-1] for name in names[1:])
            if count >= race.LEAST_ROUNDS and spent > self._options.time_budget:
                break
            standings = (ratios.standing(step.times[names[0]], step.times[x]) for x in names[1:])
            if count >= SAMPLES and all(x.high <= (1 + CLEAR) * x.middle for x in standings):
                break
        times = {name: step.times[name] for name in names}
        step.winner = race.leader(times)[0]
        if key := self._first.key:
            race.store_real_calls(key, self._first.programs, times, step.winner)

    def _rivals(self) -> list[str]:
        programs = self._first.programs if self._first.lowerings == 1 else {}
        distinct = dict.fromkeys(race.representatives(programs).values())
        return [name for name in distinct if name != self._first.entrant]

    def _compile(self, its: Heat, call: Call) -> None:
        start, program = time.perf_counter(), _twin(self._jitted)
        traced = program.trace(*call.args, **call.kwargs)
        lowering = time.perf_counter()
        with heat.running(its):
            compiled = traced.lower().compile()
        step, name = self.step, its.entrant or self.step.winner
        step.preparing += time.perf_counter() - start
        step.compiling[name] = time.perf_counter() - lowering
        self._programs[name], self._compiled[name] = program, compiled
        self._note(name, its)
        if its is self._first:
            step.winner = name
        if its.obstacle:
            its.is_racing = False
            step.remarks.append(f"It was not compared, since {its.obstacle}.")

    def _compile_rivals(self, call: Call) -> None:
        """Before any runs, so that a failure costs nothing but the race."""
        with failure.survivable(self._options, "it is not timed"), jax.no_tracing(False):
            for name in self._rivals():
                self._compile(Heat(self._options, True, name), call)
        sizes = {name: each.memory_analysis() for name, each in self._compiled.items()}
        plain = sizes.get(WRITTEN, sizes[self.step.winner]).temp_size_in_bytes
        room = (self._options.clock or timing.Clock()).free_bytes()
        for name in sizes.keys() - {self.step.winner}:
            own = sizes[name].temp_size_in_bytes
            fresh = own + sizes[name].output_size_in_bytes - sizes[name].alias_size_in_bytes
            if fresh > room or memory_check.over_the_bound(plain, own, self._options):
                del self._programs[name]
                self.step.remarks.append(f"The program {name!r} needs too much memory to be timed.")

    def _is_worth_a_profile(self) -> bool:
        is_short = self.step.timed[-1] < LONGEST_PROFILED_LOOP
        return is_short or " while(" not in self._compiled[self.step.winner].as_text()

    def _take_turn(self, turn: _Turn, call: Call) -> Any:
        step = self.step
        if turn.prepare:
            turn.prepare(call)
        _wait_for(call.arrays)
        profile = profiling.Recording() if turn.is_profiled else contextlib.nullcontext()
        with profile, self._running(turn.program) as program:
            faulted, start = allocator.faulted_bytes(), time.perf_counter()
            _compilations.last = start
            result = program(*call.args, **call.kwargs)
            _wait_for(jax.tree.leaves(result))
            end, compiled = time.perf_counter(), max(start, _compilations.last)
        step.faults = allocator.faulted_bytes() - faulted > allocator.NOTICEABLE_BYTES
        step.preparing += compiled - start
        self._note_time(turn, end - compiled)
        with failure.survivable(self._options, "it is not timed"):
            if isinstance(profile, profiling.Recording):
                step.profile = profile.by_operation(self._compiled[turn.program])
            self._turn = None
            self._turn = next(self._turns, None)
        return result

    def _note_time(self, turn: _Turn, seconds: float) -> None:
        self.step.timed.append(seconds)
        if turn.times is not None:
            turn.times.append(seconds)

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


def _twin(jitted: Any) -> Any:
    """It shares the trace of `jitted`, but is lowered apart."""
    fn, options = options_of_jit(jitted)
    inlined = jit(fn, inline=INLINE, **static_among(options))

    @functools.wraps(fn, updated=())
    def program(*args: Any, **kwargs: Any) -> Any:
        return inlined(*args, **kwargs)

    return jit(program, **options)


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
