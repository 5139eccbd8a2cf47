"""The dropout of docs/operators.md."""

from typing import Any

import torch
from torch import Tensor

from seqkern._dropout import Dropout

_LOW = 2**32 - 1
_ROW = 2**22  # The step from one query's weights to the next one's.


def dropout_factors(dropout: Dropout, starts: Tensor, columns: Tensor, dtype: torch.dtype) -> Tensor:
    """Return 0 or 1 / (1 - p) for the elements `starts + columns`: multiples of 4, (..., 1), and a vector."""
    p, seed, offset = (
        torch.as_tensor(value, dtype=kind, device=starts.device).reshape(())
        for value, kind in ((dropout.p, torch.float32), (dropout.seed, torch.long), (dropout.offset, torch.long))
    )
    groups, group_of_column = (columns // 4).unique_consecutive(return_inverse=True)
    words = _philox(*_halves(offset), *_halves(starts + 4 * groups), *_halves(seed))
    is_kept = torch.stack([word > (p.double() * _LOW).long() for word in words], -1) | (p == 0)
    factors = torch.where(is_kept, 1 / (1 - p.to(dtype)), 0)
    return factors.flatten(-2)[..., 4 * group_of_column + columns % 4]


def weight_factors(dropout: Dropout | None, q: Tensor, rows: Tensor, keys: Tensor, item: int = 0) -> Tensor | None:
    """Return the factors of some attention weights, where q's first item is `item` of the call."""
    if dropout is None:
        return None
    batch, heads = q.shape[:2]
    head = item * heads + torch.arange(batch * heads, device=q.device).view(batch, heads, 1, 1)
    return dropout_factors(dropout, (head * _ROW + rows.unsqueeze(1)) * _ROW, keys, q.dtype)


def _halves(value: Any) -> tuple[Any, Any]:
    return value & _LOW, (value >> 32) & _LOW


def _philox(a: Tensor, b: Tensor, c: Tensor, d: Tensor, key_low: Tensor, key_high: Tensor) -> tuple[Tensor, ...]:
    """A product may wrap into the sign, which leaves its 64 bits as they would be without one."""
    for _ in range(10):
        (low_a, high_a), (low_c, high_c) = _halves(a * 0xD2511F53), _halves(c * 0xCD9E8D57)
        a, b, c, d = high_c ^ b ^ key_low, low_c, high_a ^ d ^ key_high, low_a
        key_low, key_high = (key_low + 0x9E3779B9) & _LOW, (key_high + 0xBB67AE85) & _LOW
    return a, b, c, d
