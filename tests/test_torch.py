"""torch.compile, torch.export, autograd, autocast and activation checkpointing."""

import gc
import itertools
import sys

import pytest
import torch
from checks import BF16, COMPILES, FP32, assert_same_bits, cases
from programs import run_python
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode

import oneflash
from flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from flash_attn_interface import flash_attn_func as fa3_func
from flash_attn_interface import flash_attn_varlen_func as fa3_varlen_func
from oneflash._options import make_options
from oneflash._torch.schemas import FORWARD

pytestmark = [
    pytest.mark.per_device,
    pytest.mark.unguarded,
    pytest.mark.large,
    pytest.mark.timeout(240),
    COMPILES,
]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch._dynamo.reset()


def leaves(target, rows, dtype=BF16):
    """(batch, heads, rows, dim), so that attention gets transposed views."""
    return [
        target.randn(2, heads, rows, 64, dtype=dtype).clone().requires_grad_()
        for heads in (4, 2, 2)
    ]


def packed(function):
    def call(q, k, v):
        offsets = torch.arange(3, device=q.device, dtype=torch.int32) * q.shape[1]
        return function(*(x.flatten(0, 1) for x in (q, k, v)), offsets, q.shape[1])

    return call


def with_learned_options(q, k, v):
    bias, sinks = q[:1, :, :, 0].transpose(1, 2)[:, :, None], q[0, 0, :, 1]
    out, lse = oneflash.attention(q, k, v, bias=bias, sinks=sinks, softcap=9.0, return_lse=True)
    return out * lse.mT[..., None]


def merged(q, k, v):
    parts = [
        oneflash.attention(q, k[:, s], v[:, s], return_lse=True) for s in (slice(9), slice(9, None))
    ]
    return oneflash.merge([part[0] for part in parts], [part[1] for part in parts])[0]


FUNCTIONS = {
    "attention": lambda q, k, v: oneflash.attention(q, k, v, window=(30, 0), scale=0.2),
    "options": with_learned_options,
    "varlen": packed(lambda q, k, v, offsets, _: oneflash.varlen_attention(q, k, v, offsets)),
    "merge": merged,
    "sdpa": lambda *inputs: oneflash.scaled_dot_product_attention(
        *(x.transpose(1, 2) for x in inputs), is_causal=True, enable_gqa=True
    ),
    "fa2": lambda q, k, v: flash_attn_func(q, k, v, causal=True, softcap=9.0),
    "fa2 varlen": packed(lambda q, k, v, cu, n: flash_attn_varlen_func(q, k, v, cu, cu, n, n)),
    "fa3": lambda q, k, v: fa3_func(q, k, v, causal=True),
    "fa3 varlen": packed(lambda q, k, v, cu, n: fa3_varlen_func(q, k, v, cu, cu, n, n)),
}


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, q, k, v):
        return self.function(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))


def step(model, inputs):
    out = model(*inputs)
    return out, *torch.autograd.grad(out, inputs, out.detach())


def assert_alike(found, expected):
    for ours, theirs in zip(found, expected):
        assert (ours - theirs).float().norm() <= 0.01 * theirs.float().norm()


@pytest.mark.parametrize("name", FUNCTIONS)
def test_one_compiled_graph_serves_every_length(target, calls, name):
    model = Model(FUNCTIONS[name])
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in (70, 150):
        inputs = leaves(target, rows)
        expected = step(model, inputs)
        calls.clear()
        with torch._dynamo.config.patch(error_on_recompile=rows != 70):
            assert_alike(step(compiled, inputs), expected)
        assert calls["forward"] == calls["backward"] > 0


