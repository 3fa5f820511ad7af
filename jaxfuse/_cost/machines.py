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


# Fitted by `python -m benchmarks.fit_cost_model`.
CPU = Machine(
    {
        "kernel": 3e-06,
        "dot": 2e-06,
        "multiply": 2.3e-11,
        "stream": 1.9e-10,
        "left": 5e-11,
        "left_transposed": 2e-10,
        "right": 4e-10,
        "result": 4e-10,
        "conv_multiply": 4e-11,
        "patch": 4e-10,
        "copy": 5e-10,
        "run": 1e-09,
        "transpose": 7e-10,
        "elementwise": 1e-10,
        "collective": 2e-5,
    },
    margin=1.15,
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
    | dict.fromkeys(("left_transposed", "patch", "run"), 0.0)
    | {"collective": 1e-5},
    margin=2.0,
    measured=False,
)


def machine_for(platform: str) -> Machine:
    return CPU if platform == "cpu" else ACCELERATOR
