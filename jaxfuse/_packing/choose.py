"""Decide how to store each weight: rewrite as if work on weights were free, and see what it did."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
from jaxfuse._base import compat
from jaxfuse._base.jitted import jit
from jaxfuse._base.options import disabled
from jaxfuse._base.reports.report import Report
from jaxfuse._base.rules import TABLE
from jaxfuse._base.steps import BOLD, ESTIMATED, WRITTEN
from jaxfuse._choose.planner import Planner
from jaxfuse._engine.optimise import report_on
from jaxfuse._engine.program import Outcome
from jaxfuse._engine.racing import verdicts
from jaxfuse._engine.racing.made_up import Entrant
from jaxfuse._engine.racing.verdicts import Verdict
from jaxfuse._engine.rewrite import rewrite
from jaxfuse._graph.graph import Fact
from jaxfuse._graph.load import is_restacking
from jaxfuse._packing import move, names, parts, ties
from jaxfuse._packing.layout import Leaf, Pack, Part
from jaxfuse._packing.origins import Join, Use, follow
from jaxfuse._transform.inspecting.capture import Captured

# The others are left to `apply`, which knows the sizes.
RULES = frozenset(rule.name for rule in TABLE if rule.packs)


# A scan copies a smaller slice within the nearest caches. More layers would compile slowly.
LEAST_UNSTACKED, MOST_LAYERS = 2**15, 128


def choose_packs(
    found: Captured, leaves: Sequence[Leaf], identity: Mapping[str, int]
) -> tuple[list[Pack], Report]:
    """`leaves` are the arrays of the first argument, and `identity` tells which are one array."""
    verdict = _verdict(found, leaves)
    left: dict[str, str] = {}
    if verdict.winner == WRITTEN:
        left = {leaf.path: "Autotuning chose the unpacked model." for leaf in leaves}
    # Leaving an array changes what is best for the others, so choose again.
    while True:
        packs, report = _choose(found, leaves, left, verdict.winner == BOLD)
        if (copied := ties.copied(packs, identity)) <= left.keys():
            break
        left |= dict.fromkeys(copied, ties.REASON)
    reason = "It would be packed with an array that two leaves share, which is stored only once."
    apart = (
        [Pack.of(part.leaf, reason) for part in pack.parts] if ties.copies(pack, copied) else [pack]
        for pack in packs
    )
    report = dataclasses.replace(report, notes=(verdict.note,) * bool(verdict.note))
    return [names.named(pack) for own in apart for pack in own], report


def _verdict(found: Captured, leaves: Sequence[Leaf]) -> Verdict:
    """The worth of a layout depends on the processor, so packed and unpacked models race."""
    if found.options.forced or disabled():
        return Verdict(ESTIMATED, "")
    if cause := verdicts.obstacle(found.program.low, found.options, found.setting):
        return verdicts.untimed(cause)
    if jax.process_count() > 1 and found.setting.devices == 1:
        return verdicts.untimed("the clocks of a job's processes might disagree")
    part, own = parts.small_enough(found, leaves)
    if part is not found and not _weights(part, own):
        return verdicts.untimed("it is too large to copy")

    def packed(is_bold: bool) -> Entrant:
        return _entrant(part, own, _choose(part, own, {}, is_bold)[0])

    entrants = {
        ESTIMATED: functools.cache(lambda: packed(False)),
        WRITTEN: lambda: _entrant(part, own, [Pack.of(leaf, "") for leaf in own]),
        BOLD: functools.cache(lambda: packed(True)),
    }
    # The example may be shapes alone, of a call whose results would not fit this machine.
    most_bytes = 2 * parts.MOST_BYTES
    program, options, setting = part.program.low, part.options, part.setting
    verdict = verdicts.reached(program, options, setting, entrants, "pack", most_bytes=most_bytes)
    if part is found:
        return verdict
    share = f"{len(own)} of its {len(leaves)} arrays"
    return verdict._replace(note=f"It is too large to copy, so {share} were used. {verdict.note}")


def _choose(
    found: Captured, leaves: Sequence[Leaf], left: Mapping[str, str], is_bold: bool
) -> tuple[list[Pack], Report]:
    """`left` has the paths of leaves that stay as they are, and the reasons."""
    program, first, weights = found.program.low, found.first_argument, _weights(found, leaves)
    # Work on the weights that may move is free.
    free = {i for i in weights if leaves[i - first].path not in left}
    facts = enumerate(found.setting.facts)
    facts = tuple(x.packed() if i in free else x for i, x in facts)
    setting = dataclasses.replace(found.setting, facts=facts)
    rules = frozenset() if disabled() else found.options.rules & RULES
    options = dataclasses.replace(found.options, rules=rules)
    planner = Planner(options, setting.platforms[0], explaining=True, is_bold=is_bold)
    jaxpr = rewrite(program.source, setting, planner, always_normalise=True)
    uses = follow(jaxpr, {jaxpr.invars[i]: i - first for i in weights})
    movable = {index: own for index, own in uses.items() if leaves[index].path not in left}
    packs = _unstacked(found, leaves, movable, _packs(uses, leaves, left))
    return packs, report_on(program, Outcome(jaxpr, planner.record.groups))


def _unstacked(
    found: Captured, leaves: Sequence[Leaf], uses: dict[int, set[Use]], packs: list[Pack]
) -> list[Pack]:
    """The same packs, with large ones that only scans read stored layer by layer."""
    setting = found.setting
    is_cpu = (found.options.platform or setting.platforms[0]) == "cpu"
    if not is_cpu or setting.devices > 1 or disabled():
        return packs
    sliced = {leaves[i].path for i, own in uses.items() if own and all(u.is_sliced for u in own)}
    reason = "A scan would copy each layer's slice at every call."
    apart = [
        dataclasses.replace(p, unstacked=True, reason=reason if p.is_unchanged else p.reason)
        if all(part.leaf.path in sliced for part in p.parts)
        and 1 < p.shape[0] <= MOST_LAYERS
        and math.prod(p.shape[1:]) >= LEAST_UNSTACKED
        else p
        for p in packs
    ]
    # Unless every scan is then unrolled, each call would stack the layers again.
    is_lost = apart == packs or compat.contains(_entrant(found, leaves, apart).jaxpr, is_restacking)
    return packs if is_lost else apart


def _weights(found: Captured, leaves: Sequence[Leaf]) -> list[int]:
    """Among the program's inputs. A weak type would not survive being saved."""
    inputs = range(found.first_argument, found.first_argument + len(leaves))
    return [i for i in inputs if _is_weight(found.program.low.source.invars[i].aval)]


