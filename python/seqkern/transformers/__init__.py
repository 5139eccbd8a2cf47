"""Importing this registers `attn_implementation="seqkern"` with Hugging Face transformers."""

from typing import TypeVar

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from seqkern.transformers._ctc import ctc_heads, patch_ctc_head
from seqkern.transformers._longformer import has_longformer, patch_longformer
from seqkern.transformers._own_attention import uses_interface, warn_of_own_attention, why_unused
from seqkern.transformers._registration import NAME, register

__all__ = ["patch"]

_Model = TypeVar("_Model", bound=torch.nn.Module)

register()


def patch(model: _Model) -> _Model:
    """Switch a loaded model's attention and CTC loss to seqkern, in place, and return it. Its state dict is kept.

    The model may be wrapped, as by PEFT. If this raises, nothing has changed.
    """
    if not (isinstance(model, torch.nn.Module) and any(isinstance(part, PreTrainedModel) for part in model.modules())):
        raise TypeError(
            f"patch: model is of type {type(model).__name__}, expected a transformers PreTrainedModel or a module that "
            "holds one"
        )
    is_longformer, heads = has_longformer(model), ctc_heads(model)
    if not (is_longformer or heads or uses_interface(model)):
        raise RuntimeError(f"patch: {why_unused(model)}, a Longformer, an LED or a model with a CTC head")
    if is_longformer:
        patch_longformer(model)
    else:  # An LED's decoder is meant to keep its own.
        warn_of_own_attention(model)
    for head in heads:
        patch_ctc_head(head)
    # set_attn_implementation would miss parts with a copy of the configuration, and those of a model that it refuses.
    for part in model.modules():
        config = getattr(part, "config", None)
        if isinstance(config, PreTrainedConfig) and uses_interface(part):
            config._attn_implementation_internal = NAME
    return model
