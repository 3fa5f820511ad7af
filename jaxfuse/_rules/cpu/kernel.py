"""The "kernel" rule: in a loop that cannot be one kernel, each run of tiny operations is one.

One callback, sort or call to LAPACK is enough for XLA:CPU to start each operation of a loop alone.
"""

import functools
from collections import defaultdict
from collections.abc import Sequence, Set
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import JaxprEqn, Primitive, Var, jaxprs_in_params
from jax.interpreters import mlir
from jaxfuse._base import compat
from jaxfuse._base.compat import NAMES, Jaxpr, aval, name_of, xla_cpu
from jaxfuse._base.jitted import jit
from jaxfuse._base.platforms import CPU, Work
from jaxfuse._choose.planner import Planner
from jaxfuse._graph.bodies import LOOPS, bodies_of
from jaxfuse._graph.builder import Builder, entries
from jaxfuse._graph.following import is_on_one_device, values_of
from jaxfuse._graph.graph import Graph, unscoped
from jaxfuse._graph.match import Match, Replacements, Stated
from jaxfuse._graph.primitives import ARITHMETIC, ELEMENTWISE, FACTORISATIONS, LIGHT
from jaxfuse._graph.resizing import inputs_of, results_of
from jaxfuse._rules.cpu.small import prices
from jaxfuse._rules.cpu.small.regions import is_narrow_float

OPERATIONS, NEEDS = ARITHMETIC, FACTORISATIONS | {"sort"}


def match(graph: Graph, eqn: JaxprEqn, planner: Planner) -> Match | None:
    if not xla_cpu.MAKES_LARGE_LOOPS_ONE_KERNEL or graph.runs == 1 or graph.mesh is not None:
        return None
    if (run := planner.once(_runs, graph).get(eqn)) is None:
        return None
    constants = planner.once(_constants, graph)
    run = [each for each in run if each not in constants]
    kernels = sum(map(_kernels, run))
    if kernels < CPU.tile:
        return None
    arithmetic = Work(
        elementwise=sum(
            entries(x) for each in run if name_of(each) in ELEMENTWISE for x in each.outvars
        )
    )
    stated = Stated(
        arithmetic + Work(kernels=kernels),
        arithmetic + Work(kernels=1 + kernels * prices.SHARE_IN_A_KERNEL),
        0,
    )
    return Match(
        functools.partial(_as_one, graph, run, constants),
        [eqn],
        run,
        stated=stated,
        is_reserved=True,
    )


def _runs(graph: Graph) -> dict[JaxprEqn, list[JaxprEqn]]:
    """Tiny operations that wait for equally many others, under the first that is asked about."""
    levels: dict[JaxprEqn, int] = {}
    runs: dict[int, list[JaxprEqn]] = defaultdict(list)
    others, is_held_up = set(), False
    for eqn in graph.eqns:
        earlier = (levels[x] + (x in others) for x in graph.prerequisites(eqn))
        levels[eqn] = max(earlier, default=0)
        inside = [eqn, *(x for body in jaxprs_in_params(eqn.params) for x in compat.all_eqns(body))]
        calls = any(prices.calls_a_library(x) for x in inside if not _only_calls(x))
        is_held_up |= calls
        if calls or eqn.effects or not all(map(_is_tiny, inside)):
            others.add(eqn)
        else:
            runs[levels[eqn]].append(eqn)
    firsts = ([x for x in run if name_of(x) in OPERATIONS][:1] for run in runs.values())
    return {own[0]: run for own, run in zip(firsts, runs.values()) if own and is_held_up}


def _only_calls(eqn: JaxprEqn) -> bool:
    return name_of(eqn) in (*LOOPS, "cond", "jit", "custom_jvp_call", "custom_vjp_call", "remat2")


def _is_tiny(eqn: JaxprEqn) -> bool:
    """A kernel runs on one core with plainer code, and XLA may copy what it is given."""
    values, computes = values_of(eqn), name_of(eqn) in ELEMENTWISE - {"select_n"}
    most = CPU.fused_matrix_entries if computes else CPU.library_entries
    # A narrow float would be rounded at the kernel's border.
    has_types = all(hasattr(aval(x), "dtype") and not is_narrow_float(x) for x in values)
    return has_types and is_on_one_device(values) and all(entries(x) <= most for x in values)


def _kernels(eqn: JaxprEqn) -> float:
    """A loop is one kernel already."""
    branches = [compat.opened(x.jaxpr).eqns for x in bodies_of(eqn) if name_of(eqn) not in LOOPS]
    return prices.kernels_of(eqn) + sum(sum(map(_kernels, own)) / len(branches) for own in branches)


def _constants(graph: Graph) -> set[JaxprEqn]:
    """Each kernel gets its own copy of these, which XLA can then fold."""
    found: set[JaxprEqn] = set()
    for eqn in graph.of_kind(LIGHT):
        if _is_tiny(eqn) and all(
            graph.producer(x) in found for x in eqn.invars if isinstance(x, Var)
        ):
            found.add(eqn)
    return found


def _as_one(graph: Graph, run: Sequence[JaxprEqn], constants: Set[JaxprEqn]) -> Replacements:
    for eqn in run:
        graph.refresh(eqn)
    results = results_of(graph, run)
    makers = {graph.producer(x) for x in inputs_of(run)} - constants
    eqns = [eqn.replace() for eqn in graph.ancestors(results, set(filter(None, makers)))]
    used = inputs_of(eqns)
    body = compat.rebuilt(compat.opened(graph.like), used, results, eqns, frozenset())
    return dict(zip(results, Builder(graph, unscoped(run[0])).emit_all(kernel_p, used, body=body)))


def _tagged(*operands: jax.Array, body: Jaxpr) -> list[Any]:
    """If XLA finds that the body cannot be one kernel after all, it ignores the tag."""
    first, *others = jit(functools.partial(compat.evaluate, body))(*operands)
    return [set_xla_metadata(first, xla_cpu_small_call="true", inlineable="false"), *others]


kernel_p = Primitive("kernel")
kernel_p.multiple_results = True
NAMES[kernel_p] = kernel_p.name
kernel_p.def_impl(lambda *operands, body: compat.evaluate(body, *operands))
kernel_p.def_abstract_eval(lambda *_, body: [x.aval for x in body.outvars])
mlir.register_lowering(kernel_p, mlir.lower_fun(_tagged, multiple_results=True))


def example_ranked_at_each_step(size: Any = (6, 3), steps: Any = (200, 3)) -> Any:
    def ranked(x: jax.Array) -> jax.Array:
        def step(x: jax.Array, _: Any) -> tuple[jax.Array, None]:
            y = jnp.sort(x)
            for _ in range(4):
                y = jnp.concatenate([y[1:], y.mean(keepdims=True)]) / 2 + y.mean() / 4
            return y.astype(x.dtype), None

        return lax.scan(step, x, length=steps)[0]

    return ranked, [(size,)]
