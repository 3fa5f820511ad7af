"""A cost model and a clock that count only dots, so that every legal merge wins."""

import contextlib
import itertools
import re
from unittest import mock

import jax
from jaxfuse._base import timing
from jaxfuse._cost.machines import CPU


@contextlib.contextmanager
def every_merge_wins():
    with (
        mock.patch.dict(CPU.seconds, dot=1.0, tiny_dot=1.0),
        mock.patch.object(timing, "rounds", _rounds),
    ):
        yield


def _rounds(calls, agree=None):
    # Each candidate still runs, so that a trial that fails or has effects shows.
    jax.block_until_ready([call() for call in calls])
    texts = [call.func.as_text() for call in calls]
    return itertools.repeat([1 + len(re.findall(r" (?:dot|convolution)\(", t)) for t in texts])
