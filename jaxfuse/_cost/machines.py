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
        "kernel": 1e-6,
        "dot": 3e-6,
        "multiply": 0.019e-9,
        "stream": 0.22e-9,
        "left": 0.15e-9,
        "left_transposed": 1.5e-9,
        "right": 0.6e-9,
        "result": 0.2e-9,
        "conv_multiply": 0.03e-9,
        "patch": 0.5e-9,
        "copy": 1.0e-9,
        "run": 3e-9,
        "transpose": 2e-9,
        "elementwise": 0.2e-9,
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
