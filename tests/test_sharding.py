"""DTensors, and second derivatives across ranks. One pair of processes serves both."""

import functools
import os

import pytest
import torch
from programs import run_ranks

import oneflash
from flash_attn import flash_attn_func
from oneflash import distributed


def step(function, inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    out = function(*inputs)
    return [out, *torch.autograd.grad(out, inputs, out.detach())]


def attend_over_dtensors():
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
    from torch.distributed.tensor.debug import CommDebugMode

    mesh = init_device_mesh("cpu", (2,))

    def spread(x, axis):
        return distribute_tensor(x, mesh, [Replicate() if axis is None else Shard(axis)])

    def check(function, inputs, axes, is_local=True):
        shards = list(map(spread, inputs, axes))
        with CommDebugMode() as traffic:
            out = function(*shards)
        assert (traffic.get_total_counts() == 0) == is_local
        assert not is_local or out.placements == shards[0].placements
        found = [x.full_tensor() for x in step(function, shards)]
        torch.testing.assert_close(found, step(function, inputs), atol=1e-4, rtol=1e-4)

    lengths, mask = torch.tensor([7, 2, 5]), torch.rand(3, 4, 6, 7) < 0.8

    def learned(q, k, v, bias, sinks):
        options = dict(bias=bias, sinks=sinks, seqused_k=lengths, mask=mask, return_lse=True)
        out, lse = oneflash.attention(q, k, v, **options)
        return out * lse.transpose(1, 2).unsqueeze(3)

    q, k, v = torch.randn(3, 6, 4, 8), *torch.randn(2, 3, 7, 2, 8)
    inputs = q, k, v, torch.randn(6, 7), torch.randn(4)
    check(learned, inputs, (0, 0, 0, None, None))
    check(learned, inputs, (2, 2, 2, None, 0))
    check(flash_attn_func, (q, k[:, :, :1], v[:, :, :1]), (2, None, None))
    check(functools.partial(oneflash.attention, causal=True), (q, k, v), (1, 1, 1), is_local=False)
    sdpa = functools.partial(oneflash.scaled_dot_product_attention, enable_gqa=True)
    check(sdpa, [x.transpose(1, 2) for x in (q, k, v)], (1, 1, 1))
    packed = functools.partial(oneflash.varlen_attention, cu_seqlens_q=torch.tensor([0, 2, 6]))
    check(packed, (q[0], k[0], v[0]), (1, 1, 1))

    _, largest = oneflash.attention(*(spread(x, 2) for x in (q, k, v)), return_max_scores=True)
    assert largest.placements == (Shard(1),)
    assert torch.equal(
        largest.full_tensor(), oneflash.attention(q, k, v, return_max_scores=True)[1]
    )

    alike = spread(q[:1].repeat(2, 1, 1, 1), 0)
    assert not torch.equal(*oneflash.attention(alike, alike, alike, dropout=0.5).full_tensor())

    new = dict(k=v[:, :1].clone(), v=k[:, :1].clone())
    caches = [spread(x.clone(), 2) for x in (k, v)]
    out = oneflash.cache_attention(spread(q, 2), *caches, 3, **new)
    expected = [oneflash.cache_attention(q, k, v, 3, **new), k, v]
    torch.testing.assert_close([x.full_tensor() for x in (out, *caches)], expected)
    with pytest.raises(ValueError, match=r"^k_cache has placements \(Shard\(dim=1"):
        oneflash.cache_attention(spread(q, 2), spread(k, 1), spread(v, 1), 3, **new)


def penalty_gradient(function, inputs):
    """dout is a constant, so only the inputs tie the first gradient to a graph."""
    out = function(*inputs)
    first = torch.autograd.grad(out, inputs, out.detach(), create_graph=True)
    return torch.autograd.grad(first[0].square().sum() + inputs[0].sum(), inputs[0])[0]


def penalise_each_strategy():
    whole = [torch.randn(1, 8, 2, 16, requires_grad=True) for _ in "qkv"]
    inputs = [distributed.shard(x.detach()).requires_grad_() for x in whole]
    found = penalty_gradient(functools.partial(distributed.attention, strategy="heads"), inputs)
    expected = distributed.shard(penalty_gradient(oneflash.attention, whole))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    with pytest.raises(oneflash.UnsupportedError, match="differentiate twice"):
        penalty_gradient(functools.partial(distributed.attention, strategy="ring"), inputs)


def on_each_rank():
    penalise_each_strategy()
    if torch.__version__ >= "2.5":  # before which DTensor is private
        attend_over_dtensors()
    # DTensor's caches keep gloo's threads alive, and one may abort the process as Python ends.
    torch.distributed.barrier()
    os._exit(0)


def test_sharded_calls_equal_whole_ones(tmp_path):
    run_ranks(2, on_each_rank, tmp_path)
