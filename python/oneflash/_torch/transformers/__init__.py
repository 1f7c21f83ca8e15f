"""attn_implementation="onefa" for transformers.

transformers checks nothing for a registered name, so each model's code is read as it loads.
"""

from __future__ import annotations

import functools
import warnings
from typing import Any

from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from oneflash._torch.transformers import model_code
from oneflash._torch.transformers.attend import KNOWN_KEYWORDS, onefa_attention
from oneflash._torch.transformers.masks import onefa_mask

NAME = "onefa"  # transformers takes any name with "flash" in it for a kernel to download


def _obstacle(model: Any) -> str | None:
    """Why the model, or a part with the same config, cannot run on oneflash."""
    for part in model.modules():
        is_ours_to_judge = isinstance(part, PreTrainedModel) and part.config is model.config
        if is_ours_to_judge and (obstacle := model_code.examine(part, KNOWN_KEYWORDS)):
            return obstacle
    return None


@functools.cache
def _check_models_as_they_load() -> None:
    choose = PreTrainedModel.get_correct_attn_implementation

    @functools.wraps(choose)
    def checked(self: Any, requested_attention: str | None, *rest: Any, **named: Any) -> Any:
        if requested_attention != NAME or (obstacle := _obstacle(self)) is None:
            return choose(self, requested_attention, *rest, **named)
        default = choose(self, None, *rest, **named)
        warnings.warn(
            f"{type(self).__name__} runs on transformers' {default!r} attention, not on {NAME!r}: "
            f"{obstacle}",
            stacklevel=2,
        )
        return default

    PreTrainedModel.get_correct_attn_implementation = checked


def register() -> None:
    AttentionInterface.register(NAME, onefa_attention)
    AttentionMaskInterface.register(NAME, onefa_mask)
    if hasattr(PreTrainedModel, "get_correct_attn_implementation"):  # from transformers 4.55
        _check_models_as_they_load()
