import os

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 4)
os.environ["JAXFUSE_STRICT"] = "1"


@pytest.fixture(autouse=True)
def own_tuning_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXFUSE_CACHE_DIR", str(tmp_path / "tuning"))
