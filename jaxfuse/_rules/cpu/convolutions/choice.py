"""A convolution that XLA:CPU runs slowly is offered in each of its forms, under three names.

"depthwise" has shifted products, "windows" has dots and long loops, and "convolution" has the one
order of axes that is fast in a loop or a branch. Every gradient of a convolution has another.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn
from jaxfuse._base.compat import Atom, aval, name_of
from jaxfuse._base.platforms import CPU, Work, copying
from jaxfuse._choose.compiling import EXPANDED
from jaxfuse._choose.planner import Planner
from jaxfuse._graph.builder import at_least_float32, entries
from jaxfuse._graph.graph import Graph
from jaxfuse._graph.match import Form, Guard, Match, Stated
from jaxfuse._graph.splice import can_splice
from jaxfuse._graph.storing import is_fusable, stored
from jaxfuse._rules.cpu.convolutions import forms, paths, work
from jaxfuse._rules.cpu.convolutions.geometry import FILTER, GROUP, Convolution
from jaxfuse._rules.cpu.convolutions.work import Choice
from jaxfuse._rules.named import Name

OPERATIONS = ["conv_general_dilated"]


def match(graph: Graph, eqn: JaxprEqn, planner: Planner) -> Iterator[Match]:
    conv, is_out_of_order = Convolution.of(eqn), paths.is_out_of_order(eqn)
    is_stuck = graph.is_nested and is_out_of_order
    as_written = work.out_of_order(conv) if is_stuck else work.in_xla(conv)
    if is_out_of_order and not eqn.params["out_sharding"]:
        yield from _with_channels_last(graph, eqn, conv, as_written)
    is_inexact = all(
        jnp.issubdtype(aval(x).dtype, jnp.inexact) for x in (*eqn.invars, *eqn.outvars)
    )
    if is_inexact and conv.axes and all(all(axis.useful()) for axis in conv.axes):
        yield from _in_other_forms(graph, eqn, conv, as_written)


def _with_channels_last(
    graph: Graph, eqn: JaxprEqn, conv: Convolution, as_written: Work
) -> Iterator[Match]:
    is_inexact = jnp.issubdtype(conv.dtype, jnp.inexact)
    needs_guard = bool(is_inexact and conv.meets_padding and paths.was_nested(graph, eqn))
    # One that has left its loop would otherwise get a kernel that multiplies its padding.
    is_repair = needs_guard and not graph.is_nested
    if is_repair or (graph.is_nested and paths.has_a_kernel(conv)):
        stated = Stated(as_written, work.reordered(conv), work.OPERATIONS_OF_A_FORM // 2)
        form = Form(_in_order, *eqn.invars, **eqn.params)
        found = Match(form, rules=["convolution"], stated=stated, is_repair=is_repair)
        yield from _guarded(found, eqn, 1) if needs_guard else [found]


def _in_other_forms(
    graph: Graph, eqn: JaxprEqn, conv: Convolution, as_written: Work
) -> Iterator[Match]:
    skips_padding, may_loop = paths.may_skip_padding(graph, eqn), can_splice(graph, eqn.invars)
    x, kernel = eqn.invars
    while (step := graph.producer(kernel, "rev", "transpose")) and (earlier := conv.before(step)):
        conv, kernel = earlier, step.invars[0]
        if name_of(step) == "transpose" and graph.sole_user(step.outvars[0]) is eqn:
            as_written += Work(gathered=entries(kernel))
    for rules, choice in _choices(conv, skips_padding or conv.groups > 1, may_loop):
        is_shifted = choice.form in forms.READING_WINDOWS and conv.count("window") > 1
        stores = is_shifted and is_fusable(graph, kernel if choice.is_exchanged else x)
        settings = {"conv": conv, "choice": choice, "stores": stores, "may_loop": may_loop}
        stated = Stated(as_written, choice.work, choice.operations)
        found = Match(Form(_convolved, x, kernel, **settings), rules=rules, stated=stated)
        if not (choice.multiplies_padding and (skips_padding or choice.is_exchanged)):
            yield found
        elif may_loop:
            yield from _guarded(found, eqn, 0 if choice.is_exchanged else 1)


def _choices(conv: Convolution, masks: bool, may_loop: bool) -> Iterator[tuple[list[str], Choice]]:
    """Each form, with the names that select it."""
    is_large, own = conv.multiplications >= CPU.least_products, conv.trimmed()
    if is_large:
        yield from ((["windows"], choice) for choice in work.by_dots(own))
    terms = work.terms_of_few_channels(own)
    if terms is None or jnp.issubdtype(conv.dtype, jnp.complexfloating):
        return
    # On one channel, XLA's kernel is only slow where it slides a window over a large image.
    slides = is_large and 1 < conv.count("window") <= conv.count("result")
    rules = ["depthwise"] * (terms <= work.MOST_PRODUCTS and (conv.groups > 1 or slides))
    for choice in work.by_shifts(own, terms, masks and own.meets_padding, may_loop):
        if names := rules + ["windows"] * is_large:
            yield names, choice


def _guarded(found: Match, eqn: JaxprEqn, side: int) -> Iterator[Match]:
    """Guard a form in which padding meets the operand on `side`: check that, or the result."""
    assert found.stated and found.stated.operations
    stated = found.stated._replace(operations=found.stated.operations + 2 * EXPANDED["cond"])

    def reading(x: Atom) -> Work:
        return Work(launches=2, fused_products=entries(x))

    before = Guard((_is_finite, _has_a_finite_kernel)[side], reading(eqn.invars[side]))
    result = reading(eqn.outvars[0]) + copying(entries(eqn.outvars[0]))
    for guard in before, Guard(_is_finite, result, is_after=True):
        yield dataclasses.replace(found, guard=guard, stated=stated)


def _is_finite(x: jax.Array, *_: jax.Array, **__: Any) -> jax.Array:
    return jnp.isfinite(jnp.sum(x, dtype=at_least_float32(x.dtype)))


def _has_a_finite_kernel(_: jax.Array, kernel: jax.Array, **__: Any) -> jax.Array:
    return _is_finite(kernel)


def _in_order(*operands: jax.Array, **params: Any) -> jax.Array:
    written, fast = params["dimension_numbers"], paths.channels_last(operands[0].ndim)
    moved = map(jnp.moveaxis, operands, written, fast)
    result = lax.conv_general_dilated_p.bind(*moved, **params | {"dimension_numbers": fast})
    return jnp.moveaxis(result, fast.out_spec, written.out_spec)


def _convolved(
    *operands: jax.Array, conv: Convolution, choice: Choice, stores: bool, may_loop: bool
) -> jax.Array:
    own, (x, kernel) = conv.trimmed(), conv.operands(*operands)
    if choice.is_exchanged:
        own, x, kernel = own.exchanged(), forms.exchanged(kernel), forms.exchanged(x)
    names = (GROUP, *x.names, FILTER) if may_loop else ()
    form = _within_the_cache(choice, own, [name for name in names if name in choice.along])
    out = form(own, x.holding(stored(x.array)) if stores and form is choice.form else x, kernel)
    return conv.finished(forms.exchanged(out) if choice.is_exchanged else out)


def _within_the_cache(choice: Choice, conv: Convolution, names: list[Name]) -> forms.Form:
    """Large copies are made in chunks, along the outermost axis that is long enough."""
    least = math.ceil(CPU.working_bytes * choice.copied / CPU.cache_bytes)
    for name in names if least > 1 else ():
        size = getattr(conv, f"{name}s")
        # A few times more than fit at once, since a form makes its copy in stages.
        counts = [count for count in range(least, size + 1) if size % count == 0]
        if counts:
            count = next((count for count in counts if count >= 4 * least), counts[-1])
            return forms.in_chunks(choice.form, name, count)
    return choice.form
