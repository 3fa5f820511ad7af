"""Seconds per unit of each kind of work, by platform. `work.py` says what the units are."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Machine:
    seconds: Mapping[str, float]
    # The speed-up that an estimate must reach, to cover its own error.
    margin: float
    measured: bool

    def time(self, work: Mapping[str, float]) -> float:
        return sum(self.seconds[kind] * amount for kind, amount in work.items())


# Fitted by `python -m benchmarks.fit_cost_model`. The sweep says little about three, which are set
# with caution: "transpose" as a copy, "stream_across" at half its fit, and "collective" by guess.
CPU = Machine(
    {
        "kernel": 3.9e-06,
        "dot": 2.2e-06,
        "multiply": 2.5e-11,
        "stream": 1.3e-10,
        "stream_across": 7e-11,
        "left": 1.3e-10,
        "left_transposed": 1.9e-10,
        "right": 3.7e-10,
        "result": 5.3e-10,
        "conv_multiply": 4.5e-11,
        "patch": 5.9e-10,
        "copy": 4.9e-10,
        "transpose": 4.9e-10,
        "elementwise": 2.5e-11,
        "collective": 2e-5,
    },
    margin=1.2,
    measured=True,
)

# Round figures for a data-centre accelerator: a launch takes 4 microseconds, and memory moves
# 1 TB/s. The margin leaves only merges that replace many small launches with few.
_PER_ELEMENT = 4e-12
ACCELERATOR = Machine(
    dict.fromkeys(("kernel", "dot"), 4e-6)
    | dict.fromkeys(("multiply", "conv_multiply"), 5e-14)
    | dict.fromkeys(("stream", "left", "right", "result", "elementwise"), _PER_ELEMENT)
    | dict.fromkeys(("copy", "transpose"), 4 * _PER_ELEMENT)
    | dict.fromkeys(("left_transposed", "patch", "stream_across"), 0.0)
    | {"collective": 1e-5},
    margin=2.0,
    measured=False,
)


def machine_for(platform: str) -> Machine:
    return CPU if platform == "cpu" else ACCELERATOR
