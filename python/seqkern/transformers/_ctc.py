"""The loss of wav2vec2 and the other models with a CTC head."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.loss.loss_utils import LOSS_MAPPING

from seqkern.torch import ctc_loss


def _loss_function(
    logits: Tensor,
    labels: Tensor,
    logit_lengths: Tensor,
    blank_token_id: int,
    reduction: str = "mean",
    zero_infinity: bool = False,
    ignore_index: int = -100,
    **_: Any,
) -> Tensor:
    """Stand in for transformers' ForCTCLoss, without its log-softmax and without a wait for the device."""
    is_padding = (labels == ignore_index) | (labels == blank_token_id)
    padded_last = labels.gather(1, is_padding.argsort(dim=1, stable=True))
    lengths = (~is_padding).sum(1)
    options = (blank_token_id, reduction, zero_infinity)
    return ctc_loss(logits.transpose(0, 1), padded_last, logit_lengths, lengths, *options, normalize=True)


def _forward_with_loss(model: Any, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Serve the releases of transformers whose models compute the loss themselves, by hiding the labels from them."""
    call = inspect.signature(forward).bind(*args, **kwargs)
    labels = call.arguments.pop("labels", None)
    output = forward(*call.args, **call.kwargs)
    if labels is None:
        return output
    logits, mask, config = output[0], call.arguments.get("attention_mask"), model.config
    if mask is None:
        lengths = torch.full(logits.shape[:1], logits.size(1), device=logits.device)
    else:
        lengths = model._get_feat_extract_output_lengths(mask.sum(-1)).long()
    options = (config.pad_token_id, config.ctc_loss_reduction, config.ctc_zero_infinity)
    loss = _loss_function(logits, labels.clamp(min=-1), lengths, *options, ignore_index=-1)  # Any negative one pads.
    return (loss, *output) if isinstance(output, tuple) else type(output)(loss=loss, **output)


def ctc_heads(model: torch.nn.Module) -> list[Any]:
    """Find the parts of a model whose loss `patch_ctc_head` can replace."""
    heads = [part for part in model.modules() if any(kind.__name__.endswith("ForCTC") for kind in type(part).__mro__)]
    return [head for head in heads if "ForCTC" in LOSS_MAPPING or hasattr(head, "_get_feat_extract_output_lengths")]


def is_patched_ctc_head(head: Any) -> bool:
    """Tell whether one of `ctc_heads` has our loss."""
    if "ForCTC" in LOSS_MAPPING:
        return head.loss_function is _loss_function
    return getattr(head.forward, "func", None) is _forward_with_loss


def patch_ctc_head(head: Any) -> None:
    """Replace the loss of one of `ctc_heads`."""
    if "ForCTC" in LOSS_MAPPING:
        head.loss_function = _loss_function
    elif not is_patched_ctc_head(head):
        head.forward = functools.update_wrapper(functools.partial(_forward_with_loss, head, head.forward), head.forward)
