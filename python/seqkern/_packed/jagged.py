"""Attention on PyTorch's nested tensors of the jagged layout."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from seqkern._packed.attention import packed_attention
from seqkern._torch.dropout import draw_dropout
from seqkern._torch.private import assert_async, jagged_dim, known_length_range

_NAME = "scaled_dot_product_attention"


def jagged_attention(
    dense_attention: Callable[..., Tensor],
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    """Compute `scaled_dot_product_attention` as a tensor that is nested like `query`."""
    _check(query, key, value, attn_mask)
    if jagged_dim(query) < query.dim() - 2:  # Only the number of items varies.
        _require_same_nesting("key", key, "query", query)
        inputs = (query.values(), key.values(), value.values())
        out = dense_attention(*inputs, None, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
        return _nested_like(query, out)

    has_heads = query.dim() == 4
    q, k, v = (x.transpose(1, 2).values() if has_heads else x.values().unsqueeze(1) for x in (query, key, value))
    if not enable_gqa and k.size(1) not in (1, q.size(1)):
        raise ValueError(f"{_NAME}: key has {k.size(1)} heads, expected query's {q.size(1)} or enable_gqa=True")
    out, _ = packed_attention(
        *(x.transpose(0, 1).unsqueeze(0) for x in (q, k, v)),
        **_sequences(query, key),
        causal=is_causal,
        q_offset=0,
        scale=scale,
        dropout=draw_dropout(dropout_p, q),
    )
    out = out.squeeze(0).transpose(0, 1).contiguous()
    return _nested_like(query, out).transpose(1, 2) if has_heads else _nested_like(query, out.squeeze(1))


def _check(query: Any, key: Any, value: Any, attn_mask: Tensor | None) -> None:
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if tensor.layout != torch.jagged:
            raise ValueError(
                f"{_NAME}: {name} has layout {tensor.layout}, expected torch.jagged, as an input is nested"
            )
        if (tensor.size(0), tensor.dim(), jagged_dim(tensor)) != (query.size(0), query.dim(), jagged_dim(query)):
            raise ValueError(
                f"{_NAME}: {name} has shape {tuple(tensor.shape)}, expected the batch, rank and jagged dimension of "
                f"query's {tuple(query.shape)}"
            )
    if query.dim() < 3 or (jagged_dim(query) != 1 and (jagged_dim(query), query.dim()) != (2, 4)):
        raise ValueError(f"{_NAME}: query has shape {tuple(query.shape)}, expected (batch, heads, jagged, channels)")
    if attn_mask is not None:
        raise ValueError(f"{_NAME}: attn_mask is given, expected None with nested tensors")
    _require_same_nesting("value", value, "key", key)


def _require_same_nesting(name: str, tensor: Any, other_name: str, other: Any) -> None:
    if tensor.offsets() is not other.offsets() or tensor.lengths() is not other.lengths():
        is_same = (tensor.offsets() == other.offsets())[:-1] & (_lengths(tensor) == _lengths(other))
        assert_async(
            is_same.all(), f"{_NAME}: {name} has other offsets or lengths than {other_name}, expected the same"
        )


def _lengths(tensor: Any) -> Tensor:
    lengths: Tensor = tensor.offsets().diff() if tensor.lengths() is None else tensor.lengths()
    return lengths


def _sequences(query: Any, key: Any) -> dict[str, Any]:
    """Return the starts and lengths for `attention`. The gap after each sequence becomes one that has no keys."""
    if query.lengths() is None and key.lengths() is None:
        return {"q_starts": query.offsets(), "kv_starts": key.offsets()}
    q_starts, kv_starts = (_interleaved(x.offsets()[:-1], x.offsets()[:-1] + _lengths(x)) for x in (query, key))
    kv_lengths = pad(_lengths(key).unsqueeze(1), (0, 1)).flatten()[:-1]
    return {"q_starts": q_starts, "kv_starts": kv_starts, "kv_lengths": kv_lengths}


def _interleaved(first: Tensor, second: Tensor) -> Tensor:
    return torch.stack([first, second], 1).flatten()


def _nested_like(like: Any, values: Tensor) -> Tensor:
    return torch.nested.nested_tensor_from_jagged(values, like.offsets(), like.lengths(), 1, *known_length_range(like))
