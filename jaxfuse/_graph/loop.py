"""A `scan` or a `while`, opened so that values can be moved in and out of its body."""

from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jax import lax
from jax.extend.core import JaxprEqn, Var
from jaxfuse._base import compat
from jaxfuse._base.compat import Atom, Dim, aval
from jaxfuse._base.options import Options
from jaxfuse._base.sequences import inserted
from jaxfuse._graph.bodies import Body, bodies_of
from jaxfuse._graph.builder import Builder, is_on_device, shape
from jaxfuse._graph.graph import Fact, Graph, within
from jaxfuse._graph.load import Loader
from jaxfuse._graph.primitives import CONTRACTIONS, CUTS, JOINS, REPEATABLE
from jaxfuse._graph.weights import is_turned_before_the_loop

# A `while` does not say how often it runs. Low, since a wrong guess must not cost much.
ASSUMED_STEPS = 8


def steps_of(eqn: JaxprEqn) -> Dim:
    return eqn.params.get("length", ASSUMED_STEPS)


def has_movable_steps(eqn: JaxprEqn) -> bool:
    """Whether `eqn` is a scan with several steps, all of which can be moved.

    They have no effects, and none reads or writes the host's memory, where XLA allows little.
    """
    is_scan = eqn.primitive is lax.scan_p
    is_pure = not compat.observable(eqn.effects)
    return (
        is_scan
        and steps_of(eqn) not in (0, 1)
        and is_pure
        and all(map(is_on_device, (*eqn.invars, *eqn.outvars)))
    )


def add_loop(
    outer: Graph,
    like: JaxprEqn,
    body: Graph,
    consts: Mapping[Var, Atom],
    initial: Mapping[Var, Atom],
    xs: Mapping[Var, Atom],
    **params: Any,
) -> Sequence[Var]:
    """The results of a new loop of the kind of `like`, whose condition a `while` keeps.

    Each mapping gives some of the body's inputs their operands.
    """
    operands, own = _operands_and_params(like, body, consts, initial, xs)
    params = like.params | own | params
    stored = (
        compat.with_leading_axes(aval(x), (params["length"],)) for x in body.outputs[len(initial) :]
    )
    results = [Var(value) for value in (*map(aval, initial), *stored)]
    effects = body.effects if like.primitive is lax.scan_p else body.effects | like.effects
    operands = list(map(outer.current, operands))
    return outer.add(like.replace(operands, results, params=params, effects=effects))


def _operands_and_params(
    like: JaxprEqn,
    body: Graph,
    consts: Mapping[Var, Atom],
    initial: Mapping[Var, Atom],
    xs: Mapping[Var, Atom],
) -> tuple[list[Atom], dict[str, Any]]:
    """Unused constants and slices are dropped. A `while` may get more carries, after its own."""
    body.settle()
    consts, xs = ({x: a for x, a in own.items() if body.users.get(x)} for own in (consts, xs))
    body.inputs = [*consts, *initial, *xs]
    operands = [*consts.values(), *initial.values(), *xs.values()]
    if like.primitive is lax.scan_p:
        counts = len(consts), len(initial), len(xs), len(body.outputs) - len(initial)
        return operands, compat.scan_arity(*counts) | {"jaxpr": body.to_jaxpr()}
    condition, its_consts = like.params["cond_jaxpr"], like.params["cond_nconsts"]
    test = compat.opened(condition)
    if added := [Var(x.aval) for x in list(initial)[len(test.invars) - its_consts :]]:
        inputs = [*test.invars, *added]
        condition = compat.rebuilt(condition, inputs, test.outvars, test.eqns, test.effects)
    params = {"cond_jaxpr": condition, "body_jaxpr": body.to_jaxpr(), "body_nconsts": len(consts)}
    return [*like.invars[:its_consts], *operands], params


@dataclass(eq=False)
class Carry:
    inner: Var
    initial: Atom
    final: Var


