"""Everything that differs between supported JAX versions, or that JAX does not promise to keep."""

import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.experimental.layout import Format
from jax.extend import core, linear_util
from jax.extend.core import JaxprEqn, Literal, Var
from jax.interpreters import mlir
from jax.interpreters import partial_eval as pe

Atom = Var | Literal
# JAX 0.10 has `Jaxpr` and `ClosedJaxpr`; later versions have one class for both.
Jaxpr = Any
# An int, or a symbolic expression under `jax.export`.
Dim = Any
Shape = tuple[Dim, ...]
# The mesh axes that each axis of an array is split over.
Spec = tuple[tuple[str, ...], ...]

# Inline a `jit` while tracing. Since JAX 0.11, True means while lowering, which hides shardings.
INLINE: Any = getattr(getattr(jax, "Inline", None), "JAX_EARLY", True)


def aval(atom: Atom) -> Any:
    """The abstract value, whose class JAX's annotations leave open."""
    return atom.aval


def opened(jaxpr: Jaxpr) -> Jaxpr:
    return getattr(jaxpr, "jaxpr", jaxpr)


def closed(jaxpr: Jaxpr) -> Jaxpr:
    return jaxpr if hasattr(jaxpr, "consts") else core.ClosedJaxpr(jaxpr, ())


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


def trace(fn: Callable[..., Any], *args: Any) -> tuple[Jaxpr, list[Any], Any]:
    """The open jaxpr of `fn`, the constants that are its first inputs, and the result's tree."""
    trees = []

    def flat(*args: Any) -> list[Any]:
        leaves, tree = jax.tree.flatten(fn(*args))
        trees.append(tree)
        return leaves

    traced = jax.make_jaxpr(flat)(*args)
    return constants_as_inputs(traced.jaxpr), list(traced.consts), trees[0]


def without_outer_jit(jaxpr: Jaxpr, operands: Sequence[Any]) -> tuple[Jaxpr, list[Any]]:
    """Open a jaxpr that is one `jit` call. JAX's own inlining would drop the source lines."""
    if [eqn.primitive.name for eqn in jaxpr.eqns] != ["jit"] or not is_plain_jit(jaxpr.eqns[0]):
        return jaxpr, list(operands)
    (call,), values = jaxpr.eqns, dict(zip(jaxpr.invars, operands))
    body = constants_as_inputs(opened(call.params["jaxpr"]))
    results = dict(zip(call.outvars, body.outvars))
    outputs = [results.get(x, x) if isinstance(x, Var) else x for x in jaxpr.outvars]
    passed_by = list({x: None for x in outputs if isinstance(x, Var) and x in values})
    given = [values[x] if isinstance(x, Var) else x.val for x in (*call.invars, *passed_by)]
    whole = body.replace(invars=[*body.invars, *passed_by], outvars=outputs)
    return whole, [*call.params["jaxpr"].consts, *given]


def constants_as_inputs(jaxpr: Jaxpr) -> Jaxpr:
    names = jaxpr.debug_info._replace(arg_names=None, result_paths=None)
    return jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars], debug_info=names)


def evaluate(jaxpr: Jaxpr, *args: Any) -> list[Any]:
    return jax.core.eval_jaxpr(jaxpr, (), *args)


def partially_evaluate(
    jaxpr: Jaxpr, known: Sequence[Any | None]
) -> tuple[list[Any | None], list[Any], Jaxpr]:
    """Run what the `known` inputs allow: the outputs so far, residuals, and a jaxpr for the rest."""
    values = [
        pe.PartialVal.unknown(var.aval) if value is None else pe.PartialVal.known(value)
        for var, value in zip(jaxpr.invars, known, strict=True)
    ]
    fn = linear_util.wrap_init(functools.partial(evaluate, jaxpr), debug_info=jaxpr.debug_info)
    rest, outputs, residuals = pe.trace_to_jaxpr_nounits(fn, values)
    return [out.get_known() for out in outputs], list(residuals), constants_as_inputs(rest)


