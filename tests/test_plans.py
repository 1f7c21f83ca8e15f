"""record_plans, and the workspace that a plan asks for."""

import ctypes
import gc
import struct
import threading

import pytest
import torch
from checks import assert_same_bits, cases, check
from plans import launches, planning_only, plans_of
from targets import allocate_with

import oneflash
from oneflash import _abi, _fields, _plans
from oneflash._torch.arrays import TORCH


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
        assert len(plan.kernels) == len(plan.launches) == str(plan).count("\n")
        assert bool(plan.kernels) == (plan.backend != "cpu")
        assert all(launch.blocks > 0 for launch in plan.launches if launch.kernel != "memset")


def test_a_plan_is_not_reused_where_the_addresses_matter(target):
    """V in K's place needs half the loads, and a misaligned tensor another route."""
    q, k, v = target.qkv(1, 1, 300, 2, 1, 64)
    shifted = target.randn(k.numel() + 1)[1:].view_as(k)
    for keys, values in [(k, v), (k, k), (shifted, v), (k, v)]:
        check(q, keys, values, backward=False)


@cases("queries", [1, 70])
@cases("option", ["", "mask", "bias", "qv"])
def test_a_reused_plan_reads_and_writes_the_new_arrays(target, queries, option):
    dim, value_dim = (64, 512) if option == "qv" else (64, 64)
    kept = []  # so that the second call's arrays lie elsewhere, and at other distances
    for gap in (8, 4096):
        q, k, _ = target.qkv(1, queries, 140, 2, 1, dim)
        kept += [q, k, target.randn(gap), v := target.randn(1, 140, 1, value_dim)]
        options = {
            "mask": target.randn(1, 1, queries, 140) > -1,
            "bias": target.randn(1, 2, queries, 140),
            "qv": target.randn(1, queries, 2, value_dim),
        }
        kept.append(options)
        check(q, k, v, backward=option != "qv", **({option: options[option]} if option else {}))


def test_a_short_causal_call_deals_out_its_tiles_in_one_launch(target):
    if target.backend != "sm90":
        pytest.skip("only Hopper's kernels are persistent")
    heads = 7 if target.chip else 150  # several rounds, of which the last is not full
    inputs = target.qkv(1, 200, 200, heads, heads, 64)
    with oneflash.record_plans() as plans:
        oneflash.attention(*inputs, causal=True)
    assert len(plans[0].launches) == 1
    check(*inputs, causal=True, backward=False)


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


@cases("keys", [200, 5000])
def test_the_library_is_entered_once_a_call_and_gets_its_workspace(target, monkeypatch, keys):
    entries, function = [], _abi.library.oneflash_forward
    monkeypatch.setattr(_abi.library, "oneflash_get_plan", None)
    monkeypatch.setattr(
        _abi.library, "oneflash_forward", lambda call: entries.append(call) or function(call)
    )
    inputs = target.qkv(1, 1 if keys > 1000 else 200, keys, 2, 2, 64)
    first, again = (oneflash.attention(*inputs, causal=True) for _ in range(2))
    assert len(entries) == 2
    assert_same_bits("out", again, first)


class AskingLibrary:
    """Stands in for a GPU call that needs a workspace."""

    def __init__(self, monkeypatch):
        self.needed, self.workspaces, self.asked = 1000, [], 0
        monkeypatch.setattr(TORCH, "device", lambda array: (_abi.CUDA, 0, 0))
        monkeypatch.setattr(_abi.library, "oneflash_forward", self.forward)

    def forward(self, call):
        def word(name):
            return struct.unpack_from("Q", call, _fields.ATTENTION.offsets[name])[0]

        address = word("workspace")
        if word("workspace_bytes") < self.needed:
            if not word("allocate_workspace"):
                return _abi.WORKSPACE_TOO_SMALL
            self.asked += 1
            prototype = ctypes.CFUNCTYPE(*[ctypes.c_uint64] * 3)
            address = prototype(word("allocate_workspace"))(word("user"), self.needed)
            if not address:
                return 7
        ctypes.memset(address, 1, self.needed)
        self.workspaces.append(address)
        return 0


def test_a_workspace_is_asked_for_once_until_more_is_needed(monkeypatch, guards):
    library, x = AskingLibrary(monkeypatch), torch.ones(1, 4, 2, 8)
    allocate_with(guards.empty, monkeypatch)
    for library.needed, asked in ((1000, 1), (1000, 1), (5000, 2), (5000, 2)):
        oneflash.attention(x, x, x)
        assert library.asked == asked
    assert [address % 256 for address in library.workspaces] == [0] * 4
    guards.check()


def test_the_allocators_own_error_reaches_the_caller(monkeypatch):
    library, x = AskingLibrary(monkeypatch), torch.ones(1, 4, 2, 8)
    library.needed = 2**60
    with pytest.raises(RuntimeError, match="allocate"):
        oneflash.attention(x, x, x)
    assert not library.workspaces


@pytest.mark.cuda
@pytest.mark.per_device
@pytest.mark.unguarded
def test_a_workspace_is_given_back(target, monkeypatch):
    q, k, v = target.qkv(None, 300, 300, 2, 2, 64)
    offsets = target.offsets([100, 200])
    gc.collect()
    before = torch.cuda.memory_allocated()
    for _ in range(2):  # the first asks for it by a callback
        oneflash.varlen_attention(q, k, v, offsets)
    monkeypatch.setenv("ONEFLASH_BACKEND", "none")
    with pytest.raises(ValueError, match="ONEFLASH_BACKEND"):
        oneflash.varlen_attention(q, k, v, offsets)
    gc.collect()
    assert torch.cuda.memory_allocated() <= before


@cases("dim, claims", [(40, True), (64, False)])
def test_short_tiles_that_share_lines_are_claimed_sooner(target, dim, claims):
    if target.backend != "sm90":
        pytest.skip("only Hopper's kernels are persistent")
    inputs = target.qkv(1, 128, 128, 8, 8, dim)

    def plan_of(batch):
        with planning_only():
            return plans_of(
                lambda: oneflash.attention(*(x.expand(batch, -1, -1, -1) for x in inputs))
            )[0]

    plans = (plan_of(round(1.3**n)) for n in range(30))
    plan = next(plan for plan in plans if plan.estimated_microseconds > 70)
    assert plan.estimated_microseconds < 150
    assert launches(plan, "prepare") == claims