class Loop:
    """The body's outputs are the next carries, then one slice of each of `ys`."""

    def __init__(
        self, outer: Graph, eqn: JaxprEqn, opened: Body, body: Graph, recomputes: bool
    ) -> None:
        self.outer, self.eqn, self.body = outer, eqn, body
        # Whether the program has asked, by `checkpoint`, that steps be recomputed and not stored.
        self.recomputes = recomputes
        self.steps = steps_of(eqn)
        self._as_loaded = set(body.eqns)
        inputs = list(zip(body.inputs, (eqn.invars[i] for i in opened.operands), opened.passing))
        self.consts = {inner: atom for inner, atom, how in inputs if how == "whole"}
        self.xs = {inner: atom for inner, atom, how in inputs if how == "sliced"}
        carried = [(inner, atom) for inner, atom, how in inputs if how == "carried"]
        self.carries = [Carry(*pair, final) for pair, final in zip(carried, eqn.outvars)]
        self.ys = list(eqn.outvars[len(carried) :])
        # Values of the body that are offered for every step. The loop stores those that get used.
        self.histories: dict[Var, Atom] = {}

    @staticmethod
    def opened(outer: Graph, eqn: JaxprEqn, options: Options) -> "Loop":
        """To make other loops from. Its body stays as written, since nothing is known of it."""
        outer.refresh(eqn)
        opened = bodies_of(eqn)[-1]
        body = Loader(options).as_written(opened.jaxpr)
        return Loop(outer, eqn, opened, body, recomputes=False)

    @property
    def initial(self) -> dict[Var, Atom]:
        return {carry.inner: carry.initial for carry in self.carries}

    @property
    def is_scan(self) -> bool:
        return self.eqn.primitive is lax.scan_p

    def holds(self, names: Container[str]) -> bool:
        """Whether its body was written with one of these operations, at any depth."""
        return compat.contains(self.body.like, lambda eqn: compat.name_of(eqn) in names)

    def invariants(self) -> set[Var]:
        """The body's values that are the same at every step."""
        found = set(self.consts)
        for eqn in self.body.of_kind(REPEATABLE):
            if all(x in found for x in eqn.invars if isinstance(x, Var)):
                found.update(eqn.outvars)
        return found

    def work_on_constants(self) -> list[JaxprEqn]:
        """What every step repeats, but for elementwise work, which is fused and may read less."""
        invariant = self.invariants()
        costly = self.body.of_kind(JOINS | CUTS | CONTRACTIONS | {"transpose"})
        found = (eqn for eqn in costly if eqn.outvars[0] in invariant)
        return [eqn for eqn in found if not is_turned_before_the_loop(self.body, eqn)]

    def lift_added_work(self) -> None:
        """Whatever rewrites have added to the constants is done once, before the loop."""
        added = (eqn for eqn in self.work_on_constants() if eqn not in self._as_loaded)
        results = [var for eqn in added for var in eqn.outvars]
        self.move_out(dict(zip(results, self.before_loop(results))))

    def moved_out(self, eqn: JaxprEqn) -> JaxprEqn:
        self.outer.left_loops.add(compat.name_of(eqn))
        return within(self.eqn, eqn)

    def builder_outside(self, like: JaxprEqn) -> Builder:
        """A builder outside the loop, for work that replaces `like`, an equation of the body."""
        return Builder(self.outer, self.moved_out(like))

    def before_loop(self, values: Sequence[Atom]) -> list[Atom]:
        """Invariant values of the body, computed outside it."""
        outside: dict[Var, Atom] = {x: self.outer.current(a) for x, a in self.consts.items()}
        self.outer.replay(map(self.moved_out, self.body.ancestors(values)), outside)
        return [outside[x] if isinstance(x, Var) else x for x in map(self.body.current, values)]

    def move_out(self, replacements: Mapping[Var, Atom]) -> None:
        """Use values that are made outside, in place of some of the body's or of the loop's."""
        results = {*self.ys, *(carry.final for carry in self.carries)} & replacements.keys()
        for old, new in replacements.items():
            self.body.changed = True
            if old in results:
                self.outer.redirect({old: new})
            else:
                self._feed(old, new)
        if results:
            self._drop(results)

    def _feed(self, inner: Var, value: Atom) -> None:
        """If `value` has one more axis, each step gets a slice of it."""
        is_sliced = len(shape(value)) > len(shape(inner))
        fact = Fact(None, 1 if is_sliced else self.body.reuse_of([inner]), self.body.spec(inner))
        var = self.body.new_input(inner.aval, fact)
        (self.xs if is_sliced else self.consts)[var] = value
        self.body.redirect({inner: var})
        self.outer.keep([value])

    def _drop(self, results: Collection[Var]) -> None:
        """Stop computing these, and store each history that has been put to use instead."""
        outputs = dict(zip([*(carry.final for carry in self.carries), *self.ys], self.body.outputs))
        if self.is_scan:
            self.carries = [carry for carry in self.carries if carry.final not in results]
        # A carry of a `while` keeps its place, which the condition counts on.
        carried = [x.inner if x.final in results else outputs[x.final] for x in self.carries]
        stored = {y: outputs[y] for y in self.ys if y not in results}
        for var in [var for var in self.histories if self.outer.is_wanted(var)]:
            stored[var], self.outer.definition[var] = self.histories.pop(var), self.eqn
        self.ys = list(stored)
        self.body.set_outputs([*carried, *stored.values()])

    def for_all_steps(self, inner: Atom) -> Var:
        """A variable, not yet defined, for the values that `inner` takes."""
        var = Var(compat.with_leading_axes(aval(inner), (self.steps,)))
        known = self.body.spec(inner)
        self.outer.specs[var] = None if known is None else ((), *known)
        return var

    def history(self, inner: Atom) -> Atom:
        """The values that `inner` takes, for use after the loop."""
        var = self.stored(inner) or next((k for k, x in self.histories.items() if x is inner), None)
        if var is None:
            self.histories[var := self.for_all_steps(inner)] = inner
        return var

    def stored(self, inner: Atom) -> Atom | None:
        """The same, if they are at hand already: alone, or as a part of a concatenation."""
        if not isinstance(inner, Var):
            return None
        if inner in self.xs:
            return self.outer.current(self.xs[inner])
        outputs = list(zip(self.ys, self.body.outputs[len(self.carries) :]))
        if alone := next((y for y, value in outputs if value is inner), None):
            return alone
        for y, value in outputs:
            join = self.body.producer(value, "concatenate")
            if join and inner in join.invars and not any(self.body.spec(value) or ()):
                axis = join.params["dimension"]
                sizes = [shape(x)[axis] for x in join.invars]
                return self.builder_outside(join).split(y, sizes, axis + 1)[
                    join.invars.index(inner)
                ]
        return None

    def add_carry(self, initial: Atom, value: Atom, final: Var) -> None:
        """Add a carry, so that `final` is what `value` was in the last step."""
        count, outputs = len(self.carries), self.body.outputs
        inner = self.body.new_input(final.aval, Fact(spec=self.body.spec(value)))
        self.carries.append(Carry(inner, initial, final))
        self.body.set_outputs(inserted(outputs, count, value))
        self.outer.definition[final] = self.eqn
        self.body.changed = True

    def close(self) -> None:
        """Put the body back into its equation."""
        parts = self.body, self.consts, self.initial, self.xs
        operands, params = _operands_and_params(self.eqn, *parts)
        self.outer.substitute(self.eqn, operands, **params)
        self.outer.adopt_results(self.eqn, [*(carry.final for carry in self.carries), *self.ys])
