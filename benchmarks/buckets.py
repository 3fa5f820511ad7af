"""One exported, serialised and reloaded function with buckets, against its two fixed forms.

python -m benchmarks.buckets
"""

from functools import partial

import jax
import jax.numpy as jnp
import jaxfuse
from jaxfuse._base import ratios

from benchmarks import variants
from benchmarks.workloads import normal, weight

VIEWS, WIDTH = 8, 512
SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256, 1024, 4096)


def encode(w: jax.Array, xs: list[jax.Array]) -> list[jax.Array]:
    """Few rows gain from one pass over the weight; many rows only pay for the copies."""
    return [jnp.tanh(x @ w) for x in xs]


def main() -> None:
    w = weight(WIDTH, WIDTH)
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"rows, {WIDTH}"), jnp.float32)
    forms = [
        encode,
        jaxfuse.combine_parallel(encode, policy="always"),
        jaxfuse.combine_parallel(encode, buckets={"xs": {0: jaxfuse.exp_buckets(1, 4096)}}),
    ]
    saved = [jax.export.export(jax.jit(form))(w, [x] * VIEWS).serialize() for form in forms]
    loaded = [jax.jit(jax.export.deserialize(blob).call) for blob in saved]
    print(f"JAX {jax.__version__}. Speed-up over the unmerged form:")
    print("| rows | merged | buckets | buckets over the better |\n| --: | --: | --: | --: |")
    for rows in SIZES:
        xs = [normal(rows, WIDTH) for _ in range(VIEWS)]
        base, *times = variants.timed([partial(fn, w, xs) for fn in loaded], 41)
        merged, bucketed = (ratios.speedup(base, t)[1] for t in times)
        against = ratios.speedup(times[0] if merged > 1 else base, times[1])[1]
        print(f"| {rows} | {merged:.2f} | {bucketed:.2f} | {against:.2f} |", flush=True)


if __name__ == "__main__":
    main()
