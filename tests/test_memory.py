"""Views of every kind, and sizes at which 32-bit indices and launch grids give out."""

import pytest
import reference
import torch
from checks import (
    TAKES_GIGABYTES,
    assert_gradient,
    assert_gradients,
    assert_output,
    assert_same_bits,
    assert_same_but_for_order,
    cases,
    check,
    results_of,
)
from inputs import FORMS, view_of

import oneflash
from oneflash import _abi, _calls
from oneflash._options import make_options
from oneflash._torch.arrays import TORCH


@cases("packed", [False, True])
@cases("dim", [72, 128])
@cases("form", FORMS)
def test_views_give_the_result_of_dense_copies(target, form, dim, packed):
    inputs = target.qkv(None if packed else 2, 150, 150, 4, 2, dim)
    offsets = [target.offsets([20, 130])] * packed
    q, k, v, dout = (view_of(target, form, x) for x in (*inputs, torch.randn_like(inputs[0])))
    found = check(q, k, v, *offsets, dout=dout, causal=True)
    function = oneflash.varlen_attention if packed else oneflash.attention
    assert_same_bits("out", found["out"], function(*inputs, *offsets, causal=True))


@cases("form", FORMS)
def test_a_view_of_a_cache_gives_the_result_of_a_dense_one(target, form):
    q, *dense = target.qkv(2, 1, 500, 4, 2, 64)
    _, k, v = target.qkv(2, 1, 1, 4, 2, 64)
    views, lengths = [view_of(target, form, x) for x in dense], target.ints([499, 20])
    results = [oneflash.cache_attention(q, *x, lengths, k=k, v=v) for x in (views, dense)]
    for name, pair in zip(("out", "k_cache", "v_cache"), (results, *zip(views, dense))):
        assert_same_bits(name, *pair)


@cases("form", FORMS)
def test_results_may_be_written_into_views(target, form):
    q, k, v = target.qkv(2, 150, 200, 4, 2, 64)
    dout = torch.randn_like(q)
    expected = check(q, k, v, dout=dout, causal=True)
    options = make_options(causal=True)
    arrays = dict(q=q, k=k, v=v, out=view_of(target, form, torch.full_like(q, torch.nan)))
    (lse,) = _calls.Call(TORCH, "forward", options, arrays, ["lse"]).run(list(arrays.values()))
    for name, like in dict(dq=q, dk=k, dv=v).items():
        arrays[name] = view_of(target, form, torch.full_like(like, torch.nan))
    arrays.update(lse=lse, dout=dout)
    _calls.Call(TORCH, "backward", options, arrays).run(list(arrays.values()))
    for name in ("out", "dq", "dk", "dv"):
        view = arrays[name]
        assert_same_but_for_order(view, expected[name])
        whole = view.fill_(torch.nan).new_empty(0).set_(view.untyped_storage())
        assert whole.isnan().all(), f"a write strayed between the elements of {name}"


def test_broadcast_inputs_and_the_dout_of_a_sum(target):
    q, k, v = target.qkv(1, 150, 150, 2, 1, 64)
    q, k, v = q.expand(3, -1, -1, -1), k.expand(3, -1, 2, -1), v.expand(3, -1, 2, -1)
    check(q, k, v, dout=q.new_ones(()).expand_as(q), causal=True)


def backward_workspace(q, k, v, **arrays):
    lse = q.new_empty(q.shape[:-1], dtype=torch.float32).mT.contiguous()
    arrays.update(q=q, k=k, v=v, out=q, lse=lse, dout=q, dq=q.clone(), dk=k.clone(), dv=v.clone())
    return _calls.plan(TORCH, make_options(), arrays, _abi.BACKWARD)[1]


@pytest.mark.large
def test_workspace_follows_the_real_token_count(target):
    q, k, v = target.qkv(8300, 1, 1, 16, 16, 128)
    assert backward_workspace(q, k, v) <= 8 * q.nbytes
    offsets = target.offsets([1] * 8300)
    packed = (x[:, 0] for x in (q, k, v))
    assert backward_workspace(*packed, cu_seqlens_q=offsets, cu_seqlens_k=offsets) <= 8 * q.nbytes
    dout = torch.randn_like(q)
    found = results_of(q, k, v, dout=dout)
    assert_same_bits("out", found["out"], v)
    assert_same_bits("dv", found["dv"], dout)
    assert max(found["dq"].abs().max(), found["dk"].abs().max()) < 1e-4


