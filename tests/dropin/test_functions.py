"""The attention functions of flash-attn 2 and 3: arguments reach the kernels; results' shapes."""

import math
import os
import re

import pytest
import reference
import torch
from checks import (
    BF16,
    COMPILES,
    FP8,
    FP32,
    assert_output,
    assert_same_bits,
    assert_same_but_for_order,
    cases,
    check,
    check_cache,
)
from programs import run_python
from torch.utils import flop_counter

import flash_attn as fa2
import flash_attn_2_cuda as raw
import flash_attn_interface as fa3
from flash_attn import flash_attn_interface as private

pytestmark = pytest.mark.per_device


def assert_same_gradients(found, expected):
    for name, gradient in zip(("dq", "dk", "dv"), found):
        assert_same_but_for_order(gradient.view_as(expected[name]), expected[name])


def assert_like(function, inputs, expected, dout):
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = function(*leaves)
    assert_same_bits("out", out, expected["out"])
    assert_same_gradients(torch.autograd.grad(out, leaves, dout), expected)


@cases("form", ["separate", "kvpacked", "qkvpacked"])
@cases("packed", [False, True])
def test_fa2_functions(target, packed, form):
    inputs = target.qkv(None if packed else 2, 150, 150, 4, 4, 64)
    dout, slopes = torch.randn_like(inputs[0]), torch.rand(4, device=target.device) / 8
    cu = target.offsets([30, 120])
    options = dict(scale=0.1, causal=True, window=(50, 50), softcap=4.0, alibi_slopes=slopes)
    expected = check(*inputs, *[cu] * packed, dout=dout, **options)
    too_small = torch.tensor(7, device=target.device)  # a wrong max_seqlen does no harm

    def call(q, k, v):
        tensors = {
            "separate": (q, k, v),
            "kvpacked": (q, torch.stack([k, v], -3)),
            "qkvpacked": (torch.stack([q, k, v], -3),),
        }[form]
        name = f"flash_attn_{'varlen_' * packed}{'' if form == 'separate' else form + '_'}func"
        ragged = (cu, too_small) if form == "qkvpacked" else (cu, cu, too_small, 10**6)
        return getattr(fa2, name)(*tensors, *ragged * packed, 0, *options.values())

    assert_like(call, inputs, expected, dout)


def test_fa3_functions(target):
    inputs = target.qkv(2, 150, 150, 4, 2, 64)
    dout, sinks = torch.randn_like(inputs[0]), target.randn(4)
    ours = dict(scale=0.1, causal=True, window=(50, 0), chunk=64, softcap=4.0, num_splits=1)
    theirs = dict(
        softmax_scale=0.1, causal=True, window_size=(50, 0), attention_chunk=64, softcap=4.0
    )
    expected = check(*inputs, dout=dout, **ours)
    assert_like(lambda *x: fa3.flash_attn_func(*x, **theirs), inputs, expected, dout)
    assert_like(
        lambda *x: fa3.flash_attn_qkvpacked_func(torch.cat(x, 2), num_heads_q=4, **theirs),
        inputs,
        expected,
        dout,
    )
    inputs, dout, cu = [x[0] for x in inputs], dout[0], target.offsets([30, 120])
    used = dict(seqused_q=target.ints([20, 100]), seqused_k=target.ints([30, 90]))
    expected = check(*inputs, cu, dout=dout, sinks=sinks, **used, **ours)
    assert_like(
        lambda *x: fa3.flash_attn_varlen_func(*x, cu, cu, 120, 120, **used, **theirs, s_aux=sinks),
        inputs,
        expected,
        dout,
    )


def test_fa3_fp8_and_qv(target):
    inputs = target.qkv(2, 70, 150, 4, 2, 64, dtype=FP8)
    scales = {f"{x}_descale": torch.rand(2, 2, device=target.device) + 0.5 for x in "qkv"}
    expected = check(*inputs, backward=False, num_splits=1, **scales)
    assert_same_bits("out", fa3.flash_attn_func(*inputs, **scales), expected["out"])
    inputs, qv = target.qkv(2, 3, 150, 4, 1, 64, 256), target.randn(2, 3, 4, 256)
    assert_output(fa3.flash_attn_func(*inputs, qv=qv), None, reference.attention(*inputs, qv=qv))


