"""The equations of one jaxpr as a graph that rules add to and redirect."""

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Container, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Primitive, Var
from jaxfuse._base import compat
from jaxfuse._base.compat import Atom, Jaxpr, Spec, aval, name_of
from jaxfuse._graph.primitives import CUTS, ELEMENTWISE, REDUCTIONS, REPEATABLE, VIEWS


class Refusal(Exception):
    """A rewrite cannot be proved safe. The report gets its sentence, and any advice after it."""


@contextlib.contextmanager
def refusing_to_reshard() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if compat.is_sharding_error(error):
            raise Refusal("The merged operation would need its operands resharded.") from error
        raise


@dataclass(frozen=True)
class Fact:
    """What the caller knows about an input."""

    path: str | None = None
    # How many times one value is used, so how far the cost of work on it alone is spread.
    reuse: float = 1
    # Only where the compiler partitions the program. None there means unknown.
    spec: Spec | None = None
    # Whether a scan cuts it out of a larger array at each step.
    is_slice: bool = False

    @property
    def is_packed(self) -> bool:
        return self.reuse == math.inf

    def packed(self) -> "Fact":
        return replace(self, reuse=math.inf)


def identity(atom: Atom) -> Hashable:
    """A key that is equal for atoms known to be equal. Unlike `==`, it tells 0.0 from -0.0."""
    if isinstance(atom, Var):
        return atom
    if aval(atom).shape or isinstance(atom.val, jax.Array):
        return id(atom.val)
    return atom.aval, np.asarray(atom.val).tobytes()


