"""The model parts that flash-attn ships, and what people do to modules."""

import copy
import functools
import pickle

import reference
import torch
import torch.distributed as dist
from checks import cases
from programs import run_ranks
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from flash_attn.layers.patch_embed import PatchEmbed
from flash_attn.layers.rotary import RotaryEmbedding
from flash_attn.modules import block, embedding, mha, mlp
from flash_attn.ops import activations, fused_dense, layer_norm, rms_norm
from flash_attn.ops.triton.layer_norm import layer_norm_ref, rms_norm_ref
from flash_attn.utils import distributed

Mixer = functools.partial(
    mha.MHA, num_heads=12, causal=True, use_alibi=True, rotary_emb_dim=4, rotary_emb_scale_base=64
)


def model():
    return block.Block(48, Mixer, mlp.GatedMlp, rms_norm.RMSNorm, prenorm=False)


def on_meta():
    with torch.device("meta"):
        return model()


def loaded(twin, original, assign=False):
    twin.load_state_dict(original.state_dict(), assign=assign)
    return twin


def as_transformers_loads(original):
    twin = loaded(on_meta(), original, assign=True)
    for module in twin.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, torch.full_like(buffer, torch.nan, device="cpu"))
    return twin


TREATMENTS = {
    "casting": lambda x: copy.deepcopy(x).bfloat16().double().float(),
    "pickling": lambda x: pickle.loads(pickle.dumps(x)),
    "to_empty": lambda x: loaded(on_meta().half().float().to_empty(device="cpu"), x),
    "assigning": lambda x: loaded(on_meta(), x, assign=True),
    "through meta": lambda x: loaded(model().to("meta").to_empty(device="cpu"), x),
    "transformers": as_transformers_loads,
}


@cases("treatment", TREATMENTS)
def test_modules_survive(treatment):
    original, x = model(), torch.randn(1, 50, 48)
    for parameter in original.parameters():
        parameter.data = parameter.data.bfloat16().float()
    twin = TREATMENTS[treatment](original)
    with torch.inference_mode():
        assert torch.equal(twin.eval()(x), original(x))
    twin(x).sum().backward()
    assert twin.state_dict().keys() == original.state_dict().keys()


def test_a_module_in_float64():
    module, x = model(), torch.randn(1, 5, 48)
    expected = module(x)
    assert_close(module.double()(x.double()).float(), expected)
    assert torch.autograd.gradcheck(module, x.double().requires_grad_(), fast_mode=True)


def test_frequencies_that_a_program_sets_are_kept():
    with torch.device("meta"):
        rotary = RotaryEmbedding(8)
        rotary.register_buffer("inv_freq", rotary.inv_freq / 3, persistent=False)
    rotary.to_empty(device="cpu").half()
    assert torch.equal(rotary.inv_freq, RotaryEmbedding(8).inv_freq / 3)
    coarse = RotaryEmbedding(8, pos_idx_in_fp32=False).bfloat16()
    coarse._update_cos_sin_cache(300, torch.device("cpu"), torch.bfloat16)
    assert torch.equal(coarse._cos_cached[256], coarse._cos_cached[257])


def test_self_and_cross_attention():
    qkv, keep = torch.randn(2, 6, 3, 2, 8), torch.arange(6) < torch.tensor([[6], [4]])
    q, k, v = qkv.unbind(2)
    exact, _ = reference.attention(q, k, v, causal=True, mask=keep[:, None, None], scale=0.2)
    assert_close(mha.SelfAttention(True, 0.2)(qkv, key_padding_mask=keep), exact.float())
    exact, _ = reference.attention(q[:, :3], k, v, causal=True, seqused_k=keep.sum(1))
    assert_close(mha.CrossAttention()(q[:, :3], qkv[:, :, 1:], True, keep), exact.float())


