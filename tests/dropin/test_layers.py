"""The layers and losses that flash-attn ships beside attention."""

import re
import types

import pytest
import reference
import torch
import torch.distributed as dist
from checks import cases
from programs import run_ranks
from torch.nn import functional
from torch.testing import assert_close

from flash_attn import bert_padding
from flash_attn.layers import rotary
from flash_attn.losses.cross_entropy import CrossEntropyLoss
from flash_attn.modules import mha, mlp
from flash_attn.ops.triton import layer_norm
from flash_attn.ops.triton.cross_entropy import cross_entropy_loss
from flash_attn.ops.triton.rotary import apply_rotary


def test_padding_round_trip():
    x = torch.randn(2, 4, 3, requires_grad=True)
    mask, unused = torch.tensor([[0, 1, 1, 0], [1, 1, 1, 1]]), torch.tensor([[0, 0, 0, 1], [0] * 4])
    tokens, indices, offsets, longest, used = bert_padding.unpad_input(x, mask, unused)
    assert (offsets.tolist(), longest, used.tolist()) == ([0, 3, 7], 4, [2, 4])
    assert offsets.dtype == used.dtype == torch.int32
    padded = bert_padding.pad_input(tokens, indices, 2, 4)
    assert torch.equal(padded, x * (mask + unused)[..., None])
    assert torch.equal(torch.autograd.grad(padded.sum(), x)[0][..., 0].long(), mask + unused)
    lengths = torch.tensor([[1, 2, 0, 0], [4, 0, 0, 0]])
    _, indices, offsets, longest = bert_padding.unpad_input_for_concatenated_sequences(x, lengths)
    assert (indices.tolist(), offsets.tolist(), longest) == ([0, 1, 2, 4, 5, 6, 7], [0, 1, 3, 7], 4)


def tables(rows=40, pairs=6):
    angles = torch.randn(rows, pairs)
    return angles.cos(), angles.sin()


def rotated(x, cos, sin, offsets, interleaved):
    turn = [
        reference.rotate(each, cos, sin, torch.arange(len(each)) + int(at), interleaved)
        for each, at in zip(x, offsets)
    ]
    return torch.cat(turn).float()


@cases("interleaved", [False, True])
@cases("offsets", [0, 7, (3, 20)])
def test_rotary(offsets, interleaved):
    x, (cos, sin) = torch.randn(2, 9, 3, 16), tables()
    each = offsets if isinstance(offsets, tuple) else (offsets, offsets)
    given = torch.tensor(offsets) if isinstance(offsets, tuple) else offsets
    expected = rotated(x, cos, sin, each, interleaved).view_as(x)
    assert_close(apply_rotary(x, cos, sin, given, interleaved=interleaved), expected)
    assert_close(
        apply_rotary(expected, cos, sin, given, interleaved=interleaved, conjugate=True), x
    )
    if offsets == 0:
        assert_close(rotary.apply_rotary_emb_torch(x, cos[:9], sin[:9], interleaved), expected)

    leaf = x.clone().requires_grad_()
    out = rotary.apply_rotary_emb(leaf, cos, sin, interleaved, True, given)
    assert_close(torch.autograd.grad(out, leaf, expected)[0], x)

    fused = torch.randn(20, 3, 3, 16)
    before, view = fused.clone(), fused[:, :2].flatten(1, 2)
    expected = rotated(view[:18].split([5, 13]), cos, sin, each, interleaved)
    apply_rotary(view, cos, sin, given, torch.tensor([0, 5, 18]), 13, interleaved, inplace=True)
    assert_close(view[:18], expected)
    assert torch.equal(fused[:, 2], before[:, 2])
    assert torch.equal(fused[18:], before[18:])


def test_rotary_positions_outside_the_tables():
    x = torch.randn(2, 9, 3, 16)
    with pytest.raises(ValueError, match="cos has 40 rows, but positions 35 to 44"):
        apply_rotary(x, *tables(), 35)
    out = apply_rotary(x, *tables(), torch.tensor([0, 35]))
    assert out.isnan().any(-1).all(-1).tolist() == [[False] * 9, [False] * 5 + [True] * 4]


@cases("tracked", [False, True])
@cases("scale_base", [None, 64])
def test_the_rotary_module_makes_scores_depend_on_distance_alone(scale_base, tracked):
    module = rotary.RotaryEmbedding(8, scale_base=scale_base)
    qkv = torch.randn(1, 1, 3, 1, 16).repeat(1, 30, 1, 1, 1).requires_grad_(tracked)
    out = module(qkv * 1)
    scores = out[0, :, 0, 0] @ out[0, :, 1, 0].T
    assert_close(scores[1:, 1:], scores[:-1, :-1], atol=1e-4, rtol=1e-4)
    assert scores[0].std() > 0.01
    assert torch.equal(out[:, :, 2], qkv[:, :, 2])
    assert_close(module(qkv.flatten(2, 3) * 1, num_heads_q=1), out.flatten(2, 3))
    q, kv = module(qkv[:, 4:, 0] * 1, qkv[:, 4:, 1:] * 1, torch.tensor([4]))
    assert_close(torch.cat([q[:, :, None], kv], 2), out[:, 4:])
    if tracked and scale_base is None:
        assert_close(torch.autograd.grad(out, qkv, out)[0], qkv)
    if scale_base is None:
        assert_close(module._cos_cached[5], (5 * 10.0 ** -torch.arange(4.0)).cos())


