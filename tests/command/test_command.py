"""`python -m jaxfuse script.py`."""

import gzip
import re
import signal
import subprocess
import sys

import jaxfuse
import pytest
from optional_nnx import Missing, nnx
from scripts import assert_same_under_the_command

HEADS = """
import jax, jax.numpy as jnp
heads, x = [jnp.full((256, 2), i / 9) for i in range(12)], jnp.ones((512, 256))
def predict(heads, x):
    return jnp.stack([x @ w for w in heads]).mean()
"""
KERAS = """
import os
os.environ["KERAS_BACKEND"] = "jax"
import keras, numpy as np
keras.utils.set_random_seed(0)
model = keras.Sequential([keras.Input((8, 8, 4)), keras.layers.DepthwiseConv2D(3)])
model.compile("sgd", "mse")
x = np.random.default_rng(0).normal(size=(64, 8, 8, 4))
print(np.round(model.fit(x, x[:, 2:, 2:], epochs=2, verbose=0).history["loss"], 3))
"""


@pytest.fixture
def run(tmp_path):
    def run(script, *words, command=("-m", "jaxfuse")):
        (tmp_path / "script.py").write_text(script)
        words = [sys.executable, *command, *(words or ["script.py"])]
        return subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, timeout=120)

    return run


def test_output_arguments_variables_and_status_are_the_scripts_own(run, tmp_path):
    (tmp_path / "beside.py").write_text("name = 'found'")
    script = f"""
import os, sys, beside
os.environ["JAX_ENABLE_X64"] = "1"
{HEADS}
@jax.jit(static_argnums=2)
def step(heads, x, scale):
    return scale * predict(heads, x)
print(__name__, sys.argv, beside.name, x.dtype, f"{{step(heads, x, 2):.3f}}")
sys.exit(7)
"""
    words = "script.py", "--policy", "mine", "--", "-h"
    ours, plain = run(script, *words), run(script, *words, command=())
    assert (ours.returncode, ours.stdout) == (plain.returncode, plain.stdout)
    assert ours.returncode == 7 and "float64" in ours.stdout
    assert "rewrote 1 of 1" in ours.stderr and re.search("step +dots merged", ours.stderr)


def test_the_jits_of_libraries_are_decorated_and_timed(run):
    script = f"{HEADS}\nimport equinox\nsteps = [equinox.filter_jit(predict)]\n"
    if has_nnx := not isinstance(nnx, Missing):
        script += "from flax import nnx\nsteps.append(nnx.jit(predict))\n"
    script += "print([step(heads, x) for step in steps * 25][-1])"
    done = run(script, "--compare", "--explain", "--rules", "shared", "script.py")
    steps = 1 + has_nnx
    assert done.returncode == 0 and f"rewrote {steps} of {steps}" in done.stderr
    assert len(re.findall(r" 25 .* \d\.\d\dx ", done.stderr)) == steps
    assert done.stderr.count("12 as written, 1 after") == steps and "script.py:5" in done.stderr


def test_without_leaves_a_rule_out(run):
    script = "import jax\nprint(jax.jit(lambda k: jax.random.bits(k, (2**16,)))(jax.random.key(0)))"
    ours, left_out = run(script), run(script, "--without", "threefry,hoist", "script.py")
    assert ours.stdout == left_out.stdout
    assert "random bits" in ours.stderr and "random bits" not in left_out.stderr


def test_keras_fits_to_the_same_losses(run):
    ours = run(KERAS)
    assert ours.stdout == run(KERAS, command=()).stdout != ""
    assert "depthwise" in ours.stderr


def test_an_error_in_the_script_is_its_own(run):
    done = run("raise LookupError('no such layer')")
    assert done.returncode == 1 and done.stderr.endswith("LookupError: no such layer\n")


