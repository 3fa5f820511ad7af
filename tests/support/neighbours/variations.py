"""Make an example's neighbours. Nothing here knows any rule."""

import dataclasses
import functools
import itertools
import math
import random
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Var
from jax.extend.core.primitives import jit_p
from jaxfuse._base import compat
from jaxfuse._graph.mapping import with_each_eqn

from neighbours.examples import Example
from neighbours.inputs import ids, is_float

TYPES = [
    *("float8_e4m3fn", "float8_e5m2", "bfloat16", "float16", "float64"),
    *("complex64", "complex128", "bool", "int8", "uint8", "int32", "int64"),
]
PLATFORMS = {"gpu": "cuda", "tpu": "tpu"}
# For each example: how many orders of axes, and how many mixtures of all kinds of change.
ORDERS, MIXTURES = 3, 8


class Program(NamedTuple):
    fn: Callable
    inputs: list


@dataclasses.dataclass(frozen=True)
class Neighbour:
    example: Example
    # At its real sizes it gets the default settings. At its small ones, every rewrite is forced.
    is_real: bool
    sizes: dict[str, int] = dataclasses.field(default_factory=dict)
    # The seed of the order of its axes.
    order: int | None = None
    dtype: str | None = None
    # The one argument that takes `dtype`, or None for all.
    argument: int | None = None
    transformation: str | None = None
    platform: str | None = None
    # Otherwise a small one has its own rule alone, so that no other gets there first.
    has_all_rules: bool = False

    def __str__(self):
        retyped = self.dtype and f"{self.dtype}{'' if self.argument is None else [self.argument]}"
        words = [
            self.example.make.__name__,
            "real" if self.is_real else "small" + " with all rules" * self.has_all_rules,
            *(f"{name}={size}" for name, size in self.sizes.items()),
            None if self.order is None else f"order {self.order}",
            *(retyped, self.transformation, self.platform),
        ]
        return ", ".join(filter(None, words))

    @property
    def program(self):
        sizes = self.example.real if self.is_real else self.example.small
        program = Program(*self.example.at(sizes | self.sizes))
        if self.dtype:
            program = _retyped(program, self.dtype, self.argument)
        if self.order is not None:
            program = _reordered(program, self.order)
        return TRANSFORMATIONS[self.transformation](program) if self.transformation else program


def neighbours_of(example, is_real, seed):
    """First the example itself, then each change on its own, then mixtures."""
    rng = random.Random(f"{example.make.__name__} {is_real} {seed}")
    sizes = example.real if is_real else example.small
    arguments = range(len(example.at(sizes)[1]))
    kinds = [
        [{"sizes": {name: n}} for name in sizes for n in _other_sizes(rng, sizes, name)],
        [{"order": rng.randrange(1000)} for _ in range(ORDERS)],
        [{"dtype": x, "argument": which} for x in TYPES for which in (None, rng.choice(arguments))],
        [{"transformation": name} for name in TRANSFORMATIONS],
    ]
    changes = [{}, *(change for kind in kinds for change in kind)]
    changes += [{"platform": name} for name in PLATFORMS]
    for _ in range(MIXTURES):
        chosen = (rng.choice(kind) for kind in rng.sample(kinds, rng.randint(2, len(kinds))))
        changes.append({k: v for each in chosen for k, v in each.items()} | {"has_all_rules": True})
    found = (Neighbour(example, is_real, **change) for change in changes)
    return list({str(each): each for each in found}.values())


def _other_sizes(rng, sizes, name):
    size = sizes[name]
    odd = range(size // 2 + 4 | 1, 2 * size + 12, 2)
    primes = [n for n in odd if all(n % d for d in range(3, math.isqrt(n) + 1))]
    others = [n for other, n in sizes.items() if other != name] or [size]
    # A multiple of the nearest size is what a rule is most likely to mistake.
    nearest = min(others, key=lambda n: abs(math.log(n / size)))
    found = 1, 2, 3, rng.choice(odd), rng.choice(primes), 2 * nearest, 10 * size
    return sorted(set(found) - {size})


def _retyped(program, dtype, argument):
    """One argument alone reaches its dots in that type, and is cast for any other operation."""

    def retyped(given):
        takes_it = jnp.issubdtype(dtype, jnp.integer) if given.classes else given.dtype != "key"
        return given.replace(dtype=dtype) if takes_it else given

    def fn(*args):
        def as_written(x, given):
            is_exact = jax.config.jax_enable_x64 and is_float(x.dtype)
            dtype = jnp.promote_types(given.dtype, "float64") if is_exact else given.type.dtype
            return jax.typeof(x).update(dtype=dtype)

        types = jax.tree.map(as_written, list(args), program.inputs)
        return _evaluated(program.fn, types, args, _with_mixed_dots)

    inputs = [
        jax.tree.map(retyped, own) if argument in (None, index) else own
        for index, own in enumerate(program.inputs)
    ]
    # JAX itself promotes the types that are no narrower.
    is_narrow = argument is not None and jnp.dtype(dtype).itemsize < 4
    return Program(fn if is_narrow else program.fn, inputs)


def _evaluated(fn, types, args, evaluate):
    traced, result = jax.make_jaxpr(fn, return_shape=True)(*types)
    return jax.tree.structure(result).unflatten(evaluate(traced, *jax.tree.leaves(args)))


def _with_mixed_dots(closed, *args):
    jaxpr = compat.opened(closed)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *args]))

    def read(x, is_cast):
        value = values[x] if isinstance(x, Var) else x.val
        return jnp.asarray(value).astype(x.aval.dtype) if is_cast and is_float(x.aval) else value

    for eqn in jaxpr.eqns:
        name = compat.name_of(eqn)
        passes = ("jit", "dot_general", "reshape", "transpose", "broadcast_in_dim", "squeeze")
        operands = [read(x, name not in passes) for x in eqn.invars]
        if name == "jit":
            results = _with_mixed_dots(eqn.params["jaxpr"], *operands)
        else:
            inputs = [Var(jax.typeof(x)) for x in operands]
            alone = compat.rebuilt(jaxpr, inputs, eqn.outvars, [eqn.replace(inputs)], eqn.effects)
            results = compat.evaluate(alone, *operands)
        values.update(zip(eqn.outvars, results))
    return [read(x, False) for x in jaxpr.outvars]


