"""Compile workloads for an H100, with no GPU and no driver, and count what would be launched.

    JAX_PLATFORMS=cpu python -m benchmarks.launches [WORKLOAD ...] [--rule RULE] [--save FILE]

It needs the `launches` extra. A count is not a time. Nothing is autotuned without a device, so the
choice between Triton and cuBLAS may differ from a real run's.
"""

import argparse
import math
import re
import statistics
from collections import Counter
from pathlib import Path
from typing import Any

import jax
import jaxfuse
from jax.experimental import topologies
from jaxfuse._base.options import RULES
from jaxfuse._graph.loop import ASSUMED_STEPS

from benchmarks import saved, suites

FREE = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element"}
FREE |= {"add-dependency", "after-all", "opt-barrier"}
# For our own estimate, which leaves out arithmetic: a rewrite for a GPU adds none.
LAUNCH_SECONDS, BYTES_PER_SECOND = 2e-6, 3.35e12
INSTRUCTION = re.compile(r"%(\S+) = (.*?) ([a-z][a-z-]*)\((.*?)\)(.*)")


class Module:
    """Optimised HLO. A loop's body counts for each known step, or else `unknown_steps` times."""

    def __init__(self, text: str, unknown_steps: int) -> None:
        self.unknown_steps = unknown_steps
        found = re.findall(r"^(?:ENTRY )?%(\S+) \([^\n]*\{\n(.*?)^\}", text, re.S | re.M)
        self.bodies = {name: INSTRUCTION.findall(body) for name, body in found}
        self.sizes = {x[0]: _bytes(x[1]) for body in self.bodies.values() for x in body}
        self.totals = self._count(re.findall(r"^ENTRY %(\S+)", text, re.M)[0])

    def _count(self, body: str) -> Counter[str]:
        total: Counter[str] = Counter()
        for name, _, operation, operands, rest in self.bodies[body]:
            if operation in ("while", "call"):
                steps = re.search(r'known_trip_count":\{"n":"(\d+)"', rest)
                inner = self._count(re.findall(r"(?:body|to_apply)=%([\w.-]+)", rest)[0])
                runs = int(steps[1]) if steps else self.unknown_steps if operation == "while" else 1
                total.update({k: v * runs for k, v in inner.items()})
            elif operation == "conditional":
                # The last is the one that a guard usually takes.
                last = re.findall(r"%([\w.-]+)\}|true_computation=%([\w.-]+)", rest)[0]
                total.update(self._count("".join(last)), launches=1)
            elif operation not in FREE and not operation.endswith("-done"):
                estimates = re.findall(r'"exec_time_us":([\d.e+-]+)', rest)
                moved = self._moved(name, operands, rest)
                total.update(launches=1, bytes=moved, xla_us=sum(map(float, estimates[:1])))
        return total

    def _moved(self, name: str, operands: str, rest: str) -> int:
        """Operands and results, less what a slice leaves unread and an update leaves in place."""
        moved = self.sizes[name] + sum(self.sizes[x] for x in re.findall(r"%([^,\s]+)", operands))
        fused = (x for body in re.findall(r"calls=%([\w.-]+)", rest) for x in self.bodies[body])
        cut: Counter[str] = Counter()
        renamed: dict[str, str] = {}
        for own, _, operation, inputs, _ in fused:
            whole, part, *_ = [*re.findall(r"%([^,\s]+)", inputs), own, own]
            whole = renamed.get(whole, whole)
            if operation == "bitcast":
                renamed[own] = whole
            elif operation == "dynamic-update-slice":
                moved -= 2 * self.sizes[whole] - self.sizes[part]
            elif operation in ("dynamic-slice", "slice", "gather") and whole.startswith("param"):
                cut[whole] += self.sizes[own]
        return max(0, moved - sum(max(0, self.sizes[whole] - read) for whole, read in cut.items()))


def _bytes(types: str) -> int:
    """Without the byte array that a library call returns as its workspace."""
    arrays = re.findall(
        r"\b[a-z]+(\d*)\w*\[([\d,]*)\]", re.sub(r", [su]8\[\d+\]\{0\}\)", "", types)
    )
    return sum(
        int(bits or 8) * math.prod(int(n) for n in sizes.split(",") if n) // 8
        for bits, sizes in arrays
    )


def counts(step: Any, args: Any) -> dict[str, float]:
    config = Path(__file__).with_name("h100.txtpb").read_text()
    topology = topologies.get_topology_desc("", "cuda", target_config=config, topology="1x1x1")
    place = jax.sharding.make_single_device_sharding(topology.devices[0])
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=place), args)
    compiled = jax.jit(step).lower(*shapes).compile({"xla_gpu_collect_cost_model_stats": True})
    totals, timed = (Module(compiled.as_text(), steps).totals for steps in (1, ASSUMED_STEPS))
    seconds = timed["launches"] * LAUNCH_SECONDS + timed["bytes"] / BYTES_PER_SECOND
    return {
        "launches": totals["launches"],
        "moved_mib": totals["bytes"] / 2**20,
        "temp_mib": compiled.memory_analysis().temp_size_in_bytes / 2**20,
        "xla_us": totals["xla_us"],
        "estimate_us": 1e6 * seconds,
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("workloads", nargs="*", default=["*"])
    parser.add_argument("--policy", default="auto", choices=["auto", "always"])
    parser.add_argument("--rule", choices=RULES, help="compare with the decorator without it")
    parser.add_argument("--save", type=Path, help="add the results to this file")
    options = parser.parse_args()
    is_begun = options.save and options.save.exists()
    rows: dict[str, Any] = saved.read(options.save)["workloads"] if is_begun else {}
    for name in suites.matching(options.workloads, parser.error):
        work = suites.WORKLOADS[name]()
        ours = jaxfuse.combine_parallel(work.step, policy=options.policy)
        others = [rule for rule in RULES if rule != options.rule]
        base = jaxfuse.combine_parallel(work.step, rules=others) if options.rule else work.step
        row = rows[name] = {"jit": counts(base, work.args), "auto": counts(ours, work.args)}
        cells = (f"{key} {row['jit'][key]:.0f} -> {row['auto'][key]:.0f}" for key in row["jit"])
        print(f"{name:26}", ", ".join(cells), flush=True)
        if options.save:
            results = {"jax": jax.__version__, "device": "an H100, compiled for and not run"}
            saved.write(options.save, results | {"workloads": rows})
    for suite, members in suites.SUITES.items():
        own = [rows[name] for name in members if name in rows]
        if ratios := [row["jit"]["launches"] / row["auto"]["launches"] for row in own]:
            mean = statistics.geometric_mean(ratios)
            print(f"{suite:13}{mean:.2f}x fewer launches, worst {min(ratios):.2f}x")


if __name__ == "__main__":
    main()
