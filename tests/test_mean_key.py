"""dq stays accurate where keys and values share an offset."""

import pytest
import reference
import torch
from checks import BF16, CAUSAL, FP16, assert_same_bits, cases, check, results_of
from plans import candidate, candidates_of

import oneflash


def with_offsets(target, *shape, dtype=BF16):
    """Each key head has an offset of its own."""
    q, k, v = target.qkv(*shape, dtype=dtype)
    return q, k + 8 * target.randn(*k.shape[-2:], dtype=dtype).sign(), v + 8


def assert_accurate(q, k, v, *offsets, **options):
    dout, wide = torch.randn_like(q), q.double().requires_grad_()
    model = reference.varlen_attention if offsets else reference.attention
    stated = {name: x for name, x in options.items() if name != "deterministic"}
    (exact,) = torch.autograd.grad(model(wide, k, v, *offsets, **stated)[0], wide, dout.double())
    dq = results_of(q, k, v, *offsets, dout=dout, **options)["dq"]
    assert (dq - exact).norm() <= (0.1 if q.dtype == BF16 else 0.0125) * exact.norm()


def test_keys_and_values_drawn_as_normal_plus_8(target):
    q, k, v = target.qkv(1, 256, 256, 2, 2, 64)
    assert_accurate(q, k + 8, v + 8)


@cases("shape", [(2, 24, 60, 2, 1, 32), (1, 260, 140, 2, 2, 72), (1, 260, 200, 2, 1, 128)])
def test_every_plan(target, shape):
    inputs = with_offsets(target, *shape)
    plans = candidates_of(lambda: results_of(*inputs, dout=inputs[0]))
    for number in {tuple(plan.kernels): n for n, plan in enumerate(plans)}.values():
        with candidate(number):
            assert_accurate(*inputs)


@cases("dim", [20, 256, 512])
@cases("dtype", [BF16, FP16])
def test_head_sizes(target, dim, dtype):
    assert_accurate(*with_offsets(target, 1, 20, 140, 2, 2, dim, dtype=dtype), deterministic=True)


@CAUSAL
def test_each_sequence_has_its_own(target, causal):
    q, k, v = with_offsets(target, None, 330, 330, 2, 1, 64)
    k[130:] *= -1
    assert_accurate(q, k, v, target.offsets([130, 0, 200]), causal=causal)


def test_keys_that_lie_apart(target):
    q, k, v = with_offsets(target, 1, 70, 140, 2, 2, 64)
    assert_accurate(q, k.transpose(1, 3).contiguous().transpose(1, 3), v)


@cases("hiding", ["window", "seqused_k", "mask"])
def test_hidden_keys_change_no_bit(target, hiding):
    q, k, v = with_offsets(target, 1, 40, 300, 1, 1, 64)
    hidden, option = {
        "window": (slice(200), (60, 0)),
        "seqused_k": (slice(100, None), target.ints([100])),
        "mask": (slice(100, None), target.ints([list(range(300))]) < 100),
    }[hiding]
    options = {hiding: option, "dout": torch.randn_like(q), "deterministic": True}
    expected = results_of(q, k, v, **options)["dq"]
    k[:, hidden] = 1000
    assert_same_bits("dq", results_of(q, k, v, **options)["dq"], expected)


@cases("option", ["softcap", "sinks", "through_lse", "dropout"])
def test_options_that_change_the_sums_of_rows(target, option):
    q, k, v = target.qkv(1, 70, 40, 2, 1, 64, dtype=FP16)
    value = dict(softcap=3.0, sinks=target.randn(2) + 4, through_lse=True, dropout=0.3)[option]
    check(q, k + 3, v, normal=False, **{option: value})


def test_a_part_of_the_keys_with_the_whole_lse(target):
    """As ring attention calls flash-attn's backward."""
    interface = pytest.importorskip("flash_attn.flash_attn_interface")
    q, k, v = target.qkv(1, 40, 80, 1, 1, 64, dtype=FP16)
    k, dout = k + 3, torch.randn_like(q)
    whole = results_of(q, k, v, dout=dout)
    total = 0
    for keys in (slice(40), slice(40, None)):
        gradients = [torch.empty_like(x) for x in (q, k[:, keys], v[:, keys])]
        with oneflash.record_plans() as plans:
            interface._flash_attn_backward(
                dout, q, k[:, keys], v[:, keys], whole["out"], whole["lse"], *gradients,
                0.0, 0.125, False, -1, -1, 0.0, None, False,
            )  # fmt: skip
        assert "mean_key" not in plans[0].features
        total += gradients[0].float()
    assert (total - whole["dq"]).norm() <= 0.01 * total.norm()
