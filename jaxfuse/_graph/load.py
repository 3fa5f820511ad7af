"""Turn a jaxpr into a graph in which dots that belong together look alike."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import jax
from jax.extend.core import JaxprEqn, Var
from jax.extend.core.primitives import stop_gradient_p
from jaxfuse._base import compat
from jaxfuse._base.compat import Atom, Jaxpr, name_of, xla_cpu
from jaxfuse._base.options import Options
from jaxfuse._base.platforms import CPU
from jaxfuse._base.scopes import UNPACKING_SCOPE
from jaxfuse._graph import libraries
from jaxfuse._graph.builder import Builder, entries
from jaxfuse._graph.contraction import Contraction, Operand, swapped_order
from jaxfuse._graph.graph import Fact, Graph, Refusal, unscoped, within
from jaxfuse._graph.pinning import crop_first, keep_exact
from jaxfuse._graph.primitives import CONTRACTIONS, ELEMENTWISE, FACTORISATIONS, IDENTITIES, VIEWS
from jaxfuse._graph.weights import is_turned_before_the_loop, way_back

OUR_CALL, DERIVED_CALL = "combine_parallel", "combine_parallel_derived"
# JAX lowers a function once however often it is called. Inlining a large one gives that up.
SMALL_BODY = 24
# An eighth of a weight of this size is 16 MiB in float32.
HUGE_ENTRIES = 2**25


@dataclass(frozen=True)
class Loader:
    """Inlines calls, drops dead code and repeats, and folds transposes into dots."""

    # A decorated function with the same options is part of the same rewrite.
    options: Options
    # Whether the platform multiplies float32 matrices in a narrower type.
    rounds_matrices: bool = False
    opens_every_call: bool = False

    def load(self, jaxpr: Jaxpr, facts: Sequence[Fact], mesh: Mapping[str, int] | None) -> Graph:
        graph = Graph(jaxpr, mesh)
        inputs = [graph.declare(*pair) for pair in zip(compat.opened(jaxpr).invars, facts)]
        self.fill(graph, jaxpr, inputs)
        return graph

    def as_written(self, jaxpr: Jaxpr) -> Graph:
        """Load `jaxpr` with its transposes, whose fate depends on where its inputs come from."""
        graph = Graph(jaxpr)
        inputs = [graph.declare(var, Fact()) for var in compat.opened(jaxpr).invars]
        graph.set_outputs(self._copy(graph, jaxpr, inputs, None))
        return graph

    def afresh(self, jaxpr: Jaxpr, call: JaxprEqn) -> Graph:
        """The same with variables of its own, for a body that may be called elsewhere too."""
        graph = Graph(jaxpr)
        inputs = [graph.new_input(var.aval, Fact()) for var in compat.opened(jaxpr).invars]
        graph.set_outputs(self._copy(graph, jaxpr, inputs, unscoped(call)))
        graph.settle()
        return graph

    def fill(self, graph: Graph, jaxpr: Jaxpr, inputs: Sequence[Atom]) -> None:
        graph.set_outputs(self._copy(graph, jaxpr, inputs, None))
        graph.as_written = set(graph.eqns)
        fold_transposes(graph)

    def _copy(
        self, graph: Graph, jaxpr: Jaxpr, inputs: Sequence[Atom], call: JaxprEqn | None
    ) -> list[Atom]:
        body = compat.opened(jaxpr)
        values: dict[Var, Atom] = dict(zip(body.invars, inputs, strict=True))
        for var, constant in zip(body.constvars, getattr(jaxpr, "consts", ())):
            values[var] = graph.add(compat.holding(Var(var.aval), constant))[0]
        kept_whole = self._kept_whole(body.eqns)
        for eqn in _with_tags_on_producers(body.eqns):
            operands = [values[x] if isinstance(x, Var) else x for x in eqn.invars]
            source = eqn.source_info if call is None else within(call, eqn).source_info
            # A ref's effects name its variable, and no call with such effects is inlined.
            results = eqn.outvars if call is None else [Var(var.aval) for var in eqn.outvars]
            copy = eqn.replace(invars=operands, outvars=list(results), source_info=source)
            if _has_idle_sharding(eqn):
                copy.params = eqn.params | {"sharding": None}
            if name_of(eqn) in IDENTITIES:
                results = operands
            elif undone := _undo_unpacking(graph, copy):
                results, graph.changed = undone, True
            elif eqn not in kept_whole and (inner := self._inlinable(eqn)) is not None:
                results = self._copy(graph, inner, _passed(eqn, operands), copy)
            else:
                crop_first(graph, copy)
                if self.rounds_matrices:
                    keep_exact(copy)
                results = graph.add(copy)
                graph.eqns.append(copy)
            values.update(zip(eqn.outvars, results))
        return [values[x] if isinstance(x, Var) else x for x in body.outvars]

    def body_if_ours(self, eqn: JaxprEqn) -> Jaxpr | None:
        """The program in a call of a decorated function that is part of the same rewrite."""
        name, params = name_of(eqn), eqn.params
        if name not in (OUR_CALL, DERIVED_CALL) or not params["options"].same_as(self.options):
            return None
        if name == DERIVED_CALL:
            return params["call_jaxpr"]
        body = compat.opened(params["jaxpr"])
        return compat.expanded(body) if body.is_high else body

    def _inlinable(self, eqn: JaxprEqn) -> Jaxpr | None:
        name, params = name_of(eqn), eqn.params
        if name in ("custom_jvp_call", "custom_vjp_call", "closed_call", "eval_jaxpr"):
            body = params["call_jaxpr"]
        elif name == "jit" and compat.is_inlinable_jit(eqn):
            body = params["jaxpr"]
        elif name == "cond" and params.get("branches_platforms") == (("mosaic",), None):
            # `jnp.diagonal` branches by platform. The other branch is for Pallas, which we skip.
            body = params["branches"][-1]
        elif name == "custom_linear_solve":
            body = params["jaxprs"].solve
        elif (own := libraries.body_of(eqn)) is not None:
            body = own
        elif (ours := self.body_if_ours(eqn)) is not None:
            body = ours
        elif name == "remat2" and not (params["differentiated"] and params["prevent_cse"]):
            body = params["jaxpr"]
        else:
            return None
        same_tags = all(inner.ctx is eqn.ctx for inner in compat.opened(body).eqns)
        untagged = not eqn.ctx.xla_metadata
        return (
            body if (same_tags or untagged) and not any(map(compat.is_state, eqn.effects)) else None
        )

    def _kept_whole(self, eqns: Sequence[JaxprEqn]) -> set[JaxprEqn]:
        """Calls to a large function that is called again, with nothing to share between calls."""
        jits = [eqn for eqn in eqns if name_of(eqn) == "jit"]
        calls = Counter(eqn.params["jaxpr"] for eqn in jits)
        large = {b for b, count in calls.items() if count > 1 and len(b.eqns) > SMALL_BODY}
        large = {body for body in large if not compat.contains(body, _is_a_factorisation)}
        if self.opens_every_call or not large:
            return set()
        exposed = {body: _inputs_of_dots(body) for body in large}
        operands = {
            eqn: {x for i, x in enumerate(eqn.invars) if isinstance(x, Var) and i in wanted}
            for eqn in jits
            if (wanted := exposed.get(eqn.params["jaxpr"])) is not None
        }
        uses = Counter(x for own in operands.values() for x in own)
        cut = {x for eqn in eqns if is_unpacking(eqn) for x in eqn.outvars}
        return {
            eqn for eqn, own in operands.items() if all(uses[x] == 1 for x in own) and not own & cut
        }


def _passed(call: JaxprEqn, operands: Sequence[Atom]) -> Sequence[Atom]:
    """The operands that its body gets."""
    if name_of(call) != "custom_linear_solve":
        return operands[name_of(call) == "cond" :]
    counts = call.params["const_lengths"]
    start = counts.matvec + counts.vecmat
    return [*operands[start : start + counts.solve], *operands[sum(counts) :]]


def _is_a_factorisation(eqn: JaxprEqn) -> bool:
    return name_of(eqn) in FACTORISATIONS


def is_unpacking(eqn: JaxprEqn) -> bool:
    """Whether an equation takes packed weights apart."""
    views = ("split", "unstack", "transpose", "reshape")
    return name_of(eqn) in views and UNPACKING_SCOPE in str(eqn.source_info.name_stack)


def restacking(graph: Graph, value: Atom) -> JaxprEqn | None:
    """The equation that makes `value` from layers that `pack` has stored apart, if one does."""
    eqn = graph.producer(value, "stack")
    return eqn if eqn and is_restacking(eqn) else None


def is_restacking(eqn: JaxprEqn) -> bool:
    return name_of(eqn) == "stack" and UNPACKING_SCOPE in str(eqn.source_info.name_stack)


def _undo_unpacking(graph: Graph, eqn: JaxprEqn) -> list[Atom]:
    """A join or a transpose that the function itself makes may have been made by `pack`."""
    name, params = name_of(eqn), eqn.params
    earlier = (
        graph.producer(eqn.invars[0]) if name in ("transpose", "concatenate", "stack") else None
    )
    if earlier is None or not is_unpacking(earlier):
        return []
    build = Builder(graph, earlier)
    try:
        if name == "transpose":
            return [build.transpose(eqn.invars[0], params["permutation"])]
        whole = build.undo(eqn)
    except Refusal:
        return []
    return [] if whole is None else [whole]


def _with_tags_on_producers(eqns: Sequence[JaxprEqn]) -> list[JaxprEqn]:
    """A compiler tag on a value is meant for the operation that makes it, wherever that goes."""
    eqns = list(eqns)
    tags = [i for i, eqn in enumerate(eqns) if name_of(eqn) == "xla_metadata_value"]
    made_at = {var: i for i, eqn in enumerate(eqns) for var in eqn.outvars} if tags else {}
    for index in tags:
        tag = eqns[index]
        if isinstance(value := tag.invars[0], Var) and value in made_at:
            place = made_at[tag.outvars[0]] = made_at[value]
            context = compat.tagged(eqns[place], dict(tag.params["xla_metadata_kvs"]))
            eqns[place] = eqns[place].replace(ctx=context)
            eqns[index] = tag.replace(primitive=stop_gradient_p, params={})
    return eqns


def _has_idle_sharding(eqn: JaxprEqn) -> bool:
    """A backward pass casts to the sharding that the value already has."""
    if name_of(eqn) != "convert_element_type" or eqn.params["sharding"] is None:
        return False
    typed = isinstance(eqn.params["sharding"], jax.NamedSharding)
    return typed and compat.aval(eqn.invars[0]).sharding == eqn.params["sharding"]


def _inputs_of_dots(jaxpr: Jaxpr) -> set[int]:
    """The inputs that reach a dot or a further call, as they are or as a cast or a view."""
    wanted: set[Atom] = set()
    for eqn in reversed(jaxpr.eqns):
        name = name_of(eqn)
        passes = name in VIEWS or name == "convert_element_type"
        calls_dots = name == "jit" and _inputs_of_dots(eqn.params["jaxpr"])
        if name in CONTRACTIONS or calls_dots or (passes and eqn.outvars[0] in wanted):
            wanted.update(x for x in eqn.invars if isinstance(x, Var))
    return {i for i, var in enumerate(compat.opened(jaxpr).invars) if var in wanted}


def fold_transposes(graph: Graph) -> None:
    """Let dots take over the transposes before and after them, as XLA will."""
    dots = graph.of_kind(["dot_general"]) if graph.of_kind(["transpose"]) else ()
    kept = _large_outer_products(dots)
    for eqn in dots:
        graph.refresh(eqn)
        dot = Contraction.of(eqn)
        if not dot.mergeable or eqn in kept or _is_read_in_a_fused_loop(graph, dot):
            continue
        if is_turned_before_the_loop(graph, graph.producer(eqn.invars[1])):
            continue
        lhs, rhs = (_before_transpose(Builder(graph, eqn), operand) for operand in dot.operands)
        result = dot.result
        while turned := _swapped_result(graph, dot, result, lhs, rhs):
            lhs, rhs, result = rhs, lhs, turned
        if result is dot.result and (lhs, rhs) == dot.operands:
            continue
        pattern = dot if result is dot.result else dot.giving(result)
        try:
            graph.redirect({result: pattern.emit(Builder(graph, eqn), lhs, rhs)})
        except Refusal:
            continue
    graph.settle()


def _swapped_result(
    graph: Graph, dot: Contraction, result: Var, lhs: Operand, rhs: Operand
) -> Var | None:
    """The transpose that is all the use of `result`, if exchanging the operands gives the same.

    XLA:CPU makes no such exchange in a narrow type or with a vector, where the other order may be
    far slower.
    """
    user = graph.sole_user(result)
    if user is None or not dot.is_symmetric or compat.aval(result).dtype.itemsize < 4:
        return None
    if lhs.is_vector or rhs.is_vector:
        return None
    swap = swapped_order(len(lhs.batch), len(lhs.free), len(rhs.free))
    return user.outvars[0] if tuple(user.params.get("permutation", [-1])) == swap else None


def _large_outer_products(dots: Sequence[JaxprEqn]) -> set[JaxprEqn]:
    """Without their transposes, XLA:CPU may store all factors, each broadcast to the whole size."""
    found = {eqn for eqn in dots if Contraction.of(eqn).is_outer_product}
    is_large = sum(entries(eqn.outvars[0], symbolic=1) for eqn in found) >= CPU.fused_outer_entries
    return found if is_large else set()


def _is_read_in_a_fused_loop(graph: Graph, dot: Contraction) -> bool:
    """With its transpose, XLA:CPU reads a narrow weight in a fused loop. Without, it widens it.

    It is not always fast, but for a huge weight any other form needs too much memory.
    A loop's constant is widened before the loop either way, and its transpose would be a copy more.
    `prepack` would take the transpose for an order to store the weight in.
    """
    rows, weight = dot.operands
    if not rows.is_vector or graph.reuse_of([weight.value]) > 1:
        return False
    stored, steps = way_back(graph, weight.value)
    is_slice, fuses_any = graph.is_slice(stored), xla_cpu.FUSES_ANY_TURNED_WEIGHT
    if compat.aval(stored).dtype.itemsize >= 4 and not (is_slice and fuses_any):
        return False
    is_scaled = any(name_of(step) in ELEMENTWISE - {"convert_element_type"} for step in steps)
    is_reshaped = len(rows.free) > 1 and compat.aval(rows.value).dtype.itemsize < 4
    is_fast = fuses_any or (xla_cpu.FUSES_A_PLAIN_TURNED_WEIGHT and not (is_scaled or is_slice))
    is_fast &= entries(rows.value, symbolic=1) < CPU.fused_depth and not is_reshaped
    return is_fast or entries(weight.value, symbolic=1) > HUGE_ENTRIES


def _before_transpose(build: Builder, operand: Operand) -> Operand:
    graph = build.graph
    cast = graph.producer(operand.value, "convert_element_type")
    if cast and cast.params["sharding"] is None and graph.producer(cast.invars[0], "transpose"):
        folded = _before_transpose(build, operand.holding(cast.invars[0]))
        return folded.holding(build.emit(cast.primitive, folded.value, **cast.params))
    while eqn := graph.producer(operand.value, "transpose"):
        order = eqn.params["permutation"]
        folded = Operand(eqn.invars[0], *(tuple(order[a] for a in axes) for axes in operand.roles))
        if list(folded.free) != sorted(folded.free):
            break
        operand = folded
    return operand
