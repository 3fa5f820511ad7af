"""Cost models and clocks with a known answer, so that small programs provoke rewrites."""

import contextlib
import dataclasses
import itertools
import math
import re
from unittest import mock

import jax
from jaxfuse._base import timing
from jaxfuse._cost import planner, widening
from jaxfuse._cost.machines import CPU
from jaxfuse._cost.memory import MemoryBudget
from jaxfuse._rules import blocks, layout, pieces, slices, swap, tiny, turn


@contextlib.contextmanager
def every_merge_wins():
    """Only dots take time, on any platform, and an export needs no unmerged form for huge sizes."""
    with (
        mock.patch.dict(CPU.seconds, dot=1.0, tiny_dot=1.0),
        mock.patch.dict(CPU.wider_margins, clear=True),
        mock.patch.dict(CPU.wary_seconds, clear=True),
        mock.patch.object(planner, "machine_for", lambda _: CPU),
        mock.patch.object(MemoryBudget, "spent", {}),
        mock.patch.object(timing, "rounds", _rounds),
    ):
        yield


@contextlib.contextmanager
def every_rewrite_wins():
    """At any size, and whatever its price."""
    machine = dataclasses.replace(CPU, block_bytes=400, least_saving=-math.inf)
    with (
        mock.patch.object(planner.Planner, "expects_gain", lambda *_: (True, "It is rigged.")),
        mock.patch.object(planner, "machine_for", lambda _: machine),
        mock.patch.object(MemoryBudget, "has_room_for", lambda *_: False),
        mock.patch.multiple(blocks, LEAST_STEPS=2),
        mock.patch.multiple(layout, LEAST_ELEMENTS=1, LEAST_RATIO=1.1),
        mock.patch.multiple(pieces, LEAST_BYTES=256, PIECE_BYTES=1024),
        mock.patch.multiple(slices, LEAST_LAYER_ENTRIES=1, LEAST_RATIO=0),
        mock.patch.multiple(swap, LEAST_ELEMENTS=1),
        mock.patch.multiple(tiny, LEAST_ROWS=8),
        mock.patch.multiple(turn, LEAST_ELEMENTS=1),
        mock.patch.multiple(widening, LEAST_ELEMENTS=1),
    ):
        yield


def _rounds(calls, agree=None):
    # Each candidate still runs, so that a trial that fails or has effects shows.
    jax.block_until_ready([call() for call in calls])
    texts = [call.func.as_text() for call in calls]
    return itertools.repeat([1 + len(re.findall(r" (?:dot|convolution)\(", t)) for t in texts])
