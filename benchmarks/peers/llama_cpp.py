"""llama.cpp on the same weights, with as many threads as XLA has. Only its speed is read."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

import gguf
import numpy as np

from benchmarks.models import llama

Types = gguf.GGMLQuantizationType
TYPES = {"float32": Types.F32, "bfloat16": Types.BF16, "float16": Types.F16, "int8": Types.Q8_0}
NAMES = {"attention_norm": "attn_norm", "mlp_norm": "ffn_norm", "out": "attn_output"}
NAMES |= {name: f"attn_{name}" for name in "qkv"}
NAMES |= {name: f"ffn_{name}" for name in ("gate", "up", "down")}


def tokens_per_second(program: Path, model: str, dtype: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        write(path := Path(folder, "model.gguf"), model, dtype)
        threads = len(os.sched_getaffinity(0))
        command = f"-p 0 -n 64 -r 5 -t {threads} -o json".split()
        (result,) = json.loads(subprocess.check_output([program, "-m", path, *command]))
    return float(np.median(result["samples_ts"]))


def write(path: Path, model: str, dtype: str) -> None:
    """With no vocabulary, since the benchmark feeds it token numbers."""
    config, params, _ = llama.load(model)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab)
    writer.add_context_length(2048)
    writer.add_embedding_length(config.width)
    writer.add_feed_forward_length(config.hidden)
    writer.add_block_count(config.layers)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_layer_norm_rms_eps(config.norm_epsilon)
    writer.add_rope_freq_base(config.rope_theta)
    tensors = {"token_embd": params["embedding"], "output_norm": params["final_norm"]}
    for index, layer in enumerate(params["layers"]):
        tensors |= {f"blk.{index}.{NAMES[name]}": w.T for name, w in layer.items()}
    for name, w in tensors.items():
        # As in `llama.quantised`, the embedding is not in int8.
        kind = Types.F32 if w.ndim == 1 or (dtype, name) == ("int8", "token_embd") else TYPES[dtype]
        stored = gguf.quants.quantize(np.ascontiguousarray(w), kind)
        writer.add_tensor(f"{name}.weight", stored, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
