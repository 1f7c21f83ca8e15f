"""The compact masks of "onefa", against transformers' dense ones."""

import random

import pytest
import torch
from checks import cases

import oneflash

transformers = pytest.importorskip("transformers")
if transformers.__version__.startswith("4.") or torch.__version__ < "2.6":
    pytest.skip("masks are dense with these versions", allow_module_level=True)

from test_transformers import (  # noqa: E402
    assert_as_good_as_eager,
    compare_training_pass,
    left_padded,
    three_ways,
    tiny,
)
from transformers import masking_utils  # noqa: E402

from oneflash._torch.transformers.attend import onefa_attention  # noqa: E402
from oneflash._torch.transformers.compact_mask import CompactMask  # noqa: E402
from oneflash._torch.transformers.masks import onefa_mask  # noqa: E402

pytestmark = [pytest.mark.per_device, pytest.mark.unguarded, pytest.mark.large]


@pytest.fixture(autouse=True)
def _registered():
    oneflash.activate("transformers")


@pytest.fixture
def never_dense(monkeypatch):
    def fail(*_, **__):
        pytest.fail("a queries x keys mask was made")

    monkeypatch.setattr(CompactMask, "_expand", fail)
    monkeypatch.setattr("oneflash._torch.transformers.masks._sdpa_mask", fail)
    monkeypatch.setattr("oneflash._torch.transformers.masks._eager_mask", fail)


def draw_request(draw, device):
    """What transformers might ask of a mask function."""
    queries = draw.choice((1, 2, 9, 17))
    past, unfilled, dropped = (draw.choice((0, 0, count)) for count in (6, 5, 3))
    size = draw.choice((1, 4, 9, 17, 40))
    function = draw.choice(
        (
            masking_utils.causal_mask_function,
            masking_utils.bidirectional_mask_function,
            masking_utils.sliding_window_causal_mask_function(size),
            masking_utils.sliding_window_bidirectional_mask_function(size),
        )
    )
    seen = dropped + past + queries
    lengths = torch.tensor([[seen], [draw.randint(0, seen)], [draw.randint(1, seen)]])
    right = torch.arange(seen) < lengths
    shown = draw.choice((None, right, right.flip(1), torch.rand(3, seen) < 0.7, right | True))
    if draw.random() < 0.25:
        ids = torch.randint(2, (3, queries), device=device)
        ids = draw.choice((ids, ids.cumsum(1), ids.cumsum(1)))
        documents = masking_utils.packed_sequence_mask_function(ids)
        function, shown = masking_utils.and_masks(function, documents), None
        past = unfilled = dropped = 0
    return dict(
        batch_size=3,
        q_length=queries,
        kv_length=past + queries + unfilled,
        q_offset=draw.choice((int, torch.tensor))(dropped + past),
        kv_offset=dropped,
        mask_function=function,
        attention_mask=None if shown is None else shown.to(device),
        dtype=torch.float32,
        device=device,
    )


def test_a_drawn_mask_means_what_transformers_means(target):
    draw, compact, layer = random.Random(0), 0, torch.nn.Module()
    for _ in range(400):
        request = draw_request(draw, target.device)
        mask, dense = onefa_mask(**request), masking_utils.eager_mask(**request)
        compact += isinstance(mask, CompactMask)
        q = torch.randn(3, 2, request["q_length"], 8, device=target.device)
        k, v = torch.randn(2, 3, 1, request["kv_length"], 8, device=target.device)
        bias = draw.choice((None, None, torch.randn_like(dense)))
        scores = (q @ k.mT + (0 if bias is None else bias)).masked_fill(dense < 0, -torch.inf)
        expected = (scores.softmax(-1).nan_to_num() @ v).transpose(1, 2)
        with torch.set_grad_enabled(draw.random() < 0.5):
            found, _ = onefa_attention(layer, q, k, v, mask, scaling=1.0, position_bias=bias)
        sees_a_key = (dense == 0).any(-1)[:, 0]
        assert torch.allclose(found[sees_a_key], expected[sees_a_key], atol=1e-4), request
        assert torch.equal(mask, dense), request
    assert compact > 300


@cases("mode", [torch.enable_grad, torch.inference_mode])
def test_an_edit_to_a_mask_counts(mode):
    q, k, v = torch.randn(3, 1, 1, 6, 8)
    for edit in (lambda x: x[..., :3].fill_(-1e9), lambda x: x.detach().mul_(0)):
        with mode():
            mask = onefa_mask(batch_size=1, q_length=6, kv_length=6)
            dense = mask.clone()
            edit(mask), edit(dense)
            found, expected = (onefa_attention(None, q, k, v, x)[0] for x in (mask, dense))
        assert type(mask) is CompactMask and type(dense) is torch.Tensor
        assert torch.equal(found, expected)


def test_a_mask_stays_compact_on_another_device(never_dense):
    shown = torch.arange(6)[None] > 1
    mask = onefa_mask(batch_size=1, q_length=6, kv_length=6, attention_mask=shown).to("meta")
    assert mask.band.causal and mask.is_meta and mask.starts.is_meta and mask.shown_keys.is_meta


def packed(target):
    positions = torch.cat([torch.arange(length, device=target.device) for length in (30, 1, 19)])
    ids = left_padded(target, (50, 50))["input_ids"]
    return dict(input_ids=ids, position_ids=positions.expand(2, -1), use_cache=False)


def batches(target):
    left = left_padded(target)
    return left, {name: x.flip(1) for name, x in left.items()}, packed(target)


@cases("kind", ["mistral", "gpt_oss"])
@cases("reentrant", [False, True])
def test_training_makes_no_square_mask(target, monkeypatch, never_dense, kind, reentrant):
    for batch in batches(target):
        if kind == "gpt_oss" and "position_ids" in batch:
            continue
        models = three_ways(target, tiny(target, kind), "onefa", monkeypatch)
        models[2].train().gradient_checkpointing_enable({"use_reentrant": reentrant})
        visible = batch.get("attention_mask", batch["input_ids"]).bool()
        compare_training_pass(models, batch, visible)


@cases("kind", ["llama", "mistral"])
def test_padded_generation_passes_lengths(target, monkeypatch, never_dense, kind):
    model = three_ways(target, tiny(target, kind), "onefa", monkeypatch)[2]
    monkeypatch.setattr("oneflash._torch.transformers.attend.attention", without_masks)
    with oneflash.record_plans() as plans:
        model.generate(**left_padded(target), max_new_tokens=3, min_new_tokens=3, pad_token_id=0)
    assert len(plans) == 2 * 3


def without_masks(q, k, v, mask=None, bias=None, **options):
    assert mask is None and bias is None
    return oneflash.attention(q, k, v, **options)


@cases("scope", ["layers", "model"])
def test_compiled_in_one_graph(target, monkeypatch, scope):
    torch.compiler.reset()
    models = three_ways(target, tiny(target, "mistral", num_hidden_layers=1), "onefa", monkeypatch)
    for part in models[2].model.layers if scope == "layers" else [models[2]]:
        part.compile(fullgraph=True, backend="aot_eager")
    for batch in (left_padded(target), packed(target))[: 2 if scope == "layers" else 1]:
        visible = batch.get("attention_mask", batch["input_ids"]).bool()
        logits = [model(**batch, unused=1).logits[visible] for model in models]
        assert_as_good_as_eager(*logits)