def torch_loss(logits, labels, smoothing=0.0, scale=1.0, z=0.0):
    losses = functional.cross_entropy(
        logits * scale, labels, reduction="none", label_smoothing=smoothing
    )
    z_losses = z * (logits * scale).logsumexp(1).square() * (labels != -100)
    return losses + z_losses, z_losses


@cases("inplace", [False, True])
@cases("settings", [(0.0, 1.0, 0.0), (0.1, 0.7, 0.01)])
def test_cross_entropy(settings, inplace):
    logits, labels = torch.randn(37, 50, requires_grad=True), torch.randint(50, (37,))
    labels[::5], weights = -100, torch.randn(37)
    expected, copy = torch_loss(logits, labels, *settings), logits * 1
    found = cross_entropy_loss(copy, labels, None, *settings, inplace_backward=inplace)
    assert_close(found, expected)
    gradient = torch.autograd.grad(found[0], logits, weights)[0]
    assert_close(gradient, torch.autograd.grad(expected[0], logits, weights)[0])
    assert torch.equal(copy, gradient if inplace else logits)
    mean = CrossEntropyLoss()(logits, labels, logits.detach().logsumexp(1))
    assert_close(mean, functional.cross_entropy(logits, labels))


def test_labels_of_one_byte_are_not_taken_for_the_ignored_one():
    logits, labels = torch.randn(3, 300), torch.tensor([0, 156, 255])  # -100 wraps to 156
    assert_close(
        CrossEntropyLoss()(logits, labels.byte()), functional.cross_entropy(logits, labels)
    )


def peak_bytes(function):
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        function()
    events = [
        each for each in profile.profiler.kineto_results.events() if each.name() == "[memory]"
    ]
    changes = [each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())]
    return int(torch.tensor(changes).cumsum(0).max())


def test_cross_entropy_takes_less_memory_than_torchs():
    logits = torch.randn(256, 4000, dtype=torch.bfloat16, requires_grad=True)
    labels = torch.randint(4000, (256,))

    def peak(loss):
        return peak_bytes(lambda: torch.autograd.grad(loss(logits, labels), logits))

    assert logits.nbytes < peak(CrossEntropyLoss()) < peak(functional.cross_entropy)
    assert peak(CrossEntropyLoss(inplace_backward=True)) < logits.nbytes / 2


def loss_over_a_split_vocabulary():
    logits, labels = torch.randn(9, 20, requires_grad=True), torch.randint(20, (9,))
    labels[0], own = -100, slice(10 * dist.get_rank(), 10 * dist.get_rank() + 10)
    found = cross_entropy_loss(
        logits[:, own], labels, None, 0.1, 0.7, 0.01, process_group=dist.group.WORLD
    )
    expected = torch_loss(logits, labels, 0.1, 0.7, 0.01)
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(x[0].sum(), logits)[0][:, own] for x in (found, expected)))


def test_cross_entropy_across_ranks(tmp_path):
    run_ranks(2, loss_over_a_split_vocabulary, tmp_path)


def test_norms():
    x, x1, residual = torch.randn(3, 2, 5, 16)
    weight, bias, weight1 = torch.randn(3, 16)
    assert_close(
        layer_norm.layer_norm_fn(x, weight, bias),
        functional.layer_norm(x, [16], weight, bias, 1e-6),
    )
    out, out1, total, keep, keep1 = layer_norm.rms_norm_fn(
        x,
        weight,
        None,
        residual,
        x1,
        weight1,
        dropout_p=0.5,
        prenorm=True,
        return_dropout_mask=True,
    )
    assert_close(total, 2 * x * keep + 2 * x1 * keep1 + residual)
    normal = total / (total.square().mean(-1, keepdim=True) + 1e-6).sqrt()
    assert_close((out, out1), (normal * weight, normal * weight1))
    module = layer_norm.RMSNorm(16, 1e-6, 0.5, zero_centered_weight=True).eval()
    out, kept = module(total.half(), prenorm=True, residual_in_fp32=True)
    assert_close(out, normal.half(), atol=4e-3, rtol=0)
    assert kept.dtype == torch.float32
    matrix = torch.randn(7, 16)
    out = layer_norm.layer_norm_linear_fn(total, weight, None, matrix, None, is_rms_norm=True)
    assert_close(out, normal * weight @ matrix.T)


def test_mlps():
    x, plain, gated = torch.randn(5, 30), mlp.Mlp(30), mlp.GatedMlp(30, return_residual=True)
    assert (plain.fc1.out_features, gated.fc1.out_features) == (120, 256)
    assert_close(plain(x), plain.fc2(functional.gelu(plain.fc1(x))))
    assert_close(gated(x), (gated.fc2(functional.glu(gated.fc1(x))), x))


