"""Plain calls on a chip where torch has the faster kernel. The CPU stands in for one."""

import pytest
import reference
import torch
from checks import BF16, FP16, FP32, assert_output, cases
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as torchs

import flash_attn as fa2
import flash_attn_interface as fa3
import oneflash
from oneflash import _abi, _doctor
from oneflash._torch.handover import faster

REAL_ARCHITECTURE = faster._architecture


@pytest.fixture(autouse=True)
def like_volta(monkeypatch):
    on_cpu = faster._ON_VOLTA._replace(backend=SDPBackend.FLASH_ATTENTION.value, dtypes=(BF16,))
    monkeypatch.setitem(faster._RIVALS, "sm_70", on_cpu)
    monkeypatch.setattr(faster, "_architecture", lambda device: "sm_70")
    monkeypatch.delenv(faster.SWITCH)
    faster.rival_on.cache_clear()
    torch.compiler.reset()
    yield
    faster.rival_on.cache_clear()
    torch.compiler.reset()


@pytest.fixture
def activated():
    oneflash.activate("sdpa")
    yield
    oneflash.deactivate("sdpa")


def qkv(queries=40, keys=40, dtype=BF16, kv_heads=4):
    shapes = (queries, 4), (keys, kv_heads), (keys, kv_heads)
    return [torch.randn(2, *shape, 32, dtype=dtype, requires_grad=True) for shape in shapes]


def backends_of(function, *inputs, **options):
    with oneflash.record_plans() as plans:
        out = function(*inputs, **options)
        (out[0] if isinstance(out, tuple) else out).sum().backward()
    return [plan.backend for plan in plans]


def test_the_chips(monkeypatch):
    gpus = [{"architecture": f"sm_{number}"} for number in (100, 103, 60, 75, 86, 90, 110, 120)]
    monkeypatch.setattr(_abi, "describe", lambda _: {"cuda": {"devices": gpus}})
    monkeypatch.setattr(faster, "_architecture", REAL_ARCHITECTURE)
    rivals = [faster.rival_on(torch.device("cuda", index)) for index in range(len(gpus) + 1)]
    assert rivals[0][:2] == rivals[1][:2] == (SDPBackend.CUDNN_ATTENTION.value, (FP16, BF16))
    assert not any(rivals[2:])


@cases("module", [fa2, fa3])
@cases("causal", [False, True])
@cases("compiled", [False, True])
def test_flash_attns_plain_calls_go_to_torch(module, causal, compiled, calls):
    def attend(*inputs):
        return module.flash_attn_func(*inputs, causal=causal)

    inputs = qkv(kv_heads=2)
    if compiled:
        attend = torch.compile(attend, fullgraph=True, dynamic=causal, backend="aot_eager")
    assert backends_of(attend, *inputs) == ([] if compiled else ["torch", "torch"])
    assert_output(attend(*inputs), None, reference.attention(*inputs, causal=causal))
    assert not calls


@cases(
    "inputs,options",
    [
        (dict(queries=16), {}),
        (dict(keys=50), dict(causal=True)),
        (dict(dtype=FP32), {}),
        ({}, dict(window_size=(5, 0))),
        ({}, dict(softcap=5.0)),
        ({}, dict(dropout_p=0.1)),
        ({}, dict(deterministic=True)),
        ({}, dict(return_attn_probs=True)),
        ({}, dict(alibi_slopes=torch.ones(4))),
    ],
)
def test_its_other_calls_stay(inputs, options):
    assert backends_of(fa2.flash_attn_func, *qkv(**inputs), **options) == ["cpu", "cpu"]


def test_what_torchs_kernel_would_not_take_stays():
    q, k, v = qkv()
    strided = torch.randn(2, 40, 4, 64, dtype=BF16)[..., ::2]
    shifted = torch.randn(q.numel() + 1, dtype=BF16)[1:].view(q.shape)
    assert backends_of(fa2.flash_attn_func, q, strided, v) == ["cpu", "cpu"]
    assert backends_of(fa2.flash_attn_func, q, shifted, v) == ["cpu", "cpu"]
    with sdpa_kernel(SDPBackend.MATH):
        assert backends_of(fa2.flash_attn_func, q, k, v) == ["cpu", "cpu"]
    primals = tuple(x.detach() for x in (q, k, v))
    found, expected = (
        torch.func.jvp(function, primals, primals)[1]
        for function in (fa2.flash_attn_func, oneflash.attention)
    )
    assert torch.equal(found, expected)


@pytest.mark.skipif(not hasattr(torch.compiler, "is_exporting"), reason="torch cannot tell")
def test_an_exported_program_takes_any_length():
    class Model(torch.nn.Module):
        def forward(self, x):
            return fa2.flash_attn_func(x, x, x, causal=True)

    shapes = ({1: torch.export.Dim("tokens")},)
    program = torch.export.export(Model(), (qkv()[0].detach(),), dynamic_shapes=shapes)
    x = qkv(5)[0].detach()
    assert torch.equal(program.module()(x), oneflash.attention(x, x, x, causal=True))


def test_bad_input_gets_the_usual_error():
    with pytest.raises(ValueError, match="heads"):
        fa2.flash_attn_func(*qkv(kv_heads=3))


@cases("compiled", [False, True])
@cases("queries,dtype,backend", [(17, BF16, "torch"), (16, BF16, "cpu"), (17, FP32, "cpu")])
def test_after_activate(activated, queries, dtype, backend, compiled):
    inputs = [x.transpose(1, 2) for x in qkv(queries, dtype=dtype)]
    attend = torch.compile(torchs, fullgraph=True, backend="aot_eager") if compiled else torchs
    assert backends_of(attend, *inputs) == [backend, backend]


def test_oneflashs_own_functions_stay(activated):
    assert backends_of(oneflash.attention, *qkv()) == ["cpu", "cpu"]
    inputs = [x.transpose(1, 2) for x in qkv()]
    assert backends_of(oneflash.scaled_dot_product_attention, *inputs) == ["cpu", "cpu"]


def test_the_variable_keeps_every_call(activated, monkeypatch):
    monkeypatch.setenv("ONEFLASH_OWN_KERNELS", "1")
    assert backends_of(fa2.flash_attn_func, *qkv()) == ["cpu", "cpu"]
    assert backends_of(torchs, *(x.transpose(1, 2) for x in qkv())) == ["cpu", "cpu"]
    assert not _doctor._handovers()["faster_in_torch"]


def test_the_plan_and_doctor_say_why(activated):
    with oneflash.record_plans() as plans:
        fa2.flash_attn_func(*qkv())
        torchs(*(x.transpose(1, 2) for x in qkv()))
    reasons = {_doctor._handovers()["faster_in_torch"][0], *(plan.reason for plan in plans)}
    assert reasons == {
        "torch's memory-efficient kernel in float16 is faster on cpu (ONEFLASH_OWN_KERNELS=1 keeps "
        "calls with oneflash)"
    }
