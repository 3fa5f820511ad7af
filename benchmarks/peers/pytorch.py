"""The LSTM, multitask and Llama workloads as a PyTorch user writes them, with the same weights."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor, nn
from torch._inductor import config as inductor_config
from torch.nn import functional

from benchmarks.workloads import Workload

GATE_ORDER = "ifgo"  # how nn.LSTM stacks its gates, in Flax's names for them


@dataclass(frozen=True)
class TorchStep:
    """A step that stays in PyTorch, so that timing it includes no conversion."""

    run: Callable[[], Any]
    # Arranges the tensors that `run` returns like the JAX step's result.
    arrange: Callable[[Any], Any] = lambda result: result

    def __call__(self) -> Any:
        return self.run()

    def as_jax(self, result: Any) -> Any:
        return jax.tree.map(lambda leaf: jnp.array(leaf.detach().numpy()), self.arrange(result))


def prepare(name: str, work: Workload, *, concat_linear: bool = True) -> TorchStep | None:
    """Return the workload in PyTorch, or None if it has no port; the first call compiles.

    `concat_linear` lets Inductor join frozen linear layers that share an input. PyTorch leaves
    it off on CPUs by default, because it does not always pay.
    """
    torch.set_num_threads(usable_cores())
    train = "_train" in name
    if name.startswith("lstm_"):
        return lstm(train, *work.args)
    if name.startswith("multitask_"):
        return multitask(train, *work.args, concat_linear=concat_linear)
    if name.startswith("llama_decode_"):
        return llama_decode(*work.args, concat_linear=concat_linear)
    return None


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def tensor(array: jax.Array) -> Tensor:
    # The clone lands in PyTorch's own aligned memory, as a user's tensors do.
    return torch.from_numpy(np.array(array, order="C")).clone()


def linear(kernel: jax.Array, bias: jax.Array | None = None) -> nn.Linear:
    layer = nn.Linear(*kernel.shape, bias=bias is not None)
    layer.weight = nn.Parameter(tensor(kernel.T))
    if bias is not None:
        layer.bias = nn.Parameter(tensor(bias))
    return layer


def compile_frozen(model: nn.Module, concat_linear: bool) -> Callable[..., Tensor]:
    """Freezing makes the weights constants, which lets Inductor prepack and join them."""
    # Tracing reads this flag too, so as one of torch.compile's options it would freeze nothing.
    # It leaves training alone: Inductor freezes only while gradients are off.
    inductor_config.freezing = True
    options = {"cpp.enable_concat_linear": concat_linear}
    # Static shapes: otherwise a second batch size would get shape-generic code.
    return torch.compile(model.eval(), fullgraph=True, dynamic=False, options=options)


def inference(forward: Callable[..., Tensor], *inputs: Tensor) -> TorchStep:
    return TorchStep(torch.no_grad()(lambda: forward(*inputs)))


def lstm(train: bool, params: Any, inputs: jax.Array) -> TorchStep:
    cell, xs = params["params"]["cell"], tensor(inputs)
    model = nn.LSTM(xs.shape[-1], cell["hi"]["bias"].size)

    def stacked(source: str, leaf: str) -> nn.Parameter:
        gates = [cell[source + gate][leaf].T for gate in GATE_ORDER]
        return nn.Parameter(tensor(jnp.concatenate(gates)))

    model.weight_ih_l0 = stacked("i", "kernel")
    model.weight_hh_l0 = stacked("h", "kernel")
    model.bias_hh_l0 = stacked("h", "bias")
    nn.init.zeros_(model.bias_ih_l0)  # Flax's cell has no bias on the input side
    if not train:
        model.eval()
        return inference(lambda xs: model(xs)[0], xs)

    def run() -> tuple[Tensor, tuple[Tensor, ...]]:
        loss = model(xs)[0].square().mean()
        trained = (model.weight_ih_l0, model.weight_hh_l0, model.bias_hh_l0)
        return loss, torch.autograd.grad(loss, trained)

    def arrange(result: tuple[Tensor, tuple[Tensor, ...]]) -> Any:
        loss, grads = result
        per_gate = {}
        for gate, d_input, d_hidden, d_bias in zip(GATE_ORDER, *(g.chunk(4) for g in grads)):
            per_gate["i" + gate] = {"kernel": d_input.T}
            per_gate["h" + gate] = {"kernel": d_hidden.T, "bias": d_bias}
        return loss, {"params": {"cell": per_gate}}

    return TorchStep(run, arrange)


class Multitask(nn.Module):
    def __init__(self, heads: list[tuple[jax.Array, jax.Array]]) -> None:
        super().__init__()
        self.heads = nn.ModuleList(linear(*head) for head in heads)

    def forward(self, x: Tensor) -> Tensor:
        return torch.stack([head(x).log_softmax(-1) for head in self.heads])


def multitask(
    train: bool, heads: list[tuple[jax.Array, jax.Array]], batch: jax.Array, concat_linear: bool
) -> TorchStep:
    model, x = Multitask(heads), tensor(batch)
    if not train:
        return inference(compile_frozen(model, concat_linear), x)

    # The loss is compiled with the model, as it is under jax.jit.
    loss_of = torch.compile(lambda x: model(x).square().mean(), fullgraph=True, dynamic=False)
    trained = list(model.parameters())

    def run() -> tuple[Tensor, tuple[Tensor, ...]]:
        loss = loss_of(x)
        return loss, torch.autograd.grad(loss, trained)

    def arrange(result: tuple[Tensor, tuple[Tensor, ...]]) -> Any:
        loss, grads = result
        return loss, [(d_weight.T, d_bias) for d_weight, d_bias in zip(grads[::2], grads[1::2])]

    return TorchStep(run, arrange)


class DecoderLayer(nn.Module):
    def __init__(self, kernels: dict[str, jax.Array]) -> None:
        super().__init__()
        self.q, self.k, self.v, self.out, self.gate, self.up, self.down = (
            linear(kernels[name]) for name in ("q", "k", "v", "out", "gate", "up", "down")
        )
        self.norm = nn.RMSNorm(self.q.in_features, eps=1e-5, elementwise_affine=False)

    def forward(self, x: Tensor, past_keys: Tensor, past_values: Tensor) -> Tensor:
        batch, _, _, head = past_keys.shape
        h = self.norm(x)
        q, k, v = (project(h).view(batch, -1, 1, head) for project in (self.q, self.k, self.v))
        attended = functional.scaled_dot_product_attention(
            q, torch.cat([past_keys, k], 2), torch.cat([past_values, v], 2), enable_gqa=True
        )
        x = x + self.out(attended.reshape(batch, -1))
        h = self.norm(x)
        return x + self.down(functional.silu(self.gate(h)) * self.up(h))


class Decoder(nn.Module):
    def __init__(self, params: list[dict[str, jax.Array]]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(DecoderLayer(kernels) for kernels in params)

    def forward(self, x: Tensor, past_keys: Tensor, past_values: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x, past_keys, past_values)
        return x


def llama_decode(
    params: list[dict[str, jax.Array]], x: jax.Array, cache: list[jax.Array], concat_linear: bool
) -> TorchStep:
    return inference(compile_frozen(Decoder(params), concat_linear), tensor(x), *map(tensor, cache))
