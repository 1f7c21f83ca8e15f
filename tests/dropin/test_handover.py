"""flash-attn's names on a device that oneflash does not serve. A switch makes any device one."""

import math
import random
import re

import pytest
import reference
import torch
from checks import BF16, FP8, FP32, assert_gradients, assert_output, cases
from torch.testing import assert_close

import flash_attn as fa2
import flash_attn_interface as fa3
import oneflash
from flash_attn.modules.mha import MHA
from flash_attn.utils.generation import InferenceParams
from oneflash import _abi, _doctor
from oneflash._torch import handover

pytestmark = [pytest.mark.per_device, pytest.mark.unguarded]

THEIRS = dict(scale="softmax_scale", window="window_size", chunk="attention_chunk", sinks="s_aux")


@pytest.fixture(autouse=True)
def forced(monkeypatch, calls):
    monkeypatch.setenv(handover.SWITCH, "1")
    monkeypatch.setattr(handover.dense, "_BLOCK_ROWS", 16)
    yield
    assert not calls


def renamed(options):
    return {THEIRS.get(name, name): value for name, value in options.items()}


def draw_options(draw, target, batch):
    module = draw.choice([fa2, fa3])
    choices = dict(
        causal=True,
        window=(draw.choice([-1, 0, 5, 99]), draw.choice([-1, 0, 3, 99])),
        scale=draw.choice([0.1, 0.2, -0.1]),
    )
    rarer = dict(softcap=3.0, sinks=target.randn(4, dtype=FP32))
    slopes = torch.rand(draw.choice([(4,), (batch, 4)]), device=target.device) / 4
    rarer.update(dict(alibi_slopes=slopes) if module is fa2 else dict(chunk=7))
    options = {name: value for name, value in choices.items() if draw.random() < 0.5}
    return module, {**options, **{name: x for name, x in rarer.items() if draw.random() < 0.15}}


def assert_result(module, found, exact, has_keys=True):
    out, lse = found[:2] if isinstance(found, tuple) else (found, None)
    empty = math.inf if module is fa2 or not has_keys else -math.inf
    assert_output(out, lse, (exact[0], exact[1].masked_fill(exact[1] == -math.inf, empty)))
    assert out.is_contiguous()
    return out


