"""The function that transformers' attention layers call."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor

from seqkern._attention import attention
from seqkern._packed.attention import packed_attention
from seqkern._torch.dropout import draw_dropout
from seqkern.transformers._band_mask import is_of_newest_tokens, mask_options
from seqkern.transformers._documents import same_document
from seqkern.transformers._packing import NUMBERS, with_documents
from seqkern.transformers._paged import STEP
from seqkern.transformers._sdpa_support import supports_sdpa

# Layers also pass on the model's other keywords, so unknown ones cannot be refused. These would change the result.
_REFUSED = {"block_indices": "block-sparse attention", "head_mask": "a head mask"}
_NOTABLE = frozenset({*_REFUSED, STEP, NUMBERS, "write_index", "output_attentions", "cu_seq_lens_q"})


def attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    position_bias: Tensor | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    indices: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Compute a layer's attention as (batch, tokens, heads, channels). No weights are returned.

    A mask says all about what is visible. Without one `is_causal` counts, and `sliding_window` does not, as in "sdpa".
    """
    has_extras = dropout or not (position_bias is s_aux is sinks is indices is None)
    # A step of decoding is bound by the host, where the rest of this function would cost a layer 5% of its time.
    if not has_extras and is_of_newest_tokens(attention_mask, query, key) and _NOTABLE.isdisjoint(others):
        band: Any = attention_mask
        out = attention(query, key, value, mask=band.visible, window=band.window, scale=scaling, softcap=softcap)
        return out.transpose(1, 2).contiguous(), None

    _check_keywords(others)
    scoring = {"scale": scaling, "softcap": softcap, "sinks": _in_a_usable_type(s_aux, query)}
    if (step := others.get(STEP)) is not None:
        own_mask = attention_mask if attention_mask is not None and attention_mask.numel() else None
        _refuse_in_batching(attention_mask=own_mask, position_bias=position_bias, indices=indices)
        out, lse = step.attend(module.layer_idx, query, key, value, others.get("cache"), **scoring)
        return _finished(out, lse, sinks), None

    if query.shape[0] == 1 and key.shape[0] != 1:  # Learned queries that the batch shares.
        query = query.expand(key.size(0), -1, -1, -1)
    if attention_mask is not None:
        options = mask_options(attention_mask, query, key)
    else:
        if is_causal is None:  # Only "sdpa" reads the attribute, so other models omit or misset it.
            is_causal = getattr(module, "is_causal", True) and supports_sdpa(type(getattr(module, "config", None)))
        # A lone query is the newest token. Several start at the first key, which may be in a longer, empty cache.
        options = {"mask": None, "causal": is_causal, "q_offset": None if query.size(2) == 1 else 0}
    options = with_documents(module, options, attention_mask, others, query.size(0), query.size(2), key.size(2))
    mask = options["mask"]
    if indices is not None:
        mask = _combined(mask, _selection(indices, key.size(2)))
    if position_bias is not None:
        mask = _combined(mask, position_bias)
    options.update(scoring, mask=_in_a_usable_type(mask, query), dropout=draw_dropout(dropout, query))
    out, lse = _attend(query, key, value, sinks is not None, **options)
    return _finished(out, lse, sinks), None


def _in_a_usable_type(scores: Tensor | None, query: Tensor) -> Tensor | None:
    """Under autocast a model may have its mask or its sinks in a type that is neither the query's nor float32."""
    if scores is not None and scores.is_floating_point() and scores.dtype != query.dtype:
        return scores.float()
    return scores


def _finished(out: Tensor, lse: Tensor, sinks_by_row: Tensor | None) -> Tensor:
    """Put the tokens before the heads, and apply Inkling's sinks. It has one for each query, which no kernel takes."""
    if sinks_by_row is not None:
        out = (out * torch.sigmoid(lse.unsqueeze(-1) - sinks_by_row)).to(out.dtype)
    return out.transpose(1, 2).contiguous()


def _check_keywords(keywords: dict[str, Any]) -> None:
    for name, feature in _REFUSED.items():
        if keywords.get(name) is not None:
            raise RuntimeError(
                f'attn_implementation="seqkern": the layer passes {name}, and {feature} is not supported'
            )
    if "write_index" in keywords and STEP not in keywords:
        raise RuntimeError('attn_implementation="seqkern": the layer has a paged cache, expected continuous batching')
    if keywords.get("output_attentions"):
        warnings.warn('attn_implementation="seqkern" returns no attention weights; "eager" does', stacklevel=2)


def _refuse_in_batching(**arguments: Tensor | None) -> None:
    for name, argument in arguments.items():
        if argument is not None:
            raise RuntimeError(
                f'attn_implementation="seqkern": the layer passes {name}, which a paged cache cannot take'
            )


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    needs_lse: bool,
    mask: Tensor | None,
    q_starts: Any = None,
    kv_starts: Any = None,
    **options: Any,
) -> tuple[Tensor, Any]:
    """Return (out, lse). Documents become part of a mask only where the layer has one anyway."""
    if q_starts is not None:
        if mask is None and options.get("kv_lengths") is None:
            options["q_offset"] = None
            return packed_attention(query, key, value, q_starts=q_starts, kv_starts=kv_starts, **options)
        q_starts, kv_starts = q_starts.to(query.device), kv_starts.to(query.device)
        mask = _combined(mask, same_document(q_starts, kv_starts, query.size(0), query.size(2), key.size(2)))
    if needs_lse:
        return attention(query, key, value, mask=mask, return_lse=True, **options)
    return attention(query, key, value, mask=mask, **options), None


def _selection(indices: Tensor, keys: int) -> Tensor:
    """Turn the keys that each query has chosen, (batch, [heads,] queries, chosen), into a mask. -1 chooses none."""
    columns = torch.where((indices >= 0) & (indices < keys), indices, keys).long()
    is_chosen = columns.new_zeros((*indices.shape[:-1], keys + 1), dtype=torch.bool).scatter(-1, columns, True)
    return is_chosen[:, None, :, :keys] if indices.dim() == 3 else is_chosen[..., :keys]


def _combined(first: Tensor | None, second: Tensor) -> Tensor:
    """Lay two masks over each other, of which either may be boolean or additive."""
    if first is None:
        return second
    if second.dtype == torch.bool:
        return first & second if first.dtype == torch.bool else torch.where(second, first, -math.inf)
    return torch.where(first, second, -math.inf) if first.dtype == torch.bool else first + second
