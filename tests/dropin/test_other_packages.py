"""diffusers, xformers and ring-flash-attention, unchanged. Each is tested if it is installed."""

import functools
import importlib
import importlib.util
import itertools
import sys
import types

import pytest
import reference
import torch
import torch.distributed as dist
from checks import BF16, FP16, assert_gradients, assert_output, cases
from programs import run_ranks
from targets import count_calls

import oneflash
from oneflash import distributed
from oneflash._torch.transport import Transport

pytestmark = [
    pytest.mark.per_device,
    pytest.mark.unguarded,
    pytest.mark.large,
    pytest.mark.timeout(240),
]


def compare(function, inputs, **options):
    leaves, wide = (
        [x.detach().to(dtype).requires_grad_() for x in inputs]
        for dtype in (inputs[0].dtype, torch.float64)
    )
    out, exact = function(*leaves), reference.attention(*wide, **options)
    assert_output(out, None, exact)
    dout = torch.randn_like(out)
    found, expected = (
        torch.autograd.grad(out, leaves, dout),
        torch.autograd.grad(exact[0], wide, dout.double()),
    )
    assert_gradients(found, expected, out.dtype)


@functools.cache
def allow_on_the_cpu(operator):
    """These packages wrap their calls to flash-attn in operators that they define for CUDA only."""
    operator.register_kernel("cpu", operator._init_fn)


@cases("backend", ["flash", "flash_varlen", "_flash_3", "_flash_varlen_3"])
def test_diffusers(target, calls, backend):
    dispatch = pytest.importorskip("diffusers.models.attention_dispatch")
    allow_on_the_cpu(dispatch._wrapped_flash_attn_3)
    inputs = target.qkv(2, 150, 77, 4, 4, 64)

    def attend(*inputs):
        return dispatch.dispatch_attention_fn(
            *inputs, backend=dispatch.AttentionBackendName(backend)
        )

    assert_output(attend(*inputs), None, reference.attention(*inputs))
    assert calls["forward"] == 1
    if backend != "_flash_3":  # that operator has no backward
        compare(attend, inputs)


@torch.no_grad()
def test_a_diffusers_model(target, calls):
    diffusers = pytest.importorskip("diffusers")
    sizes = dict(num_attention_heads=2, attention_head_dim=32, text_dim=16, freq_dim=32, ffn_dim=32)
    model = diffusers.WanTransformer3DModel(**sizes, in_channels=4, out_channels=4, num_layers=1)
    model.to(target.device)
    video, text = target.randn(1, 4, 2, 8, 8).float(), target.randn(1, 9, 16).float()
    expected = model(video, target.ints([5]), text).sample
    with diffusers.attention_backend("flash"):
        torch.testing.assert_close(
            model(video, target.ints([5]), text).sample, expected, atol=1e-4, rtol=1e-4
        )
    assert calls["forward"] == 2


def xformers_attention():
    fmha = pytest.importorskip("xformers.ops.fmha")
    if not hasattr(fmha, "flash"):
        pytest.skip("this xformers leaves attention to mslk, which is not installed")
    return fmha


def test_xformers_accepts_both_interfaces():
    fmha = xformers_attention()
    assert fmha.flash._flash_attn_cuda is sys.modules["flash_attn_2_cuda"]
    assert fmha.flash3._C_flashattention3 is torch.ops.flash_attn_3


@cases("packed", [False, True])
@cases("module", ["flash", "flash3"])
def test_xformers_attention(target, calls, monkeypatch, module, packed):
    fmha = xformers_attention()
    operators = getattr(fmha, module).FwOp, getattr(fmha, module).BwOp
    monkeypatch.setattr(fmha.common, "_built_with_cuda", True)  # its own kernels are not needed
    if target.device == "cpu":
        names = ("_flash_fwd", "_flash_bwd") if module == "flash" else ("mha_fwd", "mha_bwd")
        for name, operator in zip(names, operators):
            allow_on_the_cpu(getattr(getattr(fmha, module), name))
            monkeypatch.setattr(operator, "not_supported_reasons", lambda _: [])
    inputs = target.qkv(1, 150, 150, 4, 4, 64)
    bias, options = fmha.attn_bias.LowerTriangularMask(), dict(causal=True)
    if packed:
        bias = fmha.attn_bias.BlockDiagonalMask.from_seqlens([50, 100], device=inputs[0].device)
        first = torch.arange(150, device=target.device) < 50
        options = dict(mask=first[:, None] == first)
    compare(lambda *x: fmha.memory_efficient_attention(*x, bias, op=operators), inputs, **options)
    assert calls == dict(forward=1, backward=1)


def import_ring(name):
    """Its __init__ also imports an adapter for particular versions of transformers; skip that."""
    package = types.ModuleType("ring_flash_attn")
    package.__path__ = importlib.util.find_spec("ring_flash_attn").submodule_search_locations
    sys.modules["ring_flash_attn"] = package
    modules = [importlib.import_module(f"ring_flash_attn.{each}") for each in ("utils", name)]
    del sys.modules["ring_flash_attn"]
    return modules


def send_through_the_host(utils):
    """gloo cannot send a GPU's memory, and NCCL cannot put two ranks on one GPU."""

    def send_recv(self, tensor, into=None):
        received = Transport(None, tensor.device).start_shift(tensor, 0)()
        return received if into is None else into.copy_(received)

    utils.RingComm.send_recv = send_recv
    utils.RingComm.commit = utils.RingComm.wait = lambda self: None


def ring_equals_one_full_call(device):
    for (order, name), lengths in itertools.product(
        [("contiguous", "ring_flash_attn"), ("zigzag", "zigzag_ring_flash_attn")], [(), (48, 112)]
    ):
        name += "_varlen" * bool(lengths)
        utils, module = import_ring(name)
        if device == "cuda":
            send_through_the_host(utils)
        dtype = BF16 if name == "ring_flash_attn" else FP16  # that one returns dq as bfloat16
        *whole, dout = (torch.randn(1, 160, 4, 64).to(device, dtype) for _ in range(4))
        offsets = torch.tensor([0, *itertools.accumulate(lengths or [160])], device=device).int()

        def share(x, order=order, lengths=lengths):
            pieces = [distributed.shard(piece, order=order) for piece in x.split(lengths or 160, 1)]
            return torch.cat(pieces, 1)[0] if lengths else pieces[0]

        own = [share(x).requires_grad_() for x in whole]
        ragged = (offsets // dist.get_world_size(), 56) if lengths else ()
        out = getattr(module, name + "_func")(*own, *ragged, causal=True)
        wide = [x[0].double().requires_grad_() for x in whole]
        exact, lse = reference.varlen_attention(*wide, offsets, causal=True)
        assert_output(out, None, (share(exact[None]), lse))
        expected = torch.autograd.grad(exact, wide, dout[0].double())
        found = torch.autograd.grad(out, own, share(dout))
        assert_gradients(found, [share(x[None]) for x in expected], dtype)


def ring_on_oneflash(device):
    oneflash.activate("fa2")
    with pytest.MonkeyPatch.context() as monkeypatch:
        calls = count_calls(monkeypatch)
        ring_equals_one_full_call(device)
    assert calls["forward"] == calls["backward"] >= 4


def test_ring_flash_attention(target, tmp_path):
    if importlib.util.find_spec("ring_flash_attn") is None or not hasattr(torch.jit, "script"):
        pytest.skip("ring-flash-attn is not installed, or cannot import under this torch")
    run_ranks(2, ring_on_oneflash, tmp_path, target.device)
