"""Generate text with SmolLM2-135M-Instruct, and print tokens per second, with and without jaxfuse.

    python -m benchmarks.generate [--type float32,bfloat16,int8] [--batch 1] [PROMPT]

Several types are timed in one race. With --llama-bench, llama.cpp is timed in the same run.
"""

import argparse
import statistics
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import jaxfuse
import numpy as np
from jaxfuse._base import ratios, timing

from benchmarks import variants
from benchmarks.models import llama

END_OF_TURN = 2
TYPES = ("float32", "bfloat16", "float16", "int8")


def decoding_steps(options: Any, dtype: str) -> dict[tuple[str, str], timing.Call]:
    """A call for one token in each version. It prints what they generate."""
    computed = "float32" if dtype == "int8" else dtype
    config, params, tokenizer = llama.load(options.model, computed)
    params = llama.quantised(params) if dtype == "int8" else params
    prompt = np.tile(llama.chat_prompt(tokenizer, options.prompt), (options.batch, 1))
    cache = llama.empty_cache(config, options.batch, prompt.shape[1] + options.tokens, computed)
    extend = partial(llama.extend, config)
    one_token = jnp.asarray(prompt[:, :1]), cache, jnp.int32(prompt.shape[1])
    plan = jaxfuse.prepack(extend, params, *one_token)
    versions = {
        "jax.jit": (jax.jit(extend), params),
        "decorated": (jax.jit(jaxfuse.combine_parallel(extend)), params),
        "packed": (jax.jit(plan.apply), plan.pack(params)),
    }
    plain, packed = (
        llama.generate(*versions[name], cache, prompt, options.tokens)
        for name in ("jax.jit", "packed")
    )
    answer = np.asarray(packed[0]).tolist()
    answer = answer[: answer.index(END_OF_TURN)] if END_OF_TURN in answer else answer
    same = int(np.cumprod(np.all(plain == packed, 0)).sum())
    print(f"{dtype}: {tokenizer.decode(answer)}")
    print(f"The first {same} of {options.tokens} tokens are the same under jax.jit.\n")
    return {(dtype, name): partial(*version, *one_token) for name, version in versions.items()}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--type", "--dtype", default="float32", help=f"of {', '.join(TYPES)}")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--model", default=llama.DEFAULT, help="a name on the hub, or a folder")
    parser.add_argument("--llama-bench", type=Path, help="llama.cpp's program; needs `gguf`")
    options = parser.parse_args()
    if options.batch < 1 or options.tokens < 1:
        parser.error("--batch and --tokens must be at least 1")
    if not set(types := options.type.split(",")) <= set(TYPES):
        parser.error(f"--type must be among {', '.join(TYPES)}")
    if options.llama_bench and options.batch > 1:
        parser.error("--llama-bench times one sequence: leave out --batch")

    calls = {key: call for dtype in types for key, call in decoding_steps(options, dtype).items()}
    times = dict(zip(calls, variants.timed(list(calls.values()), 25)))
    for (dtype, name), seconds in times.items():
        speedup = ratios.speedup(times[dtype, "jax.jit"], seconds)[1]
        rate = options.batch / statistics.median(seconds)
        print(f"{dtype:9}{name:10}{rate:6.1f} tokens/s {speedup:5.2f}x")
    for dtype in types if options.llama_bench else ():
        from benchmarks.peers import llama_cpp

        rate = llama_cpp.tokens_per_second(options.llama_bench, options.model, dtype)
        print(f"{dtype:9}llama.cpp {rate:6.1f} tokens/s")


if __name__ == "__main__":
    main()
