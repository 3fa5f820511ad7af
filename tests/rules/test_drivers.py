"""A rule is a match and a replacement. Its driver supplies what it would forget."""

import re
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import jaxfuse
import numpy as np
import pytest
from checks import assert_same, random
from counting import count_ops
from dropin import COLLECTIVE
from jax import lax
from jax.sharding import AxisType
from jaxfuse._base import options, rules
from jaxfuse._base.platforms import Work
from jaxfuse._engine import rewrite
from jaxfuse._graph.builder import Builder
from jaxfuse._graph.loop import Loop, add_loop
from jaxfuse._graph.match import Form, Guard, Match, Stated
from jaxfuse._graph.splice import splice
from jaxfuse._rules.drivers.groups import GroupRule
from rewriting import rules_used

SLOW = Work(seconds=1)


@pytest.fixture
def with_rule(monkeypatch):
    """It adds a rule, as a file and a line of the table would, and gives a decorator for it."""

    def add(operation, function=None, line=(), **module):
        if function:
            module["match"] = lambda graph, eqn, _: Match(Form(function, *eqn.invars), avoids=SLOW)
        rule = rules.Rule("new", "algebra.new", **dict(line))
        module = SimpleNamespace(OPERATIONS=[operation], **module)
        monkeypatch.setattr(rewrite, "RULES", [(rule, module), *rewrite.RULES])
        monkeypatch.setattr(options, "RULES", (*options.RULES, "new"))
        return jaxfuse.combine_parallel

    return add


def from_the_manual(number):
    page = (Path(__file__).parents[2] / "docs/design.md").read_text()
    exec(re.findall(r"```python\n(.*?)```", page, re.S)[number], module := {})
    return module


def test_the_manuals_loop_rule_works(with_rule):
    def fn(x, w):
        return lax.scan(lambda x, _: (x * jnp.cos(w), None), x, length=9)[0]

    module, args = from_the_manual(1), random((64, 8), (64, 8))
    fused = with_rule(*module["OPERATIONS"], line={"turn": "before"}, match=module["match"])(fn)
    assert rules_used(fused, *args) == {"new"}
    assert_same(fused(*args), fn(*args))


def test_the_manuals_rule_works_with_its_example(with_rule):
    module = from_the_manual(0)
    fn, shapes = module["example_mirrored"](256, 512)
    fused = with_rule(*module["OPERATIONS"], match=module["match"])(fn)
    args = random(*shapes)
    assert rules_used(fused, *args) == {"new"}
    assert_same(fused(*args), fn(*args))


def backwards(x, w):
    return (w.T @ x.T).T


def cube(x):
    return x * jnp.square(x)


def cubed(x):
    return lax.integer_pow(x, 3)


PLACES = {
    "plain": lambda fn: fn,
    "scan": lambda fn: lambda x: lax.scan(lambda x, _: (fn(x), None), x, length=2)[0],
    "cond": lambda fn: lambda x: lax.cond(x[0, 0] > 9, jnp.negative, fn, x),
    "twice": lambda fn: lambda x: fn(fn(x)),
}


@pytest.mark.parametrize("place", PLACES)
def test_a_program_needs_no_dot_to_be_rewritten(with_rule, place):
    fn, (x,) = PLACES[place](cubed), random((4, 5))
    fused = with_rule("integer_pow", cube)(fn)
    assert rules_used(fused, x) == {"new"}
    assert_same(fused(x), fn(x))


def test_a_match_may_cover_several_operations_and_is_credited_with_all(with_rule):
    def match(graph, eqn, planner):
        inner = graph.producer(eqn.invars[0], "neg")
        return inner and Match(Form(jnp.cos, *inner.invars))

    fused, (x,) = with_rule("cos", match=match)(lambda x: jnp.cos(-x)), random((9,))
    (group,) = jaxfuse.explain(fused, x).groups
    assert group.merged and group.estimate == pytest.approx(2)
    assert count_ops(fused, x)["negate"] == 0
    assert_same(fused(x), jnp.cos(x))