@cases("fused", [False, True])
def test_blocks(fused):
    x, y, residual = torch.randn(3, 2, 5, 64)
    part = block.Block(64, fused_dropout_add_ln=fused)
    middle = x + residual + part.mixer(part.norm1(x + residual))
    assert_close(part(x, residual), (part.mlp(part.norm2(middle)), middle))
    part = block.Block(64, prenorm=False, fused_dropout_add_ln=fused)
    middle = part.norm1(x + part.mixer(x))
    assert_close(part(x), part.norm2(middle + part.mlp(middle)))
    part, total = block.ParallelBlock(64, fused_dropout_add_ln=fused), x + y + residual
    nn.init.normal_(part.norm2.weight)
    expected = part.mixer(part.norm1(total)), part.mlp(part.norm2(total)), total
    assert_close(part(x, y, residual), expected)
    part = block.Block(64, mlp_cls=nn.Identity, drop_path1=0.5, fused_dropout_add_ln=fused)
    _, kept = part(torch.ones(50, 2, 64))
    assert {tuple(each.unique().tolist()) for each in kept} == {(0,), (2,)}


def test_embeddings_and_patches():
    ids, module = torch.tensor([[3, 1, 2]]), embedding.BertEmbeddings(4, 5, 6, 2)
    words, positions, types = (table.weight for table in module.children())
    assert_close(module(ids), words[ids] + positions[:3] + types[0])
    module = embedding.GPT2Embeddings(4, 5, 0, word_embed_proj_dim=2)
    assert_close(module(ids), module.project_in(module.word_embeddings(ids)))
    image, module = torch.randn(2, 3, 4, 9), PatchEmbed((4, 9), (2, 3), embed_dim=5)
    kernel = module.proj.weight.view(5, 3, 2, 3)
    expected = functional.conv2d(image, kernel, module.proj.bias, (2, 3))
    assert_close(module(image), expected.flatten(2).mT)


def test_activations():
    x, y, g = (each.requires_grad_() for each in torch.randn(3, 4, 6, dtype=torch.float64))
    assert_close(activations.swiglu(x, y), x * x.sigmoid() * y)
    assert torch.autograd.gradcheck(activations.swiglu, (x, y), fast_mode=True)
    for forward, backward in (
        (activations.gelu_fwd, activations.gelu_bwd),
        (activations.sqrelu_fwd, activations.sqrelu_bwd),
        (torch.relu, activations.relu_bwd),
    ):
        assert_close(backward(g, x), torch.autograd.grad(forward(x), x, g)[0])
    bias = y[0]
    expected = torch.autograd.grad(activations.GeLUFunction.apply(x, bias), (x, bias), g)
    assert_close(activations.bias_gelu_back(g, x, bias), expected)


@cases("level", [0, 1, 2])
def test_a_fused_mlp(level):
    module = fused_dense.FusedMLP(4, activation="sqrelu", checkpoint_lvl=level)
    x = torch.randn(3, 4, requires_grad=True)
    results = module(x), module.fc2(module.fc1(x).relu() ** 2)
    assert_close(*((out, torch.autograd.grad(out.sum(), x)) for out in results))


@cases("kind", ["layer", "rms"])
def test_the_older_norms(kind):
    module, exact = (layer_norm, layer_norm_ref) if kind == "layer" else (rms_norm, rms_norm_ref)
    plain, subset, parallel = (
        getattr(module, f"dropout_add_{kind}_norm{form}")
        for form in ("", "_subset", "_parallel_residual")
    )
    (x, y, residual), (w, b, scale), rows = (
        torch.randn(3, 3, 2, 8),
        torch.randn(3, 8),
        torch.rand(3, 2),
    )
    out, total, keep = plain(x, residual, w, b, 0.5, 0.1, rows, scale, True, False, True)
    assert_close(total, x * keep * 2 * rows[..., None] * scale + residual)
    centred = total - total.mean(-1, True) * (kind == "layer")
    assert_close(out, centred / (centred.square().mean(-1, True) + 0.1).sqrt() * w + b)
    options = dict(eps=0.1, dropout_p=0.5, rowscale=rows, dropout_mask=keep.bool())
    assert_close(out, exact(x * scale, w, b, residual, **options))
    apply = layer_norm.DropoutAddLayerNormFn.apply
    found = apply(x, residual, w, b, rows, scale, 0, 0.1, False, True, kind == "rms")
    assert_close(found, plain(x, residual, w, b, 0, 0.1, rows, scale, True))
    expected = exact(x, w, b, residual, y, scale, None, 0.1, prenorm=True)
    assert_close(parallel(x, y, residual, w, b, scale, None, 0, 0.1, True), expected)
    sources, places = torch.tensor([[[1, 2], [0, 0], [3, 4]], [[0, 0], [1, 2], [3, 4]]])
    spread = torch.stack([x[0], 0 * x[0], x[1]]) * 2
    found = subset(x[:2], residual, w, b, 0, 0.1, None, sources, places, 2.0, 4)
    assert_close(found, exact(spread, w, b, residual, eps=0.1)[1:])


