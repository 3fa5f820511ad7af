"""glibc's allocator, in processes of their own. Page faults and peaks are counts, not times."""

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
# Its temporary memory has 20,000 pages. It faults again whenever that block has to move.
REPEATED = f"{STEP}\nprint(min(faults(20_000) for _ in range(40)))"
CHANGING = f"""{STEP}
import queue, threading
batches = queue.Queue(2)
def load():
    for size in np.random.default_rng(0).integers(1, 9, 99):
        batches.put(np.ones(size * 10**6, "f"))
threading.Thread(target=load, daemon=True).start()
for rows in [*range(12_000, 50_000, 5_000)] * 3:
    faults(rows), batches.get()
print(resource.getrusage(0).ru_maxrss >> 10)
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
    faults, summary = run(REPEATED, "-m", "jaxfuse")
    assert faults < 1000 and "allocator was set" in summary
    faults, summary = run(REPEATED, "-m", "jaxfuse", "--compare", "--rules", "sum")
    assert faults < 1000 and "Apart from any rewrite, that made step" in summary


@pytest.mark.parametrize(
    ("words", "variables", "cause"),
    [
        (["--no-allocator"], {}, "you asked for that"),
        ([], {"MALLOC_ARENA_MAX": "4"}, "the environment has settings"),
        ([], {"GLIBC_TUNABLES": "glibc.malloc.perturb=0"}, "the environment has settings"),
    ],
)
def test_a_users_own_choice_is_left_alone(run, words, variables, cause):
    faults, summary = run(REPEATED, "-m", "jaxfuse", "--rules", "sum", *words, **variables)
    assert f"left as it is, since {cause}" in summary and is_counted(faults)


def test_an_accelerators_program_is_left_alone(monkeypatch):
    import jax
    import jaxfuse

    monkeypatch.setenv("JAX_PLATFORMS", "cuda")
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(allocator, "_libc", lambda: pytest.fail("it was touched"))
    monkeypatch.setattr(allocator, "obstacle", lambda: None)
    jaxfuse.enable()
    jax.jit(lambda x: x @ x)(jax.numpy.eye(2))
    jaxfuse.disable()
    assert "accelerator" in str(jaxfuse.summary())


def test_the_peak_is_bounded_with_changing_shapes_and_a_loading_thread(run):
    assert run(CHANGING, "-m", "jaxfuse", "--rules", "sum")[0] <= 1.25 * run(CHANGING)[0] + 128


def test_the_decorator_only_advises(run):
    script = f"""{STEP}
import jaxfuse, sys
jitted = jaxfuse.combine_parallel(jitted, rules="sum")
print(jaxfuse.compare(jitted, jnp.ones((20_000, 4)), w).advice, file=sys.stderr)
print(min(faults(20_000) for _ in range(3)))
"""
    faults, advice = run(script)
    assert is_counted(faults) and "jaxfuse.enable()" in advice
