"""PyTorch's counterparts of `field`, from Transformers, at the same sizes. Weights are random."""

from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch.nn.functional import cross_entropy

Step = Callable[[], Any]
Wrap = Callable[[Any], Any]


def training(model: Any, wrap: Wrap, optimiser: Any, x: Any, y: Any, clips: bool = False) -> Step:
    model.train()
    loss = wrap(lambda: cross_entropy(model(x).logits.flatten(0, -2), y.flatten()))

    def step() -> None:
        optimiser.zero_grad()
        loss().backward()
        if clips:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()

    return step


def inference(model: Any, wrap: Wrap, x: Any) -> Step:
    forward = wrap(model.eval())
    return torch.no_grad()(lambda: forward(x).logits)


def gpt2_train(wrap: Wrap) -> Step:
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(4096, 128, 256, 3, 4))
    x, y = torch.randint(4096, (2, 4, 128))
    return training(model, wrap, torch.optim.AdamW(model.parameters(), 3e-4), x, y, clips=True)


def bert_train(wrap: Wrap) -> Step:
    config = transformers.BertConfig(30522, 256, 3, 4, 1024)
    model = transformers.BertForSequenceClassification(config)
    batch = torch.randint(30522, (8, 64)), torch.randint(2, (8,))
    return training(model, wrap, torch.optim.AdamW(model.parameters(), 5e-5), *batch)


def haiku_resnet18_train(wrap: Wrap) -> Step:
    config = transformers.ResNetConfig(3, 64, [64, 128, 256, 512], [2] * 4, "basic", num_labels=10)
    model = transformers.ResNetForImageClassification(config)
    batch = torch.randn(8, 3, 32, 32), torch.randint(10, (8,))
    return training(model, wrap, torch.optim.SGD(model.parameters(), 0.01, 0.9), *batch)


def resnet50(wrap: Wrap) -> Step:
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    return inference(model, wrap, torch.randn(1, 3, 224, 224))


def wav2vec2(wrap: Wrap) -> Step:
    norms = {"do_stable_layer_norm": True, "feat_extract_norm": "layer", "conv_bias": True}
    model = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(num_hidden_layers=4, **norms))
    return inference(model, wrap, torch.randn(1, 16_000))


def mistral_generate(wrap: Wrap) -> Step:
    sizes = {"max_position_embeddings": 128, "sliding_window": 128}
    config = transformers.MistralConfig(16_000, 512, 1536, 4, 8, 2, **sizes)
    model, prompt = transformers.MistralForCausalLM(config).eval(), torch.randint(16_000, (1, 32))
    model.forward = wrap(model.forward)
    return lambda: model.generate(prompt, max_length=48, min_length=48, pad_token_id=0)