@functools.cache
def default_params(fn: Callable[..., Any], arity: int) -> dict[str, Any]:
    """The parameters that this version of JAX gives the one equation that `fn` makes."""
    args = [jax.ShapeDtypeStruct((2,), np.float32)] * arity
    (eqn,) = jax.make_jaxpr(fn)(*args).eqns
    return eqn.params


def jit_params(jaxpr: Jaxpr) -> dict[str, Any]:
    """Parameters with which JAX's own rules for `jit` accept `jaxpr`."""
    params = dict(default_params(_jitted_negation, 1), jaxpr=closed(jaxpr))
    for name in "in_shardings", "in_layouts", "donated_invars":
        params[name] *= len(jaxpr.invars)
    for name in "out_shardings", "out_layouts":
        params[name] *= len(jaxpr.outvars)
    return params


def _jitted_negation(x: Any) -> Any:
    return jax.jit(lax.neg)(x)


def is_plain_jit(eqn: JaxprEqn) -> bool:
    """Whether a `jit` equation means no more than its body does."""
    params = eqn.params
    placed = [*params["in_shardings"], *params["out_shardings"]]
    return (
        all(type(sharding).__name__ == "UnspecifiedValue" for sharding in placed)
        and all(layout is None for layout in (*params["in_layouts"], *params["out_layouts"]))
        and not params["compiler_options_kvs"]
        and "XLA" not in str(params["inline"])
    )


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


def is_state(effect: Any) -> bool:
    """Whether an effect makes, reads or writes a ref."""
    return hasattr(effect, "input") or type(effect).__name__ == "InternalMutableArrayEffect"


def written_refs(jaxpr: Jaxpr) -> set[Var]:
    touched = [effect for effect in jaxpr.effects if hasattr(effect, "input")]
    return {effect.input for effect in touched if type(effect).__name__ != "ReadEffect"}


def trace_kind(trace: Any) -> str:
    """Whether a trace only runs or records ("plain"), uses our "rules", or is a "stranger"."""
    name = type(trace).__name__
    if name in ("EvalTrace", "DynamicJaxprTrace"):
        return "plain"
    with_rules = ("JVPTrace", "LinearizeTrace", "JaxprTrace", "BatchTrace")
    return "rules" if name in with_rules else "stranger"


def is_sharding_error(error: Exception) -> bool:
    return type(error).__name__ == "ShardingTypeError"


def symbols(dim: Dim) -> set[str]:
    return dim._get_vars() if jax.export.is_symbolic_dim(dim) else set()


def evaluate_dim(dim: Dim, values: Mapping[str, int]) -> int:
    with jax.core.eval_context():
        return int(dim._evaluate(values))


def is_jitted(fn: Any) -> bool:
    return type(fn).__name__ == "PjitFunction" and hasattr(fn, "_jit_info")


def jit_options(jitted: Any) -> tuple[Callable[..., Any], dict[str, Any]]:
    """The function and the keyword arguments that `jax.jit` was given."""
    info = jitted._jit_info

    def placement(side: str) -> Any:
        shardings, layouts = (getattr(info, f"{side}_{k}_leaves") for k in ("shardings", "layouts"))
        leaves = [
            s if layout is None else Format(layout, s) for s, layout in zip(shardings, layouts)
        ]
        return getattr(info, f"{side}_shardings_treedef").unflatten(leaves)

    names = "static_argnums static_argnames donate_argnums donate_argnames keep_unused inline"
    options = {name: getattr(info, name) for name in names.split()}
    options |= {name: value for name in ("device", "backend") if (value := getattr(info, name))}
    options["compiler_options"] = dict(info.compiler_options_kvs) or None
    return jitted._fun, options | {f"{side}_shardings": placement(side) for side in ("in", "out")}


