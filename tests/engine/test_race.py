"""The race under "measure", and the tuning cache. A scripted clock stands in for the real one."""

import itertools
import json
import socket
import subprocess
import sys
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import jaxfuse
import numpy as np
import pytest
import rigged
from checks import assert_same, random
from counting import count_dots
from jax import lax
from jaxfuse._base import timing
from jaxfuse._base.machine import cache_folder
from jaxfuse._engine.racing import made_up, race, results, tuning_cache
from jaxfuse._graph.builder import Builder


def project(x, weights):
    return [x @ w for w in weights]


def project_args(rows=24):
    """A group that is estimated to gain, but too little for "auto"."""
    return random((rows, 32), [(32, 16), (32, 24), (32, 16)])


def narrow_heads():
    """A group that "auto" merges."""
    return random((2048, 128), [(128, 2)] * 8)


def measured(fn=project, **options):
    return jaxfuse.combine_parallel(fn, policy="measure", **options)


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(timing, "Clock", lambda: clock)
    clock = rigged.Clock()
    return clock


def forget():
    """As a new process would."""
    tuning_cache._in_memory.clear()


def entries():
    return sorted(cache_folder().glob("*.json"))


@pytest.mark.parametrize(
    ("seconds", "dots"),
    [(lambda dots: dots, 1), (lambda dots: 1 / dots, 3), (lambda dots: 1 + 0.001 * dots, 3)],
    ids=["merged is faster", "original is faster", "within the noise"],
)
def test_the_faster_program_is_kept(clock, seconds, dots):
    clock.seconds_by_dots = seconds
    assert_same(measured()(*project_args()), project(*project_args()))
    assert count_dots(measured(), *project_args()) == dots


@pytest.mark.parametrize(("gain", "least", "most"), [(1.1, 0.85, 1), (1, 0, 0.15), (0.9, 0, 0.01)])
def test_a_small_gain_is_told_from_larger_noise(gain, least, most):
    def wins(seed):
        noise, times = np.random.default_rng(seed), {"favourite": [], "rival": []}
        while not race.is_over(times, is_late=False):
            times["favourite"].append(gain * noise.lognormal(0, 0.1))
            times["rival"].append(noise.lognormal(0, 0.1))
        return race.leader(times) == "rival"

    assert least <= np.mean([wins(seed) for seed in range(300)]) <= most


@pytest.mark.parametrize(("make_args", "dots"), [(narrow_heads, 1), (project_args, 3)])
def test_a_tie_goes_to_the_estimate(clock, make_args, dots):
    clock.seconds_by_dots = lambda dots: 1
    assert count_dots(measured(), *make_args()) == dots


def test_a_race_that_stays_unclear_ends_within_the_budget(clock):
    noise = itertools.cycle([1, 2, 2, 1])
    clock.seconds_by_dots, clock.seconds_per_round = lambda dots: next(noise), 2
    assert count_dots(measured(time_budget=30), *project_args()) == 3
    assert 0 < clock.time <= 30 + 2


def test_three_programs_are_compiled_and_the_winner_is_stored_with_its_evidence(clock, monkeypatch):
    def fn(sure, unsure):
        return project(*sure), project(*unsure)

    compiled, jit = [], made_up.jit
    monkeypatch.setattr(made_up, "jit", lambda fn: compiled.append(fn) or jit(fn))
    assert count_dots(measured(fn), narrow_heads(), project_args()) == 2
    assert (len(compiled), clock.races) == (3, 1)
    entry = json.loads(*map(Path.read_text, entries()))
    programs = entry["programs"]
    assert entry["winner"] == "bold"
    assert {name: own["seconds"] for name, own in programs.items()} == {
        "as written": 11,
        "estimated": 4,
        "bold": 2,
    }
    assert [*programs["estimated"]["rewrites"]] == [
        "shared:" + " dot_general(float32[2048,128], float32[128,2])" * 8
    ]


def test_a_winner_is_not_applied_to_other_rewrites_than_those_that_won(clock):
    assert count_dots(measured(), *narrow_heads()) == 1
    (entry,) = entries()
    entry.write_text(entry.read_text().replace("float32", "bfloat16"))
    forget()
    clock.seconds_by_dots = lambda dots: 1 / dots
    assert (count_dots(measured(), *narrow_heads()), clock.races) == (8, 2)


def test_a_program_that_gives_other_results_cannot_win(clock, monkeypatch):
    split = Builder.split
    monkeypatch.setattr(Builder, "split", lambda *args: split(*args)[::-1])
    assert_same(measured()(*narrow_heads()), project(*narrow_heads()))
    report = jaxfuse.explain(measured(), *narrow_heads())
    assert report.dots_after == 8 and "other results" in report.notes[0]