ALIKE = {
    "a thread that outlives the main code": """
import pickle, threading
class Checkpoint: pass
def save():
    threading.main_thread().join()
    print(len(pickle.dumps(Checkpoint())), jax.jit(lambda x: x @ x)(jnp.eye(2)))
threading.Thread(target=save).start()
""",
    "spawned workers": """
import multiprocessing
def square(n): return n * n
if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.map(square, [3]), __spec__, __package__, type(__loader__), type(__builtins__))
""",
    "tracing, and clearing it": """
def f(x):
    print("traced")
    return x @ x
x = jnp.eye(2)
jax.eval_shape(f, x), jax.jit(f)(x), jax.jit(f, keep_unused=True)(x)
jax.jit(f).clear_cache()
print("cleared", jax.jit(f)(x), jax.jit(f).__name__, jax.jit(f).__wrapped__ is f)
for g in jax.jit(f), jax.jit(f, out_shardings=x.sharding), jax.jit(jax.jit(f)):
    g(x), g(x), g.clear_cache(), print("cleared"), g(x)
""",
    "an interpreter that knows only jit": """
def names(jaxpr):
    for eqn in jaxpr.eqns:
        yield from names(eqn.params["jaxpr"]) if eqn.primitive.name == "jit" else [eqn.primitive]
print(*names(jax.make_jaxpr(jax.jit(lambda x: jnp.sin(x @ x)))(jnp.eye(2))))
""",
    "looking for NaNs": """
import pickle
jax.config.update("jax_debug_nans", True)
try:
    jax.jit(lambda x: jnp.log(-x @ x))(jnp.eye(2))
except FloatingPointError as error:
    print(error, pickle.loads(pickle.dumps(jax.jit)) is jax.jit)
""",
    "a jit that is one to everybody": """
f = jax.jit(lambda x, n: x @ x * n, static_argnames="n", donate_argnums=0)
print(type(f), isinstance(f, jax.stages.Wrapped))
f(jnp.eye(2), 1), f(jnp.eye(2), n=2)
inputs = [jnp.eye(2) + i for i in range(20)]
with jax.no_tracing():
    results = [f(x, 1) for x in inputs]
print(results, inputs[-1].is_deleted(), f._cache_size())
for args in (jnp.eye(2), []), ("text", 1):
    try:
        f(*args)
    except (TypeError, ValueError) as error:
        print(type(error), str(error)[:30], error.__context__)
""",
    "a method that is jitted again": """
class Trainer:
    def scaled(self, x): return self.rate * x @ x
trainer = Trainer()
for trainer.rate in 1, 2, 3:
    trainer.step = jax.jit(trainer.scaled)
    print(trainer.step(jnp.eye(2)))
""",
    "closed streams": """
import sys
print(jax.jit(lambda x: x @ x)(jnp.eye(2)))
sys.stdout.close(), sys.stderr.close()
""",
}


@pytest.mark.parametrize("name", ALIKE)
def test_a_script_does_what_it_does_under_python(tmp_path, name):
    assert_same_under_the_command(tmp_path, ALIKE[name])


def test_a_jit_is_rewritten_under_transformations_and_with_refs(run):
    script = f"""{HEADS}
step = jax.jit(predict)
jax.grad(step)(heads, x), jax.vmap(step, (None, 0))(heads, x[None])
jax.lax.scan(lambda _, x: (None, step(heads, x)), None, x[None])
@jax.jit
def add_up(total, heads, x):
    total[...] += step(heads, x)
add_up(total := jax.new_ref(0.0), heads, x)
print(round(float(total[...])))
"""
    done = run(script, "--policy", "always", "script.py")
    assert done.stdout == "156\n" and "rewrote 5 of 5" in done.stderr


def test_compare_keeps_no_model_alive(run):
    script = f"""{HEADS}
import gc, weakref
class Model:
    def apply(self, x):
        f = jax.custom_vjp(jax.jit(lambda x: predict(self.heads, x)))
        f.defvjp(lambda x: (predict(self.heads, x), None), lambda _, g: (g * self.heads[0],))
        return f(x)
model = Model()
model.heads = [w + 1 for w in heads]
weight = weakref.ref(model.heads[0])
step = jax.jit(model.apply)
for _ in range(12):
    step(x)
del model, step
gc.collect(), jax.clear_caches(), gc.collect()
print(weight())
"""
    done = run(script, "--compare", "script.py")
    assert done.stdout == "None\n" and "measured speed-up" in done.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["other.py"], "there is no script 'other.py'"),
        (["--policy", "fast", "script.py"], "invalid choice"),
        (["--rules", "shared,fuse", "script.py"], "got 'fuse'"),
        (["--without", "fuse", "script.py"], "argument --without"),
        (["-m", "other.train"], "there is no module 'other.train'"),
        (["-m"], "give the name of a module"),
        (["--calls", "0", "script.py"], "at least 1"),
        (["--fast", "script.py"], "unrecognized arguments: --fast"),
    ],
)
def test_a_mistake_gets_a_clear_error_and_runs_nothing(run, words, message):
    done = run("print('ran')", *words)
    assert (done.returncode, done.stdout) == (2, "") and message in done.stderr


ENDLESS = f"""{HEADS}
import functools, sys
logged = []
@functools.partial(jax.jit, donate_argnums=0)
def train(heads, x):
    loss, grads = jax.value_and_grad(predict)(heads, x)
    jax.debug.callback(logged.append, loss)
    return jax.tree.map(lambda w, g: w - g, heads, grads)
def loop():
    global heads
    while True:
        heads = train(heads, x)
"""
ENDINGS = {
    "unwinding": "try: loop()\nfinally: print(len(logged), heads[0].is_deleted())",
    "a handler that calls the step": """
try: loop()
finally: print(len(logged), train(heads, x)[0].is_deleted())
""",
    "a bare except": """
while True:
    try: loop()
    except: print(len(logged), heads[0].is_deleted())
""",
    "another thread": """
import threading, time, jaxfuse._command.ending
jaxfuse._command.ending.GRACE_SECONDS = 0.5
threading.Thread(target=loop).start()
try:
    while True: time.sleep(0.01)
finally: print(len(logged), heads[0].is_deleted())
""",
    "an endless thread": """
import threading, jaxfuse._command.ending
jaxfuse._command.ending.GRACE_SECONDS = 0.1
threading.Thread(target=threading.Event().wait).start()
try: loop()
finally: print(len(logged), heads[0].is_deleted())
""",
}