class Graph:
    """New equations are dead until `redirect` makes something use them, so trying costs nothing.

    `eqns`, `position` and `users` describe the graph as it was at the last `settle`.
    """

    def __init__(self, like: Jaxpr, mesh: Mapping[str, int] | None = None) -> None:
        self.like = like
        self.effects = like.effects
        # The axes that the compiler partitions over; None on one device.
        self.mesh = mesh
        self.inputs: list[Var] = []
        self.outputs: list[Atom] = []
        self.eqns: list[JaxprEqn] = []
        self.position: dict[JaxprEqn, int] = {}
        self._by_kind: dict[frozenset[str], list[JaxprEqn]] = {}
        self.users: dict[Var, list[JaxprEqn | None]] = {}  # None stands for an output
        self.definition: dict[Var, JaxprEqn] = {}
        self.piece_index: dict[Var, int] = {}
        self.paths: dict[Var, str] = {}
        self.reuses: dict[Var, float] = {}
        self.specs: dict[Var, Spec | None] = {}
        self.slices: set[Var] = set()
        self.changed = False
        # The equations that it was loaded with.
        self.as_written: Container[JaxprEqn] = ()
        # Whether it is in a loop or a branch, where XLA compiles some things differently.
        self.is_nested = False
        # The kinds of operation that rules may have moved into it, out of its loops.
        self.left_loops: set[str] = set()
        # The equations that it is a body of, outermost first.
        self.callers: tuple[JaxprEqn, ...] = ()
        # The graph of the whole function.
        self.program = self
        # How often it runs in one call.
        self.runs = 1
        # Equations that may yet be merged. Reusing one for an equal equation could close a cycle.
        self.withheld: Container[JaxprEqn] = ()
        # The branches that are always taken, each with the equations that it was made from.
        self.confined: dict[JaxprEqn, Sequence[JaxprEqn]] = {}
        # The equations that a form may replace, as far as known. Every rule asks about each dot.
        self.replaceable: set[JaxprEqn] = set()
        # The traces of `splice` are kept, since repeated layers ask for the same one.
        self.traces: dict[Hashable, Jaxpr] = {}
        self._live: set[JaxprEqn] = set()
        self._wanted: set[Var] = set()
        self._redirected: dict[Var, Atom] = {}
        self._seen: dict[Hashable, JaxprEqn] = {}
        self._previous_effect: dict[JaxprEqn, JaxprEqn] = {}
        self._last_effect: JaxprEqn | None = None
        self._unsettled = True

    def new_input(self, value_type: Any, fact: Fact) -> Var:
        return self.declare(Var(value_type), fact)

    def declare(self, var: Var, fact: Fact) -> Var:
        self.inputs.append(var)
        self.specs[var] = fact.spec
        if fact.path is not None:
            self.paths[var] = fact.path
        if fact.reuse > 1:
            self.reuses[var] = fact.reuse
        if fact.is_slice:
            self.slices.add(var)
        return var

    def add(self, eqn: JaxprEqn) -> Sequence[Var]:
        """Take over `eqn`, and return its results or those of an equal equation."""
        name = name_of(eqn)
        if name in REPEATABLE:
            key = (name, eqn.ctx, *map(identity, eqn.invars), *eqn.params.items())
            equal = self._seen.setdefault(key, eqn)
            replaced = equal in self.withheld or equal.outvars[0] in self._redirected
            if equal is not eqn and not replaced:
                return equal.outvars
            self._seen[key] = eqn
            if self.reuses:
                self.reuses.update(dict.fromkeys(eqn.outvars, self.reuse_of(eqn.invars)))
        elif compat.observable(eqn.effects):
            if self._last_effect is not None:
                self._previous_effect[eqn] = self._last_effect
            self._last_effect = eqn
        for var in eqn.outvars:
            self.definition[var] = eqn
        if name in CUTS:
            self.piece_index.update((var, index) for index, var in enumerate(eqn.outvars))
        return eqn.outvars

    def replay(self, eqns: Iterable[JaxprEqn], values: dict[Var, Atom]) -> None:
        """Copy equations of another graph into this one. `values` maps its variables to ours."""
        for eqn in eqns:
            operands = [values[x] if isinstance(x, Var) else x for x in eqn.invars]
            copy = eqn.replace(invars=operands, outvars=[Var(var.aval) for var in eqn.outvars])
            values.update(zip(eqn.outvars, self.add(copy)))

    def redirect(self, replacements: Mapping[Var, Atom]) -> None:
        """Make every use of a key use its value."""
        self.keep(replacements.values())
        self._redirected.update((old, new) for old, new in replacements.items() if old is not new)
        self._unsettled = True

    def keep(self, atoms: Iterable[Atom]) -> None:
        """Count `atoms` as paid for, so that later offers can use them for nothing."""
        atoms = list(atoms)
        added = self.added_for(atoms)
        self._live.update(added)
        operands = (x for eqn in added for x in eqn.invars)
        self._wanted.update(x for x in (*atoms, *operands) if isinstance(x, Var))

    def is_wanted(self, var: Var) -> bool:
        """Whether something that was kept uses `var`."""
        return var in self._wanted

    def substitute(self, old: JaxprEqn, operands: Sequence[Atom], **params: Any) -> None:
        """Edit an equation where it stands, so that it keeps its place among effects."""
        old.invars, old.params = list(operands), old.params | params
        self._unsettled = self.changed = True

    def adopt_results(self, eqn: JaxprEqn, results: Sequence[Var]) -> None:
        eqn.outvars = list(results)
        self.definition.update(dict.fromkeys(results, eqn))

    def set_outputs(self, outputs: Iterable[Atom]) -> None:
        self.outputs = list(outputs)
        self._unsettled = True

    def current(self, atom: Atom) -> Atom:
        while isinstance(atom, Var) and atom in self._redirected:
            atom = self._redirected[atom]
        return atom

    def refresh(self, eqn: JaxprEqn) -> None:
        if self._redirected:
            eqn.invars = [self.current(atom) for atom in eqn.invars]

    def producer(self, atom: Atom, *names: str) -> JaxprEqn | None:
        """The equation that makes `atom`, provided that it is one of `names`, if any are given."""
        eqn = self.definition.get(atom) if isinstance(atom, Var) else None
        if eqn is None or (names and name_of(eqn) not in names):
            return None
        self.refresh(eqn)
        return eqn

    def source(self, atom: Atom) -> JaxprEqn:
        """The producer of a value that is known to have one."""
        eqn = self.producer(atom)
        assert eqn is not None
        return eqn

    def prerequisites(self, eqn: JaxprEqn) -> Iterator[JaxprEqn]:
        for atom in eqn.invars:
            if isinstance(atom, Var) and atom in self.definition:
                yield self.definition[atom]
        if eqn in self._previous_effect:
            yield self._previous_effect[eqn]

    def ancestors(self, atoms: Iterable[Atom], done: set[JaxprEqn] | None = None) -> list[JaxprEqn]:
        """The equations that `atoms` need, each after those that it needs, apart from `done`."""
        roots = (self.producer(self.current(atom)) for atom in atoms)
        return self.in_order(filter(None, roots), done or set())

    def added_for(self, atoms: Iterable[Atom]) -> list[JaxprEqn]:
        """The equations that would come to life if `atoms` were used."""
        return self.ancestors(atoms, self._live)

    def settle(self) -> None:
        """Drop dead equations, and order the rest as near to their old order as they allow."""
        if not self._unsettled:
            return
        self.outputs = [self.current(atom) for atom in self.outputs]
        ends = [*map(self.producer, self.outputs), self._last_effect]
        live = self.in_order(filter(None, ends), set())
        self._live = set(live)
        old = [eqn for eqn in self.eqns if eqn in self._live]
        is_sorted = not self._redirected and len(old) == len(live)
        self.eqns = old if is_sorted else self.in_order([*old, *live], set())
        self.position = {eqn: index for index, eqn in enumerate(self.eqns)}
        users: dict[Var, list[JaxprEqn | None]] = defaultdict(list)
        for user, atoms in [*((eqn, eqn.invars) for eqn in self.eqns), (None, self.outputs)]:
            for atom in atoms:
                if isinstance(atom, Var):
                    users[atom].append(user)
        self.users, self._by_kind = users, {}
        self._unsettled = False

    def in_order(self, roots: Iterable[JaxprEqn], done: Container[JaxprEqn]) -> list[JaxprEqn]:
        """`roots` and all that they need, each after what it needs, apart from `done`."""
        order: list[JaxprEqn] = []
        seen: set[JaxprEqn] = set()
        path: list[tuple[JaxprEqn | None, Iterator[JaxprEqn]]] = [(None, iter(roots))]
        while path:
            for eqn in path[-1][1]:
                if eqn not in seen and eqn not in done:
                    seen.add(eqn)
                    self.refresh(eqn)
                    path.append((eqn, self.prerequisites(eqn)))
                    break
            else:
                finished, _ = path.pop()
                if finished is not None:
                    order.append(finished)
        return order

    def sole_user(self, atom: Atom) -> JaxprEqn | None:
        users = self.users.get(atom, ()) if isinstance(atom, Var) else ()
        return users[0] if len(users) == 1 else None

    def is_only_reduced(self, result: Atom) -> bool:
        """XLA:CPU may make one kernel of such a dot, its reduction, and what gives its operands."""
        while isinstance(result, Var) and len(users := set(self.users.get(result, ()))) == 1:
            (user,) = users
            if user is None or not (name_of(user) in ELEMENTWISE or name_of(user) == "reshape"):
                return user is not None and name_of(user) in REDUCTIONS
            result = user.outvars[0]
        return False

    def of_kind(self, kinds: Iterable[str]) -> list[JaxprEqn]:
        self.settle()
        if (names := frozenset(kinds)) not in self._by_kind:
            self._by_kind[names] = [eqn for eqn in self.eqns if name_of(eqn) in names]
        return list(self._by_kind[names])

    def reuse_of(self, atoms: Iterable[Atom]) -> float:
        reuses = (self.reuses.get(atom, 1) for atom in atoms if isinstance(atom, Var))
        return min(reuses, default=math.inf)

    def is_packed(self, atoms: Iterable[Atom]) -> bool:
        """Whether work on these alone is done by `pack`, once for all calls."""
        return self.reuse_of(atoms) == math.inf

    def viewed(self, atom: Atom) -> Atom:
        """The value that `atom` is a cast or a view of, or else `atom`."""
        while eqn := self.producer(atom, "convert_element_type", "pvary", "rev", *VIEWS):
            atom = eqn.invars[0]
        return atom

    def is_given(self, atom: Atom) -> bool:
        """Whether `atom` is, but for a cast or a view, an input or a constant."""
        return self.producer(self.viewed(atom)) is None

    def is_slice(self, atom: Atom) -> bool:
        """Whether it is cut out of a larger array, at a place that varies."""
        return isinstance(atom, Var) and bool(
            atom in self.slices or self.producer(atom, "dynamic_slice")
        )

    def path_of(self, atom: Atom) -> str | None:
        atom = self.viewed(atom)
        return self.paths.get(atom) if isinstance(atom, Var) else None

    def fact(self, atom: Atom) -> Fact:
        spec = self.spec(atom) if self.mesh is not None else None
        return Fact(self.path_of(atom), self.reuse_of([atom]), spec)

    def spec(self, atom: Atom) -> Spec | None:
        """How `atom` is sharded, or None if that is not known."""
        if self.mesh is None or isinstance(atom, Literal):
            return explicit_spec(atom)
        return self.specs.get(atom)

    def shards(self, atom: Atom, axis: int) -> int:
        spec = self.spec(atom)
        if spec is None or not spec[axis]:
            return 1
        sizes = self.mesh or aval(atom).sharding.mesh.shape
        return int(np.prod([sizes[name] for name in spec[axis]]))

    def to_jaxpr(self) -> Jaxpr:
        self.settle()
        return compat.rebuilt(self.like, self.inputs, self.outputs, self.eqns, self.effects)


