"""The seconds that a region takes as written and laid out, and what keeps a loop from one kernel."""

import math
from collections.abc import Iterable, Mapping

from jax.extend.core import JaxprEqn, Var
from jaxfuse._base.compat import Atom, aval, name_of, xla_cpu
from jaxfuse._base.platforms import CPU
from jaxfuse._graph.builder import entries, shape
from jaxfuse._graph.contraction import Contraction
from jaxfuse._graph.following import Nest, matrices_of, values_of
from jaxfuse._graph.primitives import (
    CUMULATIVE,
    ELEMENTWISE,
    FACTORISATIONS,
    JOINS,
    LIGHT,
    REDUCTIONS,
    SCATTERS,
)
from jaxfuse._rules.cpu.small.pairs import is_complex
from jaxfuse._rules.cpu.small.regions import Region, Step, is_moved

PRICES = CPU.prices
_IN_A_KERNEL = LIGHT | CUMULATIVE | {"dynamic_update_slice", "copy", "argmax", "argmin", "stored"}
_IN_A_KERNEL |= {"bitcast_convert_type", "threefry2x32", "optimization_barrier", "empty", "empty2"}
_IN_A_KERNEL |= {"platform_index", "polynomial", "tile"}


def calls_a_library(eqn: JaxprEqn) -> bool:
    """Whether it keeps XLA from compiling its loop as one kernel."""
    name, is_new = name_of(eqn), xla_cpu.MAKES_LARGE_LOOPS_ONE_KERNEL
    if name == "dot_general":
        dot = Contraction.of(eqn)
        count, *sides = _sides(dot)
        if not dot.multiplications or sides[2] == 1:
            return False
        if sides[0] == sides[1] == 1:
            return dot.multiplications >= CPU.library_entries
        if is_new and is_complex(dot.result):
            return True
        return not dot.has_a_vector and (max(sides) >= CPU.tile or (count > 1 and not is_new))
    if name in REDUCTIONS:
        return entries(eqn.invars[0]) >= CPU.library_entries
    if name in ("lgamma", "digamma"):
        return is_new
    if name in SCATTERS:
        return not is_new and math.prod(shape(eqn.invars[1])[:-1]) > 1
    return name not in _IN_A_KERNEL and not name.startswith("random_")


def may_call_a_library(eqn: JaxprEqn) -> bool:
    """For a product of tiny matrices, that depends on the layouts that XLA gives them."""
    is_of_matrices = name_of(eqn) == "dot_general" and min(_sides(Contraction.of(eqn))[1:]) > 1
    return is_of_matrices or calls_a_library(eqn)


def of_region(nest: Nest, region: Region) -> tuple[float, float]:
    before = sum(nest.runs[eqn] * _as_written(eqn, step) for eqn, step in region.steps.items())
    after = sum(nest.runs[eqn] * _laid_out(eqn, step) for eqn, step in region.steps.items())
    return before, after + sum(_crossing(nest, region, x) for x in region.values)


def of_launches(nest: Nest, steps: Mapping[JaxprEqn, Step]) -> float:
    """What the kernels take to start, with these steps taken, unless the loop is one kernel."""
    return PRICES.kernels * sum(
        runs * (writing.kernels if eqn in steps and (writing := steps[eqn].writing) else kernels_of(eqn))
        for eqn, runs in nest.runs.items()
    )


def of_the_rest(nest: Nest, eqns: Iterable[JaxprEqn]) -> float:
    plain = (eqn for eqn in eqns if eqn not in nest.bodies and eqn.outvars)
    return sum(nest.runs[eqn] * _as_written(eqn, Step((), None)) for eqn in plain)


def kernels_of(eqn: JaxprEqn) -> float:
    """XLA fuses a few light operations into each."""
    return 1 / CPU.tile if name_of(eqn) in LIGHT - JOINS - REDUCTIONS else 1


