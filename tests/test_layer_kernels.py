"""Rotary, cross-entropy and the norms against float64. On a GPU, our kernels must do the work."""

import pytest
import reference
import torch
from checks import BF16, FP16, FP32, cases
from torch.autograd import grad
from torch.nn import functional

from flash_attn.layers import rotary
from flash_attn.ops import rms_norm
from flash_attn.ops.triton.cross_entropy import cross_entropy_loss
from flash_attn.ops.triton.layer_norm import layer_norm_fn
from flash_attn.ops.triton.rotary import apply_rotary
from oneflash._torch import layers

pytestmark = pytest.mark.per_device


@pytest.fixture(autouse=True)
def _kernels_run(target, monkeypatch):
    launches, launch = [], layers.Layer.launch
    monkeypatch.setattr(layers.Layer, "launch", lambda *all: launches.append(launch(*all)))
    yield
    assert bool(launches) == (target.backend != "cpu")


def assert_near(found, expected, dtype=None):
    assert found.shape == expected.shape
    tolerance = max(torch.finfo(dtype or found.dtype).eps, 1e-5)
    assert (found.double() - expected).abs().max() <= tolerance * expected.abs().max()


def exact(*tensors):
    return [None if x is None else x.detach().double().requires_grad_() for x in tensors]


def tables(target, pairs, dtype=FP32):
    angles = target.randn(40, pairs, dtype=FP32)
    return angles.cos().to(dtype), angles.sin().to(dtype)


def rotated(sequences, cos, sin, offsets, interleaved=False):
    return torch.cat(
        [
            reference.rotate(x, cos, sin, torch.arange(len(x), device=x.device) + at, interleaved)
            for x, at in zip(sequences, offsets)
        ]
    )


@cases("interleaved", [False, True])
@cases("dim, pairs, dtype", [(64, 32, BF16), (80, 10, FP16), (37, 17, FP32), (96, 24, BF16)])
def test_rotary(target, dim, pairs, dtype, interleaved):
    x = target.randn(2, 3, 9, dim, dtype=dtype).transpose(1, 2).requires_grad_()
    cos, sin = tables(target, pairs, dtype)
    dout = target.randn(*x.shape, dtype=dtype)
    for given, offsets in ((7, (7, 7)), (target.ints([3, 20]), (3, 20))):
        expected = rotated(x.detach(), cos, sin, offsets, interleaved).view(x.shape)
        out = rotary.apply_rotary_emb(x, cos, sin, interleaved, seqlen_offsets=given)
        assert_near(out, expected)
        turned_back = rotated(dout, cos, -sin, offsets, interleaved).view(x.shape)
        assert_near(grad(out, x, dout)[0], turned_back)
        copy = x.detach().clone()
        assert apply_rotary(copy, cos, sin, given, interleaved=interleaved, inplace=True) is copy
        assert torch.equal(copy, out)


def test_rotary_of_packed_rows(target):
    x, (cos, sin) = target.randn(30, 2, 32), tables(target, 16)
    offsets, starts = target.ints([0, 1, 5, 36], torch.int64), target.ints([2, 7, 7, 20, 26])
    out = apply_rotary(x, cos, sin, offsets, starts)
    assert_near(out[2:24], rotated(x[2:24].split([5, 13, 4]), cos, sin, (0, 5, 36)))
    assert out[24:26].isnan().all()
    assert torch.equal(out[:2], x[:2])
    assert torch.equal(out[26:], x[26:])


def test_rotary_of_qkv_and_its_second_derivative(target):
    qkv = target.randn(1, 9, 3, 2, 32, dtype=FP32).requires_grad_()
    angles = (*tables(target, 8), *tables(target, 8))

    def turn(x, sign):
        parts = [rotated(x[:, :, n], angles[2 * n], sign * angles[2 * n + 1], [0]) for n in (0, 1)]
        return torch.stack([*parts, x[0, :, 2]], 1)[None]

    out, expected = rotary.apply_rotary_emb_qkv_(qkv, *angles), turn(qkv.detach(), 1)
    assert_near(out, expected)
    (first,) = grad(out.pow(3).sum(), qkv, create_graph=True)
    assert_near(grad(first.sum(), qkv)[0], turn(6 * expected * turn(torch.ones_like(qkv), 1), -1))
    assert torch.equal(rotary.apply_rotary_emb_qkv_(qkv.detach().clone(), *angles), out)


