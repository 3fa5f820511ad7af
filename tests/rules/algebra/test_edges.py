"""Extreme values and indices, at sizes that are rigged to be rewritten."""

import jax.numpy as jnp
import pytest
from checks import random
from rule_cases import (
    INDICES,
    chain,
    check,
)

pytestmark = pytest.mark.usefixtures("every_rewrite_wins")


@pytest.mark.parametrize("scale", [1e30, 1e-30])
def test_regrouping_neither_overflows_nor_vanishes(scale):
    x, a, b = random((4, 32), (32, 32), (32, 32))
    check("regroup", chain, x * scale, a * scale, b / scale)


@pytest.mark.parametrize("mode", ["clip", "fill", "wrap"])
def test_a_lookup_out_of_range_behaves_as_before(mode):
    check("gather", lambda t, w: jnp.take(t, INDICES, 0, mode=mode) @ w, *random((4, 3), (3, 5)))