def explicit_spec(atom: Atom) -> Spec:
    """The sharding that the type shows."""
    return _spec_of_type(atom.aval)


@functools.lru_cache(maxsize=4096)
def _spec_of_type(value: Any) -> Spec:
    return spec_of(value.sharding.spec, value.ndim) if hasattr(value, "sharding") else ()


def spec_of(partitioning: Any, rank: int) -> Spec:
    entries = [*partitioning.partitions, *[None] * rank][:rank]
    return tuple(e if isinstance(e, tuple) else (e,) if isinstance(e, str) else () for e in entries)


def partition_spec(spec: Spec) -> Any:
    return jax.P(*(names or None for names in spec))


def within(outer: JaxprEqn, eqn: JaxprEqn) -> JaxprEqn:
    """An equation that leaves the body of `outer`, with the named scopes of both."""
    names = outer.source_info.name_stack + eqn.source_info.name_stack
    return eqn.replace(source_info=eqn.source_info.replace(name_stack=names))


def unscoped(eqn: JaxprEqn) -> JaxprEqn:
    """`eqn` with no named scope, for a loop or a branch whose equations bring their own."""
    names = type(eqn.source_info.name_stack)()
    return eqn.replace(source_info=eqn.source_info.replace(name_stack=names))


def new_eqn(
    like: JaxprEqn, primitive: Primitive, operands: Sequence[Atom], params: dict[str, Any]
) -> JaxprEqn:
    """An equation with the source line and compiler tags of `like`, typed by JAX's own rule."""
    types, effects = _result_types(primitive, like.ctx, tuple(map(aval, operands)), *params.items())
    results = [Var(value) for value in types]
    return JaxprEqn(list(operands), results, primitive, params, effects, like.source_info, like.ctx)


@functools.lru_cache(maxsize=4096)
def _result_types(
    primitive: Primitive, context: Any, operands: tuple[Any, ...], *params: Any
) -> Any:
    with refusing_to_reshard(), context.manager:
        types, effects = primitive.abstract_eval(*operands, **dict(params))
    types = types if primitive.multiple_results else [types]
    # Outside `shard_map`, JAX's rules do not track which mesh axes a value varies over.
    manual = max((x.manual_axis_type for x in operands), key=lambda kind: len(kind.varying))
    if manual.varying and primitive.name != "pvary":
        types = [value.update(manual_axis_type=manual) for value in types]
    return types, effects