@cases("inplace", [False, True])
@cases("classes, dtype", [(5, FP32), (1001, FP16), (13000, BF16), (6151, FP32)])
def test_cross_entropy(target, classes, dtype, inplace):
    logits = (4 * target.randn(6, classes + 3, dtype=dtype))[:, 1:-2].requires_grad_()
    labels = target.ints([0, classes - 1, -100, 3, classes // 2, 1], torch.int64)
    (wide,), dlosses = exact(logits), target.randn(6, dtype=FP32)
    expected_z = 0.01 * (wide * 0.7).logsumexp(1).square() * (labels >= 0)
    expected = functional.cross_entropy(wide * 0.7, labels, reduction="none", label_smoothing=0.1)
    losses, z = cross_entropy_loss(logits, labels, None, 0.1, 0.7, 0.01, inplace_backward=inplace)
    assert_near(losses, expected + expected_z)
    assert_near(z, expected_z)
    (dlogits,) = grad(losses, logits, dlosses)
    assert_near(dlogits, grad(expected + expected_z, wide, dlosses.double())[0])
    assert (dlogits.data_ptr() == logits.data_ptr()) == inplace


def test_cross_entropy_with_hidden_classes_and_a_bad_label(target):
    logits = target.randn(3, 5000)
    logits[0, :4000], logits[1, 5:] = -torch.inf, torch.finfo(BF16).min
    labels = target.ints([4500, 2, 5000], torch.int64)
    losses, _ = cross_entropy_loss(logits.requires_grad_(), labels)
    (wide,) = exact(logits[:2])
    expected = functional.cross_entropy(wide, labels[:2], reduction="none")
    assert_near(losses[:2], expected)
    assert losses[2].isnan()
    assert_near(grad(losses.sum(), logits)[0][:2], grad(expected.sum(), wide)[0])


def exact_norm(x, weight, bias, residual, factor, is_rms):
    total = x * factor + (0 if residual is None else residual)
    centred = total if is_rms else total - total.mean(-1, keepdim=True)
    normal = centred / (centred.square().mean(-1, keepdim=True) + 1e-6).sqrt()
    return normal * weight + (0 if bias is None else bias), total


@cases("is_rms", [False, True])
@cases("rows, columns", [(700, 8), (150, 100), (40, 512), (17, 1101), (9, 5120), (7, 8192)])
def test_plain_norm(target, rows, columns, is_rms):
    rows *= 1 if target.device == "cpu" else 100
    inputs = target.randn(rows, columns), target.randn(columns, dtype=FP32)
    wide, dout = exact(*inputs), target.randn(rows, columns)
    out = layer_norm_fn(*(x.requires_grad_() for x in inputs), None, is_rms_norm=is_rms)
    expected, _ = exact_norm(*wide, None, None, 1, is_rms)
    assert_near(out, expected)
    for pair in zip(grad(out, inputs, dout), grad(expected, wide, dout.double())):
        assert_near(*pair)


@cases("create_graph", [False, True])
@cases("is_rms, dtype, sum_dtype", [(False, FP16, FP32), (True, BF16, BF16), (False, FP32, FP32)])
def test_norm_with_every_option(target, is_rms, dtype, sum_dtype, create_graph):
    shape = 3, 7, 1032
    inputs = [target.randn(*each, dtype=dtype) for each in (shape, shape[2:], shape[2:])]
    inputs = [x.requires_grad_() for x in (*inputs, target.randn(*shape, dtype=sum_dtype) + 3)]
    rowscale = target.randn(*shape[:2], dtype=dtype)
    options = dict(prenorm=True, zero_centered_weight=True, return_dropout_mask=True)
    *results, keep, _ = layer_norm_fn(
        *inputs, dropout_p=0.25, rowscale=rowscale, is_rms_norm=is_rms, **options
    )
    assert [x.dtype for x in results] == [dtype, sum_dtype]
    assert abs(keep.float().mean() - 0.75) < 0.015
    for along in range(3):
        assert abs((keep == keep.roll(1, along)).float().mean() - 0.625) < 0.02
    x, weight, *rest = wide = exact(*inputs)
    expected = exact_norm(x, weight + 1, *rest, keep * rowscale[..., None].double() / 0.75, is_rms)
    douts = [torch.randn_like(each) for each in results]
    found = grad(results, inputs, douts, create_graph=create_graph)
    wanted = grad(expected, wide, [each.double() for each in douts], create_graph=True)
    for pair in zip((*results, *found), (*expected, *wanted)):
        assert_near(*pair, dtype)
    if create_graph and dtype == FP32:
        again = grad(found[0].square().sum(), inputs[0]), grad(wanted[0].square().sum(), x)
        assert_near(again[0][0], again[1][0], FP16)


def test_the_older_interface_with_a_gradient_through_the_sum_alone(target):
    x, weight = target.randn(5, 64).requires_grad_(), target.randn(64)
    out, total, keep = rms_norm.dropout_add_rms_norm(
        x, None, weight, None, 0.5, 1e-6, None, None, True, True, True
    )
    assert (total.dtype, keep.dtype) == (FP32, torch.uint8)
    assert_near(out, exact_norm(x.double(), weight, None, None, 2 * keep, True)[0])
    assert torch.equal(grad(total.sum(), x)[0], 2.0 * keep.to(BF16))


def check_each_kernel(target):
    test_rotary(target, 80, 10, FP16, False)
    test_cross_entropy(target, 1001, FP16, False)
    test_norm_with_every_option(target, False, FP16, FP32, False)