@pytest.mark.parametrize("name", ENDINGS)
def test_an_endless_script_ends_after_its_calls_with_a_verdict(run, name):
    done = run(ENDLESS + ENDINGS[name], "--compare", "--calls", "30", "script.py")
    assert (done.returncode, done.stdout) == (0, "30 False\n"), done.stderr
    assert re.search(r"train +3[01] .* \d\.\d\dx ", done.stderr)
    assert done.stderr.count("Verdict: against") == 1 and "Traceback" not in done.stderr


UNFINISHED = f"""{ENDLESS}
import atexit, gzip, pathlib, threading, time, jaxfuse._command.ending
jaxfuse._command.ending.GRACE_SECONDS = 0.5
log, packed = open("log", "w"), gzip.open("packed", "wt")
log.write("line"), packed.write("line")
@atexit.register
def save():
    time.sleep(1)
    pathlib.Path("saved").write_text(str(len(train(heads, x))))
"""


@pytest.mark.parametrize("name", ["a bare except", "another thread", "an endless thread"])
def test_an_ending_loses_no_file_and_no_slow_exit_handler(run, tmp_path, name):
    done = run(UNFINISHED + ENDINGS[name], "--calls", "5", "script.py")
    assert (done.returncode, done.stdout) == (0, "5 False\n"), done.stderr
    is_forced = name != "another thread"
    assert ("ended it by force" in done.stderr) == is_forced
    assert [(tmp_path / x).read_text() for x in ("log", "saved")] == ["line", "12"]
    # At an ordinary exit, Python itself may close the file before gzip has written its end.
    assert not is_forced or gzip.decompress((tmp_path / "packed").read_bytes()) == b"line"


def test_a_main_thread_that_waits_for_ever_is_ended_too(run, tmp_path):
    script = f"{UNFINISHED}\nthreading.Thread(target=loop).start(), threading.Event().wait()"
    done = run(script, "--calls", "5", "script.py")
    assert done.returncode == 0 and "its main thread went on waiting" in done.stderr
    assert [(tmp_path / x).read_text() for x in ("log", "saved")] == ["line", "12"]


def test_a_main_thread_that_joins_the_steps_thread_cleans_up_in_peace(run):
    script = f"""{ENDLESS}
import threading, time
(worker := threading.Thread(target=loop)).start()
try: worker.join()
finally: time.sleep(0.5), print("saved")
"""
    assert run(script, "--calls", "5", "script.py").stdout == "saved\n"


def test_a_forced_ending_keeps_the_status_of_a_crash(run):
    script = UNFINISHED + ENDINGS["an endless thread"].replace("print(", "1 / 0, (")
    done = run(script, "--calls", "5", "script.py")
    assert done.returncode == 1 and "ZeroDivisionError" in done.stderr and "force" in done.stderr


def test_a_thread_that_outlives_the_script_ends_after_its_calls(run):
    done = run(
        f"{ENDLESS}\nimport threading\nthreading.Thread(target=loop).start()",
        *("--calls", "30", "script.py"),
    )
    assert done.returncode == 0 and re.search("train +30 ", done.stderr)
    assert "Traceback" not in done.stderr and "force" not in done.stderr


def test_the_version(run):
    assert run("", "--version").stdout == f"jaxfuse {jaxfuse.__version__}\n"


def test_the_verdict_comes_on_ctrl_c(run):
    script = f"{ENDLESS}\nimport signal\nfor _ in range(30): heads = train(heads, x)\n"
    script += "signal.signal(2, signal.default_int_handler), signal.raise_signal(2)"
    done = run(script, "--compare", "script.py")
    assert done.returncode in (-signal.SIGINT, 130)
    assert "Verdict: against" in done.stderr.partition("KeyboardInterrupt")[2]


@pytest.mark.parametrize("name", ["script", "package", "package.train"])
def test_a_module_runs_as_under_python(run, tmp_path, name):
    script = f"""{HEADS}
import sys
print(sys.argv, __name__, __package__, __spec__.name, __file__, jax.jit(predict)(heads, x))
"""
    (tmp_path / "package").mkdir()
    (tmp_path / "package" / "__init__.py").write_text("import sys; print(sys.argv)")
    for file in "__main__.py", "train.py":
        (tmp_path / "package" / file).write_text(script)
    words = "-m", name, "--compare", "--", "-m"
    ours, plain = run(script, *words), run(script, *words, command=())
    assert ours.stdout.rpartition(" ")[0] == plain.stdout.rpartition(" ")[0] != ""
    assert "rewrote 1 of 1" in ours.stderr
