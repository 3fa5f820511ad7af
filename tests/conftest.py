import contextlib
import os
import secrets
import zlib
from collections import Counter, defaultdict

import jax
import pytest

# Most tests expect a CPU's choices, also on a machine that has a GPU.
jax.config.update("jax_platforms", os.environ.setdefault("JAX_PLATFORMS", "cpu"))
jax.config.update("jax_num_cpu_devices", 4)
os.environ["JAXFUSE_STRICT"] = "1"

IN_EVERY_SHARE = ("test_promises.py", "test_jax_contract.py")
# These hold the promises as users compile them, or run for longer than they compile.
FULLY_OPTIMISED = (*IN_EVERY_SHARE, "test_real_models.py", "test_neighbours.py")


def pytest_addoption(parser):
    parser.addoption(
        "--share",
        metavar="K/N",
        help=f"run share K of N, each of which includes {' and '.join(IN_EVERY_SHARE)}",
    )
    parser.addoption(
        "--all-neighbours",
        action="store_true",
        help="try every neighbour of every rule's examples, from a fresh seed",
    )


def pytest_configure(config):
    """A seed is drawn before xdist starts its workers, so that they all collect the same tests."""
    if config.getoption("--all-neighbours") or int(os.environ.get("JAXFUSE_FUZZ_EXAMPLES", "0")):
        os.environ.setdefault("JAXFUSE_FUZZ_SEED", str(secrets.randbelow(10**9)))


def pytest_terminal_summary(terminalreporter):
    """How often each rule fired on its neighbours, so that none passes by never firing."""
    tallies = defaultdict(Counter)
    for report in terminalreporter.getreports("passed") + terminalreporter.getreports("failed"):
        noted = dict(report.user_properties)
        if "rule" in noted:
            tallies[noted["rule"]][noted.get("outcome", "FAILED")] += 1
    if tallies:
        terminalreporter.section(f"neighbours, from seed {os.environ.get('JAXFUSE_FUZZ_SEED', 0)}")
    for rule, tally in sorted(tallies.items()):
        counts = ", ".join(f"{count} {outcome}" for outcome, count in sorted(tally.items()))
        terminalreporter.line(f"{rule:44}{counts}")


# First, since xdist adds its groups to the tests' ids.
@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if share := config.getoption("--share"):
        index, count = map(int, share.split("/"))
        if not 1 <= index <= count:
            raise pytest.UsageError(f"--share {share}: K must be from 1 to N")
        others = {
            item
            for item in items
            if item.path.name not in IN_EVERY_SHARE and _lot(item) % count != index - 1
        }
        config.hook.pytest_deselected(items=list(others))
        items[:] = [item for item in items if item not in others]


def _lot(item):
    """The same on every JAX, and for tests that share a pretrained model or a reference result."""
    if group := item.get_closest_marker("xdist_group"):
        name = group.args[0]
    else:
        name = item.callspec.id if item.path.name == "test_models.py" else item.nodeid
    return zlib.crc32(name.encode())


@pytest.fixture(autouse=True)
def quick_compilation(request):
    """Compiling is most of the cost. This spares LLVM's work, and leaves XLA's buffers alone."""
    is_quick = request.path.name not in FULLY_OPTIMISED
    jax.config.update("jax_disable_most_optimizations", is_quick)


@pytest.fixture(autouse=True)
def own_tuning_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXFUSE_CACHE_DIR", str(tmp_path / "tuning"))


@pytest.fixture(autouse=True)
def no_program_of_an_earlier_test():
    """That one may have been rigged."""
    from jaxfuse._transform.jits import sharing

    sharing._by_function.clear()


@pytest.fixture(autouse=True)
def merges_are_counted_under_every_policy(request):
    # Not at the top: they import jaxfuse, which must see the settings above.
    import dropin
    import rigged

    is_rigged = dropin.MERGES_EXPECTED and dropin.OPTIONS["policy"] != "always"
    is_dropin = request.path.name.startswith("test_dropin_")
    with rigged.every_merge_wins() if is_rigged and is_dropin else contextlib.nullcontext():
        yield


@pytest.fixture(autouse=True)
def packing_wins(request, monkeypatch):
    """No test of ours may depend on a clock. Those of the race itself pass one in."""
    from jaxfuse._base.steps import BOLD
    from jaxfuse._engine.racing.verdicts import Verdict
    from jaxfuse._packing import choose

    if "race" not in request.path.name and request.path.parent.name != "acceptance":
        monkeypatch.setattr(choose, "_verdict", lambda *_: Verdict(BOLD, ""))


@pytest.fixture
def every_rewrite_wins():
    import rigged

    with rigged.every_rewrite_wins():
        yield


@pytest.fixture
def call_times(monkeypatch):
    """The seconds that a real call of each program is to take."""
    from jaxfuse._transform.watching.first_calls import FirstCalls

    seconds, note = {}, FirstCalls._note_time
    monkeypatch.setattr(FirstCalls, "_note_time", lambda s, t, _: note(s, t, seconds[t.program]))
    return seconds