def test_float32_as_it_comes(target):
    q, k, v = (torch.randn(2, 8, 32, 64, device=target.device) for _ in range(3))
    assert_output(fa2.flash_attn_func(q, k, v), None, reference.attention(q, k, v))


def test_each_interface_has_its_own_lse_for_an_empty_row(target):
    q, k, v = target.qkv(1, 5, 2, 2, 2, 64)
    out, lse, mask = fa2.flash_attn_func(
        q.requires_grad_(), k, v, causal=True, return_attn_probs=True
    )
    assert (lse[..., :3] == math.inf).all()
    assert mask.numel() == 0
    (dq,) = torch.autograd.grad(out.sum(), q)
    assert dq.isfinite().all()
    assert not dq[:, :3].any()
    _, lse = fa3.flash_attn_func(q, k, v, causal=True, return_attn_probs=True)
    assert (lse[..., :3] == -math.inf).all()
    _, lse = fa3.flash_attn_func(q, k[:, :0], v[:, :0], return_attn_probs=True)
    assert (lse == math.inf).all()


@cases("packed", [False, True])
def test_the_returned_dropout_mask_is_the_one_applied(target, packed):
    inputs = target.qkv(None if packed else 2, 150, 150, 2, 2, 64)
    cu = target.offsets([20, 130])
    if packed:
        out, _, mask = fa2.flash_attn_varlen_func(
            *inputs, cu, cu, 130, 130, 0.2, return_attn_probs=True
        )
        exact = reference.varlen_attention(*inputs, cu, dropout=0.2, keep=mask > 0)
    else:
        out, _, mask = fa2.flash_attn_func(*inputs, 0.2, return_attn_probs=True)
        exact = reference.attention(*inputs, dropout=0.2, keep=mask > 0)
    assert (mask.shape, mask.dtype) == ((2, 2, 256, 256), BF16)
    assert_output(out, None, exact)


@cases("layer", ["private", "wrapped", "raw"])
@cases("packed", [False, True])
def test_fa2_private_calls(target, packed, layer):
    q, k, v = target.qkv(None if packed else 2, 150, 150, 4, 2, 64)
    dout, cu = torch.randn_like(q), target.offsets([30, 120])
    ragged, kind = (cu, cu, 120, 120) * packed, "varlen_" * packed
    settings = (0.2, 0.1, True, 40, -1, 0.0)
    fused = torch.full((*k.shape[:-2], 2, 2, 64), torch.nan, dtype=BF16, device=target.device)
    gradients = (torch.full_like(q, torch.nan), *fused.unbind(-3))
    if layer == "raw":
        given = torch.empty_like(q)
        before = (cu, cu, None, None, None, None, 120, 120) if packed else (None,)
        settings = (*settings[:2], *[False] * packed, *settings[2:])
        out, lse, _, rng_state = getattr(raw, kind + "fwd")(
            q, k, v, given, *before, *settings, False, None
        )
        assert out is given
        before = (cu, cu, None, 120, 120) if packed else (None,)
        lse = lse[None] if packed else lse  # as xformers passes it
        *_, delta = getattr(raw, kind + "bwd")(
            dout, q, k, v, out, lse, *gradients, *before, *settings, False, None, rng_state
        )
    else:
        stem = f"{'_wrapped' * (layer == 'wrapped')}_flash_attn_{kind}"
        out, lse, _, rng_state = getattr(private, stem + "forward")(
            q, k, v, *ragged, *settings, None, False
        )
        delta = getattr(private, stem + "backward")(
            dout, q, k, v, out, lse, *gradients, *ragged, *settings, None, False, rng_state
        )
    options = dict(dropout=0.2, rng_state=rng_state, scale=0.1, window=(40, 0))
    expected = check(q, k, v, *[cu] * packed, dout=dout, **options)
    assert_same_bits("out", out, expected["out"])
    assert_same_gradients(gradients, expected)
    torch.testing.assert_close(delta, (dout.float() * out).sum(-1).mT, atol=1e-4, rtol=1e-4)