def _reordered(program, seed):
    """Each input is stored in another order. Dots and convolutions take other orders too."""
    rng = random.Random(seed)
    leaves, tree = jax.tree.flatten(program.inputs)
    orders = [_shuffled(rng, len(x.shape)) for x in leaves]

    def evaluate(closed, *args):
        changed = with_each_eqn(closed, functools.partial(_in_another_order, random.Random(seed)))
        return jax.core.eval_jaxpr(compat.opened(changed), changed.consts, *args)

    def fn(*args):
        back = (x.transpose(np.argsort(o)) for x, o in zip(jax.tree.leaves(args), orders))
        own = tree.unflatten(back)
        return _evaluated(program.fn, own, own, evaluate)

    stored = (x.replace(shape=tuple(x.shape[a] for a in o)) for x, o in zip(leaves, orders))
    return Program(fn, tree.unflatten(stored))


def _shuffled(rng, rank):
    return rng.sample(range(rank), rank)


def _in_another_order(rng, eqn):
    name, numbers = compat.name_of(eqn), eqn.params.get("dimension_numbers")

    def bind(numbers, *operands):
        return eqn.primitive.bind(*operands, **eqn.params | {"dimension_numbers": numbers})

    def swapped(x, y):
        (summed, batch), result = numbers, bind(tuple(pair[::-1] for pair in numbers), y, x)
        first, count = len(batch[0]), y.ndim - len(batch[1]) - len(summed[1])
        return jnp.moveaxis(result, range(first, first + count), range(-count, 0))

    def laid_out(*operands):
        own = lax.ConvDimensionNumbers(*(tuple(_shuffled(rng, len(x))) for x in numbers))
        result = bind(own, *map(jnp.moveaxis, operands, numbers, own))
        return jnp.moveaxis(result, own.out_spec, numbers.out_spec)

    form = {"dot_general": swapped, "conv_general_dilated": laid_out}.get(name)
    if form is None or rng.random() < 0.5:
        return eqn
    params = compat.jit_params(compat.trace_closed(form, [x.aval for x in eqn.invars]))
    return eqn.replace(primitive=jit_p, params=params)


def _gradient(program, wrap=lambda fn: fn):
    """For every input that is a float. The reference has floats in place of integers too."""
    are_floats = [is_float(x.type.dtype) for x in jax.tree.leaves(program.inputs)]

    def fn(*args):
        leaves, tree = jax.tree.flatten(args)

        def loss(floats):
            given = iter(floats)
            own = tree.unflatten(
                next(given) if is_one else x for x, is_one in zip(leaves, are_floats)
            )
            results = jax.tree.leaves(wrap(program.fn)(*own))
            return sum(jnp.square(x.real).sum(dtype=float) for x in results)

        return jax.value_and_grad(loss)(list(itertools.compress(leaves, are_floats)))

    return Program(fn, program.inputs)


def _over_members(mapper, is_for_all, program, members=3):
    """`mapper(fn)` takes arrays that have one more axis: all the inputs, or only the first."""
    count = len(program.inputs) if is_for_all else 1

    def fn(*args):
        return mapper(lambda own: program.fn(*own, *args[count:]))(args[:count])

    mapped = jax.tree.map(lambda x: x.replace(shape=(members, *x.shape)), program.inputs[:count])
    return Program(fn, [*mapped, *program.inputs[count:]])


def _scanned(fn):
    return functools.partial(lax.map, fn)


def _on_devices(is_for_all, program):
    devices = jax.devices()[:2]
    mesh = jax.sharding.Mesh(devices, ("d",))

    def mapper(fn):
        def on_one(own):
            return jax.tree.map(lambda y: y[None], fn(jax.tree.map(lambda x: x[0], own)))

        return jax.shard_map(on_one, mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P("d"))

    return _over_members(mapper, is_for_all, program, len(devices))


def _in_a_mapped_while(program):
    """Each member takes a number of steps of its own, on a first input that changes."""

    def repeated(first, *rest):
        def step(_, state):
            return jax.tree.map(jnp.flip, state[0]), program.fn(state[0], *rest)

        (given, count), types = first, jax.eval_shape(program.fn, first[0], *rest)
        return lax.fori_loop(0, count, step, (given, jax.tree.map(jnp.zeros_like, types)))[1]

    first, *rest = program.inputs
    return _over_members(jax.vmap, False, Program(repeated, [[first, ids(below=4)], *rest]))


TRANSFORMATIONS = {
    "grad": _gradient,
    "checkpoint": functools.partial(_gradient, wrap=jax.checkpoint),
    "vmap": functools.partial(_over_members, jax.vmap, False),
    "vmap of all": functools.partial(_over_members, jax.vmap, True),
    "scan": functools.partial(_over_members, _scanned, False),
    "scan of all": functools.partial(_over_members, _scanned, True),
    "vmapped while": _in_a_mapped_while,
    "shard_map": functools.partial(_on_devices, False),
    "shard_map of all": functools.partial(_on_devices, True),
}
