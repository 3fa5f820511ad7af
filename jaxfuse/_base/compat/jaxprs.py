"""Reading, building and running jaxprs."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.core
import numpy as np
from jax import lax
from jax.experimental import xla_metadata
from jax.extend import core, linear_util
from jax.extend.core import JaxprEqn, Literal, Var
from jax.interpreters import partial_eval as pe
from jaxfuse._base.compat.names import NAMES
from jaxfuse._base.compat.rules import register_call_rules
from jaxfuse._base.jitted import jit

Atom = Var | Literal
# JAX 0.10 has `Jaxpr` and `ClosedJaxpr`; later versions have one class for both.
Jaxpr = Any
# An int, or a symbolic expression under `jax.export`.
Dim = Any
Shape = tuple[Dim, ...]
# The mesh axes that each axis of an array is split over.
Spec = tuple[tuple[str, ...], ...]


def aval(atom: Atom) -> Any:
    """The abstract value, whose class JAX's annotations leave open."""
    return atom.aval


def opened(jaxpr: Jaxpr) -> Jaxpr:
    return getattr(jaxpr, "jaxpr", jaxpr)


def closed(jaxpr: Jaxpr) -> Jaxpr:
    return jaxpr if hasattr(jaxpr, "consts") else core.ClosedJaxpr(jaxpr, ())  # pyright: ignore


def rebuilt(
    like: Jaxpr,
    inputs: Sequence[Var],
    outputs: Sequence[Atom],
    eqns: Sequence[JaxprEqn],
    effects: Any,
) -> Jaxpr:
    """A jaxpr without constants, of the same class as `like`."""
    old = opened(like)
    names = old.debug_info._replace(arg_names=None, result_paths=None)
    new = core.Jaxpr([], list(inputs), list(outputs), list(eqns), effects, names)
    return new if old is like else closed(new)


def with_eqns(jaxpr: Jaxpr, eqns: Sequence[JaxprEqn]) -> Jaxpr:
    body = opened(jaxpr).replace(eqns=list(eqns))
    return body if opened(jaxpr) is jaxpr else jaxpr.replace(jaxpr=body)


def constants_as_inputs(jaxpr: Jaxpr) -> Jaxpr:
    names = jaxpr.debug_info._replace(arg_names=None, result_paths=None)
    return jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars], debug_info=names)


def trace(fn: Callable[..., Any], *args: Any) -> tuple[Jaxpr, list[Any], Any]:
    """The open jaxpr of `fn`, the constants that are its first inputs, and the result's tree."""
    trees = []

    def flat(*args: Any) -> list[Any]:
        leaves, tree = jax.tree.flatten(fn(*args))
        trees.append(tree)
        return leaves

    traced = jax.make_jaxpr(flat)(*args)
    return constants_as_inputs(traced.jaxpr), list(traced.consts), trees[0]


def trace_closed(fn: Callable[..., Any], types: Sequence[Any]) -> Jaxpr:
    """The open jaxpr of a flat function, with its constants held inside it as literals."""
    return with_constants_held(jax.make_jaxpr(fn)(*types))


def with_constants_held(jaxpr: Jaxpr) -> Jaxpr:
    body = opened(jaxpr)
    held = map(holding, body.constvars, jaxpr.consts)
    names = body.debug_info._replace(arg_names=None, result_paths=None)
    eqns = [*held, *body.eqns]
    return core.Jaxpr([], body.invars, body.outvars, eqns, body.effects, names, body.is_high)


def expanded(jaxpr: Jaxpr) -> Jaxpr:
    """The jaxpr with no high-level operations, such as `relu` under `jax_custom_jvp3`."""
    traced = jit(functools.partial(evaluate, jaxpr)).trace(*(x.aval for x in jaxpr.invars))
    return with_constants_held(traced.lojax.jaxpr)


def has_high_types(jaxpr: Jaxpr) -> bool:
    return jaxpr.is_high and any(aval(x).is_high for x in (*jaxpr.invars, *jaxpr.outvars))


def tagged(eqn: JaxprEqn, tags: Mapping[str, Any]) -> Any:
    """The context of an equation, with more tags for the compiler."""
    with eqn.ctx.manager, xla_metadata.set_xla_metadata(**tags):
        return core.new_jaxpr_eqn([], [], eqn.primitive, {}, set()).ctx


def unvarying(value: Any) -> Any:
    return value.update(manual_axis_type=value.manual_axis_type.update(varying=frozenset()))


def made_to_vary(like: JaxprEqn, x: Atom, kind: Any) -> JaxprEqn:
    """An equation that gives `x` the mesh axes of `kind` to vary over."""
    (pvary,) = (primitive for primitive, name in NAMES.items() if name == "pvary")
    params = {"axes": tuple(sorted(kind.varying - aval(x).manual_axis_type.varying))}
    placed = aval(x).sharding.update(mesh=aval(like.outvars[0]).sharding.mesh)
    result = Var(aval(x).update(sharding=placed, manual_axis_type=kind))
    return like.replace([x], [result], pvary, params, frozenset())


def holding(var: Var, constant: Any) -> JaxprEqn:
    """An equation that makes `var` a constant. Unlike a literal, it can be a shared operand."""
    literal = Literal(constant, var.aval)
    return core.new_jaxpr_eqn([literal], [var], core.primitives.stop_gradient_p, {}, set())


