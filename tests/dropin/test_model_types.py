""" "onefa" is right for any model type in transformers. `make test-models` tries every one."""

import random

import pytest
import torch
from checks import cases

import oneflash

transformers = pytest.importorskip("transformers")

import model_survey  # noqa: E402
import tiny_models  # noqa: E402
from model_survey import MATCHES, WITHOUT_US, WRONG  # noqa: E402

from oneflash._torch import transformers as registration  # noqa: E402
from oneflash._torch.transformers import attend  # noqa: E402
from oneflash._torch.transformers.attend import onefa_attention  # noqa: E402

OWN_ATTENTION = """bloom mpnet gpt_neox_japanese longformer xglm mvp convbert ibert megatron-bert
    roformer nystromformer tapas big_bird mpt gpt_neo"""
ON_ONEFLASH = """bigbird_pegasus deepseek_v4 deepseek_v32 gpt_oss inkling2_text align_text_model
    colpali doge phi4_multimodal_vision pp_formulanet"""
SPARSE = dict(num_hidden_layers=2, layer_types=["minimax_m3_sparse"] * 2, index_block_size=4)


@pytest.fixture(autouse=True)
def _registered():
    oneflash.activate("transformers")


def require(kind):
    if kind not in tiny_models.model_types():
        pytest.skip(f"this transformers has no {kind}")
    return kind


@cases("kind", OWN_ATTENTION.split())
def test_a_model_that_oneflash_cannot_serve_keeps_its_own_attention(kind):
    outcome, detail = model_survey.survey(require(kind))
    assert outcome == WITHOUT_US, detail


@cases("kind", ON_ONEFLASH.split())
def test_a_model_that_edits_masks_or_adds_keywords(kind):
    outcome, detail = model_survey.survey(require(kind))
    assert outcome == MATCHES, detail


@pytest.fixture
def unknown_keyword(monkeypatch):
    """As if "onefa" had never heard of block_indices."""
    code = onefa_attention.__code__
    names = tuple(name.replace("block_indices", "unused") for name in code.co_varnames)
    monkeypatch.setattr(onefa_attention, "__code__", code.replace(co_varnames=names))
    for module in (attend, registration):
        monkeypatch.setattr(module, "KNOWN_KEYWORDS", attend.KNOWN_KEYWORDS - {"block_indices"})


def test_a_model_with_a_keyword_that_we_do_not_know(unknown_keyword):
    outcome, detail = model_survey.survey(require("minimax_m3_vl_text"), **SPARSE)
    assert outcome == WITHOUT_US, detail


@pytest.mark.per_device
@pytest.mark.parametrize(
    "kind, changes",
    [
        ("gemma4_text", dict(global_head_dim=512)),
        ("deepseek_v32", dict(index_topk=5)),
        ("glm_moe_dsa", dict(index_topk=5)),
        ("minimax_m3_vl_text", dict(SPARSE, index_topk_blocks=2)),
    ],
)
def test_wide_and_sparse_models_match_eager_in_gradients_too(target, kind, changes):
    eager, config, inputs = tiny_models.tiny(require(kind), **changes)
    ours = tiny_models.build(type(eager), config, "onefa")
    ours.load_state_dict(eager.state_dict())
    found = []
    for model in (eager.to(target.device), ours.to(target.device)):
        with oneflash.record_plans() as plans:
            out = model(inputs["input_ids"].to(target.device))[0]
            out.square().mean().backward()
        found.append([out, *(x.grad for x in model.parameters())])
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-3)
    assert any("indices" in plan.features for plan in plans) == (kind != "gemma4_text")


def test_a_model_that_drops_queries():
    kinds = ["sliding_attention", "full_attention"] * 2
    changes = dict(num_hidden_layers=4, layer_types=kinds, num_kv_shared_layers=2)
    outcome, detail = model_survey.survey(require("gemma4_text"), **changes)
    assert outcome == MATCHES and "last logits, generating, static cache" in detail, detail


@cases("kind", random.Random(0).sample(tiny_models.model_types(), 12))
def test_a_sample_of_all_types(kind):
    outcome, detail = model_survey.survey(kind)
    assert outcome != WRONG, detail


def test_the_survey_notices_a_mask_of_the_wrong_kind(monkeypatch):
    masks = transformers.AttentionMaskInterface._global_mapping
    monkeypatch.setitem(masks, "onefa", lambda **_: None)
    monkeypatch.setattr(oneflash, "activate", lambda name: None)
    assert model_survey.survey("llama")[0] == WRONG


@cases("kind,reason", [("bloom", "does its own attention"), ("git", "a table of its own")])
def test_loading_says_why_oneflash_is_not_used(kind, reason):
    eager, config, _ = tiny_models.tiny(kind)
    with pytest.warns(UserWarning, match=f"not on 'onefa': .*{reason}"):
        model = tiny_models.build(type(eager), config, "onefa")
    assert model.config._attn_implementation == "eager"


def test_an_unknown_keyword_is_refused_unless_the_model_ignores_it():
    q = torch.randn(1, 2, 4, 8)
    with pytest.raises(oneflash.UnsupportedError, match="gives its attention temperature"):
        onefa_attention(torch.nn.Module(), q, q, q, None, temperature=2.0)
    eager, config, inputs = tiny_models.tiny("llama")
    model = tiny_models.build(type(eager), config, "onefa")
    assert torch.equal(model(**inputs, temperature=2.0).logits, model(**inputs).logits)


def test_a_model_switched_behind_our_back_refuses_its_keyword(unknown_keyword):
    model, _, inputs = tiny_models.tiny(require("minimax_m3_vl_text"), **SPARSE)
    model.config._attn_implementation = "onefa"
    with pytest.raises(oneflash.UnsupportedError, match="gives its attention block_indices"):
        model(**inputs)
