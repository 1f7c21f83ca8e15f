"""Calls that some release of flash-attn accepted, and arguments that it ignored."""

import pytest
import torch
from checks import FP8, cases
from torch.testing import assert_close

import flash_attn as fa2
import flash_attn_2_cuda as raw
import flash_attn_interface as fa3
import oneflash
from flash_attn import flash_attn_interface as private
from flash_attn.layers.rotary import RotaryEmbedding
from flash_attn.ops.triton import layernorm
from flash_attn.ops.triton.cross_entropy import cross_entropy_loss
from flash_attn.utils.generation import InferenceParams

GENERATOR = torch.Generator().manual_seed(0)
Q, K, V = torch.randn(3, 2, 12, 2, 32, generator=GENERATOR).bfloat16()
X, SLOPES, WINDOW = (Q, K, V), torch.tensor([0.5, 0.25]), (3, 0)
EIGHT, SCALES = [x.to(FP8) for x in X], torch.full((2, 2), 0.5)
CU, USED = torch.tensor([0, 5, 12]).int(), torch.tensor([4, 6]).int()
PACKED, TABLE = (Q[0], K[0], V[0], CU, CU), torch.tensor([[1], [0]]).int()
COS, SIN = torch.randn(2, 12, 8, generator=GENERATOR).to(FP8)
LOGITS, LABELS, GAIN = Q[0, :, 0], torch.arange(12), K[0, 0, 0]
func2, varlen2, cache2 = (
    fa2.flash_attn_func,
    fa2.flash_attn_varlen_func,
    fa2.flash_attn_with_kvcache,
)
func3, varlen3, cache3 = (
    fa3.flash_attn_func,
    fa3.flash_attn_varlen_func,
    fa3.flash_attn_with_kvcache,
)


def fp8_append(cos, sin):
    q, k, v = (x.clone() for x in EIGHT)
    return cache3(q[:, :2], k, v, q[:, 2:4], q[:, 4:6], None, cos, sin, USED), k.float()


# Each gives the result of the old call, then that of the same call today.
SAME = {
    "2.0 return_attn_probs": lambda: (
        func2(*X, 0, None, True, True),
        func2(*X, causal=True, return_attn_probs=True),
    ),
    "2.3 return_attn_probs": lambda: (
        func2(*X, 0, None, False, WINDOW, True),
        func2(*X, window_size=WINDOW, return_attn_probs=True),
    ),
    "2.5 alibi_slopes": lambda: (
        varlen2(*PACKED, 7, 7, 0, None, True, WINDOW, SLOPES, False, True),
        varlen2(*PACKED, 7, 7, 0, None, True, WINDOW, 0.0, SLOPES, False, True),
    ),
    "2.2 cache": lambda: (
        cache2(*X, None, None, USED, 0.3, True),
        cache2(*X, cache_seqlens=USED, softmax_scale=0.3, causal=True),
    ),
    "2.5 block_table": lambda: (
        cache2(*X, *[None] * 4, USED, None, TABLE),
        cache2(*X, cache_seqlens=USED, block_table=TABLE),
    ),
    "2.7 Function": lambda: (
        private.FlashAttnFunc.apply(*X, 0, 0.3, True, WINDOW, 2.0, None, False, False, True),
        func2(*X, 0, 0.3, True, WINDOW, 2.0),
    ),
    "2.5 Function": lambda: (
        private.FlashAttnVarlenFunc.apply(
            *PACKED, 7, 7, 0, 0.3, True, WINDOW, SLOPES, False, False, None
        ),
        varlen2(*PACKED, 7, 7, 0, 0.3, True, WINDOW, alibi_slopes=SLOPES),
    ),
    "2.5 raw forward": lambda: (
        raw.fwd(*X, None, SLOPES, 0.0, 0.3, False, *WINDOW, False, None)[4],
        func2(*X, 0, 0.3, False, WINDOW, alibi_slopes=SLOPES),
    ),
    "2.2 raw packed": lambda: (
        raw.varlen_fwd(*PACKED[:3], None, CU, CU, 7, 7, 0.0, 0.3, False, True, False, None)[4],
        varlen2(*PACKED, 7, 7, 0, 0.3, True),
    ),
    "2.5 raw cache": lambda: (
        raw.fwd_kvcache(
            *X, None, None, USED, None, None, None, TABLE, None, None, 0.3, True, -1, -1, False, 0
        )[0],
        cache2(*X, cache_seqlens=USED, block_table=TABLE, softmax_scale=0.3, causal=True),
    ),
    "FA3 2024 private": lambda: (
        fa3._flash_attn_forward(*X, 0.3, False, WINDOW)[4:6],
        func3(*X, 0.3, window_size=WINDOW, return_attn_probs=True),
    ),
    "FA3 Function": lambda: (
        fa3.FlashAttnVarlenFunc.apply(*PACKED, None, USED, 7, 7, 0.3, True),
        varlen3(*PACKED, 7, 7, None, USED, 0.3, True),
    ),
    "FA3 2024 descales": lambda: (
        func3(*EIGHT, descale_q=SCALES[0, :1], descale_v=SCALES[0, :1], gqa_parallel=True),
        func3(*EIGHT, q_descale=SCALES, v_descale=SCALES),
    ),
    "FA3 2024 window": lambda: (func3(*X, None, False, WINDOW), func3(*X, window_size=WINDOW)),
    "FA3 2024 cache": lambda: (
        cache3(*X, cache_seqlens=USED, max_seqlen_k_hint=9),
        cache3(*X, cache_seqlens=USED),
    ),
    "FA3 2025 seqused": lambda: (
        varlen3(*PACKED, None, USED, 7, 7, sink_token_length=0),
        varlen3(*PACKED, 7, 7, seqused_k=USED),
    ),
    "FA3 2025 softcap": lambda: (
        func3(*X, None, False, *[None] * 4, WINDOW, 2.0),
        func3(*X, window_size=WINDOW, softcap=2.0),
    ),
    "FA3 2025 private": lambda: (
        fa3._flash_attn_forward(*X, *[None] * 20, 0.3, False, window_size=WINDOW)[0],
        func3(*X, 0.3, window_size=WINDOW),
    ),
    "ignored_index": lambda: (
        cross_entropy_loss(LOGITS, LABELS, 0.1, ignored_index=3),
        cross_entropy_loss(LOGITS, LABELS, label_smoothing=0.1, ignore_index=3),
    ),
    "2.3 norm": lambda: (
        layernorm.rms_norm_fn(Q, GAIN, None, K, True, True, 0.5),
        layernorm.rms_norm_fn(Q, GAIN, None, K, eps=0.5, prenorm=True, residual_in_fp32=True),
    ),
    "pos_idx_in_fp32": lambda: (
        RotaryEmbedding(8, 99.0, True, None, True, "cpu")(Q.clone(), torch.stack([K, V], 2)),
        RotaryEmbedding(8, 99.0, True)(Q.clone(), torch.stack([K, V], 2)),
    ),
    "rotary_seqlens alone": lambda: (cache3(*X, rotary_seqlens=USED, rotary_sin=SIN), cache3(*X)),
    "v alone": lambda: (cache3(*X, v=V, cu_seqlens_k_new=CU), cache3(*X)),
    "FP8 tables": lambda: (fp8_append(COS, SIN), fp8_append(COS.float(), SIN.float())),
    "empty tables": lambda: (fp8_append(COS[:, :0], SIN[:, :0]), fp8_append(None, None)),
    "16-bit descales": lambda: (func3(*X, q_descale=SCALES, v_descale=SLOPES), func3(*X)),
    "negative options": lambda: (func3(*X, softcap=-1.0, attention_chunk=-1), func3(*X)),
    "a learned scale": lambda: (
        func2(*X, 0, torch.tensor(0.5, requires_grad=True)),
        func2(*X, 0, 0.5),
    ),
    "a larger cache": lambda: (cache2(Q[:1], K, V), cache2(Q[:1], K[:1], V[:1])),
    "more entries": lambda: (
        cache2(Q[:1], K, V, cache_batch_idx=TABLE),
        cache2(Q[:1], K[1:], V[1:]),
    ),
}


