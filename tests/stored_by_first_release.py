"""Saves what a user might, with its results. Runs on the first release: see test_stored.py."""

import pickle
import sys
from pathlib import Path

import numpy
import torch

import oneflash

oneflash.activate("fa2", "fa3")

import flash_attn_interface as fa3  # noqa: E402
from flash_attention import FlashAttention  # noqa: E402
from flash_attn import flash_attn_interface as fa2  # noqa: E402

EXPORTS = torch.__version__ >= "2.11"


class Ours(torch.nn.Module):
    def forward(self, q, k, v, offsets, lengths, rng_state, cache):
        bias, sinks = q[:1, :, :, 0].transpose(1, 2)[:, :, None], q[0, 0, :, 1]
        out, lse = oneflash.attention(
            q, k, v, window=(9, 2), scale=0.2, softcap=5.0, chunk=16, bias=bias, sinks=sinks,
            dropout=0.25, rng_state=rng_state, return_lse=True,
        )  # fmt: skip
        heads_first = [x.transpose(1, 2) for x in (q, k, v)]
        newest = [x[:, :1].detach() for x in (q, k, v)]
        return (
            *oneflash.merge([out, q], [lse, lse * 0.5]),
            oneflash.attention(*heads_first, layout="bhsd", causal=True, top_left=True),
            oneflash.varlen_attention(q[0], k[0], v[0], offsets, causal=True),
            oneflash.scaled_dot_product_attention(*heads_first, enable_gqa=True),
            oneflash.cache_attention(
                newest[0], cache[0], cache[1], lengths, k=newest[1], v=newest[2]
            ),
            oneflash.dropout_mask(rng_state, (2, 4, 5, 6), 0.25),
        )


class Upstreams(torch.nn.Module):
    def forward(self, q, k, v, offsets, lengths, rng_state, cache):
        plain = [x.detach() for x in (q, k, v)]
        settings = (0.0, 0.3, True, -1, -1, 0.0, None)
        out, lse, *_ = fa2._wrapped_flash_attn_forward(*plain, *settings, False)
        gradients = [torch.zeros_like(x) for x in plain]
        fa2._wrapped_flash_attn_backward(out, *plain, out, lse, *gradients, *settings, True)
        copies = [x.clone() for x in plain]
        return (
            fa2.flash_attn_func(q, k, v, softmax_scale=0.3, window_size=(9, 2), softcap=5.0),
            fa2.flash_attn_varlen_func(q[0], k[0], v[0], offsets, offsets, 24, 24, causal=True),
            fa3.flash_attn_func(q, k, v, causal=True),
            torch.ops.flash_attn_3._flash_attn_forward(*copies, causal=True)[0],
            *gradients,
            fa2._flash_attn_backward(out, *plain, out, lse, None, None, None, *settings, True),
        )


def program_inputs():
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, 24, heads, 16, requires_grad=True) for heads in (4, 2, 2))
    indices = [torch.tensor(x, dtype=torch.int32) for x in ([0, 7, 24], [3, 9])]
    return q, k, v, *indices, torch.tensor([5, 6]), torch.randn(2, 2, 12, 2, 16)


def run_program(module):
    """Its results, the cache that it wrote, and the gradients."""
    inputs = program_inputs()
    results = module(*inputs)
    loss = sum(x.square().sum() for x in results if x.requires_grad)
    return [*results, inputs[-1], *torch.autograd.grad(loss, inputs[:3])]


def masked(mask):
    x = numpy.random.default_rng(0).standard_normal((1, 300, 2, 8), "float32")
    x = torch.from_numpy(x) if isinstance(mask.tiles, torch.Tensor) else x
    return [
        torch.as_tensor(each) for each in (oneflash.attention(x, x, x, mask=mask), mask.to_dense())
    ]


def run_module(module):
    torch.manual_seed(0)
    return [module(*torch.randn(3, 2, 2, 24, 16))]


def main(folder):
    results = {}
    for name, module in dict(ours=Ours(), upstreams=Upstreams()).items() if EXPORTS else ():
        torch.export.save(torch.export.export(module, program_inputs()), folder / f"{name}.pt2")
        results[name] = run_program(module)
    documents = numpy.repeat([0, 1, 2], [40, 200, 60])
    for name, ids in dict(numpy=documents, torch=torch.from_numpy(documents)).items():
        mask = oneflash.BlockMask.from_documents(ids)
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(mask))
        results[name] = masked(mask)
    module = FlashAttention(16, causal=True, learn_scale=True)
    torch.nn.init.constant_(module.scale, 0.4)
    torch.save(module.state_dict(), folder / "state.pt")
    results["state"] = run_module(module)
    torch.save(results, folder / "results.pt")
    print(oneflash.__file__)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
