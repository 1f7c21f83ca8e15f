"""scaled_dot_product_attention, and torch's own after activate("sdpa")."""

import pytest
import torch
from checks import FP32, assert_gradient, assert_within, cases
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as torchs

import oneflash
from flash_attention import FlashAttention

ours = oneflash.scaled_dot_product_attention
pytestmark = pytest.mark.per_device


def compare(target, shapes, mask=None, **options):
    """Against torch's own definition in float64, gradients included."""
    inputs = [target.randn(*shape, dtype=FP32).requires_grad_() for shape in shapes]
    wide = [x.detach().double().requires_grad_() for x in inputs]
    masks = [] if mask is None else [mask]
    out = ours(*inputs, *masks, **options)
    with sdpa_kernel(SDPBackend.MATH):
        exact = torchs(*wide, *masks, **options)
    assert_within("out", out, exact, 1e-5)
    dout = torch.randn_like(out)
    found, expected = torch.autograd.grad(out, inputs, dout), torch.autograd.grad(exact, wide, dout)
    for index, pair in enumerate(zip(found, expected)):
        assert_gradient(f"gradient {index}", *pair, FP32)


@cases("is_causal", [False, True])
@cases(
    "query,key",
    [
        ((), ()),
        ((3,), (3,)),
        ((2, 3), (2, 3)),
        ((2, 3, 2), (2, 3, 2)),
        ((2, 3), (1, 1)),
        ((1, 1), (2, 3)),
        ((3,), (2, 1, 3)),
    ],
)
def test_leading_axes_broadcast(target, query, key, is_causal):
    shapes = [(*query, 20, 16), (*key, 33, 16), (*key, 33, 24)]
    compare(target, shapes, is_causal=is_causal, scale=0.3)


@cases("kind", ["bool", "float"])
@cases(
    "shape", [(20, 33), (1, 33), (4, 20, 33), (2, 1, 1, 1, 33), (3, 1, 20, 33), (2, 3, 4, 20, 33)]
)
def test_masks(target, shape, kind):
    shapes = [(2, 3, 4, rows, 16) for rows in (20, 33, 33)]
    if kind == "float":
        compare(target, [*shapes, shape])
    else:
        compare(target, shapes, torch.rand(shape, device=target.device) < 0.7)


@pytest.mark.skipif(torch.__version__ < "2.5", reason="torch has no enable_gqa to compare with")
@cases("value_heads", [2, 3])
def test_grouped_heads(target, value_heads):
    compare(target, [(2, 6, 20, 16), (2, 2, 33, 16), (2, value_heads, 33, 16)], enable_gqa=True)


@pytest.mark.large
@cases("query,key", [((65536,), (65536,)), ((2, 65536), (2, 1)), ((2, 0), (2, 0))])
def test_the_axis_before_the_rows_has_no_limits(target, query, key):
    compare(target, [(*query, 2, 4), (*key, 3, 4), (*key, 3, 4)])


@pytest.mark.parametrize("make,diagonal", [(causal_upper_left, 0), (causal_lower_right, 13)])
def test_torchs_causal_biases_stand_for_their_masks(target, make, diagonal):
    inputs = [target.randn(2, 2, rows, 16, dtype=FP32) for rows in (20, 33, 33)]
    visible = torch.ones(20, 33, dtype=torch.bool, device=target.device).tril(diagonal)
    assert_within("out", ours(*inputs, make(20, 33)), ours(*inputs, visible), 1e-5)
    with pytest.raises(ValueError, match="attn_mask was made for 20 queries and 30 keys"):
        ours(*inputs, make(20, 30))


@pytest.mark.unguarded
@pytest.mark.large
@pytest.mark.timeout(120)
def test_a_call_with_a_mask_compiles(target):
    x, mask = target.randn(2, 4, 20, 16).clone(), torch.rand(20, 20, device=target.device) < 0.7
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    assert torch.equal(compiled(x, x, x, mask), ours(x, x, x, mask))


@pytest.mark.filterwarnings("ignore")
def test_errors():
    query, key = torch.zeros(2, 6, 20, 16), torch.zeros(2, 2, 33, 16)
    with pytest.raises(ValueError, match=r"key has 2 heads.*enable_gqa=True"):
        ours(query, key, key)
    with pytest.raises(ValueError, match=r"value has shape \(3, 6, 20, 16\)"):
        ours(query, query, torch.zeros(3, 6, 20, 16))
    with pytest.raises(TypeError, match="attn_mask is a builtins"):
        ours(query, query, query, True)
    with pytest.raises(ValueError, match=r"^attn_mask has shape \(1, 1, 20, 19\)"):
        ours(query, query, query, torch.zeros(20, 19))
    for laid_out in (query, query.transpose(1, 2).contiguous().transpose(1, 2)):
        with pytest.raises(ValueError, match=r"^key has shape \(2, 6, 20, 8\)"):
            ours(laid_out, query[..., :8], query)
    with pytest.raises(TypeError, match="query is a nested tensor"):
        ours(torch.nested.nested_tensor(list(query)), key, key)


@pytest.mark.skipif(torch.__version__ < "2.7", reason="torch's own is not, and ours follows it")
def test_the_result_is_laid_out_like_the_query(target):
    x = target.randn(2, 20, 4, 16)
    assert ours(x, x, x).is_contiguous()
    assert ours(*[x.transpose(1, 2)] * 3).transpose(1, 2).is_contiguous()


@pytest.fixture
def activated():
    oneflash.activate("sdpa", "sdpa")
    yield
    oneflash.deactivate("sdpa")


