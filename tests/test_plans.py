"""record_plans."""

import threading

import pytest
import torch

import oneflash
from oneflash import _plans


def test_each_pass_leaves_an_entry(target):
    q, k, v = target.qkv(1, 150, 150, 2, 2, 64)
    oneflash.attention(q, k, v)
    with oneflash.record_plans() as plans:
        oneflash.attention(q.requires_grad_(), k, v).sum().backward()
    oneflash.attention(q, k, v)
    assert [plan.direction for plan in plans] == ["forward", "backward"]
    for plan in plans:
        assert plan.backend == target.backend or not target.backend
        assert str(plan).startswith(f"{plan.direction} on {plan.backend}")


def test_recordings_nest_and_hear_other_threads():
    x = torch.ones(1, 4, 2, 8)
    with oneflash.record_plans() as outer:
        with oneflash.record_plans() as inner:
            thread = threading.Thread(target=oneflash.attention, args=[x.numpy()] * 3)
            thread.start()
            thread.join()
        with pytest.raises(ValueError):
            oneflash.attention(x, x, x[0])
        _plans.record_handover("the tensors are float64")
    assert [plan.backend for plan in inner] == ["cpu"]
    assert [plan.backend for plan in outer] == ["cpu", "torch"]
    assert str(outer[1]) == "forward on torch: the tensors are float64"
