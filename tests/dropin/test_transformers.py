"""Models of transformers, unchanged, against their own eager attention."""

import contextlib
import copy

import pytest
import torch
from checks import BF16, FP32, cases

import oneflash

transformers = pytest.importorskip("transformers")
pytestmark = [
    pytest.mark.per_device,
    pytest.mark.unguarded,
    pytest.mark.large,
    pytest.mark.timeout(240),
]

IS_V4 = transformers.__version__.startswith("4.")
IMPLEMENTATIONS = ["flash_attention_2", "flash_attention_3", "onefa"]
TINY = dict(
    vocab_size=101,
    hidden_size=128,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=4,
    initializer_range=0.1,
    pad_token_id=0,
    bos_token_id=1,
    eos_token_id=2,
)
GROUPED = dict(TINY, num_key_value_heads=2, head_dim=32)
CONFIGS = {
    "llama": GROUPED,
    "mistral": dict(GROUPED, sliding_window=16),
    "gemma2": dict(
        GROUPED, sliding_window=16, attn_logit_softcapping=1.0, query_pre_attn_scalar=16
    ),
    "gpt_oss": dict(GROUPED, sliding_window=16, num_local_experts=2, num_experts_per_tok=2),
}


@pytest.fixture(autouse=True)
def _registered():
    oneflash.activate("transformers")


def pretend_available(implementation, monkeypatch):
    """transformers allows flash attention only on a GPU, so on a CPU its check is passed by."""
    module = "transformers.modeling_flash_attention_utils"
    for version in "23":
        is_chosen = version == implementation[-1]
        monkeypatch.setattr(f"{module}.is_flash_attn_{version}_available", is_chosen.__bool__)
    for remembered in ("_flash_fn", "_process_flash_kwargs_fn") if IS_V4 else ():
        monkeypatch.setattr(f"{module}.{remembered}", None)


def switch(model, implementation, monkeypatch):
    if model.device.type == "cuda" or "flash" not in implementation:
        model.set_attn_implementation(implementation)
    else:
        pretend_available(implementation, monkeypatch)
        model.config._attn_implementation = implementation
    assert model.config._attn_implementation == implementation
    return model


def tiny(target, kind, auto=transformers.AutoModelForCausalLM, **settings):
    config = transformers.AutoConfig.for_model(kind, **{**CONFIGS.get(kind, {}), **settings})
    return auto.from_config(config, attn_implementation="eager").to(target.device).eval()


def three_ways(target, exact, implementation, monkeypatch):
    """The model in float32; in the precision under test; and in that precision on oneflash."""
    plain = copy.deepcopy(exact).to(BF16 if target.device == "cuda" else FP32)
    return exact, plain, switch(copy.deepcopy(plain), implementation, monkeypatch)


def assert_as_good_as_eager(exact, plain, ours):
    assert (ours - exact).abs().max() <= 2 * (plain - exact).abs().max() + 1e-4 * exact.abs().max()


def gradients(model):
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


def left_padded(target, lengths=(50, 23)):
    mask = torch.arange(max(lengths), 0, -1, device=target.device) <= target.ints(lengths)[:, None]
    return dict(
        input_ids=torch.randint_like(mask.long(), 3, 100) * mask, attention_mask=mask.long()
    )


def compare_training_pass(models, batch, visible):
    logits = []
    for model in models:
        logits.append(model(**batch)[0][visible])
        logits[-1].float().sin().mean().backward()
    assert_as_good_as_eager(*logits)
    assert_as_good_as_eager(*map(gradients, models))


@cases("implementation", IMPLEMENTATIONS)
@cases("kind", ["mistral", "gemma2"])
@cases("lengths", [(50, 50), (50, 23)])
def test_windows_and_softcap(target, calls, monkeypatch, lengths, kind, implementation):
    batch = left_padded(target, lengths)
    models = three_ways(target, tiny(target, kind), implementation, monkeypatch)
    compare_training_pass(models, batch, batch["attention_mask"].bool())
    assert calls == dict(forward=2, backward=2)


def test_sinks(target, calls, monkeypatch):
    model, batch = tiny(target, "gpt_oss"), left_padded(target)
    for layer in model.model.layers:
        layer.self_attn.sinks.data.normal_(2)
    compare_training_pass(
        three_ways(target, model, "onefa", monkeypatch), batch, batch["attention_mask"].bool()
    )
    assert calls == dict(forward=2, backward=2)


def compare_generation(models, batch, tokens):
    options = dict(max_new_tokens=tokens, min_new_tokens=tokens, do_sample=False, pad_token_id=0)
    options.update(return_dict_in_generate=True, output_logits=True)
    exact, plain, ours = (model.generate(**batch, **options) for model in models)
    if models[2].dtype == FP32:
        assert torch.equal(ours.sequences, exact.sequences)
    # In 16 bits a near tie may go either way, and the steps after it cannot be compared.
    agreed = ((ours.sequences == exact.sequences) & (plain.sequences == exact.sequences)).all(0)
    steps = 1 + int(agreed[-tokens:].cumprod(0).sum())
    assert_as_good_as_eager(*(torch.stack(run.logits[:steps]) for run in (exact, plain, ours)))