def test_activation_reaches_earlier_imports_and_can_be_undone(target, calls, activated):
    x = target.randn(2, 4, 20, 16).requires_grad_()
    out = torchs(x, x, x, is_causal=True)
    out.sum().backward()
    with torch.inference_mode():
        assert torch.equal(torchs(x, x, x, is_causal=True), out)
    assert calls == dict(forward=2, backward=1)
    oneflash.deactivate("sdpa")
    torch.testing.assert_close(torchs(x, x, x, is_causal=True), out, atol=2e-2, rtol=2e-2)
    assert calls["forward"] == 2


def test_activation_reaches_torchs_modules(target, calls):
    layer = torch.nn.TransformerEncoderLayer(64, 4, 32, 0.0, batch_first=True, device=target.device)
    x = target.randn(2, 20, 64, dtype=FP32)
    padding = torch.arange(20, device=target.device) >= target.ints([[20], [9]])
    expected = layer(x, src_key_padding_mask=padding)
    oneflash.activate("sdpa")
    try:
        torch.testing.assert_close(layer(x, src_key_padding_mask=padding), expected)
    finally:
        oneflash.deactivate("sdpa")
    assert calls["forward"] == 1


@pytest.mark.unguarded
@pytest.mark.large
@pytest.mark.timeout(120)
def test_activation_under_autocast_and_compile(target, calls, activated):
    x = target.randn(2, 4, 20, 16, dtype=FP32).requires_grad_()
    with torch.autocast(target.device, torch.bfloat16):
        assert torchs(x, x, x).dtype == torch.bfloat16
    compiled = torch.compile(lambda x: torchs(x, x, x), fullgraph=True, backend="aot_eager")
    compiled(x).sum().backward()
    assert calls == dict(forward=2, backward=1)


@pytest.mark.filterwarnings("ignore")
def test_activation_leaves_to_torch_what_we_do_not_take(calls, activated):
    wide = torch.randn(1, 2, 5, 8, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: torchs(x, x, x), wide)
    nested = torch.nested.nested_tensor([torch.ones(2, 5, 8), torch.ones(2, 3, 8)])
    assert torchs(nested, nested, nested).is_nested
    meta, long = torch.empty(1, 2, 5, 8, device="meta"), torch.ones(1, 1, 2, 1025)
    assert torchs(meta, meta, meta).is_meta
    assert torch.equal(torchs(long, long, long), long)
    assert not calls


@pytest.mark.skipif(torch.__version__ < "2.11", reason="torch.compile may not see the transform")
@pytest.mark.unguarded
@pytest.mark.large
@pytest.mark.timeout(120)
@pytest.mark.parametrize("function", [torchs, ours], ids=["activated", "ours"])
def test_a_compiled_transform(target, activated, function):
    def gradient(x, function=function):
        return torch.func.grad(lambda x: function(x, x, x).square().sum())(x)

    x = target.randn(2, 9, 8, dtype=FP32).clone()
    compiled = torch.compile(gradient, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(
        compiled(x), gradient(x.double(), torchs).float(), atol=1e-4, rtol=1e-4
    )


def test_a_dropout_of_one_gives_zeros_as_in_torch():
    assert not ours(*torch.ones(3, 1, 4, 2, 8), dropout_p=1.0).any()


def test_activate_refuses_unknown_names():
    with pytest.raises(ValueError, match=r"given \('fa9',\), but takes .*'fa2'"):
        oneflash.activate("fa9")
    with pytest.raises(ValueError, match=r"given \('fa2',\), but takes .*'sdpa'"):
        oneflash.deactivate("fa2")


@cases("learn_scale", [False, True])
def test_the_flash_attention_module(target, calls, learn_scale):
    module = FlashAttention(head_dim=32, causal=True, learn_scale=learn_scale).to(target.device)
    optimiser = torch.optim.Adam(module.parameters())
    inputs = [target.randn(2, 3, 40, 32, dtype=FP32).requires_grad_() for _ in "qkv"]
    out = module(*inputs)
    assert torch.equal(out, ours(*inputs, is_causal=True))
    out.square().sum().backward()
    if learn_scale:
        scale = module.scale.detach().double().requires_grad_()
        q, k, v = (x.detach().double() for x in inputs)
        torchs(q * scale, k, v, is_causal=True, scale=1.0).square().sum().backward()
        torch.testing.assert_close(module.scale.grad, scale.grad.float(), rtol=1e-4, atol=0)
    optimiser.step()
    assert (module.scale != 32**-0.5) == learn_scale
    assert calls["backward"] == 1
    with pytest.raises(ValueError, match=r"Q has shape \(2, 3, 40, 16\).*head_dim 32"):
        module(inputs[0][..., :16], *inputs[1:])


def test_the_module_drops_out_only_in_training():
    module, x = FlashAttention(8, dropout=0.5), torch.randn(1, 2, 9, 8)
    assert not torch.equal(module(x, x, x), ours(x, x, x))
    assert torch.equal(module.eval()(x, x, x), ours(x, x, x))


def test_the_module_names_what_is_wrong():
    x = torch.zeros(1, 2, 9, 8)
    with pytest.raises(TypeError, match=r"head_dim is 8\.5"):
        FlashAttention(8.5)
    with pytest.raises(TypeError, match=r"K is a numpy\.ndarray"):
        FlashAttention(8)(x, x.numpy(), x)
    with pytest.raises(TypeError, match=r"Q has dtype torch\.int64"):
        FlashAttention(8)(x.long(), x, x)
