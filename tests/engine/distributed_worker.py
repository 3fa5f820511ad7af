"""One of the two processes in `test_sharded.py`. Arguments: port, rank, cache folder."""

import hashlib
import json
import os
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import jaxfuse
import numpy as np
from jaxfuse._engine.racing import tuning_cache

port, rank, folder = sys.argv[1], int(sys.argv[2]), Path(sys.argv[3])
os.environ["JAXFUSE_CACHE_DIR"] = str(folder)
address = f"127.0.0.1:{port}"
jax.distributed.initialize(
    address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
)
mesh = jax.make_mesh((jax.device_count(),), ("data",), (jax.sharding.AxisType.Auto,))
rng = np.random.default_rng(0)


def array(shape, *spec):
    values = rng.normal(size=shape).astype(np.float32)
    return jax.make_array_from_callback(
        shape, jax.NamedSharding(mesh, jax.P(*spec)), values.__getitem__
    )


def train(weights, x):
    loss, grads = jax.value_and_grad(lambda ws: sum(jnp.mean((x @ w) ** 2) for w in ws))(weights)
    return loss, [w - 0.1 * g for w, g in zip(weights, grads)]


def step():
    lowered = jax.jit(jaxfuse.combine_parallel(train, policy="measure", time_budget=5)).lower(*args)
    text, loss = lowered.as_text(), lowered.compile()(*args)[0]
    print(
        "step",
        text.count("dot_general"),
        float(loss),
        hashlib.sha256(text.encode()).hexdigest(),
        flush=True,
    )


args = [array((16, n)) for n in (2, 3, 4)], array((8, 16), "data")
step()
for first_merges in True, False:
    (entry,) = folder.glob("*.json")
    content = json.loads(entry.read_text())
    content["winner"] = "estimated" if first_merges == (rank == 0) else "as written"
    entry.write_text(json.dumps(content))
    tuning_cache._in_memory.clear()
    step()
