"""Against float64, a rewritten program is about as accurate as `jax.jit`, and as finite."""

import delicate_programs
import jax
import jaxfuse
import numpy as np
import pytest
import rigged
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


@pytest.mark.parametrize("seed", seeds(quick=64))
def test_each_row_and_column_is_as_accurate_as_written(seed):
    program = delicate_programs.Program(seed)
    exact, terms = program.reference()
    plain = np.asarray(jax.jit(program.run)(program.inputs), np.float64)
    if not np.isfinite(plain).all():
        pytest.skip("it overflows as written")
    if program.kind == "cropped" and not np.allclose(plain, exact, atol=1e-3):
        pytest.skip("XLA misreads its padding as written, and reads beyond the image")
    with rigged.every_rewrite_wins():
        fused = np.asarray(
            jaxfuse.combine_parallel(jax.jit(program.run))(program.inputs), np.float64
        )
    least = np.finfo(np.float32).eps * np.hypot(exact, terms) + np.finfo(np.float32).tiny
    for axis in 0, 1:
        ours, theirs, rounding = (
            np.linalg.norm(x, axis=axis) for x in (fused - exact, plain - exact, least)
        )
        worst = np.max(ours / (theirs + FLOOR * rounding))
        assert worst <= 20, f"{worst:g} times the error of jax.jit: {program}"


@rigged.every_rewrite_wins()
def test_the_delicate_programs_reach_their_rules():
    programs = map(delicate_programs.Program, range(48))
    reports = (jaxfuse.explain(program.run, program.inputs) for program in programs)
    rules = {group.rule for report in reports for group in report.groups if group.merged}
    assert rules >= {"regroup", "narrow", "convolution", "unroll", "depthwise", "contract"}