@cases("layer", ["private", "private operator", "raw operator"])
def test_fa3_backward_uses_the_merged_results_that_it_is_given(target, layer):
    q, k, v = target.qkv(2, 70, 200, 4, 2, 64)
    dout = torch.randn_like(q)
    expected = check(q, k, v, dout=dout)
    operators = torch.ops.flash_attn_3
    forward, backward = {
        "private": (fa3._flash_attn_forward, fa3._flash_attn_backward),
        "private operator": (operators._flash_attn_forward, operators._flash_attn_backward),
        "raw operator": (operators.fwd, operators.bwd),
    }[layer]
    halves = [(k[:, keys], v[:, keys]) for keys in (slice(90), slice(90, None))]
    given = torch.empty_like(q)
    parts = [forward(q, *halves[0]), forward(q, *halves[1], None, None, None, given)]
    assert [len(part) for part in parts] == [4, 4]
    assert torch.equal(given, parts[1][0])
    outs, lses = (torch.stack([part[index] for part in parts]) for index in (0, 1))
    out, lse = fa3.flash_attn_combine(outs.float(), lses.mT, out_dtype=BF16)
    assert_output(out, lse.mT, reference.attention(q, k, v))
    gradients = [[torch.empty_like(x) for x in (q, *half)] for half in halves]
    for half, (dq, dk, dv) in zip(halves, gradients):
        backward(dout, q, *half, expected["out"], expected["lse"], dq=dq, dk=dk, dv=dv)
    dq, dk, dv = zip(*gradients)
    torch.testing.assert_close(dq[0] + dq[1], expected["dq"], atol=1e-2, rtol=2**-6)
    assert_same_gradients((expected["dq"], torch.cat(dk, 1), torch.cat(dv, 1)), expected)


@cases("interface", ["fa2", "raw", "fa3"])
@cases("paged", [False, True])
def test_kvcache(target, paged, interface):
    q, k_cache, v_cache = target.qkv(3, 2, 48, 4, 2, 64)
    k, v, angles = target.randn(3, 2, 2, 64), target.randn(3, 2, 2, 64), target.randn(48, 16)
    cos, sin, lengths = angles.cos(), angles.sin(), target.ints([30, 5, 9])
    table = entries = leftpad = None
    if paged:
        k_cache, v_cache = k_cache.view(9, 16, 2, 64), v_cache.view(9, 16, 2, 64)
        table = target.ints([[4, 7], [0, -1], [2, -1]])
    else:
        entries, leftpad = target.ints([2, 0, 1]), target.ints([3, 0, 9])
    copies = k_cache.clone(), v_cache.clone()
    expected, expected_lse = check_cache(
        q,
        *copies,
        lengths,
        k=k,
        v=v,
        rotary_cos=cos,
        rotary_sin=sin,
        rotary_interleaved=True,
        block_table=table,
        cache_batch_idx=entries,
        cache_leftpad=leftpad,
        scale=0.1,
        causal=True,
    )
    first, where = (q, k_cache, v_cache, k, v), (entries, leftpad, table)
    if interface == "fa2":
        found = fa2.flash_attn_with_kvcache(
            *first, cos, sin, lengths, *where, 0.1, True, return_softmax_lse=True
        )
    elif interface == "raw":
        found = raw.fwd_kvcache(
            *first, lengths, cos, sin, *where, None, None, 0.1, True, -1, -1, 0.0, True, 0
        )
    else:
        hint = fa3.get_scheduler_metadata(3, 2, 48, 4, 2, 64, lengths)
        assert hint.dtype == torch.int32
        options = dict(softmax_scale=0.1, causal=True, scheduler_metadata=hint)
        found = fa3.flash_attn_with_kvcache(
            *first, None, cos, sin, lengths, *where, **options, return_softmax_lse=True
        )
    assert len(found) == (4 if interface == "fa3" else 2)
    assert_same_bits("out", found[0], expected)
    assert_same_bits("lse", found[1], expected_lse)
    assert all(map(torch.equal, (k_cache, v_cache), copies))


@pytest.mark.parametrize("module", [fa2, fa3], ids=["fa2", "fa3"])
def test_kvcache_lengths_may_be_an_int_or_absent(target, module):
    q, k, v = target.qkv(2, 1, 48, 4, 2, 64, dtype=FP32)
    assert_output(module.flash_attn_with_kvcache(q, k, v), None, reference.attention(q, k, v))
    out = module.flash_attn_with_kvcache(q, k, v, cache_seqlens=20)
    assert_output(out, None, reference.attention(q, k[:, :20], v[:, :20]))


