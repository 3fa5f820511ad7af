"""`flax.nnx`, or where Flax lags behind JAX, a stand-in that skips each test that touches it."""

import pytest


class Missing:
    # So that a test file can still define its modules.
    Module = object

    def __init__(self, error):
        self.reason = f"Flax NNX cannot be imported on this JAX: {error}"

    def __getattr__(self, name):
        if name.startswith("_"):  # Collection probes every global.
            raise AttributeError(name)
        pytest.skip(self.reason)


try:
    from flax import nnx
except ImportError as error:
    nnx = Missing(error)
