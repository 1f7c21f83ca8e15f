"""What torch's other tools see of a call: version counters, vmap, FLOP counts, the profiler."""

import contextlib
import io

import pytest
import torch
from checks import FP32, cases
from test_torch import FUNCTIONS, Bystander, Model, assert_alike, leaves, step
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

import flash_attn_2_cuda
import flash_attn_interface as fa3
import oneflash
from flash_attn import flash_attn_interface as fa2

pytestmark = [
    pytest.mark.per_device,
    pytest.mark.unguarded,
    pytest.mark.large,
    pytest.mark.timeout(240),
]
each_route = pytest.mark.parametrize("route", [contextlib.nullcontext, Bystander])
APPENDS = {
    "ours": oneflash.cache_attention,
    "fa2": fa2.flash_attn_with_kvcache,
    "fa3": fa3.flash_attn_with_kvcache,
}
SETTINGS = (0.0, 0.1, False, -1, -1, 0.0, None)


def write_as_a_gradient(x, y):
    out, lse = oneflash.attention(y, y, y, return_lse=True)
    fa2._flash_attn_backward(y, y, y, y, out, lse, None, x, None, *SETTINGS, False)


WRITERS = {
    **{
        name: lambda x, y, append=append: append(y, x, y.clone(), cache_seqlens=0, k=y, v=y)
        for name, append in APPENDS.items()
    },
    "v_cache": lambda x, y: oneflash.cache_attention(y, y.clone(), x, 0, k=y, v=y),
    "out": lambda x, y: oneflash.attention(y, y, y, out=x),
    "raw out": lambda x, y: flash_attn_2_cuda.fwd(y, y, y, x, None, *SETTINGS[:-1], False, None),
    "dk": write_as_a_gradient,
}


@each_route
@pytest.mark.parametrize("name", WRITERS)
def test_autograd_notices_what_we_overwrite(target, name, route):
    q, x, y = (each.clone() for each in target.qkv(1, 9, 9, 2, 2, 64))
    for _ in range(2):  # the second finds the call prepared
        out = oneflash.attention(q.requires_grad_(), x, x)
        with route():
            WRITERS[name](x, y)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            out.sum().backward()
    with torch.inference_mode():
        WRITERS[name](x.clone(), y)


@pytest.mark.parametrize("name,compiled", [*((name, False) for name in APPENDS), ("ours", True)])
def test_an_append_has_no_backward_under_any_tracer(target, name, compiled):
    def decode(q, k_cache, v_cache, new):
        return APPENDS[name](q, k_cache, v_cache, cache_seqlens=3, k=new, v=new) + q

    q, *caches = (x.clone() for x in target.qkv(1, 1, 9, 2, 2, 64))
    new = target.randn(1, 1, 2, 64).clone()
    torch._dynamo.reset()
    function = torch.compile(decode, fullgraph=True, backend="aot_eager") if compiled else decode
    with contextlib.nullcontext() if compiled else Bystander():
        out = function(q.requires_grad_(), *caches, new)
    assert torch.equal(caches[0][:, 3:4], new)
    with pytest.raises(ValueError, match="k_new is given, but only the forward pass"):
        out.sum().backward()


@pytest.mark.parametrize("name", FUNCTIONS)
def test_batches_of_gradients_and_zeros(target, name):
    inputs = leaves(target, 20, FP32)
    out = Model(FUNCTIONS[name])(*inputs)
    douts = torch.randn(2, *out.shape, device=target.device)

    def gradients(dout, **options):
        return torch.autograd.grad(out, inputs, dout, retain_graph=True, **options)

    expected = [torch.stack(each) for each in zip(*map(gradients, douts))]
    assert_alike(gradients(douts, is_grads_batched=True), expected)
    assert_alike(torch.vmap(gradients)(douts), expected)
    assert not any(x.any() for x in torch.autograd.grad(out.sgn().sum(), inputs))


def test_a_vectorised_jacobian(target):
    x = target.randn(1, 3, 1, 4, dtype=FP32)
    found, expected = (
        torch.autograd.functional.jacobian(lambda x: oneflash.attention(x, x, x), x, vectorize=v)
        for v in (True, False)
    )
    torch.testing.assert_close(found, expected)


