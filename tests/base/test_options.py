"""A wrong option fails when the decorator is applied, and names what is valid."""

import itertools

import jax
import jax.numpy as jnp
import jaxfuse
import numpy as np
import pytest
from checks import random
from counting import count_dots
from hypothesis import given, settings
from hypothesis import strategies as st


def project(x, weights):
    return [x @ w for w in weights]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"policy": "alway"}, ValueError, "'auto', 'always', 'measure'"),
        ({"policy": True}, TypeError, "'auto', 'always', 'measure'"),
        ({"rules": ["shared", "fuse"]}, ValueError, "'shared', 'sum', 'stack'.*'fuse'"),
        ({"rules": "shared,sum"}, ValueError, "'shared', 'sum', 'stack'"),
        ({"rules": 3}, TypeError, "'shared', 'sum', 'stack'"),
        ({"platform": "cuda"}, ValueError, "'cpu', 'gpu', 'tpu'"),
        ({"min_branches": 1}, ValueError, "at least 2"),
        ({"min_branches": 2.5}, TypeError, "an integer"),
        ({"time_budget": float("nan")}, ValueError, "seconds"),
        ({"buckets": {"x": [(1, 2)]}}, TypeError, "argument name"),
        ({"buckets": {"x": {0: [4, 8]}}}, TypeError, "pairs"),
        ({"buckets": {"x": {0: []}}}, ValueError, "is empty"),
        ({"buckets": {"x": {0: [(1, None), (9, 12)]}}}, ValueError, r"'x'\]\[0\].*overlapping"),
        ({"buckets": {"x": {0: ((n, n + 1) for n in itertools.count())}}}, ValueError, "1,024"),
        (
            {"buckets": {"x": dict.fromkeys((0, 1), jaxfuse.uniform_buckets(1, 40, 1))}},
            ValueError,
            r"40 \(x, axis 1\)",
        ),
    ],
)
def test_a_wrong_option_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        jaxfuse.combine_parallel(**options)


def test_an_option_in_place_of_the_function_is_refused():
    with pytest.raises(TypeError, match="by name"):
        jaxfuse.combine_parallel("always")


@pytest.mark.parametrize(
    "rules", ["shared", ["shared"], ("sum", "shared"), {"shared"}, {"shared": 1}.keys()]
)
def test_any_collection_of_rules_works(rules):
    fused = jaxfuse.combine_parallel(
        project, policy="always", rules=rules, min_branches=np.int64(2)
    )
    assert count_dots(fused, *random((3, 5), [(5, 4), (5, 7)])) == 1


def test_no_rules_means_no_merges():
    fused = jaxfuse.combine_parallel(project, policy="always", rules=())
    assert count_dots(fused, *random((3, 5), [(5, 4), (5, 7)])) == 2


def test_an_axis_that_the_argument_lacks_is_refused_on_the_first_call():
    fused = jaxfuse.combine_parallel(project, buckets={"x": {2: [(1, None)]}})
    with pytest.raises(ValueError, match=r"axis 2 of 'x', which has shape \(3, 5\)"):
        fused(*random((3, 5), [(5, 4), (5, 7)]))


@settings(derandomize=True, database=None)
@given(st.integers(0, 50), st.integers(1, 500), st.integers(1, 64), st.floats(1.01, 8))
def test_made_ranges_tile_every_size_from_low(low, span, step, base):
    for ranges in (
        jaxfuse.uniform_buckets(low, low + span, step),
        jaxfuse.exp_buckets(low, low + span, base),
    ):
        assert (ranges[0][0], ranges[-1]) == (low, (low + span, None))
        assert all(a[0] < a[1] == b[0] for a, b in itertools.pairwise(ranges))


@pytest.mark.parametrize(
    "make",
    [
        lambda: jaxfuse.uniform_buckets(1, 10**12, 1),
        lambda: jaxfuse.uniform_buckets(1, 8, 0),
        lambda: jaxfuse.exp_buckets(1, 8, 1),
        lambda: jaxfuse.exp_buckets(8, 1),
    ],
)
def test_ranges_that_cannot_be_made_are_refused(make):
    with pytest.raises(ValueError):
        make()


def test_without_leaves_out_only_the_rules_that_it_names():
    def fn(key, x, w):
        return jax.random.normal(key, (256, 256)), x @ w.T

    def rules(**options):
        args = jax.random.key(0), jnp.ones((8, 512)), jnp.ones((512, 512))
        groups = jaxfuse.explain(jaxfuse.combine_parallel(fn, **options), *args).groups
        return {group.rule for group in groups if group.merged}

    assert rules() == rules(without=[]) == {"threefry", "layout"}
    assert rules(without=["threefry"]) == rules(without="threefry") == {"layout"}
    assert rules(rules=["threefry", "shared"], without=["shared"]) == {"threefry"}
    with pytest.raises(ValueError, match=r"each of without must be one of .*got 'treefry'"):
        jaxfuse.enable(without=["treefry"])