@cases("packed", [False, True])
def test_dense_and_packed_calls(target, packed):
    for seed in range(60):
        draw = random.Random(seed)
        module, options = draw_options(draw, target, 4)
        lengths = [[draw.choice([0, 1, 9, 40, 40]) for _ in range(4)] for _ in "qk"]
        rows = [sum(each) + 2 if packed else each[0] for each in lengths]
        sizes = 4, draw.choice([1, 2, 4]), 32, draw.choice([32, 64])
        inputs = target.qkv(None if packed else 4, *rows, *sizes, draw.choice([FP32, BF16]))
        offsets = [target.offsets(each) for each in lengths] if packed else []
        if packed and module is fa3 and draw.random() < 0.5:
            options.update(seqused_q=offsets[0].diff() // 2, seqused_k=offsets[1].diff() // 2)
        wide = [x.double().requires_grad_() for x in inputs]
        exact = (reference.varlen_attention if packed else reference.attention)(
            *wide, *offsets, **options
        )
        function = module.flash_attn_varlen_func if packed else module.flash_attn_func
        leaves = [x.requires_grad_() for x in inputs]
        extra = dict(return_attn_probs=draw.random() < 0.2, deterministic=draw.random() < 0.1)
        found = function(*leaves, *offsets, *(40, 40) * packed, **renamed(options), **extra)
        out = assert_result(module, found, exact, rows[1] > 0)
        dout = torch.randn_like(out)
        expected = torch.autograd.grad(exact[0], wide, dout.double())
        assert_gradients(torch.autograd.grad(out, leaves, dout), expected, out.dtype)


def test_cache_calls(target):
    for seed in range(80):
        draw = random.Random(seed)
        module, options = draw_options(draw, target, 3)
        rows = draw.choice([1, 3])
        q, *caches = target.qkv(3, rows, 48, 4, 2, 32, dtype=FP32)
        lengths = target.ints([draw.choice([4, 17, 30]) for _ in range(3)])
        where, paged = {}, draw.random() < 0.5
        if draw.random() < 0.3:
            where["cache_leftpad"] = target.ints([0, 4, 2])
        if draw.random() < 0.3:
            where["cache_batch_idx"] = target.ints([2, 0, 1])
        for cache in caches:
            cache[:, 33:] = torch.nan
        if paged:
            caches = [x.view(18, 8, 2, 32) for x in caches]
            where["block_table"] = target.ints(range(18)).view(3, 6).flip(0)
            where["block_table"][:, 5] = -1
        if draw.random() < 0.7:
            where["k"], where["v"] = target.randn(2, 3, rows, 2, 32, dtype=FP32)
            if draw.random() < 0.6:
                angles = target.randn(48, 8, dtype=FP32)
                where.update(rotary_cos=angles.cos(), rotary_sin=angles.sin())
                where["rotary_interleaved"] = draw.random() < 0.5
                if module is fa3 and draw.random() < 0.5:
                    where["rotary_seqlens"] = lengths // 2
                if "chunk" in options or options.get("window") == (-1, -1):
                    options["causal"] = True  # the reference turns queries by other rules there
        if module is fa3 and draw.random() < 0.4:
            q, where["cu_seqlens_q"] = q.flatten(0, 1), target.offsets([rows + 1, 0, 2 * rows - 1])
        copies = [x.clone() for x in caches]
        exact = reference.cache_attention(q, *copies, lengths, **where, **options)
        if paged and module is fa3:
            where["page_table"] = where.pop("block_table")
        found = module.flash_attn_with_kvcache(
            q,
            *caches,
            cache_seqlens=lengths,
            return_softmax_lse=draw.random() < 0.3,
            **where,
            **renamed(options),
        )
        assert_result(module, found, exact)
        assert_close(caches, copies, equal_nan=True)


def test_fp8_and_qv(target):
    inputs = target.qkv(2, 5, 30, 4, 2, 32, dtype=FP8)
    scales = {f"{x}_descale": torch.rand(2, 2, device=target.device) + 0.5 for x in "qkv"}
    exact = reference.attention(*inputs, **scales)
    assert_output(fa3.flash_attn_func(*inputs, **scales), None, exact, fp8=True)
    q, k, v = inputs
    caches = [torch.zeros_like(x) for x in (k, v)]
    out = fa3.flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=0, **scales)
    assert_output(out, None, exact, fp8=True)
    inputs, qv = target.qkv(2, 3, 30, 4, 1, 32, 64), target.randn(2, 3, 4, 64)
    assert_output(fa3.flash_attn_func(*inputs, qv=qv), None, reference.attention(*inputs, qv=qv))


def test_dropout(target):
    q = torch.zeros(1, 64, 2, 32, device=target.device)
    v = torch.eye(64, device=target.device)[None, :, None].expand(1, 64, 2, 64)
    for softcap in (0.0, 2.0):
        weights = fa2.flash_attn_func(q, q, v, 0.25, softcap=softcap) * 64 * 0.75
        assert_close(weights, (weights > 0).float())
        assert 0.7 < weights.mean() < 0.8


def test_what_cannot_be_served_names_the_device(target):
    q = target.randn(1, 4, 2, 32)
    with pytest.raises(oneflash.UnsupportedError, match=f"return_attn_probs.*{q.device}"):
        fa2.flash_attn_func(q, q, q, 0.1, return_attn_probs=True)
    with pytest.raises(oneflash.UnsupportedError, match=f"private.*{q.device}"):
        fa3._flash_attn_forward(q, q, q)