def evaluate(jaxpr: Jaxpr, *args: Any) -> list[Any]:
    return jax.core.eval_jaxpr(jaxpr, (), *args)


def partially_evaluate(
    jaxpr: Jaxpr, known: Sequence[Any | None]
) -> tuple[list[Any | None], list[Any], Jaxpr]:
    """Run what the `known` inputs allow. Gives outputs so far, residuals, and a jaxpr to finish."""
    values = [
        pe.PartialVal.unknown(var.aval) if value is None else pe.PartialVal.known(value)
        for var, value in zip(jaxpr.invars, known, strict=True)
    ]
    fn = linear_util.wrap_init(functools.partial(evaluate, jaxpr), debug_info=jaxpr.debug_info)
    rest, outputs, residuals = pe.trace_to_jaxpr_nounits(fn, values)
    return [out.get_known() for out in outputs], list(residuals), constants_as_inputs(rest)


def count_eqns(jaxpr: Jaxpr, matches: Callable[[JaxprEqn], bool]) -> int:
    """How many equations match, at any depth. A body counts once for each place that calls it."""

    @functools.cache
    def count(jaxpr: Jaxpr) -> int:
        inner = (count(body) for eqn in jaxpr.eqns for body in core.jaxprs_in_params(eqn.params))
        return sum(map(matches, jaxpr.eqns)) + sum(inner)

    return count(opened(jaxpr))


def all_eqns(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """At any depth. A body that is called from several places comes once."""
    pending, seen = [opened(jaxpr)], set()
    while pending:
        yield from (eqns := pending.pop().eqns)
        bodies = {body for eqn in eqns for body in core.jaxprs_in_params(eqn.params)} - seen
        seen |= bodies
        pending += bodies


def contains(jaxpr: Jaxpr, matches: Callable[[JaxprEqn], bool]) -> bool:
    return any(map(matches, all_eqns(jaxpr)))


def with_leading_axes(value: Any, sizes: Shape, dropped: int = 0) -> Any:
    """An array type with unsharded axes of `sizes` in place of its first `dropped` ones."""
    spec = value.sharding.spec
    spec = spec.update(partitions=(*[None] * len(sizes), *spec.partitions[dropped:]))
    shape = (*sizes, *value.shape[dropped:])
    return value.update(shape=shape, sharding=value.sharding.update(spec=spec))


@functools.cache
def default_params(fn: Callable[..., Any], arity: int) -> dict[str, Any]:
    """The parameters that this version of JAX gives the one equation that `fn` makes."""
    args = [jax.ShapeDtypeStruct((2,), np.float32)] * arity
    (eqn,) = jax.make_jaxpr(fn)(*args).eqns
    return eqn.params


def scan_counts(eqn: JaxprEqn) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "num_consts" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    consts, carry, _ = eqn.params["ft_in"].unpack()
    return len(consts), len(carry)


@functools.lru_cache(maxsize=256)
def scan_arity(consts: int, carried: int, xs: int, ys: int) -> dict[str, Any]:
    """The parameters that describe a scan with these numbers of operands and results."""

    def loop(consts: list[Any], carry: list[Any], xs: list[Any]) -> Any:
        def step(carry: list[Any], xs: list[Any]) -> Any:
            # Every value is used and none is passed through, so that JAX prunes nothing.
            total = functools.reduce(lax.add, [*consts, *carry, *xs], np.float32(0))
            return [lax.neg(total) for _ in carry], [lax.neg(total) for _ in range(ys)]

        return lax.scan(step, carry, xs, length=2)

    scalar, vector = (jax.ShapeDtypeStruct(shape, np.float32) for shape in [(), (2,)])
    eqn = jax.make_jaxpr(loop)([scalar] * consts, [scalar] * carried, [vector] * xs).eqns[-1]
    return {
        k: v for k, v in eqn.params.items() if k not in ("jaxpr", "length", "reverse", "unroll")
    }


def observable(effects: Iterable[Any]) -> bool:
    """Whether any effect is more than the use of a named axis."""
    return any(type(effect).__name__ != "NamedAxisEffect" for effect in effects)


def is_ref(atom: Atom) -> bool:
    return hasattr(atom.aval, "inner_aval")


def is_state(effect: Any) -> bool:
    """Whether an effect makes, reads or writes a ref."""
    return hasattr(effect, "input") or type(effect).__name__ == "InternalMutableArrayEffect"


def trace_kind(trace: Any) -> str:
    """Whether a trace only runs or records ("plain"), "maps", "derives", or is a "stranger"."""
    name = type(trace).__name__
    if name in ("EvalTrace", "DynamicJaxprTrace"):
        return "plain"
    if name in ("JVPTrace", "LinearizeTrace", "JaxprTrace"):
        return "derives"
    if name == "RematTrace" and register_call_rules:
        return "derives"
    return "maps" if name == "BatchTrace" else "stranger"


def is_sharding_error(error: Exception) -> bool:
    """Before JAX 0.11, a reshape that cannot keep an explicit sharding may run off its axes."""
    is_of_a_reshape = isinstance(error, IndexError) and jax.__version_info__ < (0, 11)
    return is_of_a_reshape or type(error).__name__ == "ShardingTypeError"


def symbols(dim: Dim) -> set[str]:
    return dim._get_vars() if jax.export.is_symbolic_dim(dim) else set()


def evaluate_dim(dim: Dim, values: Mapping[str, int]) -> int:
    with jax.core.eval_context():
        return int(dim._evaluate(values))
