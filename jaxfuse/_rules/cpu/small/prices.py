"""The seconds of a region as written and laid out, and what keeps a loop from one kernel."""

import math
from collections.abc import Iterable

from jax.extend.core import JaxprEqn, Var
from jaxfuse._base.compat import aval, name_of, xla_cpu
from jaxfuse._base.platforms import CPU
from jaxfuse._choose.estimate import Estimator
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
# What is left of the time to start an operation, once "kernel" has joined it with its neighbours.
SHARE_IN_A_KERNEL = 0.25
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
        # XLA has a plain loop for operands that both have a side of under 4.
        is_plain = is_new or count == 1 or min(sides[2], max(sides[:2])) < CPU.tile // 2
        return not dot.has_a_vector and (max(sides) >= CPU.tile or not is_plain)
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


def of_launches(nest: Nest, eqns: Iterable[JaxprEqn]) -> float:
    """What their kernels take to start, unless their loop is one kernel."""
    return PRICES.kernels * sum(nest.runs[eqn] * kernels_of(eqn) for eqn in eqns)


def of_added_launches(nest: Nest, region: Region) -> float:
    """Where storing a value takes a call, that call is started too, and then its kernel."""
    own = {eqn: step.writing.kernels for eqn, step in region.steps.items() if step.writing}
    is_warm = nest.graph.runs > 1 or bool(nest.bodies)
    price = (PRICES.kernels if is_warm else PRICES.launches / 2) * (
        1 + 2 * xla_cpu.FUSES_ACROSS_BARRIERS
    )
    return price * sum(nest.runs[eqn] * (count - 1) for eqn, count in own.items())


def of_the_rest(nest: Nest, eqns: Iterable[JaxprEqn], estimator: Estimator) -> float:
    def seconds(eqn: JaxprEqn) -> float:
        if name_of(eqn) == "conv_general_dilated":
            return estimator.seconds(nest.home[eqn], eqn)
        return _as_written(eqn, Step((), None))

    return sum(nest.runs[eqn] * seconds(eqn) for eqn in eqns if eqn not in nest.bodies)


def kernels_of(eqn: JaxprEqn) -> float:
    """XLA fuses a few light operations into each."""
    return 1 / CPU.tile if name_of(eqn) in LIGHT - JOINS - REDUCTIONS else 1


def _as_written(eqn: JaxprEqn, step: Step) -> float:
    name, size, values = name_of(eqn), size_of(eqn), values_of(eqn)
    rows = [shape(x)[-1] for x, lane in zip(values, step.lanes) if is_moved(x, lane)]
    if name in FACTORISATIONS:
        count = math.prod(matrices_of(eqn)[0])
        own = entries(eqn.invars[-1]) * (1 + is_complex(eqn.invars[0]))
        own /= 4 if name == "triangular_solve" else 1
        return PRICES.library_calls + PRICES.factored * (CPU.tile * count + own)
    if name == "dot_general":
        return _of_a_dot(Contraction.of(eqn), is_across=bool(rows))
    if not rows or max(rows) >= CPU.lanes or _is_flat(eqn) or is_complex(values[-1]):
        return PRICES.elementwise * size
    # Each short row is a loop of its own.
    has_rows = name in REDUCTIONS or name in JOINS or name in ("gather", "argmax", "argmin")
    return PRICES.fused_products * size + has_rows * PRICES.gathered * size / max(rows) / 2


def _of_a_dot(dot: Contraction, is_across: bool) -> float:
    (count, _, columns, depth), products = _sides(dot), dot.multiplications
    call = PRICES.library_calls * calls_a_library(dot.eqn)
    if is_complex(dot.result):
        return call + PRICES.complex_products * products + PRICES.gathered * entries(dot.result) / 2
    if call and count > 1 and not (dot.has_a_vector or xla_cpu.MAKES_LARGE_LOOPS_ONE_KERNEL):
        return call * count + PRICES.multiplications * products
    if not (call or is_across) and count == 1:
        return PRICES.elementwise * products
    if not call or min(columns, depth) < CPU.tile:
        return call + PRICES.fused_products * products
    return call + PRICES.multiplications * products * max(1, is_across * CPU.panel / columns)


def _laid_out(eqn: JaxprEqn, step: Step) -> float:
    result = eqn.outvars[0]
    if not step.writing and name_of(eqn) == "dot_general":
        dot = Contraction.of(eqn)
        is_thin = min(_sides(dot)[1:]) < CPU.tile or is_complex(result)
        return _of_a_dot(dot, False) if is_thin else PRICES.multiplications * dot.multiplications
    if not step.writing:
        return PRICES.elementwise * size_of(eqn)
    has_lanes = any(x is not None for x in step.lanes) or max((1, *shape(result)[-1:])) >= CPU.tile
    price = 2 * PRICES.elementwise if has_lanes else PRICES.fused_products
    arithmetic = step.writing.arithmetic * _width(result) * (1 + is_complex(result))
    if name_of(eqn) in FACTORISATIONS:
        # Each entry of a matrix is a row of its own, and few of those can be read ahead at once.
        is_uncached = entries(result) * _width(result) >= 2 * CPU.threaded_entries
        arithmetic *= 4 if is_uncached and math.prod(matrices_of(eqn)[1]) > CPU.lanes else 1.5
    return price * arithmetic + PRICES.reads * entries(result)


def _crossing(nest: Nest, region: Region, value: Var) -> float:
    """A value is transposed once if it is made on one side of the border, and used on the other."""
    graph = nest.owner.get(value, nest.graph)
    maker, users = graph.producer(value), graph.users.get(value, ())

    def is_inside(eqn: JaxprEqn | None) -> bool:
        """None stands for an input or an output of the value's graph."""
        hands_on = eqn in nest.bodies if eqn else graph is not nest.graph
        return eqn in region.steps or (hands_on and value in region.linked)

    sides = {is_inside(eqn) for eqn in (maker, *users)}
    is_outermost = graph is nest.graph and value in region.linked
    if len(sides) == 1 and not is_outermost:
        return 0
    runs = next((nest.runs[eqn] for eqn in (maker, *users) if eqn in nest.runs), 1)
    return runs * (PRICES.kernels + (PRICES.reads + PRICES.writes) * entries(value) * _width(value))


def _width(value: Var) -> float:
    return max(1, aval(value).dtype.itemsize / CPU.working_bytes)


def _is_flat(eqn: JaxprEqn) -> bool:
    """Whether XLA can treat all its entries as one row."""
    name, sizes = name_of(eqn), {entries(x) for x in values_of(eqn)} - {1}
    is_in_place = name in ELEMENTWISE or name in ("reshape", "squeeze", "copy", "broadcast_in_dim")
    return (is_in_place and len(sizes) <= 1) or name.startswith(("dynamic_", "scatter"))


def size_of(eqn: JaxprEqn) -> int:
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
