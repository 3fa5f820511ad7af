import jax
import pytest

jax.config.update("jax_num_cpu_devices", 4)


@pytest.fixture(autouse=True)
def own_tuning_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXFUSE_CACHE_DIR", str(tmp_path / "tuning"))
