"""The table of rules. Each line names a module in `_rules/` that has an `apply(scope, planner)`."""

from typing import Literal, NamedTuple


class Rule(NamedTuple):
    # What users call it. A rule of several parts has a line for each.
    name: str
    module: str
    # A "graph" is a function or a body, and is offered "first" before the bodies in it. A loop may
    # get others "instead", or is offered "before" and "after" its body's turn. A rule that runs
    # "within" others has no turn of its own.
    scope: Literal["first", "graph", "instead", "before", "after", "within"] = "graph"
    # A merge is the policy's to decide. Any other rewrite is only a faster or a slower way, so the
    # cost model decides it under "always" too, and a policy function can only veto it.
    is_merge: bool = False
    # Whether `prepack` looks at it to choose how weights are stored.
    packs: bool = False
    # Whether it only rearranges the same work, as every merge does. A slight gain is then unsure.
    rearranges: bool = False


# In order of precedence.
TABLE = (
    Rule("recompute", "recompute", "first", rearranges=True),
    Rule("loops", "loops", "first", is_merge=True),
    Rule("unstack", "unstack", "instead"),
    Rule("unroll", "unroll", "instead"),
    Rule("blocks", "blocks", "instead", rearranges=True),
    Rule("select", "select"),
    Rule("regroup", "regroup"),
    Rule("gather", "gather"),
    Rule("depthwise", "depthwise"),
    Rule("shared", "shared", is_merge=True, packs=True),
    Rule("sum", "sum", is_merge=True, packs=True),
    Rule("stack", "stack", is_merge=True),
    Rule("epilogue", "epilogue", "within", is_merge=True, packs=True),
    Rule("hoist", "hoist_sums", "before", is_merge=True),
    Rule("hoist", "hoist_steps", "before", is_merge=True),
    Rule("hoist", "hoist_tails", "before", is_merge=True),
    Rule("recompute", "recompute_parts", "after", rearranges=True),
    Rule("hoist", "hoist_constants", "after", is_merge=True),
    Rule("slices", "slices", "after"),
    Rule("layout", "layout", packs=True, rearranges=True),
    Rule("turn", "turn"),
    Rule("swap", "swap"),
    Rule("tiny", "tiny"),
    Rule("pieces", "pieces"),
    Rule("convolution", "convolution"),
    Rule("narrow", "narrow"),
)
NAMES = tuple(dict.fromkeys(rule.name for rule in TABLE))
MERGES = frozenset(rule.name for rule in TABLE if rule.is_merge)
REARRANGING = MERGES | {rule.name for rule in TABLE if rule.rearranges}
