"""flash_attn.cute. It is opt-in, so it is switched on for these tests alone."""

import sys
import textwrap

import pytest
import reference
import torch
from checks import BF16, FP8, FP32, assert_gradient, assert_gradients, assert_output, cases
from inputs import key_lists
from programs import run, run_python
from torch.testing import assert_close

import flash_attn
import oneflash
from oneflash._activate import ALIAS_FOLDER

pytestmark = pytest.mark.per_device


@pytest.fixture
def fa4(monkeypatch):
    monkeypatch.setattr(flash_attn, "__path__", [str(ALIAS_FOLDER / "fa4/flash_attn")])
    from flash_attn.cute import interface

    return interface


def with_gradients(function, inputs, dout, dtype=None):
    leaves = [x.detach().to(dtype or x.dtype).requires_grad_() for x in inputs]
    out, lse = function(*leaves)
    loss = (out * dout.to(out.dtype)).sum() + lse.sum()
    return out, lse, torch.autograd.grad(loss, leaves)


@cases("packed", [False, True])
def test_both_passes_with_sinks(target, fa4, packed):
    q, k, v = target.qkv(None if packed else 2, 40, 50, 4, 2, 64)
    inputs, dout = (q, k, v, target.randn(4, dtype=FP32)), torch.randn_like(q)
    offsets = dict(cu_seqlens_q=target.offsets([9, 31]), cu_seqlens_k=target.offsets([20, 30]))
    offsets, options = offsets if packed else {}, dict(causal=True, softcap=4.0)
    function = fa4.flash_attn_varlen_func if packed else fa4.flash_attn_func
    exact_function = reference.varlen_attention if packed else reference.attention
    theirs = dict(softmax_scale=0.1, **offsets, **options)

    def ours(q, k, v, sinks, return_lse=True):
        return function(
            q, k, v, window_size=(9, None), learnable_sink=sinks, return_lse=return_lse, **theirs
        )

    def exactly(q, k, v, sinks):
        return exact_function(q, k, v, window=(9, 0), sinks=sinks, scale=0.1, **offsets, **options)

    *exact, expected = with_gradients(exactly, inputs, dout, torch.float64)
    out, lse, gradients = with_gradients(ours, inputs, dout)
    assert_output(out, lse, exact)
    assert ours(*inputs, False)[1] is None
    assert not ours(q.clone().requires_grad_(), *inputs[1:], False)[1].requires_grad

    theirs.update(window_size_left=9, learnable_sink=inputs[3])
    given = dict(out=torch.empty_like(q), lse=torch.empty_like(lse))
    assert len(fa4._flash_attn_fwd(q, k, v, **given, **theirs)) == 5
    assert_output(*given.values(), exact)
    private = fa4._flash_attn_bwd(q, k, v, dout=dout, dlse=torch.ones_like(lse), **given, **theirs)
    for found in (gradients, private):
        assert_gradients(found, expected, BF16)
        assert_close(found[3], expected[3].float(), atol=0.05, rtol=0.02)


def test_a_paged_fp8_cache(target, fa4):
    q, pages = target.randn(2, 1, 4, 64, dtype=FP8), target.randn(2, 4, 16, 2, 64, dtype=FP8)
    table, lengths = target.ints([[3, -1], [0, 2]]), target.ints([9, 20])
    scales = torch.rand(3, 2, 2, device=target.device) + 0.5
    out, _ = fa4.flash_attn_varlen_func(
        q, *pages, seqused_k=lengths, page_table=table, scales=fa4.TensorwiseScales(*scales)
    )
    descales = dict(zip(("q_descale", "k_descale", "v_descale"), scales))
    exact = reference.cache_attention(q, *pages.float(), lengths, block_table=table, **descales)
    assert_output(out, None, exact, fp8=True)


def test_latent_attention_has_heads_last(target, fa4):
    (q, k, v), qv = target.qkv(1, 3, 20, 4, 1, 64, 512), target.randn(1, 3, 4, 512)
    for found, exact in (
        (fa4.flash_attn_func(q, k, v, qv, return_lse=True), reference.attention(q, k, v, qv=qv)),
        (fa4.flash_attn_func(qv, v, v, return_lse=True), reference.attention(qv, v, v)),
        (
            fa4.flash_attn_func(q, k, v, qv.clone().requires_grad_()),
            reference.attention(q, k, v, qv=qv),
        ),
    ):
        assert_output(found[0], found[1].mT, exact)


