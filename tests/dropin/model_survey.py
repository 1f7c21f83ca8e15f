"""Compares "onefa" with eager attention on every model type in transformers, or on those named."""

import collections
import functools
import inspect
import sys
import time
import warnings

import tiny_models
import torch
import transformers
from tiny_models import BATCH, PADDING

import oneflash

MATCHES = "matches, on oneflash"
WITHOUT_US = "matches, without oneflash"
AS_SDPA = "matches sdpa, where eager differs"
REFUSED = "refused as it loads"
NOT_BUILT = "could not be built"
WRONG = "WRONG"
_TOLERANCE = 1e-3


def _padding(inputs, on_the_left):
    names = ("input_ids", "inputs_embeds", "input_features", "input_values")
    source = next((inputs[name] for name in names if name in inputs), None)
    if source is None or len(source) != BATCH:
        return None
    mask = torch.ones(source.shape[:2], dtype=torch.long)
    hidden = PADDING if mask.shape[1] < 1000 else mask.shape[1] // 3
    if on_the_left:
        mask[1, : min(hidden, 2) if "pixel_values" in inputs else hidden] = 0
    else:
        mask[1, -hidden:] = 0
    return mask


def _forward(model, inputs):
    """The results, less the rows of padding: one that sees no key has no agreed value."""
    results, mask = tiny_models.run(model, inputs), inputs.get("attention_mask")
    return [
        x[mask.bool()] if mask is not None and x.shape[:2] == mask.shape else x for x in results
    ]


def _generate(model, inputs, cache):
    inputs = {name: x for name, x in inputs.items() if name != "decoder_input_ids"}
    torch.manual_seed(2)
    found = model.generate(
        **inputs,
        cache_implementation=cache,
        max_new_tokens=3,
        do_sample=False,
        num_beams=1,
        pad_token_id=0,
        decoder_start_token_id=1 if model.config.is_encoder_decoder else None,
        return_dict_in_generate=True,
        output_logits=True,
    )
    return list(found.logits)


def _trials(model, inputs):
    """Each way to run a model, as a function of the model."""
    takes = inspect.signature(model.forward).parameters
    yield "plain", functools.partial(_forward, inputs=inputs)
    left = inputs
    if "attention_mask" in takes and (mask := _padding(inputs, False)) is not None:
        yield "padded", functools.partial(_forward, inputs=inputs | {"attention_mask": mask})
        is_decoder = "input_ids" in inputs and "decoder_input_ids" not in inputs
        left = inputs | {"attention_mask": _padding(inputs, is_decoder)}
    if set(inputs) == {"input_ids"} and {"position_ids", "use_cache"} <= set(takes):
        positions = torch.cat([torch.arange(length) for length in (11, 1, 4)]).expand(BATCH, -1)
        packed = inputs | {"position_ids": positions, "use_cache": False}
        yield "packed", functools.partial(_forward, inputs=packed)
    if "logits_to_keep" in takes:
        yield "last logits", functools.partial(_forward, inputs=inputs | {"logits_to_keep": 4})
    if model.can_generate():
        yield "generating", functools.partial(_generate, inputs=left, cache=None)
        yield "static cache", functools.partial(_generate, inputs=inputs, cache="static")
        yield "padded static cache", functools.partial(_generate, inputs=left, cache="static")


def _error(found, expected):
    """The largest difference in any result, over that result's largest value."""
    assert [x.shape for x in found] == [x.shape for x in expected], "the shapes differ"
    worst = 0.0
    for ours, eager in zip(found, expected):
        ordinary = eager.abs() < 1e8  # scores that a model masks are very large
        if ordinary.any():
            apart = (ours - eager)[ordinary].abs().nan_to_num(torch.inf).max()
            worst = max(worst, float(apart / eager[ordinary].abs().max().clamp(min=1e-6)))
    return worst


def _attempt(trial, model):
    """None if the model cannot be run so."""
    try:
        return trial(model)
    except Exception:
        return None


def survey(kind, **changes):
    """The outcome, and the trials that were made or what went wrong."""
    oneflash.activate("transformers")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            eager, config, inputs = tiny_models.tiny(kind, **changes)
        except LookupError as error:
            return NOT_BUILT, str(error)
        try:
            ours = tiny_models.build(type(eager), config, "onefa")
        except ValueError as error:
            return REFUSED, str(error)
        except Exception as error:
            return WRONG, f"loading: {error!r}"
        # It has "sdpa" wherever it can.
        default = functools.partial(tiny_models.build, type(eager), config, None)
        made, disputed, used = [], [], False
        for name, trial in _trials(eager, inputs):
            if (expected := _attempt(trial, eager)) is None:
                continue
            try:
                with oneflash.record_plans() as plans:
                    found = trial(ours)
                error = _error(found, expected)
            except Exception as failure:
                if _attempt(trial, default()) is None:
                    continue
                return WRONG, f"{name}: {failure!r}"
            if error > _TOLERANCE:
                if _error(found, trial(default())) > _TOLERANCE:
                    return WRONG, f"{name}: off by {error:.2g}"
                disputed.append(name)
            made.append(name)
            used |= bool(plans)
    if disputed:
        return AS_SDPA, ", ".join(disputed)
    return MATCHES if used else WITHOUT_US, f"{'+'.join(inputs)}: {', '.join(made)}"


def main(kinds):
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    counts = collections.Counter()
    for kind in kinds or tiny_models.model_types():
        began = time.perf_counter()
        outcome, detail = survey(kind)
        counts[outcome] += 1
        seconds, detail = time.perf_counter() - began, detail.strip().splitlines()[0][:200]
        print(f"{kind:36} {outcome:33} {seconds:4.0f} s  {detail}", flush=True)
    print(f"\ntransformers {transformers.__version__}, {sum(counts.values())} model types")
    for outcome in (MATCHES, WITHOUT_US, AS_SDPA, REFUSED, NOT_BUILT, WRONG):
        print(f"{counts[outcome]:4} {outcome}")
    return int(counts[WRONG] > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
