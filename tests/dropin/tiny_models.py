"""A tiny model of any type in transformers, with random weights, and inputs that it may take."""

import copy
import importlib.util
import inspect
import re

import torch
import transformers
from transformers.models.auto import configuration_auto, modeling_auto

BATCH, TOKENS, PADDING = 2, 16, 7
VOCABULARY, FIRST_SPECIAL = 256, 100
_MOST_PARAMETERS = 20e6

_DEPTH = re.compile(
    r"(num_|n_)?(hidden_|encoder_|decoder_|transformer_)?layers?|depth|(en|de)coder_num_layers"
)
# By a setting's whole name, the most that it may be. Windows and selections are less than TOKENS.
_COUNTS = {
    r"(.*_)?vocab_size(_.*)?": VOCABULARY,
    r"(.*_)?(intermediate|ffn|mlp|ff|ffn_hidden|inner)(_size|_dim)(_mlp)?|d_ff|n_inner|dff": 64,
    r"(.*_)?(num|n)_(local_|routed_)?experts|zero_expert_num": 4,
    r"(.*_)?(num_experts_per_tok(en)?|moe_topk|moe_k|top_k_experts|experts_top_k)": 2,
    r"n_group|topk_group|first_k_dense_replace|num_dense_layers|index_topk_blocks": 1,
    r"sliding_window(_size)?|local_attention|attention_chunk_size|index_topk": 8,
    r"index_kpool|index_group_size|num_kv_shared_layers": 2,
    r"image_embedding_size": 8,
    r"num_frames|frames_per_clip|depths": 2,
    r"conv_dim|num_detection_tokens": 32,
    r"num_queries": 4,
    r"(mamba_)?n_?groups": 1,
    r"mm_tokens_per_image": 16,
    r"max_source_positions": 32,
}
_KEY_HEADS = r"(.*_)?(num_key_value_heads|num_kv_heads|n_kv_heads|index_n_heads)"
_QUERY_HEADS = r"(.*_)?(attention_heads|num_heads|n_heads?|num_(key|value)_heads)"
_WIDTH = (
    r"(.*_)?(hidden_size|hidden_dim|embed_dim|d_model|lora_rank|embedding_size|embedding_dim)|"
    r"n_embd|dim|emb_dim|projection_dim|output_dim|hidden_size_.*|word_embed_proj_dim"
)
_NARROW_HEADS = {
    _KEY_HEADS: 2,
    _QUERY_HEADS: 4,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r"(.*_)?head_(dim|size)|d_kv|d_head|dim_head|kv_channels": 16,
    r"num_pos_feats": 32,
    r"decoder_in_channels": 64,
    r"mamba_(n|num)_heads|n_mamba_heads": 8,
    r"mamba_(d_head|headdim|d_state|chunk_size)|(ssm_)?state_size": 16,
    r"mamba_d_ssm": 128,
    _WIDTH: 64,
}
_WHOLE_HEADS = {_KEY_HEADS: 1, _QUERY_HEADS: 2, _WIDTH: 256}
# Settings that some types need and give no default for.
_IF_UNSET = dict(
    vocab_size=VOCABULARY,
    pad_token_id=0,
    image_token_index=99,
    vocabulary_map={"<image>": 99, "<|extra_200|>": 98},
    n_routed_experts=4,
    n_shared_experts=1,
    num_experts_per_tok=2,
    prediction_length=4,
    default_language="en_XX",
)
_INPUTS = r".*(_ids|_embeds|_thw|_mask|_values(_videos)?|_features|hidden_states|image_sizes|bbox)"
_BACKBONE = dict(model_type="resnet", embedding_size=16, hidden_sizes=[32] * 4, depths=[1] * 4)
_HEADS = ("CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "IMAGE_TEXT_TO_TEXT")


def model_types():
    return sorted(configuration_auto.CONFIG_MAPPING_NAMES)


def _is_callable(model_class):
    """Whether we could make all the inputs that it requires."""
    parameters = list(inspect.signature(model_class.forward).parameters.values())[1:]
    named = (each for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD)
    required = (each.name for each in named if each.default is each.empty)
    return all(
        re.fullmatch(_INPUTS, name) or name == model_class.main_input_name for name in required
    )


def _classes(kind):
    """The models of a type, with those first that see and generate."""
    config_class = transformers.CONFIG_MAPPING[kind]
    tables = [f"MODEL_FOR_{head}_MAPPING_NAMES" for head in reversed(_HEADS)]
    named = [getattr(modeling_auto, table).get(kind) for table in (*tables, "MODEL_MAPPING_NAMES")]
    if kind in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES:  # it is an encoder first of all
        named = [name for name in named if not re.search("CausalLM|LMHead", str(name))]
    found = [getattr(transformers, name, None) for name in named if isinstance(name, str)]
    module = config_class.__module__.replace(".configuration_", ".modeling_")
    members = vars(importlib.import_module(module)) if importlib.util.find_spec(module) else {}
    for name, each in members.items():
        is_model = isinstance(each, type) and issubclass(each, transformers.PreTrainedModel)
        if is_model and each.config_class is config_class and "PreTrained" not in name:
            found.append(each)
    return [each for each in dict.fromkeys(filter(None, found)) if _is_callable(each)][:2]


def _fewer_layers(settings):
    """Keeps up to four layers, and among them one of each kind."""
    for name, depth in list(settings.items()):
        if not (_DEPTH.fullmatch(name) and type(depth) is int and depth > 2):
            continue
        lists = [key for key, x in settings.items() if type(x) is list and len(x) == depth]
        overrides = {int(key): x for key, x in (settings.get("per_layer_config") or {}).items()}
        kinds = [
            str([overrides.get(i), *(settings[key][i] for key in lists)]) for i in range(depth)
        ]
        kept = sorted({0, *sorted(map(kinds.index, set(kinds)))[:3], depth - 1})
        settings[name] = len(kept)
        if overrides:
            renumbered = {str(new): overrides.get(old) for new, old in enumerate(kept)}
            settings["per_layer_config"] = {key: x for key, x in renumbered.items() if x}
        for key in lists:
            settings[key] = [settings[key][layer] for layer in kept]
        for key, value in settings.items():
            if re.search("_index(es)?$|_indices$|_layers?(_ids)?$", key) and key not in lists:
                if type(value) is list and all(type(each) is int for each in value):
                    settings[key] = sorted({min(each, len(kept) - 1) for each in value})
        for key in ("out_features", "out_indices", "stage_names"):
            settings.pop(key, None)


def _at_most(value, most):
    if type(value) is list:
        return [_at_most(each, most) for each in value]
    return min(value, most) if type(value) is int else value


def _shrink(settings, limits, shallow, special):
    if (settings.get("backbone_config") or {}).get("model_type") == "timm_backbone":
        stages = settings["backbone_config"]["out_indices"]
        settings["backbone_config"] = dict(_BACKBONE, out_indices=list(stages))
    for name in _IF_UNSET.keys() & settings.keys():
        settings[name] = copy.copy(_IF_UNSET[name]) if settings[name] is None else settings[name]
    if shallow:
        _fewer_layers(settings)
    heads = settings.get("num_attention_heads")
    is_ungrouped = heads is not None and settings.get("num_key_value_heads") == heads

    def token(value):
        if type(value) is list:
            return list(map(token, value))
        is_large = type(value) is int and value >= FIRST_SPECIAL
        return special.setdefault(value, FIRST_SPECIAL + len(special)) if is_large else value

    for name, value in settings.items():
        if isinstance(value, dict) and all(isinstance(key, str) for key in value):
            _shrink(value, limits, shallow, special)
        elif re.search("token_(ids?|index)$|^(pad|bos|eos|mask)_index$", name):
            settings[name] = token(value) if limits else value
        elif most := next((x for key, x in limits.items() if re.fullmatch(key, name)), None):
            is_for_each_stage = type(value) is list and "heads" in name  # 3 would not divide 64
            settings[name] = [2] * len(value) if is_for_each_stage else _at_most(value, most)
    if heads and "hidden_size" in settings and settings.get("head_dim", 0) is None:
        settings["head_dim"] = settings["hidden_size"] // settings["num_attention_heads"]
    if heads and settings.get("num_key_value_heads", 0) is None:
        settings["num_key_value_heads"] = settings["num_attention_heads"]
    for name, kind in (("layer_types", "full_attention"), ("mlp_layer_types", "dense")):
        if settings.get(name, ()) is None:
            settings[name] = [kind] * settings["num_hidden_layers"]
    if is_ungrouped:
        settings["num_key_value_heads"] = settings["num_attention_heads"]
    if {"qk_head_dim", "qk_rope_head_dim", "qk_nope_head_dim"} <= settings.keys():
        settings["qk_head_dim"] = settings["qk_rope_head_dim"] + settings["qk_nope_head_dim"]
    if settings.get("qk_rope_head_dim") and settings.get("head_dim"):
        rope = settings.get("rope_parameters") or {}
        if rope.get("partial_rotary_factor", 1) == 1:
            settings["head_dim"] = min(settings["head_dim"], settings["qk_rope_head_dim"])
    if re.match("glm(4v|_image|_ocr).*text", settings.get("model_type", "")):  # no default fits
        settings.get("rope_parameters", {}).setdefault("partial_rotary_factor", 0.5)
    if "mrope_section" in settings and limits.get(_WIDTH) == 64:
        share = settings.get("partial_rotary_factor", 1)
        settings["mrope_section"] = [2, 3, 3] if share == 1 else [int(8 * share) - 2, 1, 1]
    if limits and {"depths", "window_size"} <= settings.keys():  # Swin's last stage is 2 x 2
        settings["window_size"] = _at_most(settings["window_size"], 2)
    patch = settings.get("patch_size")
    for name in {"image_size", "crop_size"} & settings.keys() if limits else ():
        most = max(8 * patch, 64) if type(patch) is int else 64 if patch is None else 256
        settings[name] = _at_most(settings[name], most)


def _configs(kind, changes):
    """From the smallest to the default, since a type may refuse any of the cuts."""
    config_class = transformers.CONFIG_MAPPING[kind]
    for limits, shallow in (
        (_COUNTS | _NARROW_HEADS, True),
        (_COUNTS | _WHOLE_HEADS, True),
        (_COUNTS | _NARROW_HEADS, False),
        (_COUNTS, True),
        ({}, True),
    ):

        def make(limits=limits, shallow=shallow):
            settings = config_class(**changes).to_dict()
            _shrink(settings, limits, shallow, {})
            return config_class.from_dict(settings)

        yield make


def build(model_class, config, implementation):
    """The same weights every time, and none so small that its layer has no effect."""
    torch.manual_seed(0)
    config = copy.deepcopy(config)
    model = model_class._from_config(config, attn_implementation=implementation).float().eval()
    random = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for weight in model.parameters():
            noise = torch.randn(weight.shape, generator=random)
            if weight.ndim > 1 and weight.numel() > weight.shape[-1]:
                weight.copy_(noise * weight[0].numel() ** -0.5)
            elif weight.is_floating_point():
                weight.nan_to_num_(0, 0, 0).clamp_(-4, 4)
                weight.add_(0.2 * noise * torch.where(weight.abs() < 1e-3, 1, weight))
    return model


def _setting(config, *names, default=None):
    parts = ("vision_config", "audio_config", "encoder_config", "encoder", "backbone_config")
    for each in (config, *(getattr(config, part, None) for part in parts)):
        for name in names:
            if value := getattr(each, name, None):
                return value
    return default


def _tokens(*shape):
    return torch.randint(5, 25, shape)


def _images(config, takes):
    size, patch = _setting(config, "image_size", default=64), _setting(config, "patch_size") or 16
    size = size if isinstance(size, (list, tuple)) else (size, size)
    channels = _setting(config, "num_channels", "in_channels", default=3)
    if not isinstance(channels, int) or not all(isinstance(side, int) for side in size):
        channels, size = 3, (64, 64)
    for grid in {"image_grid_thw", "grid_thw"} & takes:
        width = channels * _setting(config, "temporal_patch_size", default=1) * patch**2
        name = "pixel_values" if "pixel_values" in takes else "hidden_states"
        yield {name: torch.randn(BATCH * 16, width), grid: torch.tensor([[1, 4, 4]] * BATCH)}
    for name in ("pixel_values", "pixel_values_videos"):
        if name in takes:
            frames = _setting(config, "num_frames", "frames_per_clip", default=1)
            image = {name: torch.randn(BATCH, channels, *size[-2:])}
            if "image_sizes" in takes:
                yield {**image, "image_sizes": torch.tensor([size] * BATCH)}
            yield image
            yield {name: torch.randn(BATCH, min(frames, 32), channels, *size[-2:])}
            break


def _sounds(config, takes):
    if "input_values" in takes:
        yield {"input_values": torch.randn(BATCH, 4000)}
        yield {"input_values": torch.randn(BATCH, 1, 4000)}
        if (bins := _setting(config, "num_mel_bins")) and hasattr(config, "max_length"):
            yield {"input_values": torch.randn(BATCH, config.max_length, bins)}
    if "input_features" in takes:
        names = "num_mel_bins feature_projection_input_dim input_feat_per_channel input_dim"
        bins = _setting(config, *names.split(), "feature_size", default=80)
        frames = 2 * _setting(config, "max_source_positions", default=32)
        for shape, time in (((BATCH, 64, bins), 1), ((BATCH, bins, min(frames, 3000)), 2)):
            sound = {"input_features": torch.randn(shape)}
            yield sound
            for name in {"input_features_mask", "feature_attention_mask", "attention_mask"} & takes:
                yield {**sound, name: torch.ones(BATCH, shape[time], dtype=torch.long)}
        yield {"input_features": torch.randn(BATCH, 1, 64, bins)}


def _series(config, takes):
    if "past_values" in takes:
        steps = _setting(config, "context_length", default=64)
        channels = _setting(config, "num_input_channels", default=1)
        yield {"past_values": torch.randn(BATCH, steps, channels)}
        yield {"past_values": torch.randn(BATCH, steps)}
        steps += max(_setting(config, "lags_sequence", default=[0]))
        yield dict(
            past_values=torch.randn(BATCH, steps),
            past_observed_mask=torch.ones(BATCH, steps),
            past_time_features=torch.randn(BATCH, steps, 0),
            future_values=torch.randn(BATCH, 4),
            future_time_features=torch.randn(BATCH, 4, 0),
        )


def _with_image_tokens(model, text, image):
    """A placeholder for each of the image's features, ahead of the text."""
    token = _setting(model.config, "image_token_id", "image_token_index")
    found = getattr(model, "model", model).get_image_features(**image)
    found = getattr(found, "pooler_output", found)
    found = torch.cat(list(found)) if isinstance(found, (list, tuple)) else found
    ids = torch.full((BATCH, found.numel() // found.shape[-1] // BATCH), token)
    ids = torch.cat([_tokens(BATCH, 2), ids, text["input_ids"]], 1)
    takes = inspect.signature(model.forward).parameters
    kinds = {"token_type_ids", "mm_token_type_ids"} & set(takes)
    return {**text, **image, "input_ids": ids, **{name: (ids == token).long() for name in kinds}}


def _inputs(model):
    """Functions that make inputs, from the fullest to the barest."""
    config, takes = model.config, set(inspect.signature(model.forward).parameters)
    text = {"input_ids": _tokens(BATCH, TOKENS)} if "input_ids" in takes else {}
    if text and "bbox" in takes:
        text["bbox"] = _tokens(BATCH, TOKENS, 4).sort().values
    if text and "qformer_input_ids" in takes:
        text["qformer_input_ids"] = _tokens(BATCH, 5)
    target = {"decoder_input_ids": _tokens(BATCH, 9)} if "decoder_input_ids" in takes else {}
    for other in (*_images(config, takes), *_sounds(config, takes), *_series(config, takes)):
        if text and "pixel_values" in other:
            yield lambda other=other: _with_image_tokens(model, text | target, other)
        yield lambda other=other: text | target | other
    if text:
        yield lambda: text | target
    first = next((each for each in model.modules() if isinstance(each, torch.nn.Linear)), None)
    if first and model.main_input_name != "input_ids":
        yield lambda: {model.main_input_name: torch.randn(BATCH, 36, first.in_features)} | target
    width = _setting(config, "hidden_size", "d_model", default=64)
    for name in {"inputs_embeds", "hidden_states", "query_embeds"} & takes:
        yield lambda name=name: {name: torch.randn(BATCH, TOKENS, width)} | target


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        return [value] if value.is_floating_point() and value.numel() else []
    if isinstance(value, dict):
        value = [each for name, each in value.items() if "attentions" not in str(name)]
    return [x for each in value for x in tensors_in(each)] if type(value) in (list, tuple) else []


def run(model, inputs):
    torch.manual_seed(2)  # some models draw a mask even in evaluation
    with torch.no_grad():
        return tensors_in(model(**inputs))


def tiny(kind, **changes):
    """A model on eager attention, its config and inputs that it takes. Raises LookupError."""
    errors = []
    try:
        classes = _classes(kind)
    except ImportError as error:
        raise LookupError(str(error)) from None
    for make_config in _configs(kind, changes):
        for model_class in classes:
            try:
                config = make_config()
                with torch.device("meta"):
                    outline = model_class._from_config(
                        copy.deepcopy(config), attn_implementation="eager"
                    )
                if outline.num_parameters() > _MOST_PARAMETERS:
                    raise MemoryError("it is too large")
                model = build(model_class, config, "eager")
                makers = list(_inputs(model))
            except Exception as error:
                errors.append(error)
                continue
            for make_inputs in makers:
                try:
                    inputs = make_inputs()
                    results = run(model, inputs)
                    if results and not any(x.isnan().any() for x in results):
                        return model, config, inputs
                except Exception as error:
                    errors.append(error)
            if not makers:
                errors.append(TypeError(f"{model_class.__name__} takes none of our inputs"))
                classes = [each for each in classes if each is not model_class]
    raise LookupError(repr(errors[0]) if errors else "it has no model that takes our inputs")