@cases("implementation", IMPLEMENTATIONS)
@cases("kind", ["llama", "mistral"])
def test_generate_on_a_padded_batch(target, calls, monkeypatch, kind, implementation):
    models = three_ways(target, tiny(target, kind), implementation, monkeypatch)
    compare_generation(models, left_padded(target), 8)
    assert calls["forward"] == 2 * 8


@pytest.mark.download
@cases("implementation", ["flash_attention_2", "onefa"])
def test_smollm2_generates_the_same_tokens(target, calls, monkeypatch, implementation):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
        model = transformers.AutoModelForCausalLM.from_pretrained(name, attn_implementation="eager")
    except OSError as error:
        pytest.skip(f"{name} cannot be loaded: {error}")
    prompts = ["The capital of France is", "Explain in one sentence why the sky is blue."]
    batch = tokenizer(prompts, return_tensors="pt", padding=True).to(target.device)
    models = three_ways(target, model.float().to(target.device), implementation, monkeypatch)
    compare_generation(models, batch, 16)
    assert calls["forward"] == 30 * 16


def fine_tune(model, packed):
    """The losses of 20 steps on three sequences, and the first step's gradients."""
    torch.manual_seed(1)
    sequences = [torch.randint(3, 100, (1, length), device=model.device) for length in (40, 7, 25)]
    model.train().gradient_checkpointing_enable()
    optimiser, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    for step in range(20):
        if packed:
            positions = torch.cat(
                [torch.arange(x.shape[1], device=model.device) for x in sequences]
            )
            joined = model(torch.cat(sequences, 1), position_ids=positions[None], use_cache=False)
            logits = joined.logits[0].split([x.shape[1] for x in sequences])
        else:
            logits = [model(x, use_cache=False).logits[0] for x in sequences]
        loss = torch.nn.functional.cross_entropy(
            torch.cat([x[:-1] for x in logits]).float(), torch.cat([x[0, 1:] for x in sequences])
        )
        optimiser.zero_grad()
        loss.backward()
        if step == 0:
            first = gradients(model)
        optimiser.step()
        losses.append(loss.item())
    return torch.tensor(losses), first


@cases("implementation", IMPLEMENTATIONS)
def test_fine_tuning_on_packed_sequences(target, calls, monkeypatch, implementation):
    if implementation == "onefa" and torch.__version__ < "2.6":
        pytest.skip("transformers puts packing into its masks only from torch 2.6")
    models = three_ways(target, tiny(target, "llama"), implementation, monkeypatch)
    losses, first = zip(*(fine_tune(model, model is models[2]) for model in models))
    assert calls == dict(forward=80, backward=40)
    assert_as_good_as_eager(*first)
    assert losses[2][-1] < 0.7 * losses[2][0]
    tolerance = 1e-3 if models[2].dtype == FP32 else 0.05
    torch.testing.assert_close(losses[2], losses[1], rtol=tolerance, atol=0)


def test_a_seed_reproduces_attention_dropout(target, calls, monkeypatch):
    monkeypatch.setenv("FLASH_ATTENTION_DETERMINISTIC", "1")
    model = tiny(target, "llama", attention_dropout=0.3)
    model = three_ways(target, model, "flash_attention_2", monkeypatch)[2]
    first, second = (fine_tune(copy.deepcopy(model), True)[0] for _ in range(2))
    for layer in model.model.layers:
        layer.self_attn.attention_dropout = 0.0
    assert torch.equal(first, second)
    assert not torch.equal(first, fine_tune(model, True)[0])
    assert calls["backward"] == 120


def test_modernbert(target, calls, monkeypatch):
    """In transformers 4 it goes through flash_attn's rotary, padding and packed-qkv functions."""
    settings = dict(
        TINY, local_attention=16, cls_token_id=1, sep_token_id=2, reference_compile=False
    )
    if IS_V4:  # its module looks for flash attention as it is imported
        monkeypatch.setattr("transformers.utils.is_flash_attn_2_available", lambda: True)
    exact = tiny(target, "modernbert", transformers.AutoModelForMaskedLM, **settings)
    plain, config = copy.deepcopy(exact).to(BF16), copy.deepcopy(exact.config)
    if IS_V4:  # there the model is built differently for flash attention
        if target.device == "cpu":
            pretend_available("flash_attention_2", monkeypatch)
            check = "transformers.PreTrainedModel._flash_attn_2_can_dispatch"
            monkeypatch.setattr(check, lambda *_, **__: True)
        config._attn_implementation = "flash_attention_2"
        ours = type(exact)(config).to(target.device, BF16).eval()
        ours.load_state_dict(plain.state_dict())
    else:
        ours = switch(copy.deepcopy(plain), "flash_attention_2", monkeypatch)
    batch = {name: x.flip(1) for name, x in left_padded(target).items()}
    compare_training_pass((exact, plain, ours), batch, batch["attention_mask"].bool())
    assert calls == dict(forward=2, backward=2)


