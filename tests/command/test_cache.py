"""Compiled programs between runs, with real folders and real processes."""

import os
import re
import shutil
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jaxfuse._base import machine
from jaxfuse._command.cache import folder, seals

START = """
import jax, jax.numpy as jnp, numpy as np
heads, x = [np.full((256, 2), i / 8, "f") for i in range(12)], np.ones((512, 256), "f")
predict = jax.jit(lambda x, heads: jnp.stack([x @ w for w in heads]).max())
"""
SCRIPT = START + "print(predict(x, heads), jnp.sin(0.0), jnp.cos(0.0))\n"
PRINTED = "352.0 0.0 1.0\n"
ANALYSIS_FAILS = """
from jaxfuse._transform.carrying import lowering
lowering.optimise = None
"""
SMALL_FILES = """
import resource
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
"""


class Runner:
    def __init__(self, place):
        self.place, self.root = place, place / "cache"

    def start(self, *words, **variables):
        env = os.environ | {"JAXFUSE_CACHE_DIR": str(self.root)} | variables
        env = {name: value for name, value in env.items() if value is not None}
        command = [sys.executable, "-B", "-m", "jaxfuse", *words, "script.py"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(command, cwd=self.place, env=env, text=True, **pipes)

    def finish(self, process, printed=PRINTED, status=0):
        out, errors = process.communicate(timeout=120)
        assert (process.returncode, out) == (status, printed), errors
        self.warnings = len(re.findall(r"\w+Warning: ", errors))
        return " ".join(errors.split())

    def __call__(self, script=SCRIPT, *words, printed=PRINTED, status=0, **variables):
        (self.place / "script.py").write_text(script)
        return self.finish(self.start(*words, **variables), printed, status)

    def entries(self, pattern="*"):
        return sorted(self.root.glob(f"compiled/*/{pattern}"))

    def assert_silent_and_warm(self):
        assert "loaded 3 and stored 0" in self() and not self.warnings


@pytest.fixture
def run(tmp_path):
    return Runner(tmp_path)


def test_a_second_run_neither_compiles_nor_analyses(run):
    script = "import os\nif 'AGAIN' in os.environ: exec(os.environ['AGAIN'])\n" + SCRIPT
    assert "loaded 0 and stored 3" in run(script, "--explain") and not run.warnings
    summary = run(script, "--explain", AGAIN=ANALYSIS_FAILS)
    assert "loaded 3 and stored 0" in summary and str(run.root / "compiled") in summary
    assert "Dots: 12 as written, 1 after" in summary and re.search(r"saved [\d.]+ m?s", summary)
    assert stat.S_IMODE((run.root / "compiled").stat().st_mode) == 0o700


def test_an_edited_script_or_other_options_get_no_stale_program(run):
    script = START + "print(jax.jit(lambda x: SCALE * predict(x, heads))(x))"
    run(script.replace("SCALE", "1"), printed="352.0\n")
    run(script.replace("SCALE", "2"), printed="704.0\n")
    edited = script.replace("SCALE", "2").replace("i / 8", "i / 4")
    assert "rewrote 1 of 1" in run(edited, printed="1408.0\n")
    assert "rewrote 0 of 1" in run(edited, "--rules", "pooling", printed="1408.0\n")


def test_each_callback_of_a_kept_program_is_this_runs_own(run):
    script = f"""{START}
import os
def outside(factor, y):
    return jax.pure_callback(lambda y: np.float32(factor * y), jax.typeof(y), y)
a, b = map(int, os.environ["FACTORS"].split())
print(*jax.jit(lambda x, w: (outside(a, y := predict(x, w)), outside(b, y + 1)))(x, heads))
"""
    run(script, FACTORS="1 1", printed="352.0 353.0\n")
    run(script, FACTORS="1 2", printed="352.0 706.0\n")
    assert "rewrote 1 of 1" in run(script, FACTORS="3 1", printed="1056.0 353.0\n")
    assert len(run.entries("*-rewritten")) <= 2 and run.entries("*-rewritten")


def test_two_callbacks_that_are_alike_at_first_stay_apart(run):
    script = f"""{START}
import dataclasses
def counter():
    n = 0
    def count(y=None):
        nonlocal n
        n += y is not None
        return n
    return count
@dataclasses.dataclass(unsafe_hash=True)
class Counter:
    n: int = dataclasses.field(default=0, hash=False)
    def __call__(self, y=None):
        self.n += y is not None
        return self.n
counters = counter(), counter(), Counter(), Counter()
@jax.jit
def step(x):
    y = predict(x, heads)
    return [jax.debug.callback(count, y) for count in counters]
step(x), step(x), jax.effects_barrier()
print(*(count() for count in counters))
"""
    for _ in range(2):
        assert "rewrote 1 of 1" in run(script, printed="2 2 2 2\n")


@pytest.mark.parametrize(
    ("words", "variables"),
    [
        (["--no-cache"], {}),
        ([], {"JAXFUSE_CACHE_DIR": "off"}),
        ([], {"JAXFUSE_DISABLE": "1"}),
        ([], {"JAX_ENABLE_COMPILATION_CACHE": "false"}),
        ([], {"XLA_FLAGS": "--xla_dump_to=dumped"}),
    ],
)
def test_it_can_be_turned_off(run, words, variables):
    assert "cache of compiled programs is off" in run(SCRIPT, *words, **variables)
    assert not run.root.exists() and not (run.place / "off").exists()


def test_it_is_off_in_a_job_of_several_processes(run):
    script = "import jax\njax.process_count = lambda: 2\n" + SCRIPT
    assert "several processes" in run(script) and not run.root.exists()


@pytest.mark.parametrize("when", ["variable", "at once", "after a compilation", "after disable"])
def test_the_users_own_cache_wins_with_its_own_settings(run, when):
    own = run.place / "own"
    own.mkdir()
    (old := own / "old-cache").write_text("the user's")
    set_up = f"jax.config.update('jax_compilation_cache_dir', {str(own)!r})"
    before = "jnp.tan(0.0); assert not jax.config.jax_compilation_cache_dir"
    lines = {
        "variable": "",
        "at once": set_up,
        "after a compilation": f"{before}; {set_up}",
        "after disable": f"{before}; import jaxfuse; jaxfuse.disable(); {set_up}",
    }
    script = f"""{START}
{lines[when]}
assert jax.config.jax_persistent_cache_min_compile_time_secs == 1
jax.config.update("jax_persistent_cache_min_compile_time_secs", 99)
sine = jnp.sin(0.0)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
print(predict(x, heads), sine, jnp.cos(0.0))
"""
    run(script, JAX_COMPILATION_CACHE_DIR=str(own) if when == "variable" else None)
    names = [path.name.partition("-")[0] for path in own.glob("*-cache")]
    assert sorted(names) == ["jit__lambda", "jit_cos", "old"] and old.read_text() == "the user's"
    assert [x.name.partition("-")[0] for x in run.entries()] == ["jit_tan"] * ("after" in when)


@pytest.mark.parametrize(("place", "mode"), [("", 0o777), ("", 0o770), ("compiled", 0o1777)])
def test_a_folder_that_others_can_write_to_is_refused(run, place, mode):
    (run.root / place).mkdir(parents=True)
    (run.root / place).chmod(mode)
    assert "other users can write" in run() and run.warnings == 1 and not run.entries()


def test_a_refusal_does_not_end_a_script_whose_warnings_are_errors(run):
    run.root.mkdir()
    run.root.chmod(0o777)
    assert "other users can write" in run(
        "import warnings\nwarnings.simplefilter('error')" + SCRIPT
    )


def test_a_refusal_covers_a_folder_that_others_can_replace(tmp_path):
    tmp_path.chmod(0o777)
    with pytest.raises(PermissionError, match="other users can write"):
        folder.prepared(tmp_path / "a" / "cache")
    tmp_path.chmod(0o1777)
    assert folder.prepared(tmp_path / "a" / "cache").is_dir()


def test_another_processor_has_another_folder(tmp_path, monkeypatch):
    here, lines = folder.prepared(tmp_path), machine._model_and_features()
    monkeypatch.setattr(machine, "_model_and_features", lambda: [*lines, "one more feature"])
    assert folder.prepared(tmp_path) != here


@pytest.mark.parametrize("cap", [("MOST_BYTES", 35), ("MOST_ENTRIES", 3)])
def test_the_entries_used_longest_ago_are_pruned_and_nothing_else(tmp_path, monkeypatch, cap):
    own = folder.prepared(tmp_path)
    (other := own.with_name("another machine")).mkdir()
    files = [place / str(i) for i, place in enumerate([tmp_path, own, other, own, other, own])]
    for age, file in enumerate(files):
        file.write_bytes(bytes(10))
        os.utime(file, (age, age))
    monkeypatch.setattr(folder, *cap)
    folder.prepared(tmp_path)
    assert [file.exists() for file in files] == [True, False, False, True, True, True]


def test_several_processes_at_once(run):
    (run.place / "script.py").write_text(SCRIPT)
    for process in [run.start() for _ in range(4)]:
        run.finish(process)
        assert run.warnings <= 1
    run()
    run.assert_silent_and_warm()


def test_a_full_disk(run):
    for _ in range(2):
        assert "No more were stored, since writing failed" in run(SMALL_FILES + SCRIPT)
        assert run.warnings <= 1 and not run.entries()
    script = SMALL_FILES + "import jax.numpy as jnp\nprint(352.0, jnp.sin(0.0), jnp.cos(0.0))"
    assert "writing failed" in run(script) and run.warnings == 1 and not run.entries()


@pytest.mark.skipif(not Path("/proc/self").exists(), reason="needs a folder that root cannot write")
def test_a_read_only_home(run):
    summary = run(SCRIPT, HOME="/proc/self", XDG_CACHE_HOME=None, JAXFUSE_CACHE_DIR=None)
    assert run.warnings == 1 and "Set JAXFUSE_CACHE_DIR" in summary


def test_a_process_that_is_killed_while_it_writes(run):
    dying = "import signal\nsignal.signal(signal.SIGXFSZ, signal.SIG_DFL)" + SMALL_FILES
    dying += "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\nimport jax\njax.numpy.sin(0.0)"
    run(dying, printed="", status=-signal.SIGXFSZ)
    assert [entry.stat().st_size for entry in run.entries()] == [1000]
    assert "stored 3" in run() and not run.warnings
    run.assert_silent_and_warm()


def test_damaged_entries_are_replaced(run):
    run()
    assert len(run.entries()) == 4
    damages = [lambda x: b"", lambda x: x[:-30], bytes.swapcase, lambda x: x[:9] + b"?" + x[9:]]
    for entry, damage in zip(run.entries(), damages):
        entry.write_bytes(damage(entry.read_bytes()))
    assert "loaded 0 and stored 3" in run() and not run.warnings
    run.assert_silent_and_warm()


def test_whole_entries_that_jax_cannot_load_cost_one_warning(run):
    run()
    for entry in run.entries("*-cache"):
        seals.seal(entry, 1.0, b"no executable")
    run()
    assert run.warnings == 1
    assert "loaded 2 and stored 1" in run() and not run.warnings


def test_the_folder_may_be_deleted_during_a_run(run):
    run(f"{START}jnp.tan(0.0)\nimport shutil\nshutil.rmtree('cache')\n{SCRIPT}")
    assert run.warnings <= 1


def test_a_loaded_program_can_be_saved_by_the_script(run):
    script = f"""{START}
predict(x, heads)
compiled = predict.lower(x, heads).compile()
from jax.experimental import serialize_executable as saving
print(saving.deserialize_and_load(*saving.serialize(compiled))(x, heads))
"""
    run(script, printed="352.0\n")
    assert "loaded 1" in run(script, printed="352.0\n")


def test_large_constants_are_not_stored(run):
    script = f"""{START}
weights = np.random.default_rng(0).random((4096, 2048), "f")
print(jax.jit(lambda x: (x @ weights).shape[0] + 0 * (x @ weights).sum())(np.ones((3, 4096), "f")))
"""
    run(script, printed="3.0\n")
    assert sum(entry.stat().st_size for entry in run.entries()) < 2**20


def test_threads_compile_at_once_and_leave_no_setting_behind(run):
    script = f"""{START}
from concurrent.futures import ThreadPoolExecutor
before = dict(jax.config.values)
print(sum(ThreadPoolExecutor(4).map(lambda n: int(jnp.sum(np.ones(n, "i"))), range(1, 13))))
assert dict(jax.config.values) == before
"""
    assert "stored 12" in run(script, printed="78\n")
    assert "loaded 12" in run(script, printed="78\n")


@settings(derandomize=True, deadline=None, database=None)
@given(st.binary(max_size=60), st.floats(0, 1e4), st.data())
def test_a_seal_opens_only_if_no_byte_has_changed(tmp_path_factory, content, seconds, data):
    entry = tmp_path_factory.getbasetemp() / "sealed"
    size = seals.seal(entry, seconds, content)
    assert seals.opened(entry) == (content, seconds)
    whole, place = bytearray(entry.read_bytes()), data.draw(st.integers(0, size - 1))
    whole[place] ^= data.draw(st.integers(1, 255))
    entry.write_bytes(whole[:place] if data.draw(st.booleans()) else whole)
    assert seals.opened(entry) is None and not entry.exists()


def test_a_seal_of_format_1_opens(tmp_path):
    entry = shutil.copy(Path(__file__).parents[1] / "samples" / "seal_format_1.bin", tmp_path)
    assert seals.opened(Path(entry)) == (b"an entry", 0.25)
