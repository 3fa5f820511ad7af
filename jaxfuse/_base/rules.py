"""The table of rules. `docs/design.md` says how to add one."""

from collections.abc import Set
from typing import Literal, NamedTuple


class Rule(NamedTuple):
    # What users call it. A rule of several parts has a line for each.
    name: str
    # In `_rules`.
    module: str
    # A cure is made wherever its own file says so. A trade must be estimated to gain. A merge is a
    # trade that the user's policy can force.
    kind: Literal["cure", "trade", "merge"] = "cure"
    # A "graph" is a function or a body, and is offered "first" before the bodies in it. A loop may
    # get others "instead", or is offered "before" and "after" its body's turn. A rule that runs
    # "within" others has no turn of its own.
    turn: Literal["first", "graph", "instead", "before", "after", "within"] = "graph"
    # Whether `prepack` looks at it to choose how weights are stored.
    packs: bool = False
    # It only follows, or prepares for, other rules. So it is idle without one of these.
    builds_on: tuple[str, ...] = ()
    # Whether it is asked for a `Repair` even where it is not named.
    repairs: bool = False
    # For a GPU or a TPU, it is on only where the compiler's counts support that: `docs/gpu.md`.
    loses_on_a_gpu: bool = False

    @property
    def is_for_cpu(self) -> bool:
        return self.loses_on_a_gpu or self.module.startswith("cpu.")


# In order of precedence.
TABLE = (
    Rule("recompute", "loops.recompute", "trade", "first"),
    Rule("loops", "loops.in_step", "merge", "first"),
    Rule("unstack", "loops.unstack", "cure", "instead"),
    Rule("unroll", "cpu.unroll", "cure", "instead"),
    Rule("blocks", "loops.blocks", "trade", "instead", builds_on=("hoist",)),
    Rule("short", "cpu.short"),
    Rule("contract", "algebra.contract", loses_on_a_gpu=True),
    Rule("select", "algebra.select", "trade"),
    Rule("regroup", "algebra.regroup", "trade"),
    Rule("gather", "algebra.gather", "trade"),
    Rule("depthwise", "cpu.convolutions.depthwise"),
    Rule("shared", "merge.shared", "merge", packs=True),
    Rule("sum", "merge.sum", "merge", packs=True),
    Rule("stack", "merge.stack", "merge"),
    Rule("epilogue", "merge.epilogue", "merge", "within", True, builds_on=("shared", "stack")),
    Rule("last", "loops.last", "trade", "before"),
    Rule("hoist", "loops.hoist_sums", "merge", "before"),
    Rule("hoist", "loops.hoist_steps", "merge", "before"),
    Rule("hoist", "loops.hoist_tails", "merge", "before"),
    Rule("recompute", "loops.recompute_parts", "trade", "after"),
    Rule("hoist", "loops.hoist_constants", "merge", "after"),
    Rule("slices", "cpu.slices", "cure", "after"),
    Rule("layout", "cpu.layout", packs=True),
    Rule("turn", "cpu.turn"),
    Rule("swap", "cpu.swap"),
    Rule("tiny", "cpu.tiny"),
    Rule("complex", "cpu.complex"),
    Rule("pieces", "cpu.pieces"),
    Rule("windows", "cpu.convolutions.windows"),
    Rule("convolution", "cpu.convolutions.order", repairs=True),
    Rule("flatten", "cpu.flatten"),
    Rule("pooling", "cpu.pooling"),
    Rule("threefry", "cpu.threefry"),
    Rule("narrow", "cpu.narrow"),
)
KINDS = {rule.name: rule.kind for rule in TABLE}
NAMES = tuple(KINDS)
# For the summary. A rule that is not here goes by its name.
_IN_WORDS = {
    "fewer values stored in loops": "recompute",
    "loops joined": "loops",
    "layers unrolled": "unstack",
    "loops unrolled": "unroll",
    "loops cut into blocks": "blocks",
    "short sums written out": "short tiny",
    "formulas with less work": "contract",
    "only the rows that are used": "select",
    "brackets moved": "regroup",
    "dots before lookups": "gather",
    "faster convolutions": "windows convolution",
    "faster depthwise convolutions": "depthwise",
    "dots merged on a shared operand": "shared",
    "dots merged": "sum stack",
    "branches merged": "epilogue",
    "work moved out of loops": "last hoist turn",
    "layers read in turn": "slices",
    "dots turned round": "layout swap",
    "complex dots as real ones": "complex",
    "large values in pieces": "pieces",
    "dots flattened": "flatten",
    "faster pooling gradients": "pooling",
    "faster random bits": "threefry",
    "narrow weights read in place": "narrow",
}
WORDS = {name: words for words, names in _IN_WORDS.items() for name in names.split()}


def in_effect(named: Set[str], is_cpu: bool = True) -> Set[str]:
    """Those of the rules that were named that can do something."""
    idle = {rule.name for rule in TABLE if rule.builds_on and named.isdisjoint(rule.builds_on)}
    return named - idle - {r.name for r in TABLE if r.is_for_cpu and not is_cpu}
