"""`python -m jaxfuse`: merge a small model's training step, and time it."""

from typing import Any

import jax
import jax.numpy as jnp
import jaxfuse
import numpy as np
from jax import lax

WIDTH, STEPS, BATCH = 256, 64, 2


def loss(params: dict[str, Any], xs: jax.Array) -> jax.Array:
    """An LSTM as a textbook has it, with eight dots in each step."""

    def step(state: Any, x: jax.Array) -> Any:
        c, h = state
        i, f, g, o = (x @ params[gate]["x"] + h @ params[gate]["h"] for gate in "ifgo")
        c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return (c, h), h

    zeros = jnp.zeros_like(xs[0])
    return jnp.mean(lax.scan(step, (zeros, zeros), xs)[1] ** 2)


def main() -> None:
    rng = np.random.default_rng(0)

    def normal(*shape: int) -> jax.Array:
        return jnp.asarray(rng.normal(size=shape), jnp.float32)

    params = {g: {side: normal(WIDTH, WIDTH) / WIDTH**0.5 for side in "xh"} for g in "ifgo"}
    xs = normal(STEPS, BATCH, WIDTH)
    train_step = jaxfuse.combine_parallel(jax.value_and_grad(loss))
    print(f"One training step of an LSTM: width {WIDTH}, {STEPS} steps, batch {BATCH}.\n")
    print(jaxfuse.explain(train_step, params, xs), end="\n\n", flush=True)
    print(jaxfuse.compare(train_step, params, xs))


if __name__ == "__main__":
    main()