def finish_resets_before_batches(target, monkeypatch):
    """transformers clears its buffers on one stream and fills them on another, without waiting.

    On a busy GPU the clearing can come second and wipe out the first batch.
    """
    processor = transformers.generation.continuous_batching.continuous_api.ContinuousBatchProcessor
    reset = processor.reset

    def reset_and_wait(self):
        reset(self)
        target.synchronize()

    monkeypatch.setattr(processor, "reset", reset_and_wait)


@cases("implementation", ["flash_attention_2", "flash_attention_3"])
@pytest.mark.skipif(IS_V4, reason="continuous batching needed a downloaded kernel")
def test_generate_batch_over_a_paged_cache(target, calls, monkeypatch, implementation):
    if target.device == "cpu":
        pytest.importorskip("psutil")  # transformers sizes the cache with it
    finish_resets_before_batches(target, monkeypatch)
    model = tiny(target, "llama")  # float32, so that no near tie goes the other way
    prompts = [torch.randint(3, 100, (length,)).tolist() for length in (5, 300, 17)]
    options = dict(max_new_tokens=8, do_sample=False, eos_token_id=-1, pad_token_id=0)
    expected = [
        model.generate(target.ints([x]).long(), **options)[0, -8:].tolist() for x in prompts
    ]
    if "paged|" + implementation in transformers.AttentionInterface().valid_keys():
        implementation = "paged|" + implementation  # later versions dropped the prefix
    results = switch(model, implementation, monkeypatch).generate_batch(
        prompts,
        generation_config=transformers.GenerationConfig(**options),
        continuous_batching_config=transformers.ContinuousBatchingConfig(
            num_blocks=16, max_batch_tokens=128
        ),
        progress_bar=False,
    )
    assert [result.error for result in results.values()] == [None] * len(prompts)
    found = {tuple(result.prompt_ids): result.generated_tokens for result in results.values()}
    assert [found[tuple(prompt)] for prompt in prompts] == expected
    assert calls["forward"] > 0


@pytest.mark.skipif(IS_V4, reason="continuous batching needed a downloaded kernel")
def test_generate_batch_refuses_onefa_on_a_cpu():
    config = transformers.AutoConfig.for_model("llama", **GROUPED)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="onefa")
    if transformers.utils.is_flash_attn_2_available():
        pytest.skip("transformers switches to flash attention")
    with pytest.raises(ValueError, match=r"onefa.* is not supported"):
        model.generate_batch([[5, 6]], transformers.GenerationConfig(max_new_tokens=1))


@contextlib.contextmanager
def activated(name):
    oneflash.activate(name)
    try:
        yield
    finally:
        oneflash.deactivate(name)


@pytest.mark.skipif(torch.__version__ < "2.6", reason="flex_attention needs a newer torch")
@pytest.mark.filterwarnings("error:oneflash")
def test_after_activate_flex(target, calls):
    """Windows, padding and a softcap. Inductor is left out only for the time that it takes."""
    batch, exact = left_padded(target), tiny(target, "gemma2").train()
    ours = copy.deepcopy(exact)
    ours.set_attn_implementation("flex_attention")
    models = exact, copy.deepcopy(exact), ours
    with activated("flex"), torch.compiler.set_stance(force_backend="aot_eager"):
        for _ in range(2):
            compare_training_pass(models, batch, batch["attention_mask"].bool())
            for model in models:
                torch.optim.SGD(model.parameters(), lr=0.5).step()
                model.zero_grad()
    assert calls == dict(forward=4, backward=4)


@cases("kind", ["bert", "t5"])
def test_after_activate_sdpa(target, calls, kind):
    batch = {name: x.flip(1) for name, x in left_padded(target).items()}
    settings, visible = TINY, batch["attention_mask"].bool()
    if kind == "t5":
        settings = dict(vocab_size=101, d_model=64, d_kv=32, d_ff=64, num_layers=2, num_heads=2)
        batch["decoder_input_ids"], visible = batch["input_ids"][:, :20], ...
    exact = tiny(target, kind, transformers.AutoModel, **settings)
    if not exact._supports_sdpa:
        pytest.skip(f"this transformers has no sdpa path for {kind}")
    ours = transformers.AutoModel.from_config(
        copy.deepcopy(exact.config), attn_implementation="sdpa"
    )
    ours.to(target.device).eval().load_state_dict(exact.state_dict())
    with activated("sdpa"):
        compare_training_pass((exact, copy.deepcopy(exact), ours), batch, visible)
    layers = 6 if kind == "t5" else 2
    assert calls == dict(forward=layers, backward=layers)
    if kind == "t5":
        name = "encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        expected, found = (model.get_parameter(name).grad for model in (exact, ours))
        assert (found - expected).norm() < 1e-3 * expected.norm()