@cases("size", [(256, 128), (64, 96)])
def test_block_lists(target, fa4, size):
    q, k, v = target.qkv(1, 300, 400, 2, 2, 32)
    grid = (1, 2, -(-300 // size[0]), -(-400 // size[1]))
    kinds = torch.randint(3, grid, device=target.device)  # hidden, partial or full

    def lists(kinds):
        parts = [((kinds == x).sum(-1).int(), (kinds != x).int().argsort().int()) for x in (1, 2)]
        return fa4.BlockSparseTensorsTorch(*parts[0], *parts[1], block_size=size)

    mask = (kinds > 0).repeat_interleave(size[0], 2).repeat_interleave(size[1], 3)
    wide = [x.double().requires_grad_() for x in (q, k, v)]
    exact = reference.attention(*wide, mask=mask)
    out, lse = fa4.flash_attn_func(q, k, v, block_sparse_tensors=lists(kinds), return_lse=True)
    assert_output(out, lse, exact)
    found = fa4._flash_attn_bwd(q, k, v, out, q, lse, block_sparse_tensors=lists(kinds.mT))
    assert_gradients(found, torch.autograd.grad(exact[0], wide, q.double()), BF16)


def test_combining_leaves_unused_rows(fa4):
    parts, lses, out = torch.ones(2, 5, 1, 8), torch.zeros(2, 5, 1), torch.zeros(5, 1, 8)
    used = dict(cu_seqlens=torch.tensor([0, 2, 4]), seqused=torch.tensor([1, 2]))
    assert fa4.flash_attn_combine(parts, lses, out, **used, return_lse=False)[1] is None
    assert out[:, 0, 0].tolist() == [1, 0, 1, 1, 0]


def test_gather_kv_indices(fa4, target):
    (q, k, v), qv = target.qkv(1, 2, 90, 4, 1, 64, 512), target.randn(1, 2, 4, 512)
    indices = key_lists(target, (1, 2, 128), 90)
    leaves, wide = (
        [x.detach().to(t).requires_grad_() for x in (q, k, v, qv)] for t in (q.dtype, torch.float64)
    )
    out, _ = fa4.flash_attn_func(*leaves, gather_kv_indices=indices)
    exact = reference.attention(*wide[:3], qv=wide[3], indices=indices)
    assert_output(out, None, exact)
    for ours, theirs in zip(
        torch.autograd.grad(out.sum(), leaves), torch.autograd.grad(exact[0].sum(), wide)
    ):
        assert_gradient("a gradient", ours, theirs, q.dtype)


def test_what_cannot_be_served_raises(fa4):
    x = torch.zeros(1, 2, 1, 8)
    for name, value in dict(
        score_mod=abs,
        score_mod_bwd=abs,
        mask_mod=abs,
        scales=fa4.BlockScales(x, x),
    ).items():
        with pytest.raises(oneflash.UnsupportedError, match=name):
            fa4.flash_attn_func(x, x, x, **{name: value})
    with pytest.raises(ValueError, match=r"^learnable_sink has shape \(3\)"):
        fa4.flash_attn_func(x, x, x, learnable_sink=torch.zeros(3))


def test_it_compiles(fa4):
    x = torch.randn(1, 9, 2, 8)
    compiled = torch.compile(fa4.flash_attn_func, fullgraph=True, backend="aot_eager")
    assert_close(compiled(x, x, x, causal=True)[0], fa4.flash_attn_func(x, x, x, causal=True)[0])


def test_a_real_fa4_wins_but_not_the_cute_of_fa2(tmp_path):
    (tmp_path / "flash_attn/cute").mkdir(parents=True)
    (tmp_path / "flash_attn/cute/__init__.py").touch()
    code = f"""
        import sys, oneflash
        sys.path.append({str(tmp_path)!r})
        oneflash.activate("fa4")
        import importlib.util
        print(importlib.util.find_spec("flash_attn.cute").origin)
    """
    assert str(tmp_path) in run_python(code)
    (tmp_path / "flash_attn/__init__.py").touch()
    (tmp_path / "flash_attn_4-4.0.0b43+oneflash.dist-info").mkdir()
    assert str(ALIAS_FOLDER) in run_python(code)


GPT_OSS = """
    import copy, importlib.metadata, sys, torch, oneflash
    oneflash.activate("fa4")
    device = sys.argv[1]
    import transformers
    sizes = dict(vocab_size=101, hidden_size=128, intermediate_size=64, num_hidden_layers=2)
    config = transformers.GptOssConfig(
        **sizes, num_attention_heads=4, num_key_value_heads=2, head_dim=32, sliding_window=8,
        num_local_experts=2, num_experts_per_tok=2, initializer_range=0.1,
    )
    torch.manual_seed(0)
    auto = transformers.AutoModelForCausalLM
    eager = auto.from_config(config, attn_implementation="eager").to(device)
    torch.nn.init.normal_(eager.model.layers[0].self_attn.sinks, 2)
    model = copy.deepcopy(eager)
    if device == "cpu":  # transformers allows flash attention only on a GPU
        owners = importlib.metadata.packages_distributions()
        assert "flash_attn_4" in owners["flash_attn"]
        model.config._attn_implementation = "flash_attention_4"
    else:
        model.set_attn_implementation("flash_attention_4")
    assert model.config._attn_implementation == "flash_attention_4"
    ids = torch.randint(3, 101, (2, 24), device=device)
    for padding in (0, 5):
        mask = torch.ones_like(ids)
        mask[0, :padding] = 0
        results = []
        with oneflash.record_plans() as plans:
            for each in (eager, model):
                logits = each(ids, attention_mask=mask).logits[mask.bool()]
                own = each.model.layers[0].self_attn.sinks
                results.append((logits, *torch.autograd.grad(logits.square().mean(), own)))
        assert [plan.direction for plan in plans] == ["forward"] * 2 + ["backward"] * 2, plans
        torch.testing.assert_close(*results, atol=2e-4, rtol=1e-3)
"""


@pytest.mark.large
@pytest.mark.timeout(240)
def test_gpt_oss_matches_eager(target):
    transformers = pytest.importorskip("transformers")
    if not hasattr(transformers.utils, "is_flash_attn_4_available"):
        pytest.skip("this transformers does not know FA4")
    run(sys.executable, "-c", textwrap.dedent(GPT_OSS), target.device)