def lowering_device_count(context: Any) -> int:
    """How many devices the compiler will partition this code over. Manual axes do not count."""
    axes = context.module_context.axis_context
    if isinstance(axes, mlir.ShardingContext):
        return axes.num_devices
    sizes = axes.mesh.shape if isinstance(axes, mlir.SPMDAxisContext) else {}
    return int(np.prod([size for name, size in sizes.items() if name not in axes.manual_axes]))


def lowering_targets(context: Any) -> tuple[int, tuple[str, ...]]:
    """How many devices the whole program spans, and the platforms that it is lowered for."""
    axes = context.module_context.axis_context
    count = axes.num_devices if isinstance(axes, mlir.ShardingContext) else axes.mesh.size
    names = context.module_context.platforms
    return count, tuple("gpu" if name in ("cuda", "rocm") else name for name in names)


def lowered_shardings(values: Sequence[Any]) -> tuple[list[str | None], list[tuple[Shape, str]]]:
    """Sharding annotations of the module's `main`, as text.

    One for each value ("" if it has none, None if it is no argument of `main`), and the shape and
    annotation of each of `main`'s results. Only here can an inner function see an outer `jit`'s.
    """
    ir: Any = mlir.ir
    main: Any = None

    def annotation(attributes: str, index: int) -> str:
        return str(main.attributes[attributes][index]) if attributes in main.attributes else ""

    inputs: list[str | None] = []
    for value in values:
        parent = value.owner.owner if isinstance(value, ir.BlockArgument) else None
        if parent is not None and str(getattr(parent, "name", "")) == '"main"':
            main = parent
            inputs.append(annotation("arg_attrs", value.arg_number))
        else:
            inputs.append(None)
    results = main.type.results if main is not None else []
    shapes = [tuple(getattr(result, "shape", ())) for result in results]
    return inputs, [(shape, annotation("res_attrs", i)) for i, shape in enumerate(shapes)]


def parse_sharding(text: str) -> tuple[dict[str, int], Spec] | None:
    """The mesh and the spec in a Shardy annotation, such as `<mesh<["d"=4]>, [{"d"}, {}]>`."""
    found = re.search(r"#sdy\.sharding<mesh<\[(.*?)\].*?>, \[(.*?)\]", text)
    if found is None:
        return None
    mesh = {name: int(size) for name, size in re.findall(r'"([^"]*)"=(\d+)', found[1])}
    axes = re.findall(r"\{(.*?)\}", found[2])
    return mesh, tuple(tuple(re.findall(r'"([^"]*)"', axis)) for axis in axes)


def count_eqns(jaxpr: Jaxpr, matches: Callable[[JaxprEqn], bool], as_written: bool = False) -> int:
    """How many equations match, at any depth. A body counts once for each place that calls it."""

    def bodies(eqn: JaxprEqn) -> Iterable[Jaxpr]:
        source = getattr(eqn.params.get("call_jaxpr"), "source", None) if as_written else None
        return core.jaxprs_in_params(eqn.params) if source is None else [source]

    @functools.cache
    def count(jaxpr: Jaxpr) -> int:
        inner = (count(body) for eqn in jaxpr.eqns for body in bodies(eqn))
        return sum(map(matches, jaxpr.eqns)) + sum(inner)

    return count(opened(jaxpr))


def contains(jaxpr: Jaxpr, matches: Callable[[JaxprEqn], bool]) -> bool:
    return count_eqns(jaxpr, matches) > 0


def trace_closed(fn: Callable[..., Any], types: Sequence[Any]) -> Jaxpr:
    """The open jaxpr of a flat function, with its constants held inside it as literals."""
    jaxpr, consts, _ = trace(fn, *types)
    held = [
        core.new_jaxpr_eqn(
            [Literal(value, var.aval)], [var], core.primitives.stop_gradient_p, {}, set()
        )
        for var, value in zip(jaxpr.invars, consts)
    ]
    inputs = jaxpr.invars[len(consts) :]
    return rebuilt(jaxpr, inputs, jaxpr.outvars, [*held, *jaxpr.eqns], jaxpr.effects)
