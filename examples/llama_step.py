"""Times a training step of a transformers Llama with random weights, under each attention kernel.

On a GPU the model has 1B parameters and takes 16384 tokens. On a CPU it is tiny. Steps follow one
another without a pause, so the card runs at its power limit. FA3 joins in if installed.
"""

from __future__ import annotations

import argparse
import contextlib
import statistics
import sys
import time
from typing import Any

import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

import oneflash
from oneflash._bench import upstream  # tells the real FA3 from oneflash under its name

LARGE = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
TINY = {"hidden_size": 512, "intermediate_size": 512, "num_hidden_layers": 1}


def attend_with_fa3(_: Any, *tensors: torch.Tensor, **__: Any) -> tuple[torch.Tensor, None]:
    q, k, v = (x.transpose(1, 2) for x in tensors[:3])
    return upstream.fa3().flash_attn_func(q, k, v, causal=True), None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    device = parser.parse_args().device
    sizes, tokens = (TINY, 256) if device == "cpu" else (LARGE, 16384)
    heads = sizes["hidden_size"] // 128
    config = transformers.LlamaConfig(
        **sizes,
        num_attention_heads=heads,
        num_key_value_heads=heads // 4,
        vocab_size=2 * tokens,
        max_position_embeddings=tokens,
        use_cache=False,
    )
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.LlamaForCausalLM(config).to(torch.bfloat16).train()
        batch = torch.randint(config.vocab_size, (1, tokens))
    # With a rate of 0 every kernel meets the same weights, so their gradients can be compared.
    optimiser = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)

    oneflash.activate("transformers")
    kernels: dict[str, Any] = {"torch's flash": SDPBackend.FLASH_ATTENTION, "oneflash": "onefa"}
    if device != "cpu":
        kernels["cuDNN"] = SDPBackend.CUDNN_ATTENTION
        if upstream.fa3():
            transformers.AttentionInterface.register("fa3", attend_with_fa3)
            kernels["FA3"] = "fa3"

    def step(backend: Any) -> tuple[float, float, torch.Tensor]:
        """Returns the seconds taken, the loss, and the gradient of the first layer's values."""
        is_torch = isinstance(backend, SDPBackend)
        model.set_attn_implementation("sdpa" if is_torch else backend)
        began = time.perf_counter()
        with sdpa_kernel(backend) if is_torch else contextlib.nullcontext():
            loss = model(batch, labels=batch).loss
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        value = loss.item()  # waits for the GPU
        gradient = model.model.layers[0].self_attn.v_proj.weight.grad.float()
        return time.perf_counter() - began, value, gradient

    rounds = [{name: step(backend) for name, backend in kernels.items()} for _ in range(4)]
    print(f"{model.num_parameters() / 1e6:.0f}M parameters, {tokens} tokens, bfloat16, on {device}")
    print("kernel           ms a step   tokens/s     loss   gradient differs by")
    expected, agreed = rounds[0]["torch's flash"][2], True
    for name, (_, loss, gradient) in rounds[-1].items():
        seconds = statistics.median(results[name][0] for results in rounds[1:])
        difference = float((gradient - expected).norm() / expected.norm())
        agreed &= difference < 0.1
        speed = f"{seconds * 1e3:11.1f} {tokens / seconds:10.0f}"
        print(f"{name:14} {speed} {loss:8.4f} {difference:21.2%}")
    return 0 if agreed else 1


if __name__ == "__main__":
    sys.exit(main())