def flops_of(function):
    with FlopCounterMode(display=False) as counter:
        function()
    return counter.get_total_flops()


@pytest.mark.parametrize("name", FUNCTIONS)
def test_flops_are_torchs_count(target, name):
    model, inputs = Model(FUNCTIONS[name]), leaves(target, 20)
    shapes = [inputs[0].shape] * 4
    forward = sdpa_flop_count(*shapes[:3])
    assert flops_of(lambda: model(*inputs)) == forward
    both = flops_of(lambda: model(*inputs).sum().backward())
    assert both == forward + sdpa_backward_flop_count(*shapes)


def test_flops_of_packed_cached_and_private_calls(target):
    q, k, v = target.qkv(2, 10, 30, 4, 2, 64)
    out, lse = oneflash.attention(q, k, v, return_lse=True)
    each, gradients = 2 * 4 * 64, [torch.empty_like(x) for x in (q, k, v)]
    offsets, table = (target.offsets([3, 7]), target.offsets([25, 5])), target.ints([[1], [0]])
    for function, expected in {
        lambda: oneflash.varlen_attention(q[0], k[0], v[0], *offsets): 2 * (3 * 25 + 7 * 5),
        lambda: oneflash.cache_attention(q, k, v, 5, block_table=table): 2 * 600,
        lambda: oneflash.cache_attention(q, k, v, 5, k=k[:, :1] * 2, v=v[:, :1] * 2): 2 * 600,
        lambda: torch.ops.flash_attn_3._flash_attn_forward(q, k, v): 2 * 600,
        lambda: torch.ops.flash_attn._flash_attn_backward(
            q, q, k, v, out, lse, *gradients, *SETTINGS, False
        ): 5 * 600,
    }.items():
        assert flops_of(function) == each * expected


@each_route
@pytest.mark.parametrize("name", ["attention", "sdpa", "fa2"])
def test_the_profiler_names_each_pass(target, name, route):
    model, inputs = Model(FUNCTIONS[name]), leaves(target, 20)
    step(model, inputs)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as run, route():
        step(model, inputs)
    assert {"oneflash::forward", "oneflash::backward"} <= {event.name for event in run.events()}


class Masked(torch.nn.Module):
    def forward(self, x, mask):
        return oneflash.attention(x, x, x, mask=mask)


@cases("strict", [False, True])
def test_a_block_mask_is_an_input_of_an_exported_program(target, strict):
    x = target.randn(1, 300, 2, 64).clone()
    example, other = (
        oneflash.BlockMask.from_documents(target.ints([0] * first + [1] * (300 - first)))
        for first in (100, 200)
    )
    other._hints = example._hints ^ oneflash._abi.SPARSE_MASK
    patterns = [None, [None, {0: torch.export.Dim("patterns")}]]
    file = io.BytesIO()
    program = torch.export.export(Masked(), (x, example), dynamic_shapes=patterns, strict=strict)
    torch.export.save(program, file)
    file.seek(0)
    assert_alike([torch.export.load(file).module()(x, other)], [Masked()(x, other)])


def test_a_prepared_call_serves_only_tensors_like_its_own(target):
    """Each of these has the same shape and options, and so is compared with those before it."""
    x = target.randn(2, 8, 8, 64, dtype=FP32)
    wide = target.randn(2, 8, 8, 128, dtype=FP32)
    views = [x, x.transpose(1, 2), wide[..., 64:], x.half(), x._neg_view(), x[:1].expand_as(x)]
    for view in views * 2:
        out = oneflash.attention(view, view, view)
        plain = view.resolve_neg().transpose(1, 2).float()
        expected = torch.nn.functional.scaled_dot_product_attention(plain, plain, plain)
        assert_alike([out], [expected.transpose(1, 2)])
    with pytest.raises(ValueError, match="v is on device meta"):
        oneflash.attention(x, x, x.to("meta"))
    with pytest.raises(TypeError, match="v must be an ordinary"):
        oneflash.attention(x, x, x.to_sparse())
    learned = x.clone().requires_grad_()
    with torch.no_grad():
        assert not oneflash.attention(x, x, learned).requires_grad
    assert oneflash.attention(x, x, learned).requires_grad