def test_a_bad_call_is_refused_before_it_writes(target):
    q, cache, ints = target.randn(2, 1, 2, 32), target.randn(2, 8, 2, 32), target.ints
    before, tables = cache.clone(), dict.fromkeys(("rotary_cos", "rotary_sin"), q[0, 0, :, :4])
    for message, options in {
        "cache_seqlens has the value 8": dict(cache_seqlens=ints([1, 8])),
        "cache_seqlens has shape (1)": dict(cache_seqlens=ints([1])),
        "block_table has the value -1": dict(block_table=ints([[0], [-1]])),
        "cache_batch_idx has the value 2": dict(cache_batch_idx=ints([0, 2])),
        "cache_leftpad has the value 4": dict(cache_leftpad=ints([0, 4])),
        "a position in rotary_cos has the value 3": tables,
    }.items():
        with pytest.raises(ValueError, match="^" + re.escape(message)):
            fa2.flash_attn_with_kvcache(q, cache, cache, q, q, **{"cache_seqlens": 3, **options})
    fa2.flash_attn_with_kvcache(q, cache, cache, q, q, cache_seqlens=ints([-1, -1]))
    assert torch.equal(cache, before)


def test_an_append_is_seen_by_autograd_and_has_no_gradient(target):
    q, k, v = target.qkv(1, 2, 8, 2, 2, 32, dtype=FP32)
    out = fa2.flash_attn_func(q.requires_grad_(), k, v)
    appended = fa2.flash_attn_with_kvcache(q, k, v, q, q, cache_seqlens=0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()
    with pytest.raises(ValueError, match="only the forward pass"):
        appended.sum().backward()


@cases("compiled", [False, True])
def test_it_is_recorded_and_passes_the_sdpa_override_by(target, compiled):
    inputs = [x.requires_grad_() for x in target.qkv(1, 20, 30, 4, 2, 32)]

    def attend(*inputs):
        return fa2.flash_attn_func(*inputs, causal=True)

    function = torch.compile(attend, fullgraph=True, backend="aot_eager") if compiled else attend
    oneflash.activate("sdpa")
    try:
        with oneflash.record_plans() as plans, torch.device(target.device):
            out = function(*inputs)
            out.sum().backward()
    finally:
        oneflash.deactivate("sdpa")
    assert_output(out, None, reference.attention(*inputs, causal=True))
    passes = [(plan.direction, plan.backend) for plan in plans]
    assert passes == ([] if compiled else [("forward", "torch"), ("backward", "torch")])


@torch.no_grad()
def test_a_module_generates(target):
    module = MHA(64, 4, 2, causal=True, layer_idx=0, rotary_emb_dim=8, use_alibi=True)
    x, state = target.randn(2, 6, 64, dtype=FP32), InferenceParams(8, 3)
    whole = module.to(target.device)(x, key_padding_mask=torch.ones_like(x[..., 0]))
    start = module(x[:, :5], inference_params=state)
    state.seqlen_offset = 5
    assert_close(torch.cat([start, module(x[:, 5:], inference_params=state)], 1), whole)


@pytest.mark.cuda
def test_a_cuda_graph_takes_dense_calls_and_refuses_lengths(target):
    q, lengths, graph = target.randn(1, 4, 2, 32), target.ints([3]), torch.cuda.CUDAGraph()
    expected = fa2.flash_attn_func(q, q, q, causal=True)
    with torch.cuda.graph(graph):
        out = fa2.flash_attn_func(q, q, q, causal=True)
        with pytest.raises(oneflash.UnsupportedError, match=r"CUDA graph.*cuda:0"):
            fa2.flash_attn_with_kvcache(q, q, q, cache_seqlens=lengths)
    graph.replay()
    assert_close(out, expected)


def test_which_devices_are_handed_over(monkeypatch):
    monkeypatch.delenv(handover.SWITCH)
    gpus = [{"error": None}, {"error": "it is sm_52"}]
    monkeypatch.setattr(_abi, "describe", lambda _: {"cuda": {"devices": gpus}})
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "GTX 980")
    monkeypatch.setattr(handover, "_refusal", handover._refusal.__wrapped__)

    def reason(name):
        return handover.device_reason(torch.device(name))

    assert reason("cpu") is reason("meta") is reason("cuda:0") is None
    assert "cuda:1, GTX 980: it is sm_52" in reason("cuda:1")
    assert all(name in reason(name) for name in ("xpu:0", "mps:0"))
    assert _doctor._handovers()["handed_to_torch"] == [reason("cuda:1")]
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert "ROCm" in reason("cuda:0")
