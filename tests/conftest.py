import contextlib
import os
import zlib

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 4)
os.environ["JAXFUSE_STRICT"] = "1"
# Compiling is most of the cost. This spares LLVM's work, and leaves XLA's passes and buffers alone.
os.environ["XLA_FLAGS"] = f"--xla_backend_optimization_level=0 {os.environ.get('XLA_FLAGS', '')}"

IN_EVERY_SHARE = ("test_promises.py", "test_jax_contract.py")


def pytest_addoption(parser):
    parser.addoption(
        "--share",
        metavar="K/N",
        help=f"run share K of N, each of which includes {' and '.join(IN_EVERY_SHARE)}",
    )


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
def own_tuning_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXFUSE_CACHE_DIR", str(tmp_path / "tuning"))


@pytest.fixture(autouse=True)
def merges_are_counted_under_every_policy(request):
    import dropin
    import rigged

    is_rigged = dropin.MERGES_EXPECTED and dropin.OPTIONS["policy"] != "always"
    is_dropin = request.path.name.startswith("test_dropin_")
    with rigged.every_merge_wins() if is_rigged and is_dropin else contextlib.nullcontext():
        yield
