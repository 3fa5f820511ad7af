"""A simple rule is a match and a function. The driver supplies what it would forget."""

import re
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
from jaxfuse._choose.proposal import Proposal
from jaxfuse._engine import rewrite
from jaxfuse._graph.builder import Builder
from jaxfuse._graph.splice import splice
from jaxfuse._rules.matching import Match
from rewriting import rules_used


@pytest.fixture
def with_rule(monkeypatch):
    """It adds a rule, as a file and a line of the table would, and gives a decorator for it."""

    def add(operation, function=None, kind="cure", **module):
        if function:
            module["match"] = lambda graph, eqn: Match(function, *eqn.invars)
        line = (
            rules.Rule("new", "algebra.new", kind),
            SimpleNamespace(OPERATIONS=[operation], **module),
        )
        monkeypatch.setattr(rewrite, "RULES", [line, *rewrite.RULES])
        monkeypatch.setitem(rules.KINDS, "new", kind)
        monkeypatch.setattr(options, "RULES", (*options.RULES, "new"))
        return jaxfuse.combine_parallel

    return add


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


def test_a_match_may_cover_several_operations_and_a_trade_is_credited_with_all(with_rule):
    def match(graph, eqn):
        inner = graph.producer(eqn.invars[0], "neg")
        return inner and Match(jnp.cos, *inner.invars)

    fused, (x,) = with_rule("cos", kind="trade", match=match)(lambda x: jnp.cos(-x)), random((9,))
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


def test_a_rule_with_its_own_driver_cannot_drop_a_precision(with_rule):
    def apply(graph, planner):
        for eqn in graph.of_kind(["dot_general"]):
            results = splice(Builder(graph, eqn), backwards, *eqn.invars)
            proposal = Proposal(dict(zip(eqn.outvars, results)))
            planner.rewrite(graph, "new", [eqn], lambda _, proposal=proposal: proposal)

    fused = with_rule("dot_general", apply=apply)(lambda x: jnp.dot(x, x, precision="highest"))
    with pytest.raises(TypeError, match="dropped a precision"):
        fused(*random((4, 4)))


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