def test_fa3_ragged_queries_and_fa2_paged_varlen(target):
    q, pages = target.randn(43, 4, 64), [target.randn(6, 16, 2, 64) for _ in "kv"]
    cu, lengths, table = target.offsets([1, 42]), [20, 45], target.ints([[5, 0, -1], [1, 3, 2]])
    options = dict(cu_seqlens_q=cu, causal=True)
    exact = reference.cache_attention(q, *pages, target.ints(lengths), block_table=table, **options)
    out = fa3.flash_attn_with_kvcache(
        q, *pages, cache_seqlens=target.ints(lengths), page_table=table, **options
    )
    assert_output(out, None, exact)
    out = fa2.flash_attn_varlen_func(
        q, *pages, cu, target.offsets(lengths), 42, 45, causal=True, block_table=table
    )
    assert_output(out, None, exact)


X, CU = torch.zeros(1, 4, 2, 8), torch.tensor([0, 4])
PACKED, WITH_MASK = (*[X[0]] * 3, CU, CU), dict(dropout_p=0.1, return_attn_probs=True)
WRONG = {
    "qkv has shape (1, 4, 2, 2, 8)": lambda: fa2.flash_attn_qkvpacked_func(torch.stack([X, X], 2)),
    "kv is a builtins.tuple": lambda: fa2.flash_attn_kvpacked_func(X, (X, X)),
    "k is a numpy.ndarray": lambda: fa2.flash_attn_func(X, X.numpy(), X, return_attn_probs=True),
    "window_size is 5": lambda: fa2.flash_attn_func(X, X, X, window_size=5),
    "s_aux has shape (3)": lambda: fa2.flash_attn_with_kvcache(X, X, X, s_aux=torch.zeros(3)),
    "max_seqlen_q is None": lambda: fa2.flash_attn_varlen_func(*PACKED, None, 4, **WITH_MASK),
    "max_seqlen_k is -500": lambda: fa2.flash_attn_varlen_func(*PACKED, 4, -500, **WITH_MASK),
    "softmax_lse is None": lambda: raw.bwd(
        *[X] * 5, *[None] * 5, 0.0, None, False, -1, -1, 0.0, False, None, None
    ),
    "num_splits is 'a'": lambda: fa2.flash_attn_with_kvcache(X, X, X, num_splits="a"),
    "qkv is None": lambda: fa3.flash_attn_qkvpacked_func(None),
    "num_heads_q is 1": lambda: fa3.flash_attn_qkvpacked_func(X, num_heads_q=1),
    "num_heads_q is -2": lambda: fa3.flash_attn_qkvpacked_func(X, num_heads_q=-2),
    "attention_chunk is 1.5": lambda: fa3.flash_attn_func(X, X, X, attention_chunk=1.5),
    "softmax_scale is inf": lambda: fa3.flash_attn_varlen_func(*PACKED, 4, 4, None, None, math.inf),
    "out_partial is a builtins.list": lambda: fa3.flash_attn_combine([X], [X[..., 0]]),
    "cache_seqlens is None": lambda: fa3.get_scheduler_metadata(1, 1, 4, 2, 2, 8, None),
}


@pytest.mark.parametrize("message", WRONG)
def test_an_error_has_upstreams_name_for_the_argument(message):
    with pytest.raises((TypeError, ValueError), match="^" + re.escape(message)):
        WRONG[message]()


def test_a_window_may_be_an_array():
    q = torch.randn(1, 9, 2, 8)
    found = fa2.flash_attn_func(q, q, q, window_size=torch.tensor([2, 0]).numpy())
    assert_same_bits("out", found, fa2.flash_attn_func(q, q, q, window_size=(2, 0)))


def test_options_that_can_change_are_read_at_each_call():
    q, scale, window = torch.randn(1, 9, 2, 8), torch.tensor(0.5), [2, 0]
    for call in (dict(softmax_scale=scale), dict(window_size=window)):
        before = fa2.flash_attn_func(q, q, q, **call)
        scale.mul_(2)
        window[0] += 1
        assert not torch.equal(fa2.flash_attn_func(q, q, q, **call), before)


