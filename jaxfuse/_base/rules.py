"""The table of rules. `docs/design.md` says how to add one."""

from collections.abc import Set
from typing import Literal, NamedTuple


class Rule(NamedTuple):
    # What users call it. A rule of several parts has a line for each.
    name: str
    # The rule's module in `_rules`. Adjacent lines with one module share one turn.
    module: str
    # What the command's summary calls it, if not by its name.
    words: str = ""
    # A "graph" is a function or a body, and is offered "first" before the bodies in it. A loop may
    # get others "instead", or is offered "before" and "after" its body's turn. A body is offered
    # "last" when nothing more can leave it. A rule "within" others has no turn of its own.
    turn: Literal["first", "graph", "instead", "before", "after", "last", "within"] = "graph"
    # Whether the user's policy can force it. Outside a loop's turns, it is a rule for groups.
    is_merge: bool = False
    # Whether `prepack` looks at it to choose how weights are stored.
    packs: bool = False
    # A rule that only follows or prepares for others is idle without one of these.
    builds_on: tuple[str, ...] = ()
    # Whether it is asked for repairs even where it is not named.
    repairs: bool = False
    # Off for a GPU or a TPU, where the compiler's counts have shown no gain: see `docs/gpu.md`.
    loses_on_a_gpu: bool = False

    @property
    def is_for_cpu(self) -> bool:
        return self.loses_on_a_gpu or self.module.startswith("cpu.")


_MOVED, _STORED = "work moved out of loops", "fewer values stored in loops"
_SMALL, _LANES = "small matrices unrolled", "long axes moved last"
_SORTED, _ROWS = "faster sorting", "only the rows that are used"
# The rules run in this order.
TABLE = (
    Rule("recompute", "loops.recompute", _STORED, "first"),
    Rule("loops", "loops.in_step", "loops joined", "first", is_merge=True),
    Rule("unstack", "loops.unstack", "layers unrolled", "instead"),
    Rule("unroll", "cpu.unroll", "loops unrolled", "instead"),
    Rule("members", "cpu.members", "batches run one member at a time", "instead"),
    Rule("small", "cpu.small.in_loops", _SMALL, "instead"),
    Rule("lanes", "cpu.small.in_loops", _LANES, "instead"),
    Rule("blocks", "loops.blocks", "loops cut into blocks", "instead", builds_on=("hoist",)),
    Rule("sort", "cpu.sorting.lookups", _SORTED),
    Rule("sort", "cpu.sorting.sorts", _SORTED),
    Rule("argmax", "cpu.sorting.extremes", "faster argmax"),
    Rule("columns", "cpu.columns", "joined columns kept apart"),
    Rule("short", "cpu.short", "short sums unrolled"),
    Rule("contract", "algebra.contract", "formulas with less work", loses_on_a_gpu=True),
    Rule("select", "algebra.padding", _ROWS, loses_on_a_gpu=True),
    Rule("select", "algebra.select", _ROWS),
    Rule("regroup", "algebra.regroup", "products reassociated"),
    Rule("gather", "algebra.gather", "dots before lookups"),
    Rule("filter", "cpu.convolutions.filters", "long filters as dots"),
    Rule("depthwise", "cpu.convolutions.choice", "faster depthwise convolutions"),
    Rule("shared", "merge.shared", "dots merged on a shared operand", is_merge=True, packs=True),
    Rule("sum", "merge.sum", "dots merged", is_merge=True, packs=True),
    Rule("stack", "merge.stack", "dots merged", is_merge=True),
    Rule(
        "epilogue", "merge.epilogue", "branches merged", "within", True, True, ("shared", "stack")
    ),
    Rule("last", "loops.last", _MOVED, "before"),
    Rule("hoist", "loops.hoist_sums", _MOVED, "before", is_merge=True),
    Rule("hoist", "loops.hoist_steps", _MOVED, "before", is_merge=True),
    Rule("hoist", "loops.hoist_tails", _MOVED, "before", is_merge=True),
    Rule("recompute", "loops.recompute_parts", _STORED, "after"),
    Rule("hoist", "loops.hoist_constants", _MOVED, "after", is_merge=True),
    Rule("slices", "cpu.slices", "layers sliced one at a time", "after"),
    Rule("factor", "cpu.factor", "solves merged"),
    Rule("small", "cpu.small.in_graphs", _SMALL),
    Rule("lanes", "cpu.small.in_graphs", _LANES),
    Rule("layout", "cpu.orient", "dots transposed", packs=True),
    Rule("turn", "cpu.orient", _MOVED),
    Rule("swap", "cpu.orient", "dots' operands swapped"),
    Rule("flatten", "cpu.orient", "dots flattened"),
    Rule("tiny", "cpu.short", "short sums unrolled"),
    Rule("complex", "cpu.complex", "complex dots as real ones"),
    Rule("pieces", "cpu.pieces", "large values in pieces"),
    Rule("pieces", "cpu.long_batches", "large values in pieces"),
    Rule("windows", "cpu.convolutions.choice", "faster convolutions"),
    Rule("convolution", "cpu.convolutions.choice", "faster convolutions", repairs=True),
    Rule("pooling", "cpu.pooling", "faster pooling"),
    Rule("pooling", "cpu.wide_pooling", "faster pooling"),
    Rule("running", "cpu.running", "faster cumulative reductions"),
    Rule("scatter", "cpu.scatters", "faster scatters"),
    Rule("remainder", "cpu.remainder", "faster remainders"),
    Rule("power", "cpu.powers", "powers as roots and products"),
    Rule("tile", "cpu.tiles", "broadcasts tiled"),
    Rule("rolls", "cpu.rolls", "rolls read as slices"),
    Rule("store", "cpu.store", "costly values stored"),
    Rule("threefry", "cpu.threefry", "faster random bits"),
    Rule("narrow", "cpu.narrow", "low-precision weights read in place"),
    Rule("kernel", "cpu.kernel", "tiny operations as one kernel", "last"),
)
WORDS = {rule.name: rule.words or rule.name for rule in TABLE}
NAMES = tuple(WORDS)
MERGES = frozenset(rule.name for rule in TABLE if rule.is_merge)
# A rule of several lines is idle on other platforms only if all of them are for a CPU.
_FOR_CPU = frozenset(NAMES) - {rule.name for rule in TABLE if not rule.is_for_cpu}


def in_effect(named: Set[str], is_cpu: bool = True) -> Set[str]:
    """The named rules that can do something on this platform."""
    idle = {rule.name for rule in TABLE if rule.builds_on and named.isdisjoint(rule.builds_on)}
    return named - idle if is_cpu else named - idle - _FOR_CPU
