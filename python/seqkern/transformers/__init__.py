"""Importing this registers `attn_implementation="seqkern"` with Hugging Face transformers."""

from typing import TypeVar

from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from seqkern.transformers._attention import attention_forward
from seqkern.transformers._ctc import patch_ctc
from seqkern.transformers._longformer import patch_longformer
from seqkern.transformers._masks import make_mask
from seqkern.transformers._own_attention import warn_of_own_attention

__all__ = ["patch"]

_NAME = "seqkern"
_Model = TypeVar("_Model", bound=PreTrainedModel)

AttentionInterface.register(_NAME, attention_forward)
# Without a mask function of its own, an implementation is given no mask at all.
AttentionMaskInterface.register(_NAME, make_mask)


def patch(model: _Model) -> _Model:
    """Switch a loaded model's attention and CTC loss to seqkern, in place, and return it. Its state dict is kept."""
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"patch: model is of type {type(model).__name__}, expected a transformers PreTrainedModel")
    has_longformer, has_ctc_head = patch_longformer(model), patch_ctc(model)
    # Some parts have a copy of the configuration, which older releases of transformers would not reach.
    for part in model.modules():
        if isinstance(part, PreTrainedModel) and part._can_set_attn_implementation():
            part.set_attn_implementation(_NAME)
    if not has_longformer and not has_ctc_head and model.config._attn_implementation != _NAME:
        raise RuntimeError(
            f"patch: {type(model).__name__} has attention code of its own, expected a model that uses transformers' "
            "attention interface, a Longformer, an LED or a model with a CTC head"
        )
    if not has_longformer:  # An LED's decoder is meant to keep its own.
        warn_of_own_attention(model)
    return model