def test_the_switch_for_fa3s_old_return_value():
    code = """
        import torch, oneflash
        oneflash.activate("fa3")
        from flash_attn_interface import flash_attn_func
        out, lse = flash_attn_func(*torch.ones(3, 1, 4, 2, 8))
        assert lse.shape == (1, 2, 4)
    """
    run_python(code, env=dict(os.environ, ONEFLASH_FA3_RETURN_LSE="1"))


def writers(q, k, v):
    """Each overwrites k."""
    new, lse = torch.randn_like(k[:, :2]), torch.zeros(1, 2, 8, device=q.device)
    appended, lengths = (q, k, v, new, new), torch.zeros(1, dtype=torch.int32, device=q.device)
    settings = (0.0, None, False, -1, -1, 0.0)
    for module in (fa2, fa3):
        yield lambda: module.flash_attn_with_kvcache(*appended, cache_seqlens=0)  # noqa: B023
    yield lambda: raw.fwd_kvcache(*appended, lengths, *[None] * 7, *settings[1:], False, 0)
    yield lambda: raw.fwd(q, v, v, k, None, *settings, False, None)
    for function in (fa3._flash_attn_forward, torch.ops.flash_attn_3.fwd):
        yield lambda: function(*appended, seqused_k=lengths)  # noqa: B023
        yield lambda: function(q, v, v, None, None, None, k)  # noqa: B023
    for function in (private._flash_attn_backward, private._wrapped_flash_attn_backward):
        yield lambda: function(*[v] * 5, lse, None, k, None, *settings, None, False)  # noqa: B023
    yield lambda: torch.ops.flash_attn_3.bwd(*[v] * 5, lse, dk=k)
    yield lambda: fa3.flash_attn_combine(v[None].float(), lse.mT[None], k)


def test_autograd_sees_every_write(target):
    q, k, v = target.qkv(1, 8, 8, 2, 2, 32)
    for write in writers(q, k, v):
        out = fa2.flash_attn_func(q.clone().requires_grad_(), k, v)
        write()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            out.sum().backward()


@pytest.mark.parametrize("module", [fa2, fa3], ids=["fa2", "fa3"])
@COMPILES
def test_a_compiled_append_has_no_gradient(target, module):
    q, k, v = target.qkv(1, 2, 8, 2, 2, 32)

    def step(q):
        return module.flash_attn_with_kvcache(q, k, v, q, q, cache_seqlens=0) + q

    for function in (step, torch.compile(step, backend="aot_eager")):
        with pytest.raises(ValueError, match="only the forward pass"):
            function(q.requires_grad_()).sum().backward()


def test_flops_are_counted_as_torch_counts_them(target):
    q, k, v = (x.requires_grad_() for x in target.qkv(2, 8, 16, 4, 4, 32))
    shapes = [x.transpose(1, 2).shape for x in (q, k, v)]
    forward = flop_counter.sdpa_flop_count(*shapes)
    backward = flop_counter.sdpa_backward_flop_count(shapes[0], *shapes)
    packed = *(x.flatten(0, 1) for x in (q, k, v)), target.offsets([8, 8]), target.offsets([16, 16])
    lse, settings = torch.zeros(2, 4, 8, device=q.device), (0.0, None, False, -1, -1, 0.0, None)
    operators = torch.ops.flash_attn_3
    for expected, function in (
        (forward + backward, lambda: fa2.flash_attn_func(q, k, v).sum().backward()),
        (forward + backward, lambda: fa2.flash_attn_varlen_func(*packed, 8, 16).sum().backward()),
        (forward + backward, lambda: fa3.flash_attn_func(q, k, v).sum().backward()),
        (forward, lambda: fa2.flash_attn_with_kvcache(q, k, v)),
        (forward, lambda: operators.fwd(q, k, v)),
        (forward * 3 // 2, lambda: operators.fwd(q, k, v, q_v=q)),
        (forward, lambda: operators._flash_attn_forward(q, k, v)),
        (backward, lambda: operators.bwd(q, q, k, v, q, lse)),
        (backward, lambda: operators._flash_attn_backward(q, q, k, v, q, lse)),
        (
            backward,
            lambda: private._wrapped_flash_attn_backward(
                q, q, k, v, q, lse, None, None, None, *settings, False
            ),
        ),
    ):
        with flop_counter.FlopCounterMode(display=False) as counter:
            function()
        assert counter.get_total_flops() == expected
