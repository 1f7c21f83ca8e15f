"""Routes torch's own attention operator through oneflash, for activate("sdpa").

It replaces the operator's kernels and not the Python function, so it also reaches code that
imported the function earlier, and torch's own modules. What it hands to torch may come back to us
one level down, in `fused`.
"""

from __future__ import annotations

import functools
import warnings

import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from oneflash._abi import UnsupportedError
from oneflash._torch.direct import is_traced
from oneflash._torch.overrides import Overrides
from oneflash._torch.sdpa import fused, serving
from oneflash._torch.sdpa.serving import Settings

_CACHE_TAG = "+oneflash"
_decompose = torch.ops.aten.scaled_dot_product_attention.default.decompose
_libraries: list[Overrides] = []


def _is_only_compiling() -> bool:
    """Whether torch.compile alone sees the call. Anything else may look for torch's operators."""
    is_exporting = getattr(torch.compiler, "is_exporting", None)
    return (
        hasattr(_compiler_config(), "cache_key_tag")
        and torch._guards.CompileContext.try_get() is not None
        and not (is_exporting is None or is_exporting())
        and all(mode.is_infra_mode() for mode in _get_current_dispatch_mode_stack())
    )


def _is_only_transforming() -> bool:
    return torch._C._are_functorch_transforms_active() and not _get_current_dispatch_mode_stack()


def _route(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    tensors = (query, key, value) if attn_mask is None else (query, key, value, attn_mask)
    settings = dropout_p, is_causal, scale, enable_gqa, True, True
    outcome: serving.Outcome
    try:
        if not is_traced():
            outcome = serving.serve(tensors, settings)
        elif _is_only_compiling() or _is_only_transforming():
            outcome = serving.serve_traced(tensors, Settings(*settings))
        else:
            outcome = "a mode or a tracer is at work"
    except (TypeError, ValueError, UnsupportedError) as refusal:
        outcome = str(refusal)
    if not isinstance(outcome, str):
        return outcome
    call = functools.partial(Settings(*settings).call_torch, _decompose, tensors)
    return serving.hand_over(outcome, query, call)


def _compiler_config() -> object:
    return getattr(torch.compiler, "config", None)


def _tag_compiled_graphs(tag: str) -> None:
    """torch.compile's caches on disk know a graph from before our operators replace torch's."""
    config = _compiler_config()
    if hasattr(config, "cache_key_tag"):
        config.cache_key_tag = config.cache_key_tag.replace(_CACHE_TAG, "") + tag


def install() -> None:
    if not _libraries:
        library = Overrides()
        for key in ("CPU", "CUDA", "AutogradCPU", "AutogradCUDA"):
            library.add("scaled_dot_product_attention", _route, key)
        with warnings.catch_warnings():
            # torch's own kernel there would take the call apart before it reached us.
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            library.add("scaled_dot_product_attention", _route, "FuncTorchVmapMode")
        _libraries.append(library)
        fused.install(fused.ALL, "sdpa")
        _tag_compiled_graphs(_CACHE_TAG)


def remove() -> None:
    if _libraries:
        _libraries.pop().remove()
        fused.remove("sdpa")
        _tag_compiled_graphs("")
