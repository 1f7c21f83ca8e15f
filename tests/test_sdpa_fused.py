"""torch's fused attention operators on our kernels: after activate("sdpa"), or as "ONEFLASH"."""

import functools

import pytest
import torch
import torch.nn.attention
from checks import cases
from test_sdpa_like_torch import activated
from test_torch import step
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as torchs
from torch.utils import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import oneflash

pytestmark = [
    pytest.mark.per_device,
    pytest.mark.unguarded,
    pytest.mark.large,
    pytest.mark.timeout(240),
    pytest.mark.filterwarnings("ignore"),
]
aten = torch.ops.aten
needs_registry = pytest.mark.skipif(
    not hasattr(torch.nn.attention, "activate_flash_attention_impl"), reason="torch has no registry"
)
needs_meta_kernels = pytest.mark.skipif(torch.__version__ < "2.7", reason="torch describes few")
FUSED = [
    getattr(aten, f"_scaled_dot_product_{name}").default
    for name in (
        "flash_attention",
        "flash_attention_for_cpu",
        "efficient_attention",
        "cudnn_attention",
    )
]


def leaves(target, queries=40, keys=40):
    return [
        target.randn(2, rows, 4, 64).clone().transpose(1, 2).requires_grad_()
        for rows in (queries, keys, keys)
    ]


def assert_alike(found, expected):
    """Both sides may have rounded to bfloat16, in both passes."""
    for ours, theirs in zip(found, expected):
        assert (ours - theirs).float().norm() <= 0.02 * theirs.float().norm()


def passes(plans):
    return [plan.direction for plan in plans if plan.backend != "torch"]


def on_our_kernels(function, inputs):
    with oneflash.record_plans() as plans:
        results = step(function, inputs)
    assert passes(plans) == ["forward", "backward"]
    return results


def by_definition(q, k, v, **options):
    with sdpa_kernel(SDPBackend.MATH):
        return torchs(q, k, v, **options)


def metadata(results):
    def of(x):
        if not isinstance(x, torch.Tensor):
            return x
        return x.shape, x.dtype, [step for step, n in zip(x.stride(), x.shape) if n > 1]

    return list(map(of, results))


@needs_meta_kernels
@cases("masked", [False, True])
@pytest.mark.parametrize("operator", FUSED, ids=str)
def test_each_operator_keeps_its_contract(target, operator, masked):
    """Our kernels serve them all on any device. Compiled code expects what the meta kernel says."""
    inputs, is_flash = leaves(target, 20, 40), operator is FUSED[0]
    bias = target.randn(2, 4, 20, 40).clone() if masked and not is_flash else None
    visible = torch.ones(20, 40, dtype=torch.bool, device=target.device).tril(20 * is_flash)

    def call(q, k, v, bias=bias):
        options = dict(is_causal=bias is None, scale=0.2)
        if operator in FUSED[2:]:
            return operator(q, k, v, bias, True, **options)
        return operator(q, k, v, **options, **({} if is_flash else {"attn_mask": bias}))

    mask = visible if bias is None else bias
    expected = step(functools.partial(by_definition, attn_mask=mask, scale=0.2), inputs)
    metas = [x.detach().to("meta").requires_grad_() for x in inputs]
    promised = call(*metas, None if bias is None else bias.to("meta"))
    gradients = torch.autograd.grad(promised[0], metas, promised[0])
    with activated():
        found = on_our_kernels(lambda *inputs: call(*inputs)[0], inputs)
        assert metadata(call(*inputs)) == metadata(promised)
    assert metadata(found[1:]) == metadata(gradients)
    assert_alike(found, expected)


def backends_of(target):
    names = ["FLASH", "EFFICIENT", "CUDNN"] if target.device == "cuda" else ["FLASH"]
    usable = (
        names[:2]
        if target.device == "cuda" and torch.cuda.get_device_capability() < (9,)
        else names
    )
    return [getattr(SDPBackend, f"{name}_ATTENTION") for name in usable]


@cases("ours", ["forward", "backward"])
def test_either_pass_may_be_torchs(target, ours):
    inputs = leaves(target)
    expected = step(functools.partial(by_definition, is_causal=True), inputs)
    for backend in backends_of(target):
        with sdpa_kernel(backend), oneflash.record_plans() as plans:
            if ours == "forward":
                with activated(), FlopCounterMode(display=False):
                    out = torchs(*inputs, is_causal=True)
                gradients = torch.autograd.grad(out, inputs, out.detach())
            else:
                out = torchs(*inputs, is_causal=True)
                with activated():
                    gradients = torch.autograd.grad(out, inputs, out.detach())
        assert passes(plans) == [ours]
        assert_alike([out, *gradients], expected)


@pytest.mark.skipif(torch.__version__ < "2.5", reason="torch has no selective checkpointing")
@cases("compiled", [False, True])
def test_selective_checkpointing_saves_what_it_always_saved(target, compiled):
    def checkpointed(*inputs):
        return checkpoint.checkpoint(model, *inputs, use_reentrant=False, context_fn=contexts)

    def model(q, k, v):
        return torchs(q * 2, k, v, is_causal=True).sin()

    contexts = functools.partial(checkpoint.create_selective_checkpoint_contexts, FUSED)
    inputs = leaves(target)
    expected = step(model, inputs)
    torch._dynamo.reset()
    function = torch.compile(checkpointed, fullgraph=True, backend="aot_eager")
    with activated():
        found = on_our_kernels(function if compiled else checkpointed, inputs)
    assert_alike(found, expected)


