"""Estimates and clocks with a known answer, so that small programs provoke rewrites."""

import contextlib
import dataclasses
import itertools
import math
import re
from unittest import mock

import jaxfuse
from jaxfuse._base import platforms, timing
from jaxfuse._choose.compiling import CompileBudget
from jaxfuse._choose.estimate import Estimator
from jaxfuse._choose.memory.budget import MemoryBudget
from jaxfuse._choose.policy import Answer, Policy
from jaxfuse._rules.algebra import contract, regroup
from jaxfuse._rules.cpu import (
    columns,
    long_batches,
    narrow,
    orient,
    pieces,
    rolls,
    short,
    slices,
    store,
    tiles,
    unroll,
    widening,
)
from jaxfuse._rules.cpu import complex as complex_rule
from jaxfuse._rules.cpu.convolutions import choice, work
from jaxfuse._rules.cpu.small import in_graphs, in_loops
from jaxfuse._rules.loops import blocks, last
from jaxfuse._transform.decorating import wrappers


class Clock(timing.Clock):
    """It times a compiled program by its number of dots, and counts what it is asked."""

    platform = "cpu"

    def __init__(self):
        self.races = self.rounds_run = 0
        self.seconds_by_dots, self.room, self.seconds_per_look = lambda dots: dots, math.inf, 0
        self.seconds_per_round, self.time, self.calls = 0, 0, []

    def now(self):
        self.time += self.seconds_per_look
        return self.time

    def rounds(self, calls, agree):
        self.races, self.calls = self.races + 1, calls
        counts = [_dots(call) for call in calls]
        while True:
            self.rounds_run += 1
            self.time += self.seconds_per_round
            yield [self.seconds_by_dots(count) for count in counts]

    def free_bytes(self):
        return self.room

    def decorate(self, fn, **options):
        """`combine_parallel`, with this clock passed in."""
        parsed = wrappers.options_of(jaxfuse.combine_parallel(fn, **options))
        return wrappers.combined(fn, dataclasses.replace(parsed, clock=self))


@contextlib.contextmanager
def every_merge_wins():
    """Only dots take time, on any platform, and an export needs no unmerged form for huge sizes."""
    with (
        mock.patch.object(Estimator, "_contraction", lambda *_: 1e3),
        mock.patch.dict(vars(platforms.GPU), joined_dot_bytes=0),
        mock.patch.dict(vars(platforms.CPU), unsure_margin=1),
        mock.patch.object(MemoryBudget, "spent", {}),
        mock.patch.object(timing, "rounds", _rounds),
    ):
        yield


@contextlib.contextmanager
def every_rewrite_wins():
    """At any size, and whatever its estimate."""
    patches = [
        mock.patch.object(Policy, "by_estimate", lambda *_: Answer(True, "It is rigged.")),
        mock.patch.object(MemoryBudget, "has_room_for", lambda *_: False),
        mock.patch.object(CompileBudget, "_fits", lambda *_: True),
        mock.patch.dict(vars(platforms.CPU), block_bytes=400),
        mock.patch.multiple(blocks, LEAST_STEPS=2),
        mock.patch.multiple(regroup, LEAST_SAVING=2),
        mock.patch.object(unroll, "_gains_from_a_kernel", lambda _: True),
        mock.patch.object(work, "reordered", work.in_xla),
        mock.patch.multiple(last, LEAST_ENTRIES=1),
        mock.patch.multiple(orient, WEIGHT_RATIO=1.1, LEAST_USES=2),
        mock.patch.multiple(pieces, LEAST_BYTES=256, PIECE_BYTES=1024),
        mock.patch.object(pieces, "_is_one_kernel_already", lambda *_: False),
        mock.patch.multiple(slices, LEAST_LAYER_ENTRIES=1, LEAST_RATIO=0),
        believing(choice, least_products=200),
        believing(complex_rule, least_products=8),
        believing(contract, least_products=8),
        believing(columns, cached_entries=1),
        believing(in_graphs, prices=platforms.Work(waits=-math.inf)),
        believing(rolls, cached_entries=1, lanes=1),
        believing(tiles, least_products=1, tile=1),
        believing(store, cached_entries=1),
        mock.patch.object(in_loops, "_gains", lambda *_: True),
        mock.patch.multiple(long_batches, LEAST_POINTS=2),
        believing(narrow, threaded_entries=1, cache_bytes=0, tile=math.inf),
        believing(orient, cached_entries=1, threaded_entries=1, tile=2),
        believing(short, least_products=16, cached_entries=8),
        believing(slices, cached_entries=1),
        believing(widening, cached_entries=1),
    ]
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        yield


def believing(module, **facts):
    """One file of the rules gets another record of the CPU."""
    return mock.patch.object(module, "CPU", dataclasses.replace(platforms.CPU, **facts))


def _rounds(calls, agree=None):
    return itertools.repeat([1 + _dots(call) for call in calls])


def _dots(call):
    return len(re.findall(r" (?:dot|convolution)\(", call.func.as_text()))