def test_alibi_slopes():
    assert mha.get_alibi_slopes(4) == [2**-2, 2**-4, 2**-6, 2**-8]
    assert mha.get_alibi_slopes(6) == [*mha.get_alibi_slopes(4), 2**-1, 2**-3]


def test_mha_equals_torchs_module():
    ours, theirs = mha.MHA(32, 4), torch.nn.MultiheadAttention(32, 4, batch_first=True)
    theirs.in_proj_weight, theirs.in_proj_bias = ours.Wqkv.weight, ours.Wqkv.bias
    theirs.out_proj = ours.out_proj
    x, keep = torch.randn(2, 9, 32), torch.arange(9) < torch.tensor([[9], [4]])
    expected = theirs(x, x, x, key_padding_mask=~keep)[0]
    assert_close(ours(x, key_padding_mask=keep), expected)
    assert_close(ours(x[keep], cu_seqlens=torch.tensor([0, 9, 13]), max_seqlen=9), expected[keep])
    mixed = ours.inner_attn(ours.Wqkv(x).unflatten(-1, (3, 4, 8)))
    assert_close(ours.out_proj(mixed.flatten(2))[0], expected[0])

    cross = mha.MHA(32, 4, cross_attn=True, checkpointing=True)
    for name, parts in (("weight", ours.Wqkv.weight), ("bias", ours.Wqkv.bias)):
        getattr(cross.Wq, name).data, getattr(cross.Wkv, name).data = parts.data.split([32, 64])
    cross.out_proj, other = ours.out_proj, torch.randn(2, 5, 32)
    assert_close(cross(x, other, mixer_subset=slice(2)), theirs(x[:, :2], other, other)[0])


@cases("kv_heads", [2, 4])
def test_mha_convolution_is_causal(kv_heads):
    module, x = mha.MHA(32, 4, kv_heads, causal=True, dwconv=True), torch.randn(2, 9, 32)
    assert_close(module(x)[:, :5], module(x[:, :5]))


@torch.no_grad()
def test_mha_generates_as_it_trains():
    module = mha.MHA(32, 4, 2, causal=True, layer_idx=0, rotary_emb_dim=4, use_alibi=True)
    state = types.SimpleNamespace(
        max_batch_size=3,
        max_seqlen=12,
        batch_size_offset=1,
        key_value_memory_dict={},
        lengths_per_sample=None,
    )
    x, outs = torch.randn(2, 9, 32), []
    for state.seqlen_offset, end in ((0, 7), (7, 8), (8, 9)):
        outs.append(module(x[:, state.seqlen_offset : end], inference_params=state))
    assert_close(torch.cat(outs, 1), module(x))


X, ANGLES, LOGITS = torch.zeros(2, 3, 4, 8), torch.zeros(2, 9, 2), torch.zeros(2, 5)
LABELS = torch.tensor([0, 1])
WRONG = {
    "attention_mask is None": lambda: bert_padding.unpad_input(X, None),
    "attention_mask has shape (2, 5)": lambda: bert_padding.unpad_input(X, LOGITS),
    "attention_mask_in_length has": lambda: bert_padding.unpad_input_for_concatenated_sequences(
        X, torch.tensor([[2, 2, 0], [1, 0, 0]])
    ),
    "seqlen_offsets has shape (3,)": lambda: apply_rotary(X, *ANGLES, torch.arange(3)),
    "seqlen_offsets has dtype": lambda: apply_rotary(X, *ANGLES, torch.ones(2)),
    "seqlen_offsets is [1, 2]": lambda: apply_rotary(X, *ANGLES, [1, 2]),
    "cu_seqlens is a builtins.list": lambda: apply_rotary(X[0], *ANGLES, 0, [0, 3]),
    "x has dtype torch.int64": lambda: apply_rotary(X.long(), *ANGLES),
    "num_heads_q is 6": lambda: rotary.apply_rotary_emb_qkv_(X, *ANGLES, num_heads_q=6),
    "labels has dtype torch.float32": lambda: cross_entropy_loss(LOGITS, LABELS / 2),
    "precomputed_lse has shape (2, 1)": lambda: cross_entropy_loss(LOGITS, LABELS, LOGITS[:, :1]),
    "label_smoothing is 2": lambda: cross_entropy_loss(LOGITS, LABELS, None, 2),
    "dropout_p is 1": lambda: layer_norm.rms_norm_fn(X, X[0, 0, 0], None, dropout_p=1),
    "weight is None": lambda: layer_norm.layer_norm_fn(X, None, None),
    "num_heads is 0": lambda: mha.MHA(32, 0),
    "nheads is 0": lambda: mha.get_alibi_slopes(0),
}


@pytest.mark.parametrize("message", WRONG)
def test_a_wrong_argument_is_named(message):
    with pytest.raises((TypeError, ValueError), match="^" + re.escape(message)):
        WRONG[message]()
