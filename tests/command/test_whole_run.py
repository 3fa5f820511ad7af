"""The verdict on a whole run, from scripted times."""

import pytest
from jaxfuse._base.ledger import Seconds
from jaxfuse._base.reports.report import Report
from jaxfuse._base.steps import ESTIMATED, WRITTEN, Step, Watch
from jaxfuse._command import verdict, whole_run
from jaxfuse._command.summary import Summary


@pytest.fixture(autouse=True)
def every_step_is_rewritten(monkeypatch):
    monkeypatch.setattr(verdict, "_in_words", lambda _: verdict.Counter(["rewritten"]))


def watched(plain, ours, seconds):
    """A run with 1,000 calls of one step, of which five ran as written."""
    step = Step("step", 1000, reports={ESTIMATED: Report(2, 1, ())}, rewriting=0.25)
    step.times.update({WRITTEN: [plain] * 5, ESTIMATED: [ours] * 5})
    step.timed, step.compiling = [plain, ours] * 5, {WRITTEN: 1.0, ESTIMATED: 1.75}
    watch = Watch(True, False, steps=[step], began=Seconds(), ended=seconds)
    watch.ledger.overhead.update(importing=0.25, rewriting=0.25)
    watch.ledger.comparing = Seconds.of(1.0)
    return watch


def text(watch):
    return " ".join(str(Summary(watch, True)).split())


def test_each_part_is_counted_once_whatever_the_cache_held():
    watch = watched(0.012, 0.002, Seconds(measured=6.05, uncached=9.55, first=9.05, second=5.05))
    found = whole_run.estimate(watch, watch.steps)
    assert found == pytest.approx((17.5, 10, -0.5, 0, 0.5, -0.5, 4, 2, 0))
    assert text(watch).startswith(
        "Verdict: against about 17.5 s under plain python, a first run through jaxfuse would end"
        " about 9.5 s sooner (2.19x), a second run would end about 13.5 s sooner (4.38x), and a"
        " longer run would gain more, since the steps run about 6.00x as fast. Those are estimates."
    )


def test_a_loop_that_is_compiled_once_saves_its_other_compilations():
    loop = Step("loop", 41, compiling={ESTIMATED: 0.15}, rewriting=0.05, shared=40)
    watch = Watch(True, False, steps=[loop], began=Seconds(), ended=Seconds.of(1.0))
    assert "about 4 s sooner" in text(watch) and "too briefly" in text(watch)


def test_a_gain_within_the_noise_is_no_gain():
    words = text(watched(0.0102, 0.01, Seconds.of(31.0)))
    assert words.count("no gain or loss beyond the noise") == 2 and "no clear gain" in words


def test_a_loss_is_called_a_loss():
    watch = watched(0.002, 0.004, Seconds.of(8.0))
    watch.cache.why_off = "it was turned off"
    assert "3 s later" in text(watch) and "a longer run would lose" in text(watch)
    assert "a second run would take as long" in text(watch) and "cache, " not in text(watch)


def test_a_step_that_is_called_once_counts_by_its_check():
    watch = watched(0, 0, Seconds.of(20.0))
    (step,) = watch.steps
    step.times.clear()
    step.calls, step.timed, step.first_call = 1, [10.0], {WRITTEN: 10.0, ESTIMATED: 4.0}
    assert "against about 18 s" in text(watch) and "about 5 s sooner" in text(watch)
    step.first_call.clear()
    assert "no gain or loss in the calls of step, which could not be timed" in text(watch)