ONES = np.ones(1000, np.float32)
RESULTS = {
    "rounding": (ONES, ONES * (1 + 1e-6), True),
    "a NaN in both": (ONES * np.nan, ONES * np.nan, True),
    "a factor": (ONES, ONES * 1.01, False),
    "a new NaN": (ONES, ONES * np.nan, False),
    "other integers": (np.arange(3), np.ones(3, int), False),
}


@pytest.mark.parametrize("name", RESULTS)
def test_which_results_agree(name):
    expected, found, agree = RESULTS[name]
    jaxpr, inputs = jax.make_jaxpr(jnp.sin)(1.0).jaxpr, [np.float32(1)]
    checks = results.checked(jaxpr, inputs, lambda _: [expected], [expected], {"ours": [found]})
    assert checks["ours"].differs != agree


def test_made_up_inputs_may_move_an_argmax(clock, monkeypatch):
    def tokens(*args):
        return [jnp.argmax(y) for y in project(*args)]

    split = Builder.split
    monkeypatch.setattr(Builder, "split", lambda *args: split(*args)[::-1])
    assert count_dots(measured(tokens), *narrow_heads()) == 1


def test_with_no_time_the_estimate_stands(clock):
    assert count_dots(measured(time_budget=0), *narrow_heads()) == 1
    assert clock.races == 0


def test_a_warm_cache_measures_nothing_and_explain_reads_it(clock):
    clock.seconds_by_dots = lambda dots: 1 / dots
    assert "will be timed" in str(jaxfuse.explain(measured(), *project_args()))
    assert clock.races == 0
    measured()(*project_args())
    races = clock.races
    forget()
    assert count_dots(measured(), *project_args()) == 3
    report = jaxfuse.explain(measured(), *project_args())
    assert report.dots_after == 3 and "Timed on" in report.notes[0]
    assert clock.races == races


def test_other_sizes_and_options_are_measured_anew(clock):
    for fn, rows in (measured(), 24), (measured(), 25), (measured(rules="shared"), 25):
        fn(*project_args(rows))
    assert len(entries()) == 3


def test_a_bucket_is_measured_once(clock):
    clock.seconds_by_dots = lambda dots: 1 / dots
    fn = measured(buckets={"x": {0: [(20, 26), (26, None)]}})
    assert [count_dots(fn, *project_args(rows)) for rows in (22, 23, 25, 26, 28)] == [3] * 5
    assert len(entries()) == 2


WAYS = {
    "plain": lambda fn: fn,
    "grad": lambda fn: jax.grad(lambda x, ws: sum(jnp.sin(y).sum() for y in fn(x, ws)), (0, 1)),
    "vmap": lambda fn: lambda x, ws: jax.vmap(fn, (0, None))(jnp.stack([x, x]), ws),
}


def entries_after(fn, rows, width):
    x, w = (jax.ShapeDtypeStruct((n, width), jnp.float32) for n in (rows, width))
    jax.jit(fn).lower(x, [w, w])
    return len(entries())


def in_one_bucket():
    return measured(buckets={"x": {0: [(2, None)]}}, rules=())


@pytest.mark.parametrize("way", WAYS)
def test_only_the_bucketed_axis_is_left_out_of_the_key(way):
    fn = WAYS[way](in_one_bucket())
    first = entries_after(fn, 64, 64)
    assert entries_after(fn, 63, 64) == entries_after(fn, 2, 64) == first > 0
    assert entries_after(fn, 4096, 4096) == 2 * first


def test_the_size_of_a_vmap_is_in_the_key_of_a_bucket():
    for size in 5, 6:
        jax.vmap(in_one_bucket(), (0, None))(*random((size, size, 4), [(4, 2), (4, 3)]))
    assert len(entries()) == 2


def test_explain_and_compare_find_the_entry_of_a_bucket():
    in_one_bucket()(*project_args(5))
    assert "will be timed" not in str(jaxfuse.explain(in_one_bucket(), *project_args(7)))
    jaxfuse.compare(in_one_bucket(), *project_args(4))
    assert len(entries()) == 1


@pytest.mark.parametrize(
    "damage",
    [
        *(
            "",
            "{",
            "[]",
            '{"format": 3}',
            '{"format": 2, "winner": "bold", "summary": "", "programs": []}',
        ),
        pytest.param("[" * 100_000, id="nested"),
    ],
)
def test_a_damaged_entry_costs_a_warning_and_a_new_measurement(clock, damage):
    measured()(*project_args())
    (entry,) = entries()
    good = entry.read_text()
    entry.write_text(damage)
    forget()
    with pytest.warns(UserWarning, match="measures again"):
        assert count_dots(measured(), *project_args()) == 1
    assert entry.read_text() == good


