"""glibc's allocator, in processes of their own. Page faults and peaks are counts, not times."""

import ctypes.util
import os
import subprocess
import sys

import pytest
from jaxfuse._base import allocator

pytestmark = pytest.mark.skipif(bool(allocator.obstacle()), reason="the allocator is not ours")

STEP = """
import resource, jax, jax.numpy as jnp, numpy as np
def step(x, w):
    y = jnp.tanh(x @ w)
    return (y * jnp.sin(y @ y[:4].T).sum(1, keepdims=True)).T @ x
jitted, w = jax.jit(step), jnp.ones((4, 1024))
def faults(rows):
    x = jnp.ones((rows, 4)).block_until_ready()
    before = resource.getrusage(0).ru_minflt
    jitted(x, w).block_until_ready()
    return resource.getrusage(0).ru_minflt - before
"""
# Its temporary memory has 12,000 pages. It faults again whenever that block has to move.
REPEATED = f"""{STEP}
plain = getattr(jax.jit, "__wrapped__", jax.jit)(lambda *args: step(*args))
sizes = plain.lower(jax.ShapeDtypeStruct((4096, 4), "f"), w).compile().memory_analysis()
print(min(faults(12_000 * 2**24 // sizes.temp_size_in_bytes) for _ in range(40)))
"""


@pytest.fixture
def run(tmp_path):
    def run(script, *words, **variables):
        (tmp_path / "script.py").write_text(script)
        env = os.environ | {"JAX_PLATFORMS": "cpu"} | variables
        words = [sys.executable, *words, tmp_path / "script.py"]
        done = subprocess.run(words, capture_output=True, text=True, env=env, check=True)
        return int(done.stdout), " ".join(done.stderr.split())

    return run


def is_counted(faults):
    """With huge pages, or in some sandboxes, there are few faults to begin with."""
    return faults > 5000 or pytest.skip("this system shows few page faults")


def test_page_faults_stop_and_the_gain_is_told_apart(run):
    assert is_counted(run(REPEATED)[0])
    faults, summary = run(REPEATED, "-m", "jaxfuse", "--allocator")
    assert faults < 1000 and "allocator was set" in summary
    faults, summary = run(REPEATED, "-m", "jaxfuse", "--allocator", "--compare", "--rules", "sum")
    assert faults < 1000 and "Apart from any rewrite, that made step" in summary


@pytest.mark.parametrize("words", [[], ["--allocator", "--no-allocator"]])
def test_by_default_it_is_left_alone_and_recommended(run, words):
    script = f"""{REPEATED}
import sys
sys.modules["jaxfuse._command.summary"].MUCH_KERNEL_TIME = 0
"""
    faults, summary = run(script, "-m", "jaxfuse", "--rules", "sum", *words)
    assert is_counted(faults) and "With --allocator" in summary and "no bound" in summary


def test_it_is_not_recommended_to_a_run_with_few_faults(run):
    assert "allocator" not in run(f"{STEP}\nprint(faults(8))", "-m", "jaxfuse")[1]


@pytest.mark.parametrize(
    "variables", [{"MALLOC_ARENA_MAX": "4"}, {"GLIBC_TUNABLES": "glibc.malloc.perturb=0"}]
)
def test_a_users_own_settings_are_left_alone(run, variables):
    faults, summary = run(REPEATED, "-m", "jaxfuse", "--rules", "sum", "--allocator", **variables)
    assert "left as it is, since the environment has settings" in summary and is_counted(faults)


def test_another_allocator_is_left_alone(run):
    if not (library := ctypes.util.find_library("jemalloc")):
        pytest.skip("it needs jemalloc")
    summary = run("print(0)", "-m", "jaxfuse", "--allocator", LD_PRELOAD=library)[1]
    assert "this process has its own" in summary


def test_the_decorator_only_advises(run):
    script = f"""{STEP}
import jaxfuse, sys
jitted = jaxfuse.combine_parallel(jitted, rules="sum")
print(jaxfuse.compare(jitted, jnp.ones((20_000, 4)), w).advice, file=sys.stderr)
print(min(faults(20_000) for _ in range(3)))
"""
    faults, advice = run(script)
    assert is_counted(faults) and "enable(allocator=True)" in advice
