"""The command with no script: merge a small model's training step, and time it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxfuse._transform.decorating.decorator import combine_parallel
from jaxfuse._transform.inspecting.inspection import compare, explain

TASKS, WIDTH, BATCH = 32, 512, 1024


def loss(heads: list[dict[str, jax.Array]], features: jax.Array, labels: jax.Array) -> jax.Array:
    """One yes-or-no question for each task, written the readable way."""
    answers = jnp.stack([jax.nn.log_softmax(features @ head["w"] + head["b"]) for head in heads])
    return -jnp.mean(answers * labels)


def run(**options: Any) -> None:
    rng = np.random.default_rng(0)

    def normal(*shape: int) -> jax.Array:
        return jnp.asarray(rng.normal(size=shape), jnp.float32)

    heads = [{"w": normal(WIDTH, 2) / WIDTH**0.5, "b": normal(2)} for _ in range(TASKS)]
    args = heads, normal(BATCH, WIDTH), jax.nn.one_hot(rng.integers(2, size=(TASKS, BATCH)), 2)
    train_step = combine_parallel(jax.value_and_grad(loss), **options)
    print(f"One training step of {TASKS} classifier heads on {BATCH} rows of features.\n")
    print(explain(train_step, *args), end="\n\n", flush=True)
    print(compare(train_step, *args))
