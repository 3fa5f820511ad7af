"""Against float64, a rewritten program is about as accurate as `jax.jit`, and as finite."""

import jax
import jaxfuse
import numpy as np
import pytest
from cancelling_programs import Program
from seeds import seeds

DTYPES = ["float32", "bfloat16", "float16"]
# Times the error of `jax.jit`.
FACTOR = 8
# Times the rounding as written, since XLA may keep more bits than it was asked to, or be lucky.
FLOOR = 2


@pytest.mark.parametrize("seed", seeds(quick=60))
def test_the_error_is_of_the_same_order_as_that_of_jit(seed):
    program = Program(seed, DTYPES[seed % len(DTYPES)])
    exact, rounding = program.reference()

    def run(inputs):
        return program.run(inputs)

    def error(fn):
        return float(np.abs(np.asarray(jax.jit(fn)(program.inputs), np.float64) - exact).max())

    plain = error(run)
    if not np.isfinite(plain):
        pytest.skip("it overflows as written")
    errors = {
        policy: error(jaxfuse.combine_parallel(run, policy=policy)) for policy in ("auto", "always")
    }
    # NaN fails too.
    assert np.max(list(errors.values())) <= FACTOR * plain + FLOOR * rounding, (
        f"errors of {errors}, where jax.jit has {plain:g} and a rounding is {rounding:g}: {program}"
    )
