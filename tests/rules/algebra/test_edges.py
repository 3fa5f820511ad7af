"""Extreme values and indices, at sizes that are rigged to be rewritten."""

import jax.numpy as jnp
import numpy as np
import pytest
from checks import random
from neighbours.examples import chained
from rewriting import check

INDICES = np.array([0, 2, -1, 7, 1, 1, 3, 0, -9, 2])
pytestmark = pytest.mark.usefixtures("every_rewrite_wins")


@pytest.mark.parametrize("scale", [1e30, 1e-30])
def test_regrouping_neither_overflows_nor_vanishes(scale):
    x, a, b = random((4, 32), (32, 32), (32, 32))
    check("regroup", chained, x * scale, a * scale, b / scale)


@pytest.mark.parametrize("mode", ["clip", "fill", "wrap"])
def test_a_lookup_out_of_range_behaves_as_before(mode):
    check("gather", lambda t, w: jnp.take(t, INDICES, 0, mode=mode) @ w, *random((4, 3), (3, 5)))
