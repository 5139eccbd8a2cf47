"""Finds where packed documents start.

A document's *number* rises along its row. *Starts* are those of `packed_attention`: they count on from row to row.
"""

import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing


def numbers_from_positions(position_ids: Tensor, is_real: Tensor | None) -> Tensor:
    """Number the documents of (rows, tokens) positions, from 0 in each row.

    As under "flash_attention_2", one starts wherever the row's lowest position returns. Gaps and repeats, as around an
    image, start none, and neither do the positions of padding.
    """
    is_real = torch.ones_like(position_ids, dtype=torch.bool) if is_real is None else is_real
    lowest = torch.where(is_real, position_ids, position_ids.max()).amin(1, keepdim=True)
    return (is_real & (position_ids == lowest) & (is_real.cumsum(1) > 1)).cumsum(1)


def starts_from_numbers(numbers: Tensor, is_real: Tensor | None) -> Tensor | None:
    """Return starts that set padding apart as well, or None if it lies inside a document."""
    # Rolled, as a slice that is one shorter would keep an export from taking two tokens.
    is_start = (numbers != numbers.roll(1, 1)) | (torch.arange(numbers.size(1), device=numbers.device) == 0)
    if is_real is not None:
        was_real = is_real.roll(1, 1)
        resumes = is_real & ~was_real & (is_real.cumsum(1) > 1)
        if (resumes & ~is_start).any():
            return None
        is_start = is_start | (is_real != was_real)
    counts = is_start.flatten().cumsum(0)
    # A traced shape cannot follow the data, so there most sequences are empty.
    sequences = counts.size(0) if is_tracing(counts) else int(counts[-1])
    return torch.searchsorted(counts, torch.arange(sequences + 1, device=counts.device), right=True)


def starts_of_last_rows(starts: Tensor, queries: int, keys: int) -> Tensor:
    """Return the queries' starts where each row keeps only its last ones."""
    return starts if queries == keys else starts // keys * queries + (starts % keys - (keys - queries)).clamp(min=0)


def same_document(q_starts: Tensor, kv_starts: Tensor, batch: int, queries: int, keys: int) -> Tensor:
    """Make the boolean (batch, 1, queries, keys) mask, for the patterns that need one anyway."""
    of_query, of_key = (
        torch.searchsorted(starts.contiguous(), torch.arange(batch * count, device=starts.device), right=True)
        for starts, count in ((q_starts, queries), (kv_starts, keys))
    )
    return of_query.view(batch, 1, queries, 1) == of_key.view(batch, 1, 1, keys)
