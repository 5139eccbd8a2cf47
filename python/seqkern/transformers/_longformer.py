"""Longformer's and LED's modules on our kernel. They bypass the attention interface, so their classes are replaced.

The replacements keep the names, which transformers looks up and saves.
"""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import create_bidirectional_mask
from transformers.models.led import modeling_led
from transformers.models.longformer import modeling_longformer

from seqkern._longformer import longformer_attention
from seqkern._torch.dropout import draw_dropout
from seqkern._torch.private import is_exporting


def _self_attention(
    self: Any,
    hidden_states: Tensor,
    attention_mask: Tensor | None = None,
    is_index_masked: Tensor | None = None,
    is_index_global_attn: Tensor | None = None,
    is_global_attn: bool | None = None,
    output_attentions: bool = False,
) -> tuple[Tensor]:
    """Compute the layer's attention. `attention_mask` says no more than the two masks that follow it."""
    if output_attentions:
        raise RuntimeError(
            "seqkern's Longformer attention stores no weights: output_attentions is True, expected False, or a model "
            "that is not patched"
        )

    def heads(projection: torch.nn.Module, states: Tensor = hidden_states) -> Tensor:
        return torch.unflatten(projection(states), 2, (self.num_heads, self.head_dim)).transpose(1, 2)

    options: dict[str, Any] = {}
    # An export cannot learn whether there are global tokens.
    if (is_exporting() or is_global_attn) and is_index_global_attn is not None:
        # A compiled layer cannot learn the number of global tokens, and projects a query for every token.
        is_compact = not torch.compiler.is_compiling()
        states = hidden_states[_global_rows(is_index_global_attn)] if is_compact else hidden_states
        options = {
            "is_global": is_index_global_attn,
            "global_q": heads(self.query_global, states),
            "global_k": heads(self.key_global),
            "global_v": heads(self.value_global),
            "compact_global_q": is_compact,
        }
    out = longformer_attention(
        heads(self.query),
        heads(self.key),
        heads(self.value),
        window=self.one_sided_attn_window_size,
        mask=None if is_index_masked is None else ~is_index_masked,
        dropout=draw_dropout(self.dropout if self.training else 0.0, hidden_states),
        **options,
    )
    return (out.transpose(1, 2).flatten(2),)


def _global_rows(is_global: Tensor) -> tuple[Tensor, Tensor]:
    """Index (batch, most globals) tokens: each item's global ones in order, then others to fill its row.

    Counting waits for the device. All layers of a forward are given the same tensor, so the index is kept on it.
    """
    version = 0 if is_global.is_inference() else is_global._version
    rows: tuple[Tensor, Tensor] | None = getattr(is_global, "_seqkern_rows", {}).get(version)
    if rows is None:
        most = int(is_global.sum(1).max())
        items = torch.arange(is_global.size(0), device=is_global.device).unsqueeze(1)
        rows = items, is_global.byte().argsort(dim=1, descending=True, stable=True)[:, :most]
        is_global._seqkern_rows = {version: rows}  # type: ignore[attr-defined]
    return rows


def _with_globals(function: Any, **replacements: Callable[..., Any]) -> Any:
    """Copy a function so that it calls `replacements` in place of its module's functions of those names."""
    namespace = function.__globals__ | replacements
    copy = FunctionType(function.__code__, namespace, None, function.__defaults__, function.__closure__)
    return functools.update_wrapper(copy, function)


def _first_row_of_mask(*, inputs_embeds: Tensor, **arguments: Any) -> Any:
    return create_bidirectional_mask(inputs_embeds=inputs_embeds[:, :1], **arguments)


class LongformerSelfAttention(modeling_longformer.LongformerSelfAttention):
    forward = _self_attention


class LEDEncoderSelfAttention(modeling_led.LEDEncoderSelfAttention):
    forward = _self_attention


# These two make a square mask only to take its first row, which would cost more memory than all else in a long text.
class LongformerModel(modeling_longformer.LongformerModel):
    forward = _with_globals(modeling_longformer.LongformerModel.forward, create_bidirectional_mask=_first_row_of_mask)

    def _pad_to_window_size(self, pad_token_id: int, **inputs: Any) -> Any:  # type: ignore[override]
        """Leave out the padding where it would tie an export to some lengths. Our attention needs none."""
        if is_exporting():
            return 0, *map(
                inputs.get, ("input_ids", "attention_mask", "token_type_ids", "position_ids", "inputs_embeds")
            )
        return super()._pad_to_window_size(pad_token_id=pad_token_id, **inputs)


class LEDEncoder(modeling_led.LEDEncoder):
    forward = _with_globals(
        modeling_led.LEDEncoder.forward,
        _prepare_4d_attention_mask_inverted=functools.partial(
            modeling_led._prepare_4d_attention_mask_inverted, tgt_len=1
        ),
    )


_LAYERS = (LongformerSelfAttention, LEDEncoderSelfAttention)
_REPLACEMENTS: dict[type, type] = {ours.__bases__[-1]: ours for ours in (*_LAYERS, LongformerModel, LEDEncoder)}


def has_longformer(model: torch.nn.Module) -> bool:
    """Tell whether a model has attention layers that are ours, or that `patch_longformer` replaces."""
    return any(_REPLACEMENTS.get(type(module), type(module)) in _LAYERS for module in model.modules())


def is_patched_longformer_layer(module: torch.nn.Module) -> bool:
    """Tell whether a module is one of our attention layers."""
    return isinstance(module, _LAYERS)


def patch_longformer(model: torch.nn.Module) -> None:
    """Replace the classes of a model's modules."""
    for module in model.modules():
        if type(module) in _REPLACEMENTS:
            module.__class__ = _REPLACEMENTS[type(module)]
            # The hooks of a model loaded with device_map hold on to the method that they wrapped.
            if hasattr(module, "_old_forward"):
                module._old_forward = type(module).forward.__get__(module)
