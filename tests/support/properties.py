"""What the tests of random programs have in common."""

import jax
import numpy as np
from hypothesis import HealthCheck, Phase, settings
from seeds import LONG_RUN

quick = settings(
    max_examples=LONG_RUN or 7,
    derandomize=not LONG_RUN,
    database=None,
    # Shrinking a failure takes minutes.
    phases=list(Phase) if LONG_RUN else [Phase.generate],
    deadline=None,
    suppress_health_check=list(HealthCheck),
)


def result(fn, *args):
    # Compiling is most of the cost.
    return jax.jit(fn).lower(*args).compile({"xla_backend_optimization_level": 0})(*args)


def assert_close(got, want):
    assert jax.tree.map(jax.typeof, got) == jax.tree.map(jax.typeof, want)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want)):
        # One step rounds to float32, where a reordered sum may fall on the other side.
        np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-5)
