"""Attention on sequences that are packed into the items of a batch."""

from typing import Any

from torch import Tensor

from seqkern._attention import attention


def packed_attention(
    q: Tensor, k: Tensor, v: Tensor, *, q_starts: Tensor, kv_starts: Tensor, **options: Any
) -> tuple[Tensor, Tensor]:
    """Return the (out, lse) of `attention`, with starts that count on from item to item. No sequence spans two."""
    batch, _, queries, _ = q.shape
    q, k, v = (x.transpose(1, 2).flatten(0, 1).unsqueeze(0).transpose(1, 2) for x in (q, k, v))
    results = attention(q, k, v, q_starts=q_starts, kv_starts=kv_starts, return_lse=True, **options)
    out, lse = (x.squeeze(0).unflatten(1, (batch, queries)).transpose(0, 1) for x in results)
    return out, lse