def test_a_folder_that_cannot_be_written_costs_a_warning(clock, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("JAXFUSE_CACHE_DIR", str(tmp_path / "file" / "cache"))
    with pytest.warns(UserWarning, match="JAXFUSE_CACHE_DIR"):
        assert count_dots(measured(), *project_args()) == 1


def test_the_cache_can_be_turned_off(clock, tmp_path, monkeypatch):
    monkeypatch.setenv("JAXFUSE_CACHE_DIR", "off")
    monkeypatch.chdir(tmp_path)
    forget()
    with warnings.catch_warnings(action="error"):
        assert count_dots(measured(), *project_args()) == 1
    assert list(tmp_path.iterdir()) == []


def test_a_sample_of_each_format_opens_or_is_measured_again(monkeypatch):
    monkeypatch.setenv("JAXFUSE_CACHE_DIR", str(Path(__file__).parents[1] / "samples"))
    assert tuning_cache.load("tuning_format_2")["winner"] == "estimated"
    with pytest.warns(UserWarning, match="another format.*measures again"):
        assert tuning_cache.load("tuning_format_1") is None


def test_racing_processes_leave_one_whole_entry_despite_a_killed_writer():
    leftover = cache_folder() / "tmpkilled"
    leftover.mkdir(parents=True)
    (leftover / "entry").write_text('{"form')
    script = """
import jax.numpy as jnp, jaxfuse
fn = jaxfuse.combine_parallel(lambda x, ws: [x @ w for w in ws], policy="measure")
print(fn(jnp.ones((3, 5)), [jnp.ones((5, n)) for n in (2, 3)])[1].sum())
"""
    command = [sys.executable, "-W", "error::UserWarning", "-c", script]
    racers = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(2)]
    assert [float(racer.communicate()[0]) for racer in racers] == [45, 45]
    (entry,) = entries()
    assert json.loads(entry.read_text())["format"] == 2
    written = entry.stat().st_mtime_ns
    subprocess.run(command, check=True, capture_output=True)
    assert entry.stat().st_mtime_ns == written


def printing(x, weights):
    jax.debug.print("called")
    return project(x, weights)


def looping(x, weights):
    return project(lax.while_loop(lambda x: x.max() < 0.2, lambda x: x, x), weights)


def calling_back(x, weights):
    return project(
        jax.pure_callback(lambda x: x, jax.ShapeDtypeStruct(x.shape, x.dtype), x), weights
    )


def test_a_while_loop_is_measured_even_if_made_up_inputs_would_never_end_it(clock):
    clock.seconds_by_dots = lambda dots: 1 / dots
    assert_same(jax.jit(measured(looping))(*narrow_heads()), project(*narrow_heads()))
    report = jaxfuse.explain(measured(looping), *narrow_heads())
    assert "Timed on" in report.notes[0] and report.dots_after == 8


def test_a_program_too_slow_for_the_budget_is_not_raced_nor_tried_again(clock):
    clock.seconds_per_look = 4
    assert count_dots(measured(time_budget=30), *narrow_heads()) == 1
    forget()
    assert "longer than time_budget" in jaxfuse.explain(measured(), *narrow_heads()).notes[0]
    assert clock.races == 0


@pytest.mark.parametrize(("fn", "why"), [(printing, "effects"), (calling_back, "outside JAX")])
def test_what_cannot_be_measured_unseen_is_left_to_auto(clock, fn, why):
    assert_same(measured(fn)(*narrow_heads()), project(*narrow_heads()))
    report = jaxfuse.explain(measured(fn), *narrow_heads())
    assert why in report.notes[0] and "the cost model decides" in report.notes[0]
    assert (clock.races, report.dots_after) == (0, 1)


def test_sharded_inputs_are_measured_on_their_mesh(clock):
    mesh = jax.make_mesh((4,), ("d",), (jax.sharding.AxisType.Auto,))
    x, weights = project_args(96)
    x = jax.device_put(x, jax.NamedSharding(mesh, jax.P("d")))
    assert_same(measured()(x, weights), project(x, weights))
    assert clock.races > 0 and count_dots(measured(), x, weights) == 1


def test_an_argument_that_must_grow_with_a_bucketed_one_shares_its_entry(clock):
    def fn(x, weights, labels):
        return [y * labels[:, None] for y in project(x, weights)]

    fused = measured(fn, buckets={"x": {0: [(20, 30)]}})
    for rows in 22, 24, 25:
        assert count_dots(fused, *project_args(rows), jnp.ones(rows)) == 1
    assert len(entries()) == 1


def test_two_processes_with_different_caches_build_one_program(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    worker = Path(__file__).with_name("distributed_worker.py")
    commands = [
        [sys.executable, worker, str(port), str(rank), tmp_path / str(rank)] for rank in (0, 1)
    ]
    workers = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for command in commands]
    try:
        outputs = [worker.communicate(timeout=240)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    first, second = (
        [line for line in text.splitlines() if line.startswith("step")] for text in outputs
    )
    assert first == second and len(first) == 3
    dots, losses = zip(*((int(line.split()[1]), float(line.split()[2])) for line in first))
    # The first process's cache says to merge, and then not to. The other's says the opposite.
    assert dots[1] < dots[2]
    assert losses == pytest.approx([losses[0]] * 3, rel=1e-5)
