"""Under "auto", temporary memory grows by at most 64 MiB or 25%, as the compiler reports it."""

import jax
import jaxfuse
import pytest
from large_programs import Program
from seeds import seeds

MIB = 2**20


def in_a_shard_map(fn):
    mesh = jax.sharding.Mesh(jax.devices()[:1], "d")
    return jax.shard_map(fn, mesh=mesh, in_specs=jax.P(), out_specs=jax.P())


@pytest.mark.parametrize("seed", seeds(quick=60))
def test_temporary_memory_stays_within_the_budget(seed):
    program = Program(seed)
    check(program, lambda inputs: program.run(inputs))


@pytest.mark.parametrize("seed", seeds(quick=20))
def test_where_the_compiler_cannot_be_asked(seed):
    program = Program(seed)
    check(program, lambda inputs: program.run(inputs), in_a_shard_map)


@pytest.mark.parametrize("seed", seeds(quick=6))
def test_with_a_ref(seed):
    def run(inputs):
        calls = jax.new_ref(0)
        calls[...] += 1
        return program.run(inputs), calls[...]

    program = Program(seed)
    check(program, run)


def check(program, run, around=lambda fn: fn):
    plain, fused = (
        jax.jit(around(fn)).lower(program.inputs) for fn in (run, jaxfuse.combine_parallel(run))
    )
    if fused.as_text() == plain.as_text():
        return
    before, after = (x.compile().memory_analysis().temp_size_in_bytes / MIB for x in (plain, fused))
    assert after <= before + max(64, before / 4), (
        f"{after:.0f} MiB, where jax.jit needs {before:.0f}: {program}"
    )
