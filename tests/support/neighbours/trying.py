"""Try one neighbour on every kind of data, and see which rules fired."""

import contextlib
import functools
import inspect
import math
import random
import traceback
import zlib
from unittest import mock

import jax
import jax.numpy as jnp
import jaxfuse
import rigged
from jax.extend.core import Literal, jaxprs_in_params
from jaxfuse._base import compat
from jaxfuse._base.rules import TABLE
from jaxfuse._choose.record import Record

from neighbours import accuracy
from neighbours.examples import EXAMPLES
from neighbours.inputs import DATA, filled
from neighbours.variations import PLATFORMS, Neighbour

# The examples that the decorator takes as they are, with no `prepack`.
UNPACKED = [name for name, example in EXAMPLES.items() if example.rule.name != "unstack"]
# What became of a neighbour.
REFUSED, TOO_LARGE, LEFT, FIRED = "refused by JAX", "too large", "left alone", "fired"
# A neighbour may have this much work and this many operations, or else thrice its example's.
MOST_WORK, MOST_OPERATIONS = 2**26, 400
# With more work, it is tried on only two kinds of data.
LIGHT_WORK = 2**24


def decorated(neighbour, fn, args, **options):
    """The rewritten function, and a function that gives its arguments for those of `fn`."""
    rule = neighbour.example.rule
    if not (neighbour.is_real or neighbour.has_all_rules):
        options = {"rules": alone(rule)} | options
    if neighbour.is_real and rule.name == "loops":
        # By default, loops are joined for a GPU but not for a CPU.
        options["platform"] = options.get("platform") or "gpu"
    fused = jaxfuse.combine_parallel(fn, **options)
    if rule.name != "unstack":
        return fused, lambda *args: args
    plan = jaxfuse.prepack(fused, *args)
    return plan.apply, lambda weights, *rest: (plan.pack(weights), *rest)


def rigged_case(name, **options):
    """An example at its small sizes: its rule, its function, its arguments, and a decorator."""
    neighbour = Neighbour(EXAMPLES[name], is_real=False)
    rule, (fn, inputs) = neighbour.example.rule, neighbour.program
    decorate = functools.partial(jaxfuse.combine_parallel, rules=alone(rule), **options)
    return rule.name, fn, jax.tree.map(jnp.asarray, filled(inputs)), decorate


def alone(rule):
    """The rule's name, with those that prepare its work."""
    needs = {"loops.recompute_parts": ["shared", "sum", "hoist"]}.get(rule.module, ())
    return [rule.name, *rule.builds_on[:1], *needs]


def tried(neighbour, seed=0):
    """It raises if a promise is broken, and otherwise returns what became of the neighbour."""
    fn, inputs = neighbour.program
    forcing = contextlib.nullcontext() if neighbour.is_real else rigged.every_rewrite_wins()
    with jax.enable_x64(is_wide(neighbour)), forcing:
        types = jax.tree.map(lambda x: x.type, inputs)
        try:
            traced = jax.jit(fn).trace(*types)
            if is_too_large(neighbour, traced.jaxpr):
                return TOO_LARGE
            written = traced.lower()
        except Exception:
            return REFUSED
        if compat.contains(traced.jaxpr, _has_lost_an_infinity):
            return REFUSED
        args = filled(inputs)
        if neighbour.platform:
            fused, arguments = decorated(neighbour, fn, args)
            elsewhere = (PLATFORMS[neighbour.platform],)
            jax.jit(fused).trace(*arguments(*args)).lower(lowering_platforms=elsewhere)
        fused, arguments = decorated(neighbour, fn, args, platform=neighbour.platform)
        ours = jax.jit(fused).trace(*arguments(*args))
        assert jax.tree.map(jax.typeof, ours.out_info) == jax.tree.map(jax.typeof, traced.out_info)
        with _noting_rules() as fired:
            lowered = ours.lower()
        if not fired:
            return LEFT
        try:
            plain = written.compile()
            jax.block_until_ready(plain(*args))
        except jax.errors.JaxRuntimeError:
            return REFUSED
        compiled = lowered.compile()
        versions = accuracy.Versions(
            lambda *args: compiled(*arguments(*args)), plain, *_in_float64(fn, inputs)
        )
        count = len(DATA) if _work(traced.jaxpr) <= LIGHT_WORK else 2
        for kind in random.Random(f"{neighbour} {seed}").sample(list(DATA), count):
            with _noted(f"{neighbour}, on {kind} data from seed {seed}"):
                args = filled(inputs, kind, [seed, zlib.crc32(f"{neighbour} {kind}".encode())])
                accuracy.assert_as_accurate(versions, args)
    return FIRED if neighbour.example.rule in fired else LEFT


def _in_float64(fn, inputs):
    """The function, and what makes its arguments. Ids and keys stay as they are."""
    jitted = jax.jit(fn)

    def exact(*args):
        with jax.enable_x64(True):
            return jitted(*args)

    def widened(given, x):
        return x if given.classes or given.dtype == "key" else accuracy.wide(x)

    return exact, lambda args: jax.tree.map(widened, inputs, list(args))


def _has_lost_an_infinity(eqn):
    """One float8 type has none. So `softmax` takes a maximum with NaN, which XLA leaves open."""
    literals = (x for x in eqn.invars if isinstance(x, Literal) and not x.aval.shape)
    return any(x.aval.dtype == "float8_e4m3fn" and math.isnan(x.val) for x in literals)


def is_wide(neighbour):
    inputs = jax.tree.leaves(neighbour.program.inputs)
    return any(x.dtype in ("float64", "complex128", "int64") for x in inputs)


def is_too_large(neighbour, jaxpr):
    sizes = zip(_size(jaxpr), _real_size(neighbour.example), (MOST_WORK, MOST_OPERATIONS))
    return any(own > max(most, 3 * usual) for own, usual, most in sizes)


@functools.cache
def _real_size(example):
    fn, inputs = example.at(example.real)
    return _size(jax.make_jaxpr(fn)(*jax.tree.map(lambda x: x.type, inputs)))


def _size(jaxpr):
    return _work(jaxpr), compat.count_eqns(jaxpr, lambda _: True)


def _work(jaxpr):
    """The entries that it writes."""
    return sum(
        sum(math.prod(x.aval.shape) for x in eqn.outvars)
        + eqn.params.get("length", 1) * sum(map(_work, jaxprs_in_params(eqn.params)))
        for eqn in compat.opened(jaxpr).eqns
    )


@contextlib.contextmanager
def _noted(words):
    try:
        yield
    except AssertionError as error:
        error.add_note(words)
        raise


@contextlib.contextmanager
def _noting_rules():
    """The lines of the table that fire. Those of one name are told apart by the driver's rule."""
    fired, made = set(), Record.made

    def note(record, offer, *answer):
        running = (frame.f_locals.get("rule") for frame, _ in traceback.walk_stack(None))
        files = {x.__name__ for x in running if inspect.ismodule(x)}
        lines = [line for line in TABLE if line.name == offer.rule]
        fired.update([x for x in lines if f"jaxfuse._rules.{x.module}" in files] or lines)
        made(record, offer, *answer)

    with mock.patch.object(Record, "made", note):
        yield fired