class Configured(torch.nn.Module):
    """Under dynamic=True, numbers from attributes and shapes reach a call as symbols."""

    def __init__(self):
        super().__init__()
        self.softcap, self.left, self.dropout = 9.0, 30, 0.0

    def forward(self, q, k, v):
        scale, window = q.shape[-1] ** -0.5, (self.left, q.shape[1] // 2)
        ours = oneflash.attention(q, k, v, scale=scale, window=window, softcap=self.softcap)
        return ours + flash_attn_func(q, k, v, self.dropout, scale, False, window, self.softcap)


def test_options_that_the_compiler_makes_symbolic(target):
    model = Model(Configured())
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows, model.function.softcap in ((70, 9.0), (150, 0.5)):
        inputs = leaves(target, rows)
        assert_alike(step(compiled, inputs), step(model, inputs))


def test_the_first_call_may_be_compiled_even_if_torch_was_imported_second():
    run_python("""
        import oneflash, torch
        compiled = torch.compile(oneflash.attention, fullgraph=True, backend="eager")
        assert (compiled(*torch.ones(3, 1, 4, 2, 8)) == 1).all()
    """)


def test_modules_may_come_and_go_while_a_call_is_compiled(target, monkeypatch):
    """As when another thread imports one, or a finalizer drops one."""
    numbers = itertools.count()

    def add_module(*_):
        monkeypatch.setitem(sys.modules, f"passing_{next(numbers)}", gc)

    def every_route(q, k, v):
        return sum(FUNCTIONS[name](q, k, v).sum() for name in ("attention", "sdpa", "fa2", "fa3"))

    model, inputs = Model(every_route), leaves(target, 70)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    gc.callbacks.append(add_module)
    try:
        found = compiled(*inputs)
    finally:
        gc.callbacks.remove(add_module)
    assert next(numbers) > 0 and torch.equal(found, model(*inputs))


def test_a_training_step_through_inductor(target, calls):
    def both(q, k, v):
        return FUNCTIONS["fa2"](q, k, v) + FUNCTIONS["varlen"](q, k, v).view_as(q)

    inputs = leaves(target, 70)
    found = step(torch.compile(Model(both), fullgraph=True, dynamic=True), inputs)
    assert calls == dict(forward=2, backward=2)
    assert_alike(found, step(Model(both), inputs))


@pytest.mark.parametrize("function", [oneflash.cache_attention, flash_attn_with_kvcache])
def test_a_compiled_call_updates_its_cache(target, function):
    def decode(q, k_cache, v_cache, new, lengths):
        return function(q, k_cache, v_cache, cache_seqlens=lengths, k=new, v=-new)

    q, *caches = target.qkv(2, 1, 50, 4, 2, 64)
    rest = target.randn(2, 1, 2, 64), target.ints([7, 49])
    copies = [cache.clone() for cache in caches]
    caches = [cache.clone() for cache in caches]
    found = torch.compile(decode, fullgraph=True, backend="aot_eager")(q, *caches, *rest)
    assert_same_bits("out", found, decode(q, *copies, *rest))
    assert all(map(torch.equal, caches, copies))


def test_a_compiled_call_takes_a_block_mask_and_dropout(target):
    mask = oneflash.BlockMask.from_documents(target.ints([0] * 40 + [1] * 110))
    model = Model(lambda q, k, v: oneflash.attention(q, k, v, mask=mask, dropout=0.5))
    inputs, results = leaves(target, 150), []
    for each in (torch.compile(model, fullgraph=True, backend="aot_eager"), model):
        torch.manual_seed(1)
        results.append(step(each, inputs))
    assert_alike(*results)


@pytest.mark.parametrize("name", ["attention", "fa2", "fa3"])
def test_export(target, name):
    model = Model(FUNCTIONS[name])
    rows = {2: torch.export.Dim("rows", min=2, max=4096)}
    program = torch.export.export(model, tuple(leaves(target, 70)), dynamic_shapes=[rows] * 3)
    assert any(space in str(program.graph) for space in ("oneflash.forward", "flash_attn._flash"))
    inputs = leaves(target, 150)
    assert_alike(step(program.module(), inputs), step(model, inputs))


def test_opcheck(target):
    q, k, v = (x.detach().transpose(1, 2).clone().requires_grad_() for x in leaves(target, 40))
    options = make_options(causal=True, deterministic=target.device == "cpu")
    arrays = dict(q=q, k=k, v=v)
    ours, theirs = torch.ops.oneflash, torch.ops.flash_attn
    torch.library.opcheck(ours.forward, FORWARD.flatten(options, arrays))
    settings = (0.0, 0.1, True, -1, -1, 0.0, None)
    torch.library.opcheck(theirs._flash_attn_forward, (q, k, v, *settings, False))
    offsets = target.ints([0, 15, 40])
    flat = [x.detach()[0].clone().requires_grad_() for x in (q, k, v)]
    torch.library.opcheck(
        theirs._flash_attn_varlen_forward, (*flat, offsets, offsets, 25, 25, *settings)
    )

    q, k, v = (x.detach() for x in (q, k, v))
    out, lse = oneflash.attention(q, k, v, causal=True, scale=0.1, return_lse=True)
    gradients = [torch.zeros_like(x) for x in (q, k, v)]
    arguments = (out.clone(), q, k, v, out, lse, *gradients, *settings, False)
    torch.library.opcheck(theirs._flash_attn_backward, arguments)
    torch.library.opcheck(torch.ops.flash_attn_3._flash_attn_forward, (q, k, v))
    buffers = dict(zip(("dq", "dk", "dv"), gradients))
    torch.library.opcheck(torch.ops.flash_attn_3._flash_attn_backward, arguments[:6], buffers)
    new = dict(k_new=k[:, :1].clone(), v_new=v[:, :1].clone(), seqused_k=target.ints([3, 9]))
    torch.library.opcheck(
        ours.append_and_forward, FORWARD.flatten(options, dict(new, q=q, k=k, v=v))
    )
    stacked = [torch.stack([x[0], x[1]]).float().requires_grad_() for x in (out, lse.mT)]
    torch.library.opcheck(ours.merge, (*stacked, FP32))


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_make_fx_records_a_call_on_real_tensors(target, pre_dispatch):
    model = Model(FUNCTIONS["attention"])
    traced, others = ([x.detach() for x in leaves(target, 20)] for _ in range(2))
    graph = make_fx(model, pre_dispatch=pre_dispatch)(*traced)
    assert "oneflash.forward" in graph.code
    assert_same_bits("out", graph(*others), model(*others))


def lazily_negated(x):
    """The values of x, in a view whose memory holds their negatives."""
    view = torch.complex(x, -x).conj().imag
    assert view.is_neg()
    return view


@pytest.mark.parametrize("name", FUNCTIONS)
def test_lazily_negated_views(target, name):
    model, inputs = Model(FUNCTIONS[name]), leaves(target, 20, FP32)
    out, *gradients = step(model, inputs)
    with torch.no_grad():
        assert_alike([model(*map(lazily_negated, inputs))], [out])
    dout = lazily_negated(out.detach())
    assert_alike(torch.autograd.grad(model(*inputs), inputs, dout), gradients)


def test_a_caller_may_supply_its_own_tangents(target):
    q, k, v = target.qkv(1, 20, 20, 2, 2, 64)

    class OfValues(torch.autograd.Function):  # attention is linear in v
        forward = jvp = staticmethod(lambda ctx, v: oneflash.attention(q, k, v))

    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(OfValues.apply(forward_ad.make_dual(v, k))).tangent
    assert_same_bits("tangent", tangent, oneflash.attention(q, k, k))


def test_activated_sdpa_leaves_the_math_kernels_tangents_to_torch(target):
    x = target.randn(1, 2, 20, 16, dtype=FP32)

    def tangent():
        with forward_ad.dual_level(), sdpa_kernel(SDPBackend.MATH):
            out = torch.nn.functional.scaled_dot_product_attention(forward_ad.make_dual(x, x), x, x)
            return forward_ad.unpack_dual(out).tangent

    expected = tangent()
    oneflash.activate("sdpa")
    try:
        assert_same_bits("tangent", tangent(), expected)
    finally:
        oneflash.deactivate("sdpa")


class Bystander(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return operator(*args, **(kwargs or {}))


def test_meta_tensors_give_shapes(target):
    q = torch.empty(2, 5, 4, 8, device="meta")
    out, lse = oneflash.attention(q, q, q[..., 5:], return_lse=True)
    assert oneflash.attention(*[q[1:]] * 3).is_meta  # whose data_ptr is their offset
    assert (out.shape, lse.shape, out.is_meta) == ((2, 5, 4, 3), (2, 4, 5), True)


@pytest.mark.parametrize("function", [oneflash.attention, flash_attn_func, fa3_func])
def test_autocast(target, function):
    q, k, v = target.qkv(1, 70, 70, 2, 2, 64, dtype=FP32)
    q, v = q.requires_grad_(), v.to(BF16)
    with torch.autocast(target.device, BF16):
        out = function(q, k, v)
    assert_same_bits("out", out, function(q.to(BF16), k.to(BF16), v))
    assert torch.autograd.grad(out.sum(), q)[0].dtype == FP32
    with pytest.raises(TypeError, match=r"v .*bfloat16"):
        function(q, k, v)


def test_autocast_leaves_a_cache_in_place(target):
    q, k_cache, v_cache = target.qkv(1, 1, 9, 2, 2, 64, dtype=torch.float16)
    with torch.autocast(target.device, BF16):
        oneflash.cache_attention(q.float(), k_cache, v_cache, 4, k=q.float(), v=q.float())
    assert torch.equal(k_cache[:, 4:5], q)


@cases("reentrant", [False, True])
@pytest.mark.parametrize(
    "function", [flash_attn_func, lambda *x, dropout_p: oneflash.attention(*x, dropout=dropout_p)]
)
def test_checkpointing_repeats_the_dropout_mask(target, function, reentrant):
    model = Model(lambda *inputs: function(*inputs, dropout_p=0.3))
    inputs = leaves(target, 150)
    torch.manual_seed(1)
    expected = step(model, inputs)
    torch.manual_seed(1)
    out = checkpoint.checkpoint(model, *inputs, use_reentrant=reentrant)
    out.backward(out.detach())
    assert_alike([out, *(x.grad for x in inputs)], expected)


@pytest.mark.skipif(torch.__version__ < "2.5", reason="torch has no selective checkpointing")
def test_selective_checkpointing_knows_upstreams_operator(target, calls):
    model, inputs = Model(FUNCTIONS["fa2"]), leaves(target, 70)
    saved = [torch.ops.flash_attn._flash_attn_forward.default]

    def checkpointed(*inputs):
        def contexts():
            return checkpoint.create_selective_checkpoint_contexts(saved)

        return checkpoint.checkpoint(model, *inputs, use_reentrant=False, context_fn=contexts)

    found = step(checkpointed, inputs)
    assert calls == dict(forward=1, backward=1)
    assert_alike(found, step(model, inputs))