@pytest.mark.large
def test_a_batch_beyond_the_grid_limit(target):
    check(*target.qkv(70000, 2, 2, 1, 1, 32))


def check_sample(inputs, dout, found, **options):
    """Compares some whole sequences, given as dense views, with the reference."""
    leaves = [x.double().requires_grad_() for x in inputs]
    exact = reference.attention(*leaves, **options)
    assert_output(found["out"], None, exact)
    expected = torch.autograd.grad(exact[0], leaves, dout.double())
    assert_gradients([found["d" + name] for name in "qkv"], expected, dout.dtype)


@pytest.mark.large
def test_80000_packed_sequences(target):
    inputs = target.qkv(None, 80000 * 16, 80000 * 16, 1, 1, 32)
    dout = torch.randn_like(inputs[0])
    found = results_of(*inputs, target.offsets([16] * 80000), dout=dout, causal=True)
    del found["lse"]
    assert all(x.isfinite().all() for x in found.values())

    def sample(x):
        return x.view(80000, 16, 1, 32)[49::50]

    found = {name: sample(x) for name, x in found.items()}
    check_sample([sample(x) for x in inputs], sample(dout), found, causal=True)


@pytest.mark.large
@pytest.mark.unguarded
@TAKES_GIGABYTES
@cases("axis", [0, 1, 2])
def test_offsets_beyond_32_bits(target, axis):
    """Four tensors lie interleaved in 8 GB, of which a CPU touches only a few pages."""
    shape = [2, 130, 2, 64]
    strides = [130 * 2 * 64 * 4, 2 * 64 * 4, 64 * 4, 1]
    strides[axis] = (2**32 + 2**20) // (shape[axis] - 1) // 2**18 * 2**18 + 2**18
    span = sum((extent - 1) * stride for extent, stride in zip(shape, strides)) + 256
    memory = torch.empty(span, dtype=torch.bfloat16, device=target.device)
    views = [memory.as_strided(shape, strides, 64 * index) for index in range(4)]
    q, k, v, dout = (view.copy_(target.randn(*shape)) for view in views)
    check(q, k, v, dout=dout, causal=True)
    check(q[0], k[0], v[0], target.offsets([60, 70]), dout=dout[0])


@pytest.mark.huge
@pytest.mark.unguarded
def test_a_packed_dout_that_spans_4e9_elements(target):
    tokens, length = 410923, 101
    inputs = [
        torch.randn(tokens, 16, 96, dtype=torch.bfloat16, device=target.device) for _ in "qkv"
    ]
    dout = inputs[0].new_empty(tokens, 9728)[:, :1536].unflatten(1, (16, 96)).normal_()
    offsets = target.offsets([tokens % length] + [length] * (tokens // length))
    found = results_of(*inputs, offsets, dout=dout)
    found = {name: x[None, -length:] for name, x in found.items() if name != "lse"}
    check_sample([x[None, -length:] for x in inputs], dout[None, -length:], found)


@pytest.mark.huge
@pytest.mark.per_device
@pytest.mark.unguarded
def test_a_million_causal_tokens(target):
    tokens, tail = 1 << 20, 32
    q, k, v = target.qkv(1, tokens, tokens, 1, 1, 64)
    if (
        _calls.plan(TORCH, make_options(), dict(q=q, k=k, v=v, out=q.clone()), _abi.FORWARD)[0]
        == "simt"
    ):
        pytest.skip("it takes minutes without tensor cores")
    dout = torch.randn_like(q)
    found = results_of(q, k, v, dout=dout, causal=True)
    assert all(x.isfinite().all() for x in found.values())
    # The last keys are seen by the last queries alone, so those rows decide their gradients.
    leaves = [x.double().requires_grad_() for x in (q[:, -tail:], k, v)]
    exact = reference.attention(*leaves, causal=True)
    assert_output(found["out"][:, -tail:], found["lse"][..., -tail:], exact)
    for name, gradient in zip(
        "qkv", torch.autograd.grad(exact[0], leaves, dout[:, -tail:].double())
    ):
        assert_gradient("d" + name, found["d" + name][:, -tail:], gradient[:, -tail:], q.dtype)
