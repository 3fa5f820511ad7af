"""Generate text with SmolLM2-135M-Instruct, as written and packed, and print tokens per second.

python -m benchmarks.generate [--batch 1] [--model NAME_OR_FOLDER] [PROMPT]
"""

import argparse
import statistics
from functools import partial

import jax
import jax.numpy as jnp
import jaxfuse
import numpy as np
from jaxfuse._base import timing

from benchmarks import variants
from benchmarks.models import llama

END_OF_TURN = 2


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--model", default=llama.DEFAULT)
    options = parser.parse_args()
    if options.batch < 1 or options.tokens < 1:
        parser.error("--batch and --tokens must be at least 1")

    config, params, tokenizer = llama.load(options.model)
    prompt = np.tile(llama.chat_prompt(tokenizer, options.prompt), (options.batch, 1))
    cache = llama.empty_cache(config, options.batch, prompt.shape[1] + options.tokens)
    extend = partial(llama.extend, config)
    one_token = jnp.asarray(prompt[:, :1]), cache, jnp.int32(prompt.shape[1])
    plan = jaxfuse.prepack(extend, params, *one_token)
    versions = {
        "jax.jit": (jax.jit(extend), params),
        "packed": (jax.jit(plan.apply), plan.pack(params)),
    }

    plain, packed = (
        llama.generate(*version, cache, prompt, options.tokens) for version in versions.values()
    )
    answer = np.asarray(packed[0]).tolist()
    print(
        tokenizer.decode(answer[: answer.index(END_OF_TURN)] if END_OF_TURN in answer else answer)
    )
    print(f"\nThe same tokens both ways: {np.array_equal(plain, packed)}")
    calls = [partial(step, weights, *one_token) for step, weights in versions.values()]
    times = timing.race([*calls, variants.reading(params).call], 25)
    for name, seconds in zip([*versions, "reading the weights once"], times):
        step, speedup = statistics.median(seconds), timing.speedup(times[0], seconds)[1]
        print(f"{name:25}{options.batch / step:6.1f} tokens/s {1e3 * step:6.1f} ms {speedup:5.2f}x")


if __name__ == "__main__":
    main()
