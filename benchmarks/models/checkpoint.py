"""Reads a pretrained model from the Hugging Face hub or from a local folder."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import tokenizers
from huggingface_hub import snapshot_download
from jax.typing import DTypeLike
from safetensors.numpy import load_file

SETTINGS_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
TOKENIZER_FILE = "tokenizer.json"
REQUIRED_FILES = (SETTINGS_FILE, WEIGHTS_FILE, TOKENIZER_FILE)


class Tokenizer(Protocol):
    """What the models use of `tokenizers`, whose class for this differs between versions."""

    def encode(self, text: str, /) -> tokenizers.Encoding: ...

    def decode(self, ids: list[int], /) -> str: ...


@dataclass(frozen=True)
class Checkpoint:
    settings: dict[str, Any]
    tensors: dict[str, np.ndarray]
    tokenizer: Tokenizer
    dtype: DTypeLike

    def array(self, name: str) -> jax.Array:
        return jnp.asarray(self.tensors[name], self.dtype)

    def projection(self, name: str) -> jax.Array:
        """A weight as [in, out], for `x @ w`. PyTorch saves it as [out, in]."""
        return jnp.asarray(np.ascontiguousarray(self.tensors[name].T), self.dtype)

    def require(self, **supported: object) -> None:
        """Refuses a variant of the architecture that would load but compute the wrong thing."""
        for name, expected in supported.items():
            if (found := self.settings.get(name)) != expected:
                raise ValueError(f"{SETTINGS_FILE} has {name}={found!r}; only {expected!r} works")


def locate(source: str | Path) -> Path:
    """The folder that holds the model's files, downloaded first if `source` is a hub name."""
    folder = Path(source).expanduser()
    if not folder.is_dir():
        if isinstance(source, Path) or folder.is_absolute() or source.startswith("."):
            raise FileNotFoundError(f"there is no model folder at {source}")
        folder = Path(snapshot_download(source, allow_patterns=list(REQUIRED_FILES)))
    if missing := [name for name in REQUIRED_FILES if not (folder / name).is_file()]:
        raise FileNotFoundError(f"the model folder {folder} lacks {', '.join(missing)}")
    return folder


def read_tokenizer(path: Path) -> Tokenizer:
    tokenizer = tokenizers.Tokenizer.from_file(str(path))
    # From tokenizers 1.0 on, only the compiled form can encode.
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def read_checkpoint(source: str | Path, dtype: DTypeLike) -> Checkpoint:
    folder = locate(source)
    return Checkpoint(
        settings=json.loads((folder / SETTINGS_FILE).read_text(encoding="utf-8")),
        tensors=load_file(folder / WEIGHTS_FILE),
        tokenizer=read_tokenizer(folder / TOKENIZER_FILE),
        dtype=dtype,
    )