def test_the_flop_count_stays_torchs(target):
    def count():
        with FlopCounterMode(display=False) as counter:
            torchs(*inputs).sum().backward()
            torchs(*(x[0] for x in inputs))
        return counter.get_flop_counts()

    inputs = leaves(target)
    expected = count()
    with activated():
        assert count() == expected


@pytest.mark.skipif(torch.__version__ < "2.7", reason="torch cannot tell compiling from exporting")
def test_compiled_code_follows_activation_both_ways(target):
    """Without heads torch has only its math kernel, so this needs our own operator."""
    inputs = [x.detach()[0].requires_grad_() for x in leaves(target)]

    def compiled(*inputs):
        torch._dynamo.reset()
        return torch.compile(lambda *x: torchs(*x), fullgraph=True, backend="aot_eager")(*inputs)

    expected, tag = step(compiled, inputs), torch.compiler.config.cache_key_tag
    with activated():
        assert_alike(on_our_kernels(compiled, inputs), expected)
        assert torch.compiler.config.cache_key_tag != tag
    assert torch.compiler.config.cache_key_tag == tag
    assert all(map(torch.equal, step(compiled, inputs), expected))


def test_dropout_under_a_mode_stays_with_torch(target):
    inputs, results = leaves(target), []
    for context in (torch.enable_grad(), activated()):
        torch.manual_seed(1)
        with context, FlopCounterMode(display=False), oneflash.record_plans() as plans:
            results.append(torchs(*inputs, dropout_p=0.5))
    assert torch.equal(*results)
    assert [plan.backend for plan in plans] == ["torch"]


def test_torchs_causal_bias(target):
    inputs, function = (
        leaves(target, 20, 40),
        functools.partial(torchs, attn_mask=causal_lower_right(20, 40)),
    )
    expected = step(function, inputs)
    with activated():
        assert_alike(on_our_kernels(function, inputs), expected)


@pytest.fixture(params=["ONEFLASH", "sdpa"])
def switched_on(request):
    if request.param == "sdpa":
        with activated():
            yield
        return
    torch.nn.attention.activate_flash_attention_impl("ONEFLASH")
    oneflash.activate("sdpa")
    oneflash.deactivate("sdpa")  # which leaves the registry's alone
    yield
    torch.nn.attention.restore_flash_attention_impl()


def packed_leaves(target):
    return [target.randn(70, 4, 64).clone().requires_grad_() for _ in "qkv"], target.offsets(
        [25, 45]
    )


@needs_registry
def test_varlen_attn(target, switched_on):
    from torch.nn.attention.varlen import varlen_attn

    inputs, offsets = packed_leaves(target)
    expected = step(lambda *x: oneflash.varlen_attention(*x, offsets, window=(9, 0)), inputs)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        found = on_our_kernels(
            lambda *x: varlen_attn(*x, offsets, offsets, 45, 45, window_size=(9, 0)), inputs
        )
    assert_alike(found, expected)


@pytest.mark.skipif(
    not hasattr(aten, "_flash_attention_forward_no_dropout_inplace"), reason="torch lacks it"
)
def test_varlen_attn_out(target, switched_on):
    from torch.nn.attention.varlen import varlen_attn_out

    inputs, offsets = packed_leaves(target)
    out = torch.zeros_like(inputs[0])
    with torch.no_grad(), oneflash.record_plans() as plans:
        varlen_attn_out(out, *inputs, offsets, offsets, 45, 45, window_size=(-1, 0))
    assert passes(plans) == ["forward"]
    assert torch.equal(out, oneflash.varlen_attention(*inputs, offsets, causal=True))


@pytest.mark.cuda
@needs_registry
def test_a_jagged_nested_tensor(target, switched_on):
    inputs, offsets = packed_leaves(target)

    def jagged(*inputs):
        shared = offsets.long()
        nested = [torch.nested.nested_tensor_from_jagged(x, shared).transpose(1, 2) for x in inputs]
        return torchs(*nested).transpose(1, 2).values()

    expected = step(lambda *x: oneflash.varlen_attention(*x, offsets), inputs)
    assert_alike(on_our_kernels(jagged, inputs), expected)


@needs_registry
def test_a_dtensor(target, switched_on):
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def sharded(*inputs):
        spread = [DTensor.from_local(x, mesh, [Shard(1)]) for x in inputs]
        # torch has no rule for sharding the operator that it would choose on a CPU.
        out = torchs(*spread) if target.device == "cuda" else FUSED[0](*spread)[0]
        return out.to_local()

    inputs = leaves(target)
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        mesh = init_device_mesh(target.device, (2,))
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            found = on_our_kernels(sharded, inputs)
    finally:
        torch.distributed.destroy_process_group()
    assert_alike(found, step(by_definition, inputs))