def _is_weight(value: Any) -> bool:
    is_array = type(value) is jax.core.ShapedArray
    return (
        is_array
        and value.size > 0
        and not value.weak_type
        and jnp.issubdtype(value.dtype, jnp.number)
    )


def _packs(
    uses: dict[int, set[Use]], leaves: Sequence[Leaf], left: Mapping[str, str]
) -> list[Pack]:
    packs: list[Pack] = []
    placed: set[int] = set()
    for index, leaf in enumerate(leaves):
        if index in placed:
            continue
        own = uses.get(index, set())
        join = next((use.source for use in own if isinstance(use.source, Join)), None)
        alone = Pack.of(leaf, left.get(leaf.path) or _why_left(own))
        orders = {use.order for use in own}
        order = orders.pop() if len(orders) == 1 else None
        members = [member for member, _ in join.members] if join else [index]
        if any(leaves[member].path in left for member in members):
            pack = alone
        elif join and (pack := _joined(join, order, uses, leaves)):
            placed.update(members)
        elif order and not join and Part(leaf, order).is_transposed:
            pack = Pack(leaf.path, (Part(leaf, order),), "Its dot reads it faster in this order.")
        else:
            pack = alone
        packs.append(pack)
    return packs


def _joined(
    join: Join, order: tuple[int, ...] | None, uses: dict[int, set[Use]], leaves: Sequence[Leaf]
) -> Pack | None:
    if any(use.source != join for member, _ in join.members for use in uses[member]):
        return None
    members, axis = join.members, join.axis
    if order is None and not join.stacked:
        # Nothing gains from another order, so keep that of the first member.
        order = tuple(sorted(range(len(members[0][1])), key=members[0][1].__getitem__))
    if order is not None:
        kept = [a - (a > axis) for a in order if a != axis] if join.stacked else order
        members, axis = (
            [(leaf, tuple(own[a] for a in kept)) for leaf, own in members],
            order.index(axis),
        )
    joined = tuple(Part(leaves[leaf], own) for leaf, own in members)
    pack = Pack("", joined, "One operation reads them all.", axis, join.stacked, join.shards)
    return pack if pack.can_join() else None


def _why_left(uses: set[Use]) -> str:
    if len({use.source for use in uses}) > 1:
        return "It is used apart from the weights that it could join, too, and is stored only once."
    if any(isinstance(use.source, Join) for use in uses):
        return "The weights that it could join differ in dtype or shape, or have other uses."
    if not any(use.is_dot for use in uses):
        return "No dot that jaxfuse can rearrange reads it."
    if len({use.order for use in uses}) > 1:
        return "Its uses need different orders, and it is stored only once."
    return "No join or other order is expected to be faster."


def _entrant(found: Captured, leaves: Sequence[Leaf], packs: Sequence[Pack]) -> Entrant:
    """The program that `apply` would run with these packs."""
    source, setting, first = found.program.low.source, found.setting, found.first_argument
    place = {leaf.path: first + index for index, leaf in enumerate(leaves)}
    others = [i for i in range(len(source.invars)) if i not in range(first, first + len(leaves))]
    groups = [[place[part.leaf.path] for part in pack.parts] for pack in packs]

    def packed(*values: Any) -> list[Any]:
        own = (move.join(pack, [values[i] for i in group]) for pack, group in zip(packs, groups))
        return [*itertools.chain(*own), *(values[i] for i in others)]

    def applied(*values: Any) -> list[Any]:
        inputs, rest = {}, iter(values)
        for pack, group in zip(packs, groups):
            inputs.update(zip(group, move.cut(pack, [next(rest) for _ in pack.stored])))
        inputs.update(zip(others, rest))
        return compat.evaluate(source, *(inputs[i] for i in range(len(inputs))))

    packing = compat.trace_closed(packed, [var.aval for var in source.invars])
    jaxpr = compat.trace_closed(applied, [x.aval for x in packing.outvars])
    specs = [
        pack.packed_spec(setting.facts[group[0]].spec, ())
        for pack, group in zip(packs, groups)
        for _ in pack.stored
    ]
    facts = (*(Fact(spec=spec) for spec in specs), *(setting.facts[i] for i in others))
    setting = dataclasses.replace(setting, facts=facts)
    jaxpr = rewrite(jaxpr, setting, Planner(found.options, setting.platforms[0]))
    # A name records how its weights are arranged.
    moved = [names.named(pack).name for pack in packs if not pack.is_unchanged]
    return Entrant(jaxpr, setting, moved, jit(packed))