def _as_written(eqn: JaxprEqn, step: Step) -> float:
    name, size = name_of(eqn), _size(eqn)
    is_across = any(map(is_moved, values_of(eqn), step.lanes))
    call = PRICES.library_calls * (name in (*FACTORISATIONS, "dot_general") and calls_a_library(eqn))
    if name in FACTORISATIONS:
        count = math.prod(matrices_of(eqn)[0])
        return call + PRICES.factored * (CPU.tile * count + entries(eqn.invars[-1]))
    if name == "dot_general":
        count, rows, columns, depth = _sides(dot := Contraction.of(eqn))
        if is_complex(dot.result):
            return call + PRICES.complex_products * dot.multiplications + PRICES.gathered * size / 2
        if call and count > 1 and not xla_cpu.MAKES_LARGE_LOOPS_ONE_KERNEL:
            return call * count
        if not call or min(columns, depth) < CPU.tile:
            return call + PRICES.fused_products * dot.multiplications
        filled = max(1, CPU.panel / columns) if is_across else 1
        return call + PRICES.multiplications * dot.multiplications * filled
    if not is_across or _is_flat(eqn) or min(max((1, *shape(x)[-1:])) for x in values_of(eqn)[-2:] if shape(x)) >= CPU.lanes:
        return _arithmetic(eqn)
    is_in_runs = name in (*REDUCTIONS, *JOINS, "gather", "argmax", "argmin")
    runs = size / max(1, *(x[-1] for x in map(shape, values_of(eqn)) if x and x[-1] < CPU.lanes))
    return PRICES.fused_products * size + is_in_runs * PRICES.gathered * runs / 2


def _laid_out(eqn: JaxprEqn, step: Step) -> float:
    if not step.writing and name_of(eqn) == "dot_general":
        return PRICES.library_calls + PRICES.multiplications * Contraction.of(eqn).multiplications * 1
    if not step.writing:
        return _as_written(eqn, Step((), None))
    results = eqn.outvars[0]
    has_lanes = any(step.lanes) or max((1, *shape(results)[-1:])) >= CPU.tile or 0 in step.lanes
    price = PRICES.elementwise * 2 if has_lanes else PRICES.fused_products
    arithmetic = price * step.writing.arithmetic * (4 if is_complex(results) else 1)
    return arithmetic + PRICES.reads * entries(results)


def _crossing(nest: Nest, region: Region, value: Var) -> float:
    """A value is transposed once if it is made on one side of the border, and used on the other."""
    graph = nest.owner.get(value, nest.graph)
    maker, users = graph.producer(value), graph.users.get(value, ())
    is_linked = value in region.linked

    def is_inside(eqn: JaxprEqn | None) -> bool:
        return eqn in region.steps or (is_linked and (eqn in nest.bodies if eqn else graph is not nest.graph))

    if all(is_inside(user) == is_inside(maker) for user in users):
        return 0
    runs = next((nest.runs[eqn] for eqn in (maker, *users) if eqn in nest.runs), 1)
    return runs * (PRICES.kernels + (PRICES.reads + PRICES.writes) * entries(value))


def _is_flat(eqn: JaxprEqn) -> bool:
    """Whether XLA can treat all its entries as one row."""
    sizes = {entries(x) for x in values_of(eqn)} - {1}
    is_same = name_of(eqn) in ("reshape", "squeeze", "copy", "broadcast_in_dim", *ELEMENTWISE)
    return (is_same and len(sizes) <= 1) or name_of(eqn) in ("dynamic_slice", "dynamic_update_slice", *SCATTERS)


def _arithmetic(eqn: JaxprEqn) -> float:
    return PRICES.elementwise * _size(eqn)


def _size(eqn: JaxprEqn) -> int:
    name = name_of(eqn)
    if name in ("dynamic_update_slice", *SCATTERS):
        return entries(eqn.invars[2 if name in SCATTERS else 1])
    is_reduced = name in REDUCTIONS or name in ("argmax", "argmin")
    return sum(map(entries, eqn.invars if is_reduced else eqn.outvars))


def _sides(dot: Contraction) -> list[int]:
    """The number of products, and the rows, columns and depth of each."""
    lhs, rhs = dot.operands
    roles = (lhs, lhs.batch), (lhs, lhs.free), (rhs, rhs.free), (lhs, lhs.summed)
    return [math.prod(x.sizes(axes)) for x, axes in roles]
