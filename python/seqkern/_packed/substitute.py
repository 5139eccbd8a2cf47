"""Packed sequences as a boolean mask, since CUDA has no kernel for them. This file goes when it has one."""

import torch
from torch import Tensor

from seqkern._attention import attention
from seqkern._dropout import Dropout


def is_needed(q: Tensor) -> bool:
    """Tell whether the kernels for a tensor refuse `q_starts`."""
    return q.is_cuda


def may_be_needed() -> bool:
    """Tell whether any tensor of this process may need it."""
    return torch.cuda.is_available()


def masked_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_starts: Tensor,
    kv_starts: Tensor,
    *,
    scale: float | None = None,
    softcap: float | None = None,
    causal: bool = False,
    window: tuple[int | None, int | None] = (None, None),
    q_offset: int | None = None,
    kv_lengths: Tensor | None = None,
    dropout: Dropout | None = None,
) -> tuple[Tensor, Tensor]:
    """Stand in for `packed_attention`, in memory that grows with the square of an item's length."""
    (batch, _, queries, _), keys = q.shape, k.size(2)
    left, right = window[0], 0 if causal else window[1]
    is_aligned = kv_starts is q_starts and kv_lengths is None and not q_offset and queries == keys
    q_starts, kv_starts = (starts.to(q.device, torch.long).contiguous() for starts in (q_starts, kv_starts))
    lengths = kv_starts.diff() if kv_lengths is None else kv_lengths.to(q.device, torch.long)
    offsets = lengths - q_starts.diff() if q_offset is None else torch.full_like(lengths, q_offset)

    # Rows that belong to no sequence find the last entry, which has no keys.
    rows = torch.arange(batch * queries, device=q.device).view(batch, 1, queries, 1)
    sequence = torch.searchsorted(q_starts, rows, right=True) - 1
    lengths, offsets = (torch.nn.functional.pad(x, (0, 1))[sequence] for x in (lengths, offsets))
    first = kv_starts[sequence]
    last, position = first + lengths - 1, first + offsets + rows - q_starts[sequence]
    first = first if left is None else first.maximum(position - left)
    last = last if right is None else last.minimum(position + right)
    columns = torch.arange(batch * keys, device=q.device).view(batch, 1, 1, keys)
    mask = (columns >= first) & (columns <= last)

    band = (left, right) if is_aligned else None  # It says nothing new, but lets the kernel skip tiles.
    return attention(q, k, v, mask=mask, window=band, scale=scale, softcap=softcap, dropout=dropout, return_lse=True)
