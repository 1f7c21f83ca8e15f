"""oneflash.distributed on gloo ranks of one machine."""

import itertools

import pytest
import reference
import torch
import torch.distributed as dist
from checks import BF16, FP32, assert_gradients, assert_output
from programs import run_ranks
from torch.utils._python_dispatch import TorchDispatchMode

from oneflash import distributed


def equals_one_full_call(device, strategy, order, dtype, kv_heads, group=None, **options):
    where = dict(group=group, order=order)
    sizes = ((12, 32), (kv_heads, 32), (kv_heads, 48), (12, 48))
    *whole, dout = (torch.randn(2, 168, *size).to(device, dtype) for size in sizes)
    own = [distributed.shard(x, **where).requires_grad_() for x in whole]
    out = distributed.unshard(
        distributed.attention(*own, strategy=strategy, **where, **options), **where
    )
    leaves = [x.double().requires_grad_() for x in whole]
    exact = reference.attention(*leaves, **options)
    assert_output(out, None, exact)
    expected = torch.autograd.grad(exact[0], leaves, dout.double())
    found = [distributed.unshard(x, **where) for x in torch.autograd.grad(out, own, dout)]
    assert_gradients(found, expected, dtype)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.is_floating_point():
            self.elements = max(self.elements, result.numel())
        return result


def memory_follows_the_share(device, strategy):
    q, k, v = (
        torch.randn(1, 64, 12, 32, dtype=BF16, device=device).requires_grad_() for _ in "qkv"
    )
    with LargestTensor() as largest:
        distributed.attention(q, k, v, strategy=strategy, causal=True).sum().backward()
    assert q.numel() <= largest.elements <= k.numel() + v.numel()


def disagreement_raises_everywhere(device):
    is_last = dist.get_rank() == dist.get_world_size() - 1
    x = torch.zeros(1, 8, 12, 16, dtype=BF16, device=device)
    with pytest.raises(ValueError, match=r"shape of k is \(1, 8, 12, 16\) on rank 0 but \(1, 6,"):
        distributed.attention(x, *[x[:, :6] if is_last else x] * 2)
    with pytest.raises(ValueError, match="causal is False on rank 0 but True"):
        distributed.attention(x, x, x, causal=is_last)
    with pytest.raises(ValueError, match="5 heads"):
        distributed.attention(x, x[:, :, :5], x[:, :, :5])
    with pytest.raises(ValueError, match="q has 7 rows, but needs a multiple of 2"):
        distributed.attention(*[x[:, :7]] * 3, order="zigzag")
    with pytest.raises(ValueError, match="strategy is 'tree'"):
        distributed.attention(x, x, x, strategy="tree")


def everything(device):
    disagreement_raises_everywhere(device)
    dtype = FP32 if device == "cpu" else torch.float16
    for strategy in ("ring", "heads"):
        for order, causal in itertools.product(("contiguous", "zigzag"), (False, True)):
            equals_one_full_call(device, strategy, order, dtype, 2 if causal else 12, causal=causal)
        equals_one_full_call(device, strategy, "zigzag", BF16, 3, causal=True, scale=0.1)
        memory_follows_the_share(device, strategy)
    others = dist.new_group(range(1, dist.get_world_size()))
    if dist.get_rank() > 0:
        equals_one_full_call(device, "ring", "zigzag", dtype, 4, others, causal=True)


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_ranks_on_the_cpu(tmp_path, ranks):
    run_ranks(ranks, everything, tmp_path, "cpu")


@pytest.mark.cuda
@pytest.mark.per_device
@pytest.mark.timeout(120)
def test_two_ranks_that_share_a_gpu(target, tmp_path):
    run_ranks(2, everything, tmp_path, "cuda")


def test_without_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        distributed.attention(*torch.zeros(3, 1, 4, 1, 8))