def parallel_parts_equal_whole_ones():
    group, rank = dist.group.WORLD, dist.get_rank()
    x = torch.full((1, 2), rank + 1.0, requires_grad=True)
    gathered = distributed.all_gather(x, group)
    assert gathered.tolist() == [[1, 1], [2, 2]]
    assert torch.autograd.grad(gathered, x, gathered)[0].tolist() == (2 * x).tolist()
    assert [distributed.get_dim_for_local_rank(20, 3, each, 4) for each in range(3)] == [8, 8, 4]

    def own(weight, axis=0, sizes=None):
        return torch.cat([x.chunk(2, axis)[rank] for x in weight.split(sizes or 999, axis)], axis)

    def compare(whole, split, first, last, sizes, is_sequential):
        torch.manual_seed(1)  # only the first rank has drawn a bias
        with torch.no_grad():
            for name, parameter in split.named_parameters():
                source = whole.get_parameter(name)
                is_first, is_weight = name.startswith(first), name == f"{last}.weight"
                parameter.copy_(
                    own(source, 0, sizes) if is_first else own(source, 1) if is_weight else source
                )
        x, dout = torch.randn(2, 4, 3, 16)
        share = own if is_sequential else lambda x: x
        x, part = x.requires_grad_(), share(x).detach().requires_grad_()
        expected, out = whole(x), copy.deepcopy(split)(part)
        assert_close(out, share(expected))
        (dx,) = torch.autograd.grad(expected, x, dout)
        assert_close(torch.autograd.grad(out, part, share(dout))[0], share(dx))

    for is_sequential in (False, True):
        both = dict(process_group=group, sequence_parallel=is_sequential)
        options = dict(num_heads_kv=2, causal=True, use_alibi=True, rotary_emb_dim=2)
        attention = mha.MHA(16, 4, **options), mha.ParallelMHA(16, 4, **options, **both)
        compare(*attention, "Wqkv", "out_proj", [16, 8, 8], is_sequential)
        for whole, split, sizes in (
            (mlp.Mlp, mlp.ParallelMLP, None),
            (mlp.FusedMLP, mlp.ParallelFusedMLP, None),
            (mlp.GatedMlp, mlp.ParallelGatedMlp, [128, 128]),
        ):
            compare(whole(16), split(16, **both), "fc1", "fc2", sizes, is_sequential)

    whole, split = (
        embedding.GPT2Embeddings(4, 6, 5),
        embedding.ParallelGPT2Embeddings(4, 6, 5, group),
    )
    split.word_embeddings.weight.data = own(whole.word_embeddings.weight.data)
    split.position_embeddings.weight.data = own(whole.position_embeddings.weight.data, 1)
    ids = torch.tensor([[0, 5, 2], [3, 3, 1]])
    assert_close(split(ids), own(whole(ids)))

    part = block.Block(64, sequence_parallel=True, mark_shared_params=True)
    for parameter in part.parameters():
        parameter.grad = torch.ones_like(nn.init.constant_(parameter, rank))
    distributed.sync_shared_params(part, group)
    distributed.allreduce_sequence_parallel_grad(part, group)
    for name, parameter in part.named_parameters():
        expected = (0, 2) if name.startswith("norm") else (rank, 1)
        assert (parameter.mean(), parameter.grad.mean()) == expected


def test_two_ranks(tmp_path):
    run_ranks(2, parallel_parts_equal_whole_ones, tmp_path)
