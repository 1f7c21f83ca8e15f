"""Forward mode in the kernels, on every back end. test_derivatives.py has torch's transforms."""

import pytest
import reference
import torch
from checks import BF16, FP16, FP32, assert_gradient, assert_output, cases, reference_options
from inputs import FORMS, make_option, view_of
from plans import plans_of
from torch.autograd import forward_ad, functional

import oneflash


def check_tangents(q, k, v, *offsets, moved=None, form=None, **options):
    """`moved` names the inputs that have a tangent, by default all. `form` lays each out."""
    entry = "varlen_attention" if offsets else "attention"
    inputs = dict(q=q, k=k, v=v, **{n: options.pop(n) for n in ("bias", "sinks") if n in options})
    options["rng_state"] = torch.tensor([3, 4], device=q.device)
    batch = len(offsets[0]) - 1 if offsets else len(q)
    stated = reference_options(options, batch, q.shape[-2], q.shape[-3], k.shape[-3])
    direction = {name: torch.randn_like(inputs[name]) for name in moved or inputs}

    def call(module, given, **others):
        q, k, v, *_ = given.values()
        return getattr(module, entry)(q, k, v, *offsets, **dict(list(given.items())[3:]), **others)

    with forward_ad.dual_level(), oneflash.record_plans() as plans:
        form = form or (lambda x: x)
        duals = {name: forward_ad.make_dual(inputs[name], form(x)) for name, x in direction.items()}
        results = call(oneflash, {**inputs, **duals}, return_lse=True, **options)
        (out, dout), (lse, dlse) = map(forward_ad.unpack_dual, results)
    assert ["tangents" in plan.features for plan in plans] == [True], "it takes one pass"
    wide = {name: x.double() for name, x in inputs.items()}
    exact, (exact_dout, exact_dlse) = functional.jvp(
        lambda *x: call(reference, {**wide, **dict(zip(direction, x))}, **stated),
        tuple(wide[name] for name in direction),
        tuple(x.double() for x in direction.values()),
    )
    assert_output(out, lse, exact)
    assert_gradient("out's tangent", dout, exact_dout, q.dtype)
    assert_gradient("lse's tangent", dlse, exact_dlse.masked_fill(exact[1].isinf(), 0), q.dtype)


@cases(
    "dims, dtype",
    [((128,), BF16), ((64,), FP16), ((40, 72), FP32), ((264, 136), BF16), ((20,), FP16)],
)
def test_head_sizes(target, dims, dtype):
    check_tangents(*target.qkv(2, 70, 150, 4, 2, *dims, dtype=dtype), causal=True)


@cases("name", "softcap batch_alibi sinks dropout bias mask".split())
def test_options(target, name):
    options = make_option(target, name, 2, 70, 140, 2)
    check_tangents(*target.qkv(2, 70, 140, 2, 1, 64), window=(90, 3), **options)


@cases("moved", ["q", "k", "v", "bias", "sinks"])
def test_one_tangent_alone(target, moved):
    options = dict(bias=target.randn(1, 80, dtype=FP32), sinks=target.randn(2), scale=-0.2)
    check_tangents(*target.qkv(1, 30, 80, 2, 2, 32), moved=[moved], **options)


def test_packed_sequences_among_nan(target):
    q, k, v = target.qkv(None, 100, 130, 2, 1, 64)
    offsets = target.offsets([70, 0, 20, 4]), target.offsets([90, 3, 15, 0])
    q[94:] = k[108:] = v[108:] = torch.nan
    check_tangents(q, k, v, *offsets, causal=True)


@cases("form", FORMS[::3])
def test_any_strides(target, form):
    inputs = [view_of(target, form, x) for x in target.qkv(1, 20, 40, 2, 1, 32)]
    check_tangents(*inputs, form=lambda x: view_of(target, form, x))


def test_one_key_takes_no_tangent_from_the_scores(target):
    check_tangents(*target.qkv(1, 20, 1, 2, 1, 64), moved=["q", "k"])


def test_scores_that_keep_rising(target):
    q, k, v = target.qkv(1, 9, 260, 1, 1, 64, dtype=FP16)
    q[..., 0], k[0, :, 0, 0] = 4, torch.arange(260, 0, -1) * 0.25
    check_tangents(q, k, v, moved=["k", "v"])


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_torch_func_takes_one_pass_too(needs_gradient):
    x = torch.randn(1, 9, 2, 8, requires_grad=needs_gradient)
    (plan,) = plans_of(lambda: torch.func.jvp(lambda q: oneflash.attention(q, x, x), (x,), (x,)))
    assert "tangents" in plan.features