@cases("name", SAME)
def test_it_means_what_it_meant(name):
    assert_close(*SAME[name](), atol=0, rtol=0)


def test_private_functions_return_what_their_release_did():
    settings = dict(dropout_p=0.0, softmax_scale=0.3, causal=False, window_size=WINDOW)
    out, q, _, _, _, lse, _, _ = private._flash_attn_forward(
        *X, **settings, alibi_slopes=None, return_softmax=False
    )
    leaves = [x.clone().requires_grad_() for x in X]
    expected = func2(*leaves, **settings)
    assert q is Q
    assert torch.equal(out, expected)
    gradients = [torch.empty_like(x) for x in X]
    *found, _ = private._flash_attn_backward(
        V, *X, out, lse, *gradients, *settings.values(), torch.empty(0).long()
    )
    assert_close(found, torch.autograd.grad(expected, leaves, V))


def test_the_packed_private_functions_of_fa3_in_2024():
    *_, out, lse = fa3._flash_attn_varlen_forward(*PACKED, 7, 7, 0.3, False, WINDOW)
    leaves = [x.clone().requires_grad_() for x in PACKED[:3]]
    expected = varlen3(*leaves, CU, CU, 7, 7, softmax_scale=0.3, window_size=WINDOW)
    gradients = map(torch.empty_like, leaves)
    *found, _ = fa3._flash_attn_varlen_backward(
        V[1], *PACKED[:3], out, lse, *gradients, CU, CU, 7, 7, 0.3, False, WINDOW
    )
    assert_close([out, *found], [expected, *torch.autograd.grad(expected, leaves, V[1])])


def test_inference_params_under_their_first_names():
    state = InferenceParams(max_sequence_len=9, max_batch_size=2, fused_ft_kernel=False)
    state.sequence_len_offset += 3
    assert state == InferenceParams(9, 2, 3)


def test_what_no_release_took_is_refused():
    with pytest.raises(TypeError, match="unexpected keyword argument 'window'"):
        func3(*X, window=WINDOW)
    with pytest.raises(TypeError, match="descale_q"):
        func3(*EIGHT, descale_q=SCALES, q_descale=SCALES)
    with pytest.raises(oneflash.UnsupportedError, match="sink_token_length is 4"):
        func3(*X, window_size=WINDOW, sink_token_length=4)


def test_an_earlier_call_compiles():
    def attend(*inputs):
        old = private.FlashAttnFunc.apply(*inputs, 0.0, None, True, WINDOW, SLOPES, False, False)
        old = old + private._flash_attn_forward(*inputs, 0.0, 0.3, True, WINDOW, False)[0]
        return old + func3(*inputs, gqa_parallel=False)

    assert_close(torch.compile(attend, fullgraph=True, backend="eager")(*X), attend(*X))
