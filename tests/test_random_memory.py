"""Under "auto", temporary memory grows by at most 64 MiB or 25%, as the compiler reports it."""

import jax
import jaxfuse
import pytest
from large_programs import Program
from seeds import seeds

MIB = 2**20


@pytest.mark.parametrize("seed", seeds(quick=60))
def test_temporary_memory_stays_within_the_budget(seed):
    program = Program(seed)

    def run(inputs):
        return program.run(inputs)

    plain, fused = (
        jax.jit(fn).lower(program.inputs) for fn in (run, jaxfuse.combine_parallel(run))
    )
    if fused.as_text() == plain.as_text():
        return
    before, after = (x.compile().memory_analysis().temp_size_in_bytes / MIB for x in (plain, fused))
    assert after <= before + max(64, before / 4), (
        f"{after:.0f} MiB, where jax.jit needs {before:.0f}: {program}"
    )