def test_the_precision_and_the_scopes_are_carried_over(with_rule):
    def fn(x, w):
        with jax.named_scope("mine"):
            return jnp.dot(x, w, precision="highest")

    fused, args = jax.jit(with_rule("dot_general", backwards)(fn)), random((3, 4), (4, 5))
    with jax.default_matmul_precision("bfloat16"):
        text = fused.lower(*args).as_text(debug_info=True)
    assert re.search(r"dot_general.*HIGHEST, HIGHEST.* -> tensor<5x3x", text)
    assert re.search(r"mine/\S*dot_general", text)
    assert_same(fused(*args), fn(*args))


def test_a_dot_in_place_of_exact_work_asks_to_stay_exact(with_rule):
    fused = with_rule("reduce_sum", lambda x: x @ jnp.ones(x.shape[1]))(lambda x: x.sum(1))
    assert "HIGHEST" in jax.jit(fused).lower(*random((3, 4))).as_text()


def test_a_precision_that_names_an_algorithm_is_left_alone(with_rule):
    fused = with_rule("dot_general", backwards)(lambda x: jnp.dot(x, x, precision="F32_F32_F32"))
    assert not rules_used(fused, *random((4, 4)))


@pytest.mark.parametrize("is_on", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_default_types_follow_the_operands_and_not_the_moment(with_rule, dtype, is_on):
    def fn(x):
        with jax.enable_x64(True):
            return cubed(x.astype(dtype)).astype("float32")

    fused, (x,) = with_rule("integer_pow", lambda x: cube(x) + jnp.zeros(x.shape))(fn), random((4,))
    with jax.enable_x64(is_on):
        assert rules_used(fused, x) == {"new"}
        assert_same(fused(x), jax.jit(fn)(x))


MISTAKES = {
    "type": lambda x: cube(x).astype(jnp.float16),
    "shape": lambda x: cube(x).T,
    "count": lambda x: (x, x),
    "error": lambda x: x @ x,
    "effect": lambda x: jax.debug.print("here") or cube(x),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_bad_replacement_costs_only_its_own_speed_up(with_rule, monkeypatch, mistake):
    def fn(x, a, b):
        return cubed(x), x @ a, x @ b

    decorate, args = with_rule("integer_pow", MISTAKES[mistake]), random((3, 4), (4, 2), (4, 2))
    with pytest.raises((TypeError, ValueError)):
        decorate(fn)(*args)
    monkeypatch.delenv("JAXFUSE_STRICT")
    fused = decorate(fn, policy="always")
    with pytest.warns(RuntimeWarning, match='by "new" is left out') as caught:
        assert_same(fused(*args), fn(*args))
        assert rules_used(fused, *args) == {"shared"}
    assert len(caught) == 1


def test_a_rule_cannot_lower_a_precision(with_rule):
    decorate = with_rule("dot_general", lambda x, w: jnp.dot(x, w, precision="default"))
    fused = jax.jit(decorate(lambda x: jnp.dot(x, x, precision="highest")))
    assert "HIGHEST" in fused.lower(*random((4, 4))).as_text()


def test_a_rule_cannot_sum_in_a_narrower_type(with_rule):
    decorate = with_rule("dot_general", lambda x, w: backwards(x, w).astype(jnp.int32))
    with pytest.raises(TypeError, match="narrower type"):
        decorate(lambda x: jnp.dot(x, x, preferred_element_type=jnp.int32))(
            jnp.ones((4, 4), "int8")
        )


def test_indices_that_jax_could_not_lower_are_refused(with_rule):
    def fn(x):
        with jax.enable_x64(True):
            return cubed(x.astype("float64")).astype("float32")

    fused = with_rule("integer_pow", lambda x: jnp.where(x.argmax(0) >= 0, cube(x), 0))(fn)
    (x,) = random((4, 3))
    assert_same(fused(x), jax.jit(fn)(x))
    assert "64-bit indices" in jaxfuse.explain(fused, x).groups[0].reason


def test_a_result_whose_sharding_was_asked_for_is_left_alone(with_rule):
    fused = with_rule("dot_general", backwards)(lambda x: jnp.dot(x, x, out_sharding=jax.P("d")))
    with jax.set_mesh(jax.make_mesh((2,), ("d",), (AxisType.Explicit,))):
        assert "sharded differently" in jaxfuse.explain(fused, jnp.ones((4, 4))).groups[0].reason


def test_a_replacement_that_is_built_by_hand_cannot_drop_a_precision(with_rule):
    def match(graph, eqn, planner):
        def built():
            return dict(zip(eqn.outvars, splice(Builder(graph, eqn), backwards, *eqn.invars)))

        return Match(built, avoids=SLOW)

    fused = with_rule("dot_general", match=match)(lambda x: jnp.dot(x, x, precision="highest"))
    with pytest.raises(TypeError, match="dropped a precision"):
        fused(*random((4, 4)))


def broken(*_):
    raise KeyError("a mistake")


def group_rule(**methods):
    def keys(self):
        return [(eqn, 0) for eqn in self.graph.of_kind(["integer_pow"])]

    return {"Merger": type("Merger", (GroupRule,), {"keys": keys, "match": broken} | methods)}


BROKEN = {
    "an operation's match": ({}, {"match": broken}),
    "a group's keys": ({"is_merge": True}, group_rule(keys=broken)),
    "a group's match": ({"is_merge": True}, group_rule()),
    "a group's replacement": ({"is_merge": True}, group_rule(match=lambda *x: Match(broken, x[2]))),
    "a loop's match": ({"turn": "before"}, {"match": broken}),
    "a loop's replacement": ({"turn": "instead"}, {"match": lambda x, _: [Match(broken, [x.eqn])]}),
}


@pytest.mark.parametrize("part", BROKEN)
def test_each_driver_loses_only_the_rewrite_that_fails(with_rule, monkeypatch, part):
    def fn(x, a, b):
        return PLACES["scan"](cubed)(x), cubed(a), cubed(b), x @ a, x @ b

    monkeypatch.delenv("JAXFUSE_STRICT")
    line, module = BROKEN[part]
    fused = with_rule("integer_pow", line=line, **module)(fn, policy="always")
    args = random((3, 4), (4, 2), (4, 2))
    with pytest.warns(RuntimeWarning, match='a mistake.*by "new" is left out'):
        assert_same(fused(*args), fn(*args))
    assert rules_used(fused, *args) == {"shared"}


def until_large(x):
    return lax.while_loop(lambda x: x.sum() < 99, lambda x: cubed(x) + 2, jnp.abs(x))


@pytest.mark.parametrize("fn", [PLACES["scan"](cubed), until_large, jax.vmap(until_large)])
def test_a_rule_can_open_and_build_each_kind_of_loop(with_rule, fn):
    def match(given, planner):
        def rebuilt():
            loop = Loop.opened(given.outer, given.eqn, planner.options)
            (power,) = loop.body.of_kind(["integer_pow"])
            (result,) = splice(Builder(loop.body, power), cube, *power.invars)
            loop.body.redirect({power.outvars[0]: result})
            made = add_loop(loop.outer, loop.eqn, loop.body, loop.consts, loop.initial, loop.xs)
            return dict(zip(loop.eqn.outvars, made))

        yield Match(rebuilt, [given.eqn], avoids=SLOW)

    fused, (x,) = (
        with_rule("integer_pow", line={"turn": "instead"}, match=match)(fn),
        random((4, 5)),
    )
    assert rules_used(fused, x) == {"new"}
    assert_same(fused(x), fn(x))


def test_the_estimate_picks_among_forms_and_only_the_winner_is_traced(with_rule):
    def match(graph, eqn, planner):
        for function, share in (broken, 0.5), (cube, 0.25), (broken, 2):
            yield Match(Form(function, *eqn.invars), stated=Stated(SLOW, SLOW * share, 2))

    fused, (x,) = with_rule("integer_pow", match=match)(cubed), random((4,))
    assert [(g.merged, g.estimate) for g in jaxfuse.explain(fused, x).groups] == [(True, 4)]
    assert_same(fused(x), cubed(x))


def guarded_by(guard, form=lambda x: jnp.abs(cube(x)), work=SLOW * 0.1):
    return lambda graph, eqn, _: Match(
        Form(form, *eqn.invars), guard=guard, stated=Stated(SLOW, work)
    )


@pytest.mark.parametrize("is_after", [False, True])
def test_the_written_operation_runs_where_a_guard_does_not_hold(with_rule, is_after):
    guard = Guard(lambda *arrays: (arrays[-1] >= 0).all(), is_after=is_after)
    fused = with_rule("integer_pow", match=guarded_by(guard))(cubed)
    for x in jnp.arange(3.0), jnp.arange(-3.0, 0):
        assert rules_used(fused, x) == {"new"}
        assert_same(fused(x), cubed(x))


GUARDS = {
    "cheap": (Guard(jnp.all, SLOW * 0.1), "Estimated at 1.67x, copying 0 B."),
    "as dear as the gain": (Guard(jnp.all, SLOW * 0.4), "it needs 1.20x"),
    "dear when it trips": (Guard(jnp.all, SLOW * 0.3), "one NaN or infinity"),
    "after the form": (Guard(lambda y, x: y.all(), is_after=True), "one NaN or infinity"),
    "rarely tripped": (Guard(lambda y, x: y.all(), is_after=True, is_rare=True), "2.00x"),
}


@pytest.mark.parametrize("name", GUARDS)
def test_what_a_guard_costs_is_counted(with_rule, name):
    guard, words = GUARDS[name]
    fused = with_rule("integer_pow", match=guarded_by(guard, cube, SLOW * 0.5))(cubed)
    (group,) = jaxfuse.explain(fused, jnp.ones(3)).groups
    assert words in group.reason and group.merged == (name in ("cheap", "rarely tripped"))


FORMS = {
    "in place": (cube, True),
    "a roll": (lambda x: jnp.roll(cube(jnp.roll(x, 1, 0)), -1, 0), False),
    "a reversal": (lambda x: cube(x[::-1])[::-1], False),
    "a sum": (lambda x: cube(x) + 0 * x.sum(0), False),
    "a sum along the other axis": (lambda x: cube(x) + 0 * x.sum(1, keepdims=True), True),
    "a flat array": (lambda x: cube(x.T.ravel()).reshape(x.shape[::-1]).T, False),
    "a branch": (lambda x: lax.cond(x[0, 0] > 0, cube, cube, x), False),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("how", [AxisType.Auto, AxisType.Explicit])
def test_a_form_that_would_move_data_between_devices_is_refused(with_rule, form, how):
    function, is_made = FORMS[form]
    fused = with_rule("integer_pow", function)(cubed)
    with jax.set_mesh(jax.make_mesh((2,), ("d",), (how,))):
        x = jax.device_put(*random((4, 6)), jax.P("d"))
        assert bool(rules_used(fused, x)) == is_made
        compiled = jax.jit(fused).lower(x).compile()
        assert not COLLECTIVE.findall(compiled.as_text())
        np.testing.assert_allclose(compiled(x), cubed(x), rtol=1e-6)


def test_inside_a_shard_map_each_device_has_its_own_rows(with_rule):
    mesh, (x,) = jax.make_mesh((2,), ("d",), (AxisType.Auto,)), random((4, 6))
    fn = jax.shard_map(cubed, mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P("d"))
    fused = with_rule("integer_pow", FORMS["a sum"][0])(fn)
    assert rules_used(fused, x) == {"new"}
    assert_same(fused(x), fn(x))


def test_symbolic_sizes_and_arrays_on_the_host_never_reach_a_rule(with_rule):
    def offloaded(x):
        return cubed(jax.device_put(x, jax.memory.Space.Host))

    decorate = with_rule("integer_pow", match=lambda *_: pytest.fail("it was asked"))
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), jnp.float32)
    assert jax.export.export(jax.jit(decorate(cubed)))(rows).call(jnp.full(3, 2.0))[0] == 8
    assert not rules_used(decorate(offloaded), jnp.ones(3))
