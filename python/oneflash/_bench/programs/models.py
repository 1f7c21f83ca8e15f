"""Small transformers models with random weights, in eager mode, where the host sets the pace."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from torch import Tensor

import oneflash
from oneflash._bench.programs.program import Program, activated
from oneflash._bench.timing import Job

_VOCABULARY = 1024
_NEW_TOKENS = 16

Task = Callable[[Any], Tensor]


def _jobs(device: torch.device, kind: str, make_task: Callable[[], Task]) -> dict[str, Job]:
    oneflash.activate("transformers")
    config = transformers.AutoConfig.for_model(
        kind,
        hidden_size=512,
        intermediate_size=1024,
        num_hidden_layers=8 if device.type == "cuda" else 1,
        num_attention_heads=8,
        num_key_value_heads=2,
        vocab_size=_VOCABULARY,
        max_position_embeddings=16384,
    )
    auto: Any = transformers.AutoModelForCausalLM if kind == "llama" else transformers.AutoModel
    models = {}
    for name in ("sdpa", "onefa"):
        torch.manual_seed(0)
        with device:
            model = auto.from_config(copy.deepcopy(config), attn_implementation=name)
        models[name] = model.bfloat16().eval()
    task = make_task()
    return {
        "sdpa": Job(lambda: task(models["sdpa"])),
        "activated": Job(lambda: task(models["sdpa"]), activated),
        "onefa": Job(lambda: task(models["onefa"])),
    }


def _text(device: torch.device, batch: int, length: int, side: str) -> dict[str, Tensor]:
    """Every sequence but the first is padded, on that side."""
    length = length if device.type == "cuda" else min(length, 64)
    lengths = torch.linspace(length, length // 2, batch, device=device)
    mask = (torch.arange(length, device=device) < lengths[:, None]).long()
    return {
        "input_ids": torch.randint(_VOCABULARY, (batch, length), device=device),
        "attention_mask": mask.flip(1) if side == "left" else mask,
    }


def _generation(device: torch.device, batch: int, length: int) -> Task:
    inputs = _text(device, batch, length, "left")
    options = {"max_new_tokens": _NEW_TOKENS, "min_new_tokens": _NEW_TOKENS, "pad_token_id": 0}
    options.update(do_sample=False, return_dict_in_generate=True, output_logits=True)
    return lambda model: model.generate(**inputs, **options).logits[0]


def _training(device: torch.device) -> Task:
    tokens = _text(device, 2, 512, "right")["input_ids"]

    def step(model: Any) -> Any:
        loss = model(tokens, labels=tokens, use_cache=False).loss
        return torch.autograd.grad(loss, list(model.parameters()))[0]

    return step


def _encoding(device: torch.device, kind: str) -> Task:
    inputs = _text(device, 8, 128, "right")
    if kind == "vit":
        pixels = torch.randn(2, 3, 224, 224, dtype=torch.bfloat16, device=device)
        inputs = {"pixel_values": pixels}
    return torch.no_grad()(lambda model: model(**inputs).last_hidden_state[:, 0])


def programs(device: torch.device) -> Iterator[Program]:
    def program(name: str, kind: str, task: Callable[..., Task], *arguments: Any) -> Program:
        make_task = functools.partial(task, device, *arguments)
        return Program(name, functools.partial(_jobs, device, kind, make_task))

    yield program("generation, batch 1", "llama", _generation, 1, 128)
    yield program("generation, batch 8, padded", "llama", _generation, 8, 128)
    yield program("generation, batch 8, padded, over 8k tokens", "llama", _generation, 8, 8192)
    yield program("a training step, 2 x 512", "llama", _training)
    yield program("BERT, 8 x 128, padded", "bert", _encoding, "bert")
    yield program("ViT, 2 images", "vit", _encoding, "vit")
